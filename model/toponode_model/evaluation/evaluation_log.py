"""A data set's log of the models that were evaluated on it.

Each additional evaluation raises the probability that a model passes by chance. The number of
distinct evaluations therefore sets the Bonferroni correction of the confidence intervals.
"""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from toponode_model.errors import DatasetError
from toponode_model.evaluation_record import Evaluation
from toponode_model.records import Record

_LOG_FILE_NAME = "looks.jsonl"


class EvaluationLogEntry(Record):
    """One line of the log. The field names are its JSON keys."""

    model: str  # The name of the bundle or of the score table.
    checksum: str
    fingerprint: str  # Identifies the data set's content at the time of the evaluation.
    # A failed evaluation is logged again in an entry with this field set, so that the failure
    # applies to every bundle with the same weights.
    failure: Evaluation | None = None


def append_log_entry(dataset_directory: Path, entry: EvaluationLogEntry) -> bool:
    """Append `entry` to the log in `dataset_directory`. Return False if the log is unwritable."""
    try:
        with (dataset_directory / _LOG_FILE_NAME).open("a", encoding="utf-8") as log_file:
            log_file.write(entry.model_dump_json() + "\n")
    except OSError:
        return False
    return True


def read_log_entries(dataset_directory: Path) -> list[EvaluationLogEntry]:
    """Return the entries of the log in `dataset_directory`, or [] if there is no log."""
    log_path = dataset_directory / _LOG_FILE_NAME
    try:
        lines = log_path.read_bytes().splitlines() if log_path.exists() else []
        return [EvaluationLogEntry.model_validate_json(line) for line in lines if line.strip()]
    except (OSError, ValidationError) as error:
        raise DatasetError(
            f"The evaluation log {log_path} is unreadable or has an invalid line. The log counts "
            "the models that were evaluated on this data set. Restore the file, or remove the "
            "invalid line."
        ) from error


def record_evaluation(
    dataset_directory: Path,
    entry: EvaluationLogEntry,
    earlier_entries: Sequence[EvaluationLogEntry],
) -> int | None:
    """Append `entry`, and return the number of distinct evaluations, including this one.

    Repeating an evaluation of the same model on the same data gives the same result, so it
    counts once. Return None if the log is not writable.
    """
    if not append_log_entry(dataset_directory, entry):
        return None
    entries = [*earlier_entries, entry]
    return len({(logged.checksum, logged.fingerprint) for logged in entries if not logged.failure})
