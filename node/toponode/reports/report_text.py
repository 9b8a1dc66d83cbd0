"""All text that a radiologist reads, for the reports, the console and the command line."""

from datetime import timezone

from pydicom import Dataset

from toponode import __version__
from toponode.reports.acquisition import format_acquisition_time, get_patient_position
from toponode.reports.report_input import ImageResult, ReportInput, Revision, StudyResult
from toponode_db.records import WITHDRAWAL_HEADLINE
from toponode_model.dicom import is_synthetic
from toponode_model.enums import Label, Verdict, View
from toponode_model.manifest import Manifest
from toponode_model.records import Estimate

PRODUCT_NAME = "Toponode"
SR_SERIES_DESCRIPTION = f"{PRODUCT_NAME} report (research only)"
CAPTURE_SERIES_DESCRIPTION = f"{PRODUCT_NAME} capture (research only)"
REJECTION_SERIES_DESCRIPTION = f"{PRODUCT_NAME} rejection note"

REJECTION_DESCRIPTION = (
    f"These {PRODUCT_NAME} reports are withdrawn. They may be filed under the wrong patient."
)
WITHDRAWAL_EXPLANATION = (
    f"Do not use any earlier {PRODUCT_NAME} report on this study. "
    "It may rest on the wrong image, or be filed under the wrong patient."
)
REPLACEMENT_NOTICE = "This report replaces any earlier one on this study."
RESEARCH_NOTICE = "For research only. This is not a diagnosis and does not rule out a polyp."
UNTRUSTED_SCORES_HEADING = "Raw scores, not to be trusted"
IMAGE_REMOVED_NOTICE = "This image is no longer kept."
SYNTHETIC_IMAGE_NOTICE = "This study is of a synthetic phantom, not a patient."
PARTIAL_COVERAGE_NOTICE = "Part of the colon may be off the scan, or was not seen by the model."
OUT_OF_SCOPE_NOTICE = (
    "This model is unvalidated for this scanner: it has not been shown to work on it."
)
ATTENTION_LEGEND = "Colour: the model's attention, not a polyp's place."
DIMMED_AREA_LEGEND = "Dimmed: not seen by the model."

# The markers to the left and right of an image. An oblique view has no certain orientation.
ORIENTATION_MARKERS = {View.FRONTAL: ("R", "L"), View.LATERAL: ("A", "P"), View.OBLIQUE: ("", "")}
SIZE_RANGES = {Label.SMALL: "6 to 9 mm", Label.LARGE: "10 mm or more"}

_HEADLINES = {
    Verdict.POLYP_FOUND: "Polyp found",
    Verdict.NO_POLYP_FOUND: "No polyp found",
    Verdict.NOT_ASSESSED: "Not assessed",
}
_PARTIAL_COVERAGE_HEADLINE = "Incomplete: no polyp found in the part seen"
_DICOM_LINE_BREAK = "\r\n"
_MAX_DECIMAL_COUNT = 4


def format_headline(verdict: Verdict, size: Label | None, *, is_partial: bool = False) -> str:
    """Format one topogram's verdict, such as "Polyp found, small (6 to 9 mm)"."""
    if verdict is Verdict.NO_POLYP_FOUND and is_partial:
        return _PARTIAL_COVERAGE_HEADLINE
    if verdict is Verdict.POLYP_FOUND and size in SIZE_RANGES:
        return f"{_HEADLINES[verdict]}, {size} ({SIZE_RANGES[size]})"
    return _HEADLINES[verdict]


def format_study_headline(study: StudyResult) -> str:
    """Format the study's result. The headline of an incomplete study names what was covered."""
    if not study.is_incomplete:
        return format_headline(study.verdict, study.size)
    assessed_count = len(study.assessed_results)
    if not study.assessed_positions:
        coverage = "position not stated"
    elif len(study.assessed_positions) == 1:
        has_unknown_position = any(not result.position for result in study.assessed_results)
        qualifier = "and an unstated position" if has_unknown_position else "only"
        coverage = f"{study.assessed_positions[0]} {qualifier}"
    elif assessed_count < study.topogram_count:
        coverage = f"{assessed_count} of {_format_topogram_count(study.topogram_count)}"
    else:
        return _PARTIAL_COVERAGE_HEADLINE
    return f"Incomplete: {coverage}, no polyp found"


