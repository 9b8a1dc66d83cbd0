"""Selects the data for the charts of the Overview and Model pages."""

from collections.abc import Iterable, Sequence
from datetime import date

from toponode.admin.drift import ModelStatus
from toponode.admin.health import DailyActivity
from toponode.console.charts import Bar, Chart, build_count_chart, build_percentage_chart
from toponode_model.manifest import DistributionSummary

_MAX_SCANNER_SERIES = 5
_TURNAROUND_SERIES = ("1 s", "5 s", "30 s", "5 min", "1 hour", "longer")
_VERDICT_SERIES = ("polyp found", "no polyp found", "not assessed")
_SCORE_SERIES = ("0 to 0.2", "to 0.4", "to 0.6", "to 0.8", "to 1")


def build_overview_charts(days: Sequence[DailyActivity]) -> dict[str, Chart]:
    """Return the daily charts of received topograms and of turnaround times, by name."""
    received_bars = [Bar(_format_day(day.day), [day.received]) for day in days]
    turnaround_bars = [Bar(_format_day(day.day), list(day.turnaround.values())) for day in days]
    return {
        "received": build_count_chart(received_bars, ["topograms"]),
        "turnaround": build_count_chart(turnaround_bars, _TURNAROUND_SERIES),
    }


def build_drift_charts(model_status: ModelStatus) -> dict[str, Chart]:
    """Return the weekly charts and the comparison with the validation images, by name."""
    scanner_names = list(model_status.site_distribution.scanners)[:_MAX_SCANNER_SERIES]
    verdict_bars, scanner_bars, score_bars = [], [], []
    for week in model_status.weeks:
        label = _format_day(week.monday)
        verdict_bars.append(Bar(label, _get_verdict_counts(week.distribution)))
        scanner_bars.append(Bar(label, _get_scanner_counts(week.distribution, scanner_names)))
        score_bars.append(Bar(label, _get_score_counts(week.distribution)))
    manifest = model_status.manifest
    comparison_bars = [
        Bar("This site", _get_score_counts(model_status.site_distribution)),
        Bar("Validation images", _get_score_counts(manifest.reference) if manifest else []),
    ]
    return {
        "weekly_verdicts": build_percentage_chart(verdict_bars, _VERDICT_SERIES),
        "weekly_scanners": build_percentage_chart(scanner_bars, [*scanner_names, "others"]),
        "weekly_scores": build_percentage_chart(score_bars, _SCORE_SERIES),
        "score_comparison": build_percentage_chart(comparison_bars, _SCORE_SERIES),
    }


def _format_day(day: date) -> str:
    return f"{day.day} {day:%b}"


def _get_verdict_counts(distribution: DistributionSummary) -> list[int]:
    """Return the numbers of positive, negative and not assessed images."""
    negative_count = distribution.images - distribution.flagged - distribution.not_assessed
    return [distribution.flagged, negative_count, distribution.not_assessed]


def _get_scanner_counts(
    distribution: DistributionSummary, scanner_names: Iterable[str]
) -> list[int]:
    """Return the number of images from each of `scanner_names`, and then from all others."""
    counts = [distribution.scanners.get(name, 0) for name in scanner_names]
    return [*counts, distribution.images - sum(counts)]


def _get_score_counts(distribution: DistributionSummary) -> list[int]:
    """Return the score histogram with five bins of width 0.2, merged from the ten stored bins."""
    return [sum(distribution.scores[start : start + 2]) for start in range(0, 10, 2)]
