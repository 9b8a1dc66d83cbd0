"""The `status` and `drift` commands, which match the console's overview and model pages."""

from typing import TYPE_CHECKING

from typer import Typer

from toponode.cli.context import open_context
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, JsonFlag
from toponode.cli.output import (
    escape_control_characters,
    format_local_time,
    print_json,
    print_table,
)
from toponode.errors import NodeError

if TYPE_CHECKING:
    from toponode.admin.health import Overview
    from toponode_db.stats.backlog import Backlog
    from toponode_model.manifest import DistributionSummary

app = Typer()

_DISTRIBUTION_HEADINGS = ("IMAGES", "FLAGGED", "NOT ASSESSED", "SCORES, BY TENTHS", "SCANNERS")


@app.command("status")
def show_status(
    *, config_path: ConfigOption = DEFAULT_CONFIG_PATH, as_json: JsonFlag = False
) -> None:
    """Show the node's health, its backlog and the state of each destination.

    The exit status is 1 if the health is "failing".
    """
    from toponode.admin.health import load_overview
    from toponode.admin.serializers import serialize_overview

    with open_context(config_path) as context:
        node_overview = load_overview(context.database, context.settings)
    if as_json:
        print_json(serialize_overview(node_overview))
    else:
        print_table(_build_overview_rows(node_overview))
    if node_overview.health.status == "failing":
        raise NodeError(node_overview.health.problems[0])


@app.command("drift")
def show_drift(
    *, config_path: ConfigOption = DEFAULT_CONFIG_PATH, as_json: JsonFlag = False
) -> None:
    """Compare weekly results with the bundle's reference images and with the shadow bundle."""
    from toponode.admin.drift import load_model_status
    from toponode.admin.serializers import serialize_model_status
    from toponode_model.confidence_intervals import format_proportion

    with open_context(config_path) as context:
        model_status = load_model_status(context.database)
    if as_json:
        print_json(serialize_model_status(model_status))
        return
    if not model_status.loaded:
        raise NodeError("No model has been loaded yet. Run `toponode serve`.")
    rows: list[tuple[object, ...]] = [(model_status.loaded.bundle, *_DISTRIBUTION_HEADINGS)]
    if model_status.manifest:
        reference = model_status.manifest.reference
        rows.append(_build_distribution_row("the bundle's own images", reference))
    for week in model_status.weeks:
        if week.distribution.images:
            rows.append(_build_distribution_row(f"week of {week.monday}", week.distribution))
    print_table(rows)
    print(model_status.drift_summary)
    if shadow := model_status.shadow:
        print(
            escape_control_characters(
                f"The shadow bundle {shadow.bundle} agrees on "
                f"{format_proportion(shadow.agreement)} of the "
                "images that either bundle assessed."
            )
        )


def _build_overview_rows(node_overview: Overview) -> list[tuple[str, str]]:
    node_health = node_overview.health
    rows: list[tuple[str, str]] = [("health", node_health.status)]
    rows += [("", problem) for problem in node_health.problems]
    if model := node_overview.model:
        validation = "validated" if model.validated else "not validated"
        rows.append(("bundle", f"{model.bundle}, {validation}"))
    daily_counts = [activity.received for activity in node_overview.days]
    received = f"{daily_counts[-1]:,} today, {sum(daily_counts):,} in {len(daily_counts)} days"
    rows.append(("received", received))
    for job_state, backlog in node_health.jobs.items():
        rows.append((job_state, _format_backlog(backlog)))
    for destination in node_health.destinations:
        rows.append((destination.name, destination.state))
        for delivery_state, backlog in destination.deliveries.items():
            rows.append((f"  {delivery_state}", _format_backlog(backlog)))
    return rows


def _format_backlog(backlog: Backlog) -> str:
    if backlog.since:
        return f"{backlog.count:,} (the first has waited since {format_local_time(backlog.since)})"
    return f"{backlog.count:,}"


def _build_distribution_row(name: str, distribution: DistributionSummary) -> tuple[object, ...]:
    image_count = distribution.images
    scanners = ", ".join(
        f"{scanner} {count / image_count:.0%}" for scanner, count in distribution.scanners.items()
    )
    return (
        name,
        image_count,
        f"{distribution.flagged / image_count:.0%}",
        f"{distribution.not_assessed / image_count:.0%}",
        " ".join(map(str, distribution.scores)),
        scanners,
    )