def format_result_basis(study: StudyResult) -> str:
    """Format how many topograms the study's result is based on, and what is missing."""
    all_topograms = _format_topogram_count(study.topogram_count)
    if study.is_single_file:
        sentences = ["This report covers 1 topogram, and not the rest of its study."]
    elif study.verdict is Verdict.POLYP_FOUND:
        sentences = [f"Found in {study.positive_count} of {all_topograms}."]
    elif study.verdict is Verdict.NOT_ASSESSED:
        reasons = dict.fromkeys(result.reason for result in study.results if result.reason)
        sentences = [f"No verdict on {all_topograms}.", *reasons]
    elif study.is_incomplete:
        sentences = _describe_missing_topograms(study)
    else:
        assessed_topograms = _format_topogram_count(len(study.assessed_results))
        sentences = [f"Based on {assessed_topograms}: {' and '.join(study.positions)}."]
    if study.is_incomplete and study.is_partial:
        sentences.append(PARTIAL_COVERAGE_NOTICE)
    return " ".join(sentences)


def _describe_missing_topograms(study: StudyResult) -> list[str]:
    sentences = []
    if not study.positions:
        sentences.append("The position is not stated.")
    elif study.is_missing_position:
        sentences.append(f"Only {study.positions[0]} is covered.")
    if study.missing_verdict_count:
        sentences.append(f"{_format_topogram_count(study.missing_verdict_count)} gave no verdict.")
    return sentences


def format_revision(revision: Revision) -> str:
    """Format the revision's number and time. A de-identified copy states only the number."""
    if revision.substitute_time:
        label = f"Revision {revision.number}."
    else:
        label = f"Revision {revision.number}, {revision.content_time:%Y-%m-%d %H:%M:%S UTC%:z}."
    return f"{label} {REPLACEMENT_NOTICE}" if revision.earlier_reports else label


def format_summary(report_input: ReportInput) -> str:
    """Format the SR's first item: the result, its basis, the revision and the research notice."""
    study = report_input.study
    return _join_summary(
        format_study_headline(study), format_result_basis(study), report_input.revision
    )


def format_withdrawal_summary(revision: Revision) -> str:
    """Format the only text of a withdrawal notice's SR."""
    return _join_summary(WITHDRAWAL_HEADLINE, WITHDRAWAL_EXPLANATION, revision)


def _join_summary(headline: str, explanation: str, revision: Revision) -> str:
    lines = [f"{headline}.", explanation, format_revision(revision), "", RESEARCH_NOTICE]
    return _DICOM_LINE_BREAK.join(lines)


def format_full_text(report_input: ReportInput) -> str:
    """Format everything that the reports say as one paragraph."""
    parts = [*format_summary(report_input).split(), format_limitations(report_input)]
    for image_result in report_input.images:
        parts.append(format_image_summary(image_result, report_input.revision))
        if image_result.scores:
            parts += format_score_explanation(image_result, report_input.manifest.threshold)
    return " ".join(parts)


def format_source_label(source: Dataset, utc_offset: timezone | None = None) -> str:
    """Format what distinguishes `source` within its study, such as "prone, 08:27:03"."""
    position = get_patient_position(source) or "position unknown"
    return f"{position}, {format_acquisition_time(source, utc_offset) or 'time unknown'}"


def format_image_label(image_result: ImageResult, revision: Revision) -> str:
    """Format a topogram's label in the UTC offset of `revision`, or return the stored label."""
    if image_result.image:
        return format_source_label(image_result.image.source, revision.utc_offset)
    return image_result.result.image_label


def format_image_title(image_result: ImageResult, revision: Revision) -> str:
    """Format a topogram's title, such as "Topogram: prone, 08:27:03"."""
    is_phantom = image_result.image and is_synthetic(image_result.image.source)
    noun = "Synthetic topogram" if is_phantom else "Topogram"
    return f"{noun}: {format_image_label(image_result, revision)}"


def format_image_summary(image_result: ImageResult, revision: Revision) -> str:
    """Format a topogram's title, its verdict, and the reason if it has no verdict."""
    result = image_result.result
    headline = format_headline(
        image_result.verdict, image_result.size, is_partial=result.is_partial
    )
    summary = f"{format_image_title(image_result, revision)}. {headline}."
    return f"{summary} {result.reason}" if result.reason else summary


def format_omitted_images(image_count: int) -> str:
    """Format the notice that `image_count` topograms do not fit in the capture."""
    return f"The text report lists {_format_topogram_count(image_count)} more."


def _format_topogram_count(count: int) -> str:
    return "1 topogram" if count == 1 else f"{count} topograms"


