"""Parsing of another model's scores, from a table with one row for each image or each patient."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from toponode_model.datasets.dataset_manifest import Example
from toponode_model.datasets.labels import MISSING_VALUE_TEXTS, Unresolved
from toponode_model.datasets.site.identifiers import IdResolver
from toponode_model.datasets.table import Row, TableLayout, read_table
from toponode_model.errors import DatasetError

_LAYOUT = TableLayout(
    {
        "file": {"filename", "filepath", "path", "image", "imagepath", "imagefile"},
        "patient": {"patientid", "patid", "pid", "mrn", "subject", "subjectid", "id", "case"},
        "score": {
            *("scores", "probability", "prob", "proba", "p", "prob1", "probability1", "logit"),
            *("ppolyp", "polypscore", "polypprobability", "probpolyp", "yscore", "yprob", "yproba"),
        },
    },
    required_groups=(("file", "patient"), ("score",)),
    remedy="Give one column the heading 'file' or 'patient', and another 'score'.",
)
# A number with a decimal point or comma, an optional exponent and an optional percent sign.
_SCORE_PATTERN = re.compile(
    r"(?P<number>[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d{1,3})?)\s*(?P<percent>%)?"
)
_MAX_SCORE_MAGNITUDE = 1e300

ScoresByExample = dict[Example, float | None]  # None where the table has a row but no score.


def read_scores(table_path: Path, examples: Sequence[Example]) -> ScoresByExample:
    """Return the score of each item of `examples` that a row of the table refers to.

    A patient's score applies to each of their images. If several rows apply to one image, the
    highest score counts. Raise DatasetError for an invalid, ambiguous or contradictory row.
    """
    rows = read_table(table_path, _LAYOUT)
    if not rows:
        raise DatasetError(
            f"{table_path} has headings but no rows. Add a row for each image or each patient."
        )
    matcher = _ExampleMatcher(examples, rows)
    scores_by_example: dict[Example, list[float]] = {}
    first_file_rows: dict[Example, tuple[int, float | None]] = {}
    for row in rows:
        location = f"{table_path}, row {row.number}"
        score = _parse_score(row.cells["score"], location)
        matched_examples = matcher.match_row(row, location)
        if row.cells.get("file"):
            first_row_number, first_score = first_file_rows.setdefault(
                matched_examples[0], (row.number, score)
            )
            if first_score != score:
                raise DatasetError(
                    f"{location}: row {first_row_number} gives a different score for the same "
                    "file. Remove one of the two rows."
                )
        for example in matched_examples:
            example_scores = scores_by_example.setdefault(example, [])
            if score is not None:
                example_scores.append(score)
    return {example: max(scores, default=None) for example, scores in scores_by_example.items()}


def _parse_score(cell: str, location: str) -> float | None:
    """Return the number in `cell`, or None if the cell is blank or marks a missing value."""
    normalized_cell = cell.casefold().replace("\N{MINUS SIGN}", "-")
    if normalized_cell in MISSING_VALUE_TEXTS or normalized_cell == "none":
        return None
    if match := _SCORE_PATTERN.fullmatch(normalized_cell):
        score = float(match["number"].replace(",", "."))
        if match["percent"]:
            score /= 100
        if abs(score) <= _MAX_SCORE_MAGNITUDE:
            return score
    raise DatasetError(
        f"{location}: the score {cell!r} is not a number. Write a number such as 0.87, or leave "
        "the cell blank if the model gave no score."
    )


class _ExampleMatcher:
    """Finds the data set's images that a row refers to, by file name or by patient ID."""

    def __init__(self, examples: Sequence[Example], rows: Sequence[Row]) -> None:
        self._examples_by_patient: dict[str, list[Example]] = defaultdict(list)
        self._examples_by_file_name: dict[str, list[Example]] = defaultdict(list)
        for example in examples:
            self._examples_by_patient[example.patient].append(example)
            for file_name in {example.file.name.casefold(), example.file.stem.casefold()}:
                self._examples_by_file_name[file_name].append(example)
        patient_cells = [row.cells.get("patient", "") for row in rows]
        self._patient_id_resolver = IdResolver(
            "patient ID", self._examples_by_patient, patient_cells
        )

    def match_row(self, row: Row, location: str) -> list[Example]:
        """Return the example for the row's file, or else all examples of the row's patient.

        Raise DatasetError, prefixed with `location`, if the row matches nothing or is ambiguous.
        """
        patient_cell = row.cells.get("patient", "")
        if file_cell := row.cells.get("file"):
            return [self._match_file(file_cell, patient_cell, location)]
        if not patient_cell:
            raise DatasetError(
                f"{location}: the row has neither a file nor a patient. Fill in one of them, or "
                "remove the row."
            )
        patient_id = self._patient_id_resolver.resolve_id(patient_cell)
        if isinstance(patient_id, Unresolved):
            raise DatasetError(f"{location}: {patient_id.reason}")
        return self._examples_by_patient[patient_id]

    def _match_file(self, file_cell: str, patient_cell: str, location: str) -> Example:
        patient_match = self._patient_id_resolver.resolve_id(patient_cell)
        patient_id = patient_match if isinstance(patient_match, str) else None
        candidates = self._find_file_candidates(file_cell, patient_id)
        remedy = "Write the path as it is in the data set's manifest."
        if not candidates:
            raise DatasetError(f"{location}: the data set has no file {file_cell!r}. {remedy}")
        if len(candidates) > 1:
            raise DatasetError(f"{location}: several files match {file_cell!r}. {remedy}")
        if patient_id is not None and candidates[0].patient != patient_id:
            raise DatasetError(
                f"{location}: the file {file_cell!r} belongs to another patient. Correct the row."
            )
        return candidates[0]

    def _find_file_candidates(self, file_cell: str, patient_id: str | None) -> list[Example]:
        """Match by file name, then by patient, then by parent directories until one is left."""
        path = PurePosixPath(file_cell.casefold().replace("\\", "/"))
        *directories, file_name = path.parts or [""]
        candidates = self._examples_by_file_name.get(file_name, [])
        if len(candidates) > 1 and patient_id is not None:
            candidates = [example for example in candidates if example.patient == patient_id]
        for depth, directory in enumerate(reversed(directories), start=2):
            if len(candidates) <= 1:
                break
            candidates = [
                example
                for example in candidates
                if example.file.parts[-depth:][0].casefold() == directory
            ]
        return candidates
