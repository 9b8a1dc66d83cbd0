"""Reads the matches that a source returns for a query, without trusting their values."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date

from pydicom import Dataset

from toponode.study_attributes import get_truncated_text
from toponode_model.dicom import get_numbers, get_text, get_text_values
from toponode_model.utils.dates import parse_dicom_date, parse_seconds_since_midnight

_SINGLE_UID_PATTERN = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{0,127}")


@dataclass(frozen=True, kw_only=True)
class FindResult:
    """The matches of one C-FIND request."""

    matches: list[Dataset]
    is_truncated: bool  # There are more matches, or the final status says that there may be.


@dataclass(frozen=True, kw_only=True)
class RemoteStudy:
    """A study on a source. A value that the source did not return is None or empty."""

    uid: str
    study_date: date | None
    second_of_day: int | None  # Study Time, in seconds since midnight.
    accession_number: str
    modalities: tuple[str, ...]
    series_count: int | None
    instance_count: int | None
    match: Dataset = field(compare=False, repr=False)

    @classmethod
    def from_match(cls, match: Dataset) -> RemoteStudy:
        """Return the study that a STUDY-level match describes."""
        modalities = " ".join(get_text_values(match, "ModalitiesInStudy")).upper()
        return cls(
            uid=get_uid(match, "StudyInstanceUID"),
            study_date=parse_dicom_date(get_text(match, "StudyDate")),
            second_of_day=parse_seconds_since_midnight(get_text(match, "StudyTime")),
            accession_number=get_truncated_text(match, "AccessionNumber"),
            modalities=tuple(re.findall(r"\w+", modalities)),
            series_count=get_count(match, "NumberOfStudyRelatedSeries"),
            instance_count=get_count(match, "NumberOfStudyRelatedInstances"),
            match=match,
        )

    @property
    def chronological_key(self) -> tuple[date, int]:
        """A sort key that puts older studies, and those without a date, first."""
        return self.study_date or date.min, self.second_of_day or 0


def get_uid(match: Dataset, keyword: str) -> str:
    """Return the UID in `keyword`, or "" unless it identifies exactly one entity.

    In a C-MOVE or C-GET identifier, an empty value, a wildcard or a list of UIDs would match many
    entities.
    """
    uid = get_text(match, keyword)
    return uid if _SINGLE_UID_PATTERN.fullmatch(uid) else ""


def get_count(match: Dataset, keyword: str) -> int | None:
    """Return the count in `keyword`, or None unless it is one non-negative number."""
    values = get_numbers(match, keyword)
    return int(values[0]) if len(values) == 1 and values[0] >= 0 else None


def map_matches_by_uid(
    matches: Iterable[Dataset], keyword: str, **parent_uids: str
) -> dict[str, Dataset]:
    """Return `matches` by the UID in `keyword`, omitting matches without a usable UID.

    A match is also omitted if it contradicts `parent_uids`, such as `StudyInstanceUID="1.2"`. Some
    sources do not return the parent UIDs, so a match may lack them.
    """
    return {
        uid: match
        for match in matches
        if (uid := get_uid(match, keyword))
        and all(get_text(match, key) in (parent_uid, "") for key, parent_uid in parent_uids.items())
    }
