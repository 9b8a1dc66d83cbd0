"""The `classify` command, which classifies DICOM files without a node."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from toponode.cli.options import JsonFlag
from toponode.cli.output import escape_control_characters, print_json_array
from toponode.errors import NodeError
from toponode_db.records import JobState
from toponode_model.enums import RuntimeName

if TYPE_CHECKING:
    from toponode.worker.file_classification import FileResult
    from toponode_model.manifest import Manifest

app = Typer()


@app.command("classify")
def classify_paths(
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH", exists=True, help="DICOM files, or directories to search."),
    ],
    *,
    bundle_location: str = Option(
        "demo", "--bundle", metavar="DIR", help='The directory of a bundle, or "demo".'
    ),
    runtime: RuntimeName = Option(
        "auto",
        "--runtime",
        help="The inference runtime. auto selects the fastest that the machine and bundle support.",
    ),
    output_directory: Path | None = Option(
        None, "--out", metavar="DIR", help="Save the reports on each file in this directory."
    ),
    as_json: JsonFlag = False,
) -> None:
    """Classify DICOM files. This needs no running node and no settings file."""
    from toponode.worker.file_classification import classify_files
    from toponode_model.bundle import open_bundle
    from toponode_model.classifier import Classifier

    classifier = Classifier(open_bundle(bundle_location), runtime)
    final_states: set[JobState] = set()

    def iter_file_results() -> Iterator[FileResult]:
        for file_result in classify_files(paths, classifier, output_directory):
            final_states.add(file_result.state)
            yield file_result

    if as_json:
        print_json_array(map(_serialize_file_result, iter_file_results()))
    else:
        for file_result in iter_file_results():
            _print_file_result(file_result)
        _print_limitations(classifier.manifest)
    if final_states == {JobState.FAILED}:
        raise NodeError("No file could be classified. The output gives the reason for each file.")


def _serialize_file_result(file_result: FileResult) -> dict[str, object]:
    assessment = file_result.assessment
    return {
        "file": file_result.file,
        "state": file_result.state,
        "verdict": assessment.verdict,
        "size": assessment.size,
        "reason": assessment.reason,
        "probabilities": assessment.probabilities,
        "score": assessment.score,
        "distance": assessment.distance,
        "is_partial": assessment.is_partial,
        "reports": file_result.reports,
    }


def _print_file_result(file_result: FileResult) -> None:
    from toponode.reports.report_text import UNTRUSTED_SCORES_HEADING, format_headline

    assessment = file_result.assessment
    headline = format_headline(
        assessment.verdict, assessment.size, is_partial=assessment.is_partial
    )
    print(escape_control_characters(f"{file_result.file}: {headline}. {assessment.reason or ''}"))
    if assessment.probabilities:
        heading = UNTRUSTED_SCORES_HEADING.lower() if assessment.reason else "scores"
        scores = ", ".join(
            f"{label} {probability:.3f}" for label, probability in assessment.probabilities.items()
        )
        print(f"    {heading}: {scores}")
    for path in file_result.reports:
        print(escape_control_characters(f"    saved {path}"))


def _print_limitations(manifest: Manifest) -> None:
    """Print the research notice, and the accuracy and scope that a report would state."""
    from toponode.reports import report_text

    accuracy = f"{report_text.format_accuracy(manifest)} {report_text.format_scope(manifest)}"
    print(f"\n{report_text.RESEARCH_NOTICE}\n{accuracy.rstrip()}")
