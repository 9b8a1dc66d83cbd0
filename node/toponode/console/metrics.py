"""Collects the node's Prometheus metrics from the database."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from toponode.admin.health import Health, get_health
from toponode.settings.schema import Settings
from toponode.system.health_conditions import Condition
from toponode_db.database import Database
from toponode_db.stats import daily_counters
from toponode_db.stats.backlog import Backlog
from toponode_db.stats.loaded_models import get_loaded_model


@dataclass
class NodeCollector(Collector):
    """Reads every metric when it is scraped. No metric contains patient data."""

    database: Database
    settings: Settings

    def collect(self) -> Iterator[Metric]:
        """Yield the health metrics, and all the others if the database is readable."""
        node_health = get_health(self.database, self.settings)
        yield from _iter_health_metrics(node_health)
        is_database_readable = bool(node_health.jobs)
        if not is_database_readable:
            return
        if node_health.free_bytes is not None:
            yield GaugeMetricFamily(
                "toponode_disk_free_bytes",
                "Free space on the file system of the data directory",
                node_health.free_bytes,
            )
        job_backlogs = {(state,): backlog for state, backlog in node_health.jobs.items()}
        yield from _iter_backlog_metrics("jobs", ["state"], job_backlogs)
        yield from _iter_destination_metrics(node_health)
        yield _build_counter(
            "toponode_topograms",
            "Topograms received",
            "sender",
            daily_counters.load_counters(self.database, daily_counters.RECEIVED),
        )
        yield from _iter_model_metrics(self.database)
        yield _build_turnaround_histogram(self.database)


def _iter_health_metrics(node_health: Health) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "toponode_healthy",
        "0 while the node's status is failing, and otherwise 1",
        node_health.status != "failing",
    )
    condition_gauge = GaugeMetricFamily(
        "toponode_condition", "1 while the health condition is active", labels=["condition"]
    )
    for condition in Condition:
        condition_gauge.add_metric([condition], condition in node_health.conditions)
    yield condition_gauge


def _iter_destination_metrics(node_health: Health) -> Iterator[Metric]:
    delivery_backlogs = {
        (destination.name, state): backlog
        for destination in node_health.destinations
        for state, backlog in destination.deliveries.items()
    }
    yield from _iter_backlog_metrics("deliveries", ["destination", "state"], delivery_backlogs)
    up_gauge = GaugeMetricFamily(
        "toponode_destination_up",
        "1 if the destination was reachable at the last attempt and is not stuck",
        labels=["destination"],
    )
    for destination in node_health.destinations:
        if destination.reachable is not None:
            up_gauge.add_metric([destination.name], destination.state == "up")
    yield up_gauge


def _iter_backlog_metrics[LabelValues: tuple[str, ...]](
    item_name: str, label_names: list[str], backlogs: Mapping[LabelValues, Backlog]
) -> Iterator[Metric]:
    """Yield the sizes and the ages of `backlogs`, whose keys are the values of `label_names`."""
    count_gauge = GaugeMetricFamily(
        f"toponode_{item_name}",
        f"Number of waiting {item_name}, counted up to 100,000",
        labels=label_names,
    )
    age_gauge = GaugeMetricFamily(
        f"toponode_{item_name}_wait_seconds",
        f"Waiting time of the first of the {item_name} in the queue",
        labels=label_names,
    )
    now = datetime.now(UTC)
    for label_values, backlog in backlogs.items():
        age_seconds = (now - backlog.since).total_seconds() if backlog.since else 0
        count_gauge.add_metric(label_values, backlog.count)
        age_gauge.add_metric(label_values, age_seconds)
    yield count_gauge
    yield age_gauge


def _iter_model_metrics(database: Database) -> Iterator[Metric]:
    model = get_loaded_model(database)
    if not model:
        return
    validated_gauge = GaugeMetricFamily(
        "toponode_bundle_validated", "1 if the bundle in service is validated", labels=["bundle"]
    )
    validated_gauge.add_metric([model.bundle], model.validated)
    yield validated_gauge
    yield _build_counter(
        "toponode_results",
        "Results of the bundle in service",
        "verdict",
        daily_counters.load_counters(database, daily_counters.VERDICT, [model.checksum]),
    )


def _build_counter(
    name: str, description: str, label_name: str, rows: Iterable[daily_counters.DailyCounter]
) -> Metric:
    counter = CounterMetricFamily(name, description, labels=[label_name])
    for row in rows:
        counter.add_metric([row.label], row.count)
    return counter


def _build_turnaround_histogram(database: Database) -> Metric:
    rows = daily_counters.load_counters(database, daily_counters.TURNAROUND)
    counts_by_bound = {row.label: row.count for row in rows}
    upper_bounds = daily_counters.TURNAROUND_BOUNDS
    cumulative_counts = accumulate(counts_by_bound.get(str(bound), 0) for bound in upper_bounds)
    return HistogramMetricFamily(
        "toponode_turnaround_seconds",
        "Time from the receipt of a topogram until a report was sent",
        buckets=list(zip(map(floatToGoString, upper_bounds), cumulative_counts, strict=True)),
        sum_value=sum(row.total for row in rows),
    )
