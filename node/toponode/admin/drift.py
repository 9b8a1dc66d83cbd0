"""Monitors the active bundle's drift, and its agreement with the shadow bundle.

Drift is measured against the reference images, which are the bundle's validation samples. A shadow
bundle classifies the same images as the active (primary) bundle, but its results are never sent.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

from toponode_db.database import Database
from toponode_db.records import LoadedModel
from toponode_db.stats import daily_counters
from toponode_db.stats.daily_counters import DailyCounter
from toponode_db.stats.label_pair import LabelPair, encode_disagreement
from toponode_db.stats.loaded_models import get_loaded_model
from toponode_model.confidence_intervals import compute_wilson_interval
from toponode_model.enums import Verdict
from toponode_model.errors import BundleError
from toponode_model.manifest import DistributionSummary, Manifest
from toponode_model.records import Estimate

_WEEK_COUNT = 12
_MIN_IMAGE_COUNT = 20  # With fewer images, drift is not estimated.
_NEW_SCANNER_FRACTION_THRESHOLD = 0.1


@dataclass(frozen=True)
class WeeklyDistribution:
    """The distribution of the results in the week that starts on `monday`."""

    monday: date
    distribution: DistributionSummary


@dataclass(frozen=True, kw_only=True)
class ShadowAgreement:
    """The agreement between the shadow bundle, named `bundle`, and the primary bundle."""

    bundle: str
    agreement: Estimate | None  # Among the images that at least one of the two bundles assessed.
    verdicts: dict[str, dict[str, int]]  # Image counts by primary verdict, then by shadow verdict.


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """The active bundle, and the distribution of its recent results at this site."""

    loaded: LoadedModel | None
    manifest: Manifest | None  # None if the bundle's directory is missing or has been replaced.
    site_distribution: DistributionSummary  # The distribution over all of `weeks`.
    weeks: list[WeeklyDistribution]
    shadow: ShadowAgreement | None
    drift_summary: str  # Says whether the site's images resemble the bundle's reference images.


def load_model_status(database: Database) -> ModelStatus:
    """Return the active bundle's status, with its results in each of the last 12 weeks."""
    model = get_loaded_model(database)
    checksum = model.checksum if model else ""
    today = date.today()
    first_monday = today - timedelta(days=today.weekday(), weeks=_WEEK_COUNT - 1)
    counters = {
        metric: daily_counters.load_net_counters(database, metric, [checksum], since=first_monday)
        for metric in (daily_counters.VERDICT, daily_counters.SCORE, daily_counters.SCANNER)
    }
    weeks = []
    for week_index in range(_WEEK_COUNT):
        monday = first_monday + timedelta(weeks=week_index)
        distribution = _build_distribution(counters, monday, monday + timedelta(weeks=1))
        weeks.append(WeeklyDistribution(monday, distribution))
    site_distribution = _build_distribution(counters, date.min, date.max)
    manifest = _load_manifest(model) if model else None
    return ModelStatus(
        loaded=model,
        manifest=manifest,
        site_distribution=site_distribution,
        weeks=weeks,
        shadow=_load_shadow_agreement(database, checksum),
        drift_summary=format_drift_summary(site_distribution, manifest.reference)
        if manifest
        else "",
    )


def format_drift_summary(
    site_distribution: DistributionSummary, reference: DistributionSummary
) -> str:
    """Return a sentence that says whether the site's images have drifted from `reference`."""
    image_count = site_distribution.images
    if image_count < _MIN_IMAGE_COUNT:
        return (
            f"It is too early to detect drift: the bundle has classified {image_count} of the "
            f"{_MIN_IMAGE_COUNT} images that are needed."
        )
    differences = []
    site_rate = compute_wilson_interval(site_distribution.not_assessed, image_count)
    reference_rate = compute_wilson_interval(reference.not_assessed, reference.images)
    if site_rate and reference_rate and site_rate.low > reference_rate.high:
        differences.append(
            f"{site_rate.value:.0%} were not assessed, compared with {reference_rate.value:.0%} "
            "of the bundle's reference images"
        )
    new_scanner_image_count = sum(
        count
        for scanner, count in site_distribution.scanners.items()
        if scanner not in reference.scanners
    )
    if new_scanner_image_count >= _NEW_SCANNER_FRACTION_THRESHOLD * image_count:
        differences.append(
            f"{new_scanner_image_count / image_count:.0%} are from scanners that the bundle was "
            "not trained on"
        )
    if differences:
        return f"This site's images are unlike the training images: {' and '.join(differences)}."
    return "This site's images are like the training images in their appearance and their scanners."


def build_disagreement_filter(database: Database, encoded_verdicts: str) -> str:
    """Return the job filter value that selects one pair of primary and shadow verdicts.

    `encoded_verdicts` is an encoded `LabelPair` of the primary and the shadow verdict.
    """
    primary_model = get_loaded_model(database, "primary")
    shadow_model = get_loaded_model(database, "shadow")
    return encode_disagreement(
        primary_model.checksum if primary_model else "",
        shadow_model.checksum if shadow_model else "",
        LabelPair.decode(encoded_verdicts),
    )


def _load_manifest(model: LoadedModel) -> Manifest | None:
    """Return `model`'s manifest, or None if its directory no longer holds that bundle."""
    from toponode_model.bundle import open_bundle

    try:
        manifest = open_bundle(Path(model.directory)).manifest
    except BundleError:
        return None
    return manifest if manifest.checksum == model.checksum else None


def _build_distribution(
    counters: Mapping[str, Sequence[DailyCounter]], start: date, end: date
) -> DistributionSummary:
    """Summarize the daily `counters` of each metric from `start` up to, but excluding, `end`."""
    verdict_counts = _sum_by_label(counters[daily_counters.VERDICT], start, end)
    score_counts = _sum_by_label(counters[daily_counters.SCORE], start, end)
    scanner_counts = _sum_by_label(counters[daily_counters.SCANNER], start, end)
    return DistributionSummary(
        images=verdict_counts.total(),
        flagged=verdict_counts[Verdict.POLYP_FOUND],
        not_assessed=verdict_counts[Verdict.NOT_ASSESSED],
        scores=[score_counts[str(percent)] for percent in range(0, 100, 10)],
        scanners=dict(scanner_counts.most_common()),
    )


def _sum_by_label(counters: Iterable[DailyCounter], start: date, end: date) -> Counter[str]:
    totals = Counter[str]()
    for counter in counters:
        if counter.day and start <= counter.day < end:
            totals[counter.label] += counter.count
    return totals


def _load_shadow_agreement(database: Database, primary_checksum: str) -> ShadowAgreement | None:
    shadow_model = get_loaded_model(database, "shadow")
    if not shadow_model:
        return None
    checksums = [primary_checksum, shadow_model.checksum]
    pair_counts = {
        LabelPair.decode(counter.label): counter.count
        for counter in daily_counters.load_net_counters(database, daily_counters.SHADOW, checksums)
    }
    confusion_matrix = {
        primary.value: {
            shadow.value: pair_counts.get(LabelPair(primary, shadow), 0) for shadow in Verdict
        }
        for primary in Verdict
    }
    both_unassessed_count = confusion_matrix[Verdict.NOT_ASSESSED][Verdict.NOT_ASSESSED]
    agreement_count = sum(confusion_matrix[verdict][verdict] for verdict in Verdict)
    return ShadowAgreement(
        bundle=shadow_model.bundle,
        agreement=compute_wilson_interval(
            agreement_count - both_unassessed_count,
            sum(pair_counts.values()) - both_unassessed_count,
        ),
        verdicts=confusion_matrix,
    )
