"""Selects the studies, series and images to retrieve, from a source's query matches."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta

from pydicom import Dataset
from pydicom.uid import CTImageStorage

from toponode.backfill.matches import (
    FindResult,
    RemoteStudy,
    get_count,
    get_uid,
    map_matches_by_uid,
)
from toponode.backfill.responses import RequestError
from toponode.intake.hold_policy import get_hold_reason, is_ambiguous_localizer
from toponode.settings.schema import Sender
from toponode_model.dicom import (
    MAX_TOPOGRAMS_PER_SERIES,
    get_image_type_values,
    get_text,
    get_text_values,
    is_localizer,
)

_MAX_LIVE_AGE = timedelta(hours=6)


@dataclass(frozen=True, kw_only=True)
class SeriesSelection:
    """The images to retrieve from one series."""

    instance_count: int  # The size of the whole series.
    expected_count: int  # The number of images that must arrive.
    image_uids: tuple[str, ...] | None = None  # None retrieves the series with one request.
    localizer_uids: frozenset[str] = frozenset()  # The images that the source lists as LOCALIZER.


def may_contain_ct(study: RemoteStudy) -> bool:
    """Return True unless the study's modalities are known and exclude CT."""
    return not study.modalities or "CT" in study.modalities


def is_eligible_series(
    study: RemoteStudy,
    series_match: Dataset,
    sender: Sender,
    colonography_patterns: Sequence[re.Pattern[str]],
) -> bool:
    """Return True if the series may be CT, and intake would queue a topogram from it.

    Intake's hold policy is applied to the combined attributes of `series_match` and `study.match`.
    """
    if get_text(series_match, "Modality").upper() not in ("", "CT"):
        return False
    header = Dataset()
    for match in (series_match, study.match):
        for tag in list(match.keys()):
            # Access decodes the element in its match's character set, and can raise any exception.
            with contextlib.suppress(Exception):
                element = match[tag]
                if not element.is_empty:
                    header.add(element)
    return get_hold_reason(header, sender, colonography_patterns) is None


def select_images(
    study_uid: str, series_uid: str, reported_count: int | None, listing: FindResult
) -> SeriesSelection | None:
    """Return the images of a series that may be topograms, or None if there are none.

    `reported_count` is the source's Number of Series Related Instances, and `listing` is the result
    of the IMAGE-level query. Without a count, images are retrieved one by one, so that a silently
    truncated listing cannot lead to the retrieval of a long series. Raise RequestError if there is
    neither a count nor a complete listing.
    """
    images = map_matches_by_uid(
        listing.matches, "SOPInstanceUID", StudyInstanceUID=study_uid, SeriesInstanceUID=series_uid
    )
    is_empty = reported_count == 0 and not listing.matches and not listing.is_truncated
    if is_empty or len(images) > MAX_TOPOGRAMS_PER_SERIES:
        return None
    candidate_uids, localizer_uids = _find_localizer_candidates(images)
    if reported_count and (listing.is_truncated or len(images) < reported_count):
        # The listing is incomplete, but the count shows that the whole series is short.
        return SeriesSelection(
            instance_count=reported_count,
            expected_count=len(images) or 1,
            localizer_uids=localizer_uids,
        )
    if listing.is_truncated or not images:
        raise RequestError(
            "A series was skipped, because the PACS neither counts nor fully lists its images. "
            "Allow IMAGE-level queries on the PACS, or forward the study to the node."
        )
    if not candidate_uids:
        return None
    is_whole_series = reported_count and len(candidate_uids) == len(images)
    return SeriesSelection(
        instance_count=len(images),
        expected_count=len(candidate_uids),
        image_uids=None if is_whole_series else candidate_uids,
        localizer_uids=localizer_uids,
    )


def is_live(study: RemoteStudy, now: datetime) -> bool:
    """Return True if `study` is at most six hours old, so that its reports are still useful.

    `now` is a naive local time, as Study Time is. A missing Study Time is treated as midnight.
    """
    if study.study_date is None:
        return False
    study_time = datetime.combine(study.study_date, time()) + timedelta(
        seconds=study.second_of_day or 0
    )
    if study_time > now:
        return True
    # The naive difference is wrong across a daylight saving change. It is checked first because
    # astimezone() fails for an implausible year.
    if now - study_time >= 2 * _MAX_LIVE_AGE:
        return False
    return now.astimezone() - study_time.astimezone() <= _MAX_LIVE_AGE


def _find_localizer_candidates(
    images: dict[str, Dataset],
) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the UIDs of the images that may be localizers, and of those that certainly are."""
    candidate_uids = tuple(uid for uid, match in images.items() if _may_be_localizer(match))
    localizer_uids = [
        uid for uid in candidate_uids if "LOCALIZER" in get_image_type_values(images[uid])
    ]
    return candidate_uids, frozenset(localizer_uids)


def _may_be_localizer(image_match: Dataset) -> bool:
    """Return True if intake may accept the image. A missing attribute gets a localizer's value."""
    if (get_count(image_match, "NumberOfFrames") or 1) > 1:
        return False
    image_type = get_text_values(image_match, "ImageType")
    header = Dataset()
    header.SOPClassUID = get_uid(image_match, "SOPClassUID") or CTImageStorage
    header.ImageType = image_type if any(image_type) else ["", "", "LOCALIZER"]
    return is_localizer(header) or is_ambiguous_localizer(header)
