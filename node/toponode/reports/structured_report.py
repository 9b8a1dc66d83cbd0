"""Builds the Structured Report: TID 1500, with a TID 1501 group for each topogram.

Viewers print every content item in order, so results come first and context comes last. The order
is not significant in either template (PS3.16). docs/reports.md explains the other choices.
"""

from collections.abc import Sequence

from highdicom.coding_schemes import CodingSchemeIdentificationItem
from highdicom.sr import (
    CodeContentItem,
    ComprehensiveSR,
    ContainerContentItem,
    ContentItem,
    ContentSequence,
    ImageContentItem,
    NumContentItem,
    RelationshipTypeValues,
    TextContentItem,
    UIDRefContentItem,
)
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import ComprehensiveSRStorage, CTImageStorage

from toponode.reports import codes, report_text
from toponode.reports.encoding import derive_uid
from toponode.reports.instance import build_contributing_equipment, build_stubs, complete_instance
from toponode.reports.patient_study import InstanceUids, get_instance_uids
from toponode.reports.report_input import ImageResult, ReportInput, Revision, StudyResult
from toponode_model.enums import Verdict
from toponode_model.manifest import Manifest

_SERIES_NUMBER = 9001
_CONTAINS = RelationshipTypeValues.CONTAINS
_HAS_CONCEPT_MOD = RelationshipTypeValues.HAS_CONCEPT_MOD
_HAS_OBS_CONTEXT = RelationshipTypeValues.HAS_OBS_CONTEXT
# highdicom requires evidence, which a withdrawal or a report on removed images does not have.
_PLACEHOLDER_EVIDENCE = InstanceUids(CTImageStorage, "2.25.0", "2.25.0")


def build_result_sr(report_input: ReportInput, patient_study: Dataset) -> ComprehensiveSR:
    """Build the SR that states the study's result, followed by the result of each topogram."""
    summary_items = [
        TextContentItem(codes.SUMMARY, report_text.format_summary(report_input), _CONTAINS),
        TextContentItem(codes.COMMENT, report_text.format_limitations(report_input), _CONTAINS),
        *_build_result_items(report_input.study),
    ]
    groups = [
        _build_container(codes.MEASUREMENT_GROUP, _build_group_items(report_input, index), "1501")
        for index in range(len(report_input.images))
    ]
    sections = [
        _build_container(codes.QUALITATIVE_EVALUATIONS, summary_items),
        _build_container(codes.IMAGING_MEASUREMENTS, groups),
    ]
    evidence = [get_instance_uids(source) for source in report_input.sources]
    return _build_document(
        sections, report_input.revision, patient_study, evidence, report_input.manifest
    )


def build_withdrawal_sr(revision: Revision, patient_study: Dataset) -> ComprehensiveSR:
    """Build the SR that says "Result withdrawn". It has no finding and references no image."""
    summary = report_text.format_withdrawal_summary(revision)
    section = _build_container(
        codes.QUALITATIVE_EVALUATIONS, [TextContentItem(codes.SUMMARY, summary, _CONTAINS)]
    )
    return _build_document([section], revision, patient_study, evidence=[], manifest=None)


def _build_document(
    sections: Sequence[ContentItem],
    revision: Revision,
    patient_study: Dataset,
    evidence: Sequence[InstanceUids],
    manifest: Manifest | None,
) -> ComprehensiveSR:
    root = ContainerContentItem(
        codes.DOCUMENT_TITLE, is_content_continuous=False, template_id="1500"
    )
    root.ContentSequence = ContentSequence([*sections, *_build_document_context(revision)])
    predecessors = [
        report
        for report in revision.earlier_reports
        if report.sop_class_uid == ComprehensiveSRStorage
    ]
    document = ComprehensiveSR(
        evidence=build_stubs(evidence or [_PLACEHOLDER_EVIDENCE], patient_study),
        content=root,
        series_instance_uid=revision.sr_series_uid,
        series_number=_SERIES_NUMBER,
        series_description=report_text.SR_SERIES_DESCRIPTION,
        sop_instance_uid=revision.derive_uid("sr"),
        instance_number=revision.instance_number,
        manufacturer=report_text.PRODUCT_NAME,
        is_complete=True,
        previous_versions=build_stubs(predecessors, patient_study) or None,
        contributing_equipment=build_contributing_equipment(manifest),
        coding_schemes=[
            CodingSchemeIdentificationItem(
                codes.PRIVATE_SCHEME, name=f"{report_text.PRODUCT_NAME} codes"
            )
        ],
    )
    if not evidence:
        del document.CurrentRequestedProcedureEvidenceSequence
    complete_instance(document, patient_study, revision.content_time)
    return document


