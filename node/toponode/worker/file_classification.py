"""Implements `toponode classify`: classifies files without a node, a queue or settings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from toponode.errors import NodeError
from toponode.reports.report_input import (
    ImageResult,
    ReportInput,
    Revision,
    SourceImage,
    StudyResult,
)
from toponode.worker.result_mapping import build_result
from toponode_db.records import JobState
from toponode_model.assessment import Assessment
from toponode_model.classifier import Classifier
from toponode_model.dicom import is_localizer, list_visible_files, read_dicom
from toponode_model.enums import Verdict
from toponode_model.errors import ImageError
from toponode_model.topogram import read_topogram

_NOT_A_TOPOGRAM_REASON = (
    "The file is not a CT topogram (CT Image Storage with LOCALIZER as Image Type value 3)."
)


@dataclass(frozen=True)
class FileResult:
    """The outcome for one file."""

    file: Path
    state: JobState  # Done, skipped or failed, as a job for this file would end.
    assessment: Assessment
    reports: Sequence[Path] = ()


@dataclass(frozen=True)
class _FileImage(SourceImage):
    file: Path


def classify_files(
    paths: Iterable[Path], classifier: Classifier, output_directory: Path | None = None
) -> Iterator[FileResult]:
    """Yield the outcome for each file under `paths`, in order.

    With `output_directory`, also save an SR and a capture for each classified file.
    """
    files = [file for path in paths for file in list_visible_files(path)]
    if not files:
        raise NodeError(
            "The given paths contain no files. Give DICOM files, or directories that hold them."
        )
    for file_batch in batched(files, classifier.prefetch_count, strict=False):
        items = [_read_file(file, classifier) for file in file_batch]
        topograms = [item.topogram for item in items if isinstance(item, _FileImage)]
        assessments = classifier.iter_assessments(topograms)
        for item in items:
            if isinstance(item, FileResult):
                yield item
            elif output_directory is None:
                yield FileResult(item.file, JobState.DONE, next(assessments))
            else:
                yield _save_file_reports(item, next(assessments), classifier, output_directory)


def _read_file(file: Path, classifier: Classifier) -> _FileImage | FileResult:
    """Return the image to classify, or the final outcome if the file is skipped or unreadable."""
    try:
        if not is_localizer(read_dicom(file, pixels=False)):
            return _build_unassessed_result(file, JobState.SKIPPED, _NOT_A_TOPOGRAM_REASON)
        source = read_dicom(file)
        topogram = read_topogram(source)
    except ImageError as error:
        return _build_unassessed_result(file, JobState.FAILED, str(error))
    if skip_reason := classifier.get_skip_reason(topogram):
        return _build_unassessed_result(file, JobState.SKIPPED, skip_reason)
    return _FileImage(source, topogram, file)


def _build_unassessed_result(file: Path, state: JobState, reason: str) -> FileResult:
    return FileResult(file, state, Assessment(Verdict.NOT_ASSESSED, reason))


def _save_file_reports(
    image: _FileImage, assessment: Assessment, classifier: Classifier, output_directory: Path
) -> FileResult:
    # highdicom is slow to load, and is needed only with an output directory.
    from toponode.reports.build import build_reports
    from toponode.reports.export import save_reports

    result = build_result(classifier, image.source, assessment)
    report_input = ReportInput(
        study=StudyResult([result], is_single_file=True),
        images=[ImageResult(result, image)],
        manifest=classifier.manifest,
        revision=Revision(header=image.source),
    )
    try:
        reports = build_reports(report_input)
    except ImageError as error:
        return _build_unassessed_result(image.file, JobState.FAILED, str(error))
    report_paths = save_reports(reports, output_directory, image.file.name)
    return FileResult(image.file, JobState.DONE, assessment, report_paths)
