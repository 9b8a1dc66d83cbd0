"""The values from which a study's reports are built."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timezone
from functools import cached_property

from pydicom import Dataset

from toponode.reports.acquisition import get_report_utc_offset
from toponode.reports.encoding import create_uid, derive_uid
from toponode_db.records import Report, Result
from toponode_model.assessment import Attention, compute_polyp_score
from toponode_model.enums import Label, Verdict, View
from toponode_model.manifest import Manifest
from toponode_model.study_aggregation import combine_sizes, combine_verdicts
from toponode_model.topogram import Topogram

_REQUIRED_POSITION_COUNT = 2
_FIRST_INSTANCE_NUMBER = 999


@dataclass(frozen=True)
class StudyResult:
    """The combined result of a study's topograms."""

    results: Sequence[Result]  # One for each topogram that counts toward the study.
    missing_verdict_count: int = 0  # Frontal topograms that are failed, pending or not assessed.
    is_single_file: bool = False  # `toponode classify` read one file, and not its whole study.

    @property
    def verdict(self) -> Verdict:
        """The most significant verdict of any topogram."""
        return combine_verdicts(result.verdict for result in self.results)

    @property
    def size(self) -> Label | None:
        """The largest polyp size of any topogram."""
        return combine_sizes(result.size for result in self.results)

    @property
    def assessed_results(self) -> list[Result]:
        """The results that have a positive or a negative verdict."""
        return [result for result in self.results if result.verdict != Verdict.NOT_ASSESSED]

    @property
    def positive_count(self) -> int:
        """The number of topograms in which a polyp was found."""
        return sum(result.verdict == Verdict.POLYP_FOUND for result in self.results)

    @property
    def topogram_count(self) -> int:
        """The number of frontal topograms in the study, with or without a verdict."""
        return max(len(self.results), len(self.assessed_results) + self.missing_verdict_count)

    @property
    def positions(self) -> list[str]:
        """The distinct known patient positions, in order of arrival."""
        return _get_distinct_positions(self.results)

    @property
    def assessed_positions(self) -> list[str]:
        """The distinct known patient positions that have a verdict."""
        return _get_distinct_positions(self.assessed_results)

    @property
    def is_missing_position(self) -> bool:
        """Whether fewer than two patient positions have arrived."""
        return len(self.positions) < _REQUIRED_POSITION_COUNT

    @property
    def is_partial(self) -> bool:
        """Whether a position has only topograms that omit part of the colon."""
        results = self.assessed_results
        complete_positions = _get_distinct_positions(
            [result for result in results if not result.is_partial]
        )
        return any(
            result.is_partial and result.position not in complete_positions for result in results
        )

    @property
    def is_validated(self) -> bool:
        """Whether the model is validated for the scanner of every topogram."""
        return all(result.validated for result in self.results)

    @property
    def is_incomplete(self) -> bool:
        """Whether the result is negative although the study was not fully assessed.

        A positive result is never incomplete, because missing images cannot invalidate a finding.
        """
        is_coverage_incomplete = (
            self.is_missing_position or self.missing_verdict_count > 0 or self.is_partial
        )
        return self.verdict is Verdict.NO_POLYP_FOUND and is_coverage_incomplete


def _get_distinct_positions(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(result.position for result in results if result.position))


@dataclass(frozen=True, eq=False)
class SourceImage:
    """A received topogram: its DICOM header and its decoded pixels."""

    source: Dataset
    topogram: Topogram


@dataclass(frozen=True, eq=False)
class ImageResult:
    """One topogram's result, with the image unless retention has removed it."""

    result: Result
    image: SourceImage | None

    @property
    def verdict(self) -> Verdict:
        """The verdict of this topogram."""
        return Verdict(self.result.verdict)

    @property
    def size(self) -> Label | None:
        """The polyp size, if a polyp was found and the model reports sizes."""
        return Label(self.result.size) if self.result.size else None

    @property
    def is_incomplete(self) -> bool:
        """Whether the verdict is negative although part of the colon was not seen."""
        return self.verdict is Verdict.NO_POLYP_FOUND and bool(self.result.is_partial)

    @property
    def view(self) -> View:
        """The projection. A removed image counts as oblique, which has no orientation markers."""
        return self.image.topogram.view if self.image else View.OBLIQUE

    @cached_property
    def scores(self) -> dict[Label, float]:
        """The probabilities to report: of any polyp, and of each size if a polyp was found."""
        probabilities = self.result.probabilities
        if self.verdict is Verdict.NOT_ASSESSED or not probabilities:
            return {}
        scores = {Label.POLYP: compute_polyp_score(probabilities)}
        if self.size:
            scores |= {size: float(probabilities[size]) for size in (Label.SMALL, Label.LARGE)}
        return scores

    @property
    def attention(self) -> Attention | None:
        """The attention map, which only a positive topogram has."""
        if self.result.attention and self.verdict is Verdict.POLYP_FOUND:
            return Attention.from_json(self.result.attention)
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class Revision:
    """Identifies one SR and one Secondary Capture among the reports of a study."""

    header: Dataset  # Supplies the patient and study attributes.
    number: int = 1
    earlier_reports: Sequence[Report] = ()
    sr_series_uid: str = field(default_factory=create_uid)
    capture_series_uid: str = field(default_factory=create_uid)
    uid_seed: str = field(default_factory=create_uid)  # Equal seeds give equal instance UIDs.
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    # Set for a de-identified copy, which must not disclose `created_at` or any UTC offset.
    substitute_time: datetime | None = None

    @property
    def instance_number(self) -> int:
        """The Instance Number. It decreases with each revision, as OHIF shows the lowest first."""
        return max(1, _FIRST_INSTANCE_NUMBER + 1 - self.number)

    @cached_property
    def utc_offset(self) -> timezone | None:
        """The UTC offset of every time in the reports, or None for a de-identified copy."""
        return None if self.substitute_time else get_report_utc_offset(self.header)

    @property
    def content_time(self) -> datetime:
        """The value of Content Date and Content Time. It is naive for a de-identified copy."""
        return self.substitute_time or self.created_at.astimezone(self.utc_offset)

    def derive_uid(self, purpose: str) -> str:
        """Return this revision's UID for `purpose`, such as "sr"."""
        return derive_uid(self.uid_seed, purpose)


@dataclass(frozen=True, eq=False)
class ReportInput:
    """Everything that the SR and the Secondary Capture of a result are built from."""

    study: StudyResult
    images: Sequence[ImageResult]  # One for each item of `study.results`.
    manifest: Manifest
    revision: Revision

    @property
    def sources(self) -> list[Dataset]:
        """The headers of the topograms that retention has not removed."""
        return [image_result.image.source for image_result in self.images if image_result.image]