def _build_document_context(revision: Revision) -> list[ContentItem]:
    return [
        CodeContentItem(codes.LANGUAGE, codes.ENGLISH, _HAS_CONCEPT_MOD),
        CodeContentItem(codes.OBSERVER_TYPE, codes.DEVICE, _HAS_OBS_CONTEXT),
        UIDRefContentItem(codes.DEVICE_OBSERVER_UID, derive_uid("device"), _HAS_OBS_CONTEXT),
        TextContentItem(codes.DEVICE_OBSERVER_NAME, report_text.PRODUCT_NAME, _HAS_OBS_CONTEXT),
        CodeContentItem(codes.PROCEDURE_REPORTED, codes.CT_PROCEDURE, _HAS_CONCEPT_MOD),
        # OHIF would print a NUM item's unit after the number, as in "2 1".
        TextContentItem(codes.REVISION_NUMBER, str(revision.number), _HAS_OBS_CONTEXT),
    ]


def _build_group_items(report_input: ReportInput, image_index: int) -> list[ContentItem]:
    image_result = report_input.images[image_index]
    revision = report_input.revision
    version = report_text.format_version(report_input.manifest)
    title = report_text.format_image_title(image_result, revision)
    tracking_uid = revision.derive_uid(f"tracking {image_index}")
    group_items = [
        TextContentItem(
            codes.SUMMARY, report_text.format_image_summary(image_result, revision), _CONTAINS
        ),
        *_build_score_items(image_result, report_input.manifest.threshold),
        *_build_result_items(image_result),
        CodeContentItem(codes.FINDING, _get_finding_code(image_result), _CONTAINS),
        CodeContentItem(codes.FINDING_SITE, codes.COLON, _HAS_CONCEPT_MOD),
        TextContentItem(codes.ALGORITHM_NAME, report_text.PRODUCT_NAME, _HAS_CONCEPT_MOD),
        TextContentItem(codes.ALGORITHM_VERSION, version, _HAS_CONCEPT_MOD),
        TextContentItem(codes.TRACKING_IDENTIFIER, title, _HAS_OBS_CONTEXT),
        UIDRefContentItem(codes.TRACKING_UID, tracking_uid, _HAS_OBS_CONTEXT),
    ]
    if image_result.image:
        uids = get_instance_uids(image_result.image.source)
        group_items.append(
            ImageContentItem(
                codes.SOURCE_OF_MEASUREMENT,
                uids.sop_class_uid,
                uids.sop_instance_uid,
                relationship_type=_CONTAINS,
            )
        )
    return group_items


def _build_score_items(image_result: ImageResult, threshold: float) -> list[ContentItem]:
    """Build items for the polyp probability, its relation to `threshold`, and the size scores."""
    if not image_result.scores:
        return []
    decimal_count = max(1, report_text.choose_decimal_count(image_result, threshold))
    polyp_item, *size_items = (
        NumContentItem(
            codes.PROBABILITIES[label],
            _round_percentage(score, decimal_count),
            codes.PERCENT,
            relationship_type=_CONTAINS,
        )
        for label, score in image_result.scores.items()
    )
    comment = report_text.format_threshold_comment(image_result, threshold)
    return [polyp_item, TextContentItem(codes.COMMENT, comment, _CONTAINS), *size_items]


def _round_percentage(fraction: float, decimal_count: int) -> float:
    """Convert `fraction` to a percentage that is never 0 or 100, because viewers print it."""
    step = 10.0**-decimal_count
    return round(min(max(100 * fraction, step), 100 - step), decimal_count)


def _build_result_items(result: StudyResult | ImageResult) -> list[ContentItem]:
    """Build the coded result, followed by the polyp's size or the reason for "Undetermined"."""
    result_code = _get_result_code(result)
    result_items: list[ContentItem] = [
        CodeContentItem(codes.POLYP_OF_COLON, result_code, _CONTAINS)
    ]
    if result_code is codes.UNDETERMINED:
        reason_code = codes.INCOMPLETE if result.is_incomplete else codes.NOT_ASSESSED
        result_items.append(CodeContentItem(codes.UNDETERMINED_REASON, reason_code, _CONTAINS))
    if result.size:
        size_code = codes.SIZES[result.size]
        result_items.append(CodeContentItem(codes.SIZE_DESCRIPTOR, size_code, _CONTAINS))
    return result_items


def _get_result_code(result: StudyResult | ImageResult) -> Code:
    if result.verdict is Verdict.POLYP_FOUND:
        return codes.DETECTED
    if result.verdict is Verdict.NO_POLYP_FOUND and not result.is_incomplete:
        return codes.NOT_DETECTED
    return codes.UNDETERMINED


def _get_finding_code(image_result: ImageResult) -> Code:
    """Return the value of a group's Finding item.

    Only a positive group names the polyp, because a reader or a program would take "Finding: Polyp
    of colon" as a positive result.
    """
    result_code = _get_result_code(image_result)
    return codes.POLYP_OF_COLON if result_code is codes.DETECTED else result_code


def _build_container(
    name: Code, children: Sequence[ContentItem], template_id: str | None = None
) -> ContainerContentItem:
    """Build a container with continuity SEPARATE. OHIF joins the items of a continuous one."""
    container = ContainerContentItem(
        name, is_content_continuous=False, template_id=template_id, relationship_type=_CONTAINS
    )
    container.ContentSequence = ContentSequence(children)
    return container