def format_percentage(fraction: float, decimal_count: int = 0) -> str:
    """Format `fraction` as a percentage, but never as 0% or 100%, which read as certainty."""
    step = 10**-decimal_count
    percentage = round(100 * float(fraction), decimal_count)
    if percentage <= 0:
        return f"under {step:.{decimal_count}f}%"
    if percentage >= 100:
        return f"over {100 - step:.{decimal_count}f}%"
    return f"{percentage:.{decimal_count}f}%"


def format_probability_name(size: Label) -> str:
    """Format the name of the probability of a polyp of `size`."""
    return f"Probability of a {size} polyp ({SIZE_RANGES[size]})"


def choose_decimal_count(image_result: ImageResult, threshold: float) -> int:
    """Return the fewest decimals that distinguish the score from `threshold`, or 0 if none do."""
    score = image_result.scores[Label.POLYP]
    for decimal_count in range(_MAX_DECIMAL_COUNT + 1):
        if format_percentage(score, decimal_count) != format_percentage(threshold, decimal_count):
            return decimal_count
    return 0


def format_threshold_comment(image_result: ImageResult, threshold: float) -> str:
    """Format the comment that follows the numeric probability in the SR."""
    return f"That is {_format_threshold_comparison(image_result, threshold)}."


def format_score_explanation(image_result: ImageResult, threshold: float) -> list[str]:
    """Format the sentences that derive the verdict from the scores, or say why there is none."""
    scores = image_result.scores
    if not scores:
        return [image_result.result.reason] if image_result.result.reason else []
    score = format_percentage(scores[Label.POLYP], choose_decimal_count(image_result, threshold))
    sentences = [f"Score {score}, {_format_threshold_comparison(image_result, threshold)}."]
    size_scores = [
        f"{size} {format_percentage(scores[size])}" for size in SIZE_RANGES if size in scores
    ]
    if size_scores:
        sentences.append(f"By size: {', '.join(size_scores)}.")
    return sentences


def _format_threshold_comparison(image_result: ImageResult, threshold: float) -> str:
    relation = "at or above" if image_result.verdict is Verdict.POLYP_FOUND else "below"
    percentage = format_percentage(threshold, choose_decimal_count(image_result, threshold))
    return f"{relation} this model's threshold of {percentage}"


def format_limitations(report_input: ReportInput) -> str:
    """Format the model's accuracy or validation status, and a notice if an image is synthetic."""
    is_out_of_scope = report_input.manifest.validated and not report_input.study.is_validated
    sentences = [OUT_OF_SCOPE_NOTICE if is_out_of_scope else format_accuracy(report_input.manifest)]
    if any(map(is_synthetic, report_input.sources)):
        sentences.append(SYNTHETIC_IMAGE_NOTICE)
    return " ".join(sentences)


def format_accuracy(manifest: Manifest) -> str:
    """Format a validated bundle's measured accuracy, or say that the bundle is unvalidated."""
    if metrics := manifest.validation_status.quoted_evaluation:
        sensitivity = metrics.sensitivity
        specificity = metrics.specificity
        assert sensitivity is not None
        assert specificity is not None
        return (
            f"Measured on {metrics.with_polyps + metrics.without_polyps} patients: "
            f"sensitivity {format_percentage(sensitivity.value)} "
            f"(95% CI {_format_interval(sensitivity)}), "
            f"specificity {format_percentage(specificity.value)} ({_format_interval(specificity)})."
        )
    if manifest.training.synthetic:
        return (
            f"This model is unvalidated. It was trained on {manifest.trained_on}, "
            "and says nothing about patients."
        )
    return "This model is unvalidated: it has not been shown to work on patients."


def _format_interval(estimate: Estimate) -> str:
    return f"{format_percentage(estimate.low)} to {format_percentage(estimate.high)}"


def format_scope(manifest: Manifest) -> str:
    """Format the scanners for which the bundle is validated, or "" if it is unvalidated."""
    status = manifest.validation_status
    if not status.validated:
        return ""
    return f"Scanners in scope: {', '.join(status.scanners) or 'none yet'}."


def format_bundle_name(manifest: Manifest) -> str:
    """Format the bundle's name and the start of its checksum."""
    return f"{manifest.name} {manifest.checksum[:12]}"


def format_version(manifest: Manifest | None) -> str:
    """Format the software version, and the bundle if there is one."""
    return f"{__version__}, model {format_bundle_name(manifest)}" if manifest else __version__


def format_provenance(manifest: Manifest | None) -> str:
    """Format the product name, the software version, and the bundle if there is one."""
    return f"{PRODUCT_NAME} {format_version(manifest)}"
