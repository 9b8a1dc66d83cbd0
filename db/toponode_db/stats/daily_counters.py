"""Daily counters, so that plots and metrics never have to scan the jobs.

Each counter is incremented in the transaction whose event it counts. A counter is identified by a
metric, a bundle key, a day and a label.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import NamedTuple

from sqlalchemy import Date, bindparam, func, select, text

from toponode_db import schema
from toponode_db.database import Database, Transaction
from toponode_db.records import Result
from toponode_db.stats.label_pair import LabelPair

# The metrics. Their values are stored, so they must not change.
RECEIVED = "received"  # Labeled by the sender's AE title.
TURNAROUND = "turnaround"  # Labeled by a histogram bucket's upper bound. Sums the seconds.
VERDICT = "verdict"  # For each bundle, labeled by the verdict.
SCANNER = "scanner"  # For each bundle, labeled by the scanner.
SCORE = "score"  # For each bundle, labeled by the decile's lower bound in percent. Sums the scores.
SHADOW = "shadow"  # For each pair of bundles, labeled by the `LabelPair` of their verdicts.

TURNAROUND_BOUNDS = (1, 5, 30, 300, 3600, float("inf"))  # The buckets' upper bounds in seconds.

_RETRACTED_METRIC_SUFFIX = " taken back"  # Marks the counts of retracted and superseded results.
_NO_POLYP_LABEL = "none"  # The model's class name. This package cannot import the model package.

# Both backends accept this upsert, whereas SQLAlchemy has a separate construct for each.
_INCREMENT_COUNTER = text(
    "INSERT INTO tallies (metric, bundle, day, label, count, total) "
    "VALUES (:metric, :bundle, :day, :label, 1, :total) ON CONFLICT (metric, bundle, day, label) "
    "DO UPDATE SET count = tallies.count + 1, total = tallies.total + excluded.total"
).bindparams(bindparam("day", type_=Date))


@dataclass(frozen=True, kw_only=True)
class DailyCounter:
    """The value of one counter, on one day or over all days."""

    day: date | None  # In the node's time zone. None for the sum over all days.
    label: str
    count: int
    total: float  # The sum of the observed values, for the metrics that have one.


class _Increment(NamedTuple):
    metric: str
    label: str
    bundle_key: str = ""  # The concatenated checksums of the bundles that the metric is for.
    value: float = 0


def increment_counter(transaction: Transaction, metric: str, label: str) -> None:
    """Increment today's counter for a `metric` that does not depend on a bundle."""
    _apply_increment(transaction, _Increment(metric, label), transaction.now)


def add_turnaround(transaction: Transaction, seconds: float) -> None:
    """Add the time from receiving an image to delivering its report to today's histogram."""
    upper_bound = next(bound for bound in TURNAROUND_BOUNDS if seconds <= bound)
    increment = _Increment(TURNAROUND, str(upper_bound), value=seconds)
    _apply_increment(transaction, increment, transaction.now)


def add_result(
    transaction: Transaction, scanner: str, result: Result, shadow: Result | None
) -> None:
    """Count an image's verdict, scanner and score, and the shadow bundle's verdict."""
    for increment in _iter_result_increments(scanner, result, shadow):
        _apply_increment(transaction, increment, transaction.now)


def subtract_result(
    transaction: Transaction,
    scanner: str,
    result: Result,
    shadow: Result | None,
    created_at: datetime,
) -> None:
    """Cancel the counts of a retracted or superseded result, on the day of `created_at`.

    The cancellation has separate counters, because a Prometheus counter must never decrease.
    """
    for increment in _iter_result_increments(scanner, result, shadow):
        metric = increment.metric + _RETRACTED_METRIC_SUFFIX
        _apply_increment(transaction, increment._replace(metric=metric), created_at)


def load_counters(
    database: Database, metric: str, bundle_checksums: Sequence[str] = (), since: date | None = None
) -> list[DailyCounter]:
    """Return each label's counter for each day from `since`, or its overall sum if that is None."""
    columns = schema.tallies.c
    group_columns = [columns.day, columns.label] if since else [columns.label]
    query = (
        select(
            *group_columns,
            func.sum(columns["count"]).label("count_sum"),
            func.sum(columns.total).label("total_sum"),
        )
        .where(
            columns.metric == metric,
            columns.bundle == "".join(bundle_checksums),
            columns.day >= (since or date.min),
        )
        .group_by(*group_columns)
    )
    with database.read() as connection:
        return [
            DailyCounter(
                day=row["day"] if since else None,
                label=row["label"],
                count=int(row["count_sum"]),  # PostgreSQL returns a Decimal.
                total=row["total_sum"],
            )
            for row in connection.execute(query).mappings()
        ]


def load_net_counters(
    database: Database, metric: str, bundle_checksums: Sequence[str], since: date | None = None
) -> list[DailyCounter]:
    """Return the counters of `metric`, with retracted and superseded results subtracted.

    Only `count` is adjusted, not `total`. Counters whose net count is not positive are omitted.
    """
    retracted_counts = {
        (counter.day, counter.label): counter.count
        for counter in load_counters(
            database, metric + _RETRACTED_METRIC_SUFFIX, bundle_checksums, since
        )
    }
    net_counters = []
    for counter in load_counters(database, metric, bundle_checksums, since):
        net_count = counter.count - retracted_counts.get((counter.day, counter.label), 0)
        if net_count > 0:
            net_counters.append(replace(counter, count=net_count))
    return net_counters


def _iter_result_increments(
    scanner: str, result: Result, shadow: Result | None
) -> Iterator[_Increment]:
    checksum = result.bundle_checksum
    yield _Increment(VERDICT, result.verdict, checksum)
    yield _Increment(SCANNER, scanner, checksum)
    if result.probabilities and not result.reason:
        score = 1 - result.probabilities[_NO_POLYP_LABEL]
        decile_percent = min(int(100 * score), 99) // 10 * 10
        yield _Increment(SCORE, str(decile_percent), checksum, score)
    if shadow:
        verdicts = LabelPair(result.verdict, shadow.verdict)
        yield _Increment(SHADOW, verdicts.encode(), checksum + shadow.bundle_checksum)


def _apply_increment(transaction: Transaction, increment: _Increment, at: datetime) -> None:
    parameters = {
        "metric": increment.metric,
        "bundle": increment.bundle_key,
        "day": at.astimezone().date(),
        "label": increment.label,
        "total": increment.value,
    }
    transaction.connection.execute(_INCREMENT_COUNTER, parameters)
