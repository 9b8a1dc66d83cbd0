"""Computes the active bundle's accuracy at this site from readers' feedback.

A reader is the person who records the finding of a study's full examination.

Each study that has feedback belongs to one group. The group's key is either an encoded `LabelPair`
of the reader's finding ("polyp" or "none") and the study's verdict, or a key of `EXCLUDED_GROUPS`.
"""

from collections import Counter
from dataclasses import dataclass

from toponode_db import feedback
from toponode_db.database import Database
from toponode_db.stats.label_pair import LabelPair
from toponode_db.stats.loaded_models import get_loaded_model
from toponode_model.confidence_intervals import compute_wilson_interval
from toponode_model.enums import Label, Verdict
from toponode_model.records import Estimate
from toponode_model.study_aggregation import combine_verdicts

# The groups that the metrics exclude, with the text that follows their count in a message.
EXCLUDED_GROUPS = {
    "other_bundle": "classified by another bundle",
    "no_verdict": "with no verdict: held, failed, skipped or still queued",
    "untrusted": "disputed, retracted or merged",
}


@dataclass(frozen=True)
class VerdictCounts:
    """The number of studies with each verdict."""

    flagged: int
    not_flagged: int
    not_assessed: int

    @property
    def total(self) -> int:
        """The number of studies with any verdict."""
        return self.flagged + self.not_flagged + self.not_assessed


@dataclass(frozen=True, kw_only=True)
class SiteAccuracy:
    """Study-level metrics. As in an evaluation, a study that was not assessed counts as wrong."""

    bundle: str | None
    with_polyps: VerdictCounts
    without_polyps: VerdictCounts
    sensitivity: Estimate | None
    specificity: Estimate | None
    # The number of studies in each excluded group that is not empty.
    excluded_counts: dict[str, int]


def compute_site_accuracy(database: Database) -> SiteAccuracy:
    """Return the sensitivity and specificity of the active bundle on the studies with feedback."""
    model = get_loaded_model(database)
    study_counts = Counter[str]()
    for group in _load_study_groups(database):
        study_counts[_get_group_key(group)] += group.study_count
    with_polyps = _count_verdicts(study_counts, Label.POLYP)
    without_polyps = _count_verdicts(study_counts, Label.NONE)
    return SiteAccuracy(
        bundle=model.bundle if model else None,
        with_polyps=with_polyps,
        without_polyps=without_polyps,
        sensitivity=compute_wilson_interval(with_polyps.flagged, with_polyps.total),
        specificity=compute_wilson_interval(without_polyps.not_flagged, without_polyps.total),
        excluded_counts={key: study_counts[key] for key in EXCLUDED_GROUPS if study_counts[key]},
    )


def find_group_job_ids(database: Database, group_key: str) -> list[int]:
    """Return the IDs of the jobs whose studies belong to the group `group_key`."""
    return [
        job_id
        for group in _load_study_groups(database)
        if _get_group_key(group) == group_key
        for job_id in group.job_ids
    ]


def _count_verdicts(study_counts: Counter[str], finding: Label) -> VerdictCounts:
    return VerdictCounts(
        flagged=study_counts[LabelPair(finding, Verdict.POLYP_FOUND).encode()],
        not_flagged=study_counts[LabelPair(finding, Verdict.NO_POLYP_FOUND).encode()],
        not_assessed=study_counts[LabelPair(finding, Verdict.NOT_ASSESSED).encode()],
    )


def _load_study_groups(database: Database) -> list[feedback.StudyGroup]:
    model = get_loaded_model(database)
    return feedback.load_study_groups(database, model.checksum if model else "")


def _get_group_key(group: feedback.StudyGroup) -> str:
    if group.verdicts:
        finding = Label.NONE if group.label == Label.NONE else Label.POLYP
        return LabelPair(finding, combine_verdicts(group.verdicts)).encode()
    if group.has_other_verdicts:
        return "other_bundle"
    return "no_verdict" if group.is_trusted else "untrusted"
