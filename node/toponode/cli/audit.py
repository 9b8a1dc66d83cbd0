"""The `audit` commands, which export and verify the audit trail."""

from contextlib import suppress
from typing import Literal

from typer import Option, Typer

from toponode.admin.audit_messages import ACTION_CATEGORIES
from toponode.cli.context import open_context
from toponode.cli.options import (
    DEFAULT_CONFIG_PATH,
    ConfigOption,
    JsonFlag,
    OutputFileOption,
    SinceOption,
    UntilOption,
    convert_to_date,
)
from toponode.cli.output import print_json, write_chunks
from toponode.errors import NodeError
from toponode_db.errors import StorageError

app = Typer(help="Export and verify the audit trail.", no_args_is_help=True)


@app.command("export")
def export_audit_trail(
    *,
    since: SinceOption = None,
    until: UntilOption = None,
    patient_id: str | None = Option(
        None, "--patient", metavar="ID", help="Export only the events of this Patient ID."
    ),
    user_name: str | None = Option(
        None, "--user", metavar="NAME", help="Export only the events of this user or sender."
    ),
    action: str | None = Option(
        None,
        "--action",
        metavar="NAME",
        help=(
            f"Export only this action, or one category of actions: {', '.join(ACTION_CATEGORIES)}."
        ),
    ),
    after_event_id: int = Option(
        0, "--after", min=0, metavar="EVENT_ID", help="Export only the events after this one."
    ),
    output_format: Literal["csv", "jsonl"] = Option("csv", "--format", help="The output format."),
    output_path: OutputFileOption = None,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: bool = Option(False, "--json", help="The same as --format jsonl."),
) -> None:
    """Export audit events, oldest first."""
    from toponode.admin import exports
    from toponode.admin.audited_queries import EventFilter

    event_filter = EventFilter(
        patient=patient_id,
        user=user_name,
        action=action,
        since=convert_to_date(since),
        until=convert_to_date(until),
    )
    with open_context(config_path, must_exist=True) as context:
        events = context.queries.export_events(event_filter, after_event_id)
        if as_json or output_format == "jsonl":
            write_chunks(exports.iter_events_jsonl(events), output_path)
        else:
            write_chunks(exports.iter_events_csv(events), output_path)


@app.command("verify")
def verify_audit_trail(
    *,
    earlier_head: str | None = Option(
        None,
        "--head",
        metavar="HASH",
        help="The hash that an earlier run printed. This also detects events removed from the end.",
    ),
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
) -> None:
    """Verify the hash chain, to detect an edited, removed or reordered event."""
    from toponode.admin.health import BROKEN_AUDIT_CHAIN_REMEDY
    from toponode.admin.serializers import serialize_verification
    from toponode_db import audit

    if earlier_head:
        earlier_head = earlier_head.strip().lower()
    with open_context(config_path, must_exist=True) as context:
        verifier = audit.ChainVerifier(context.database, earlier_head)
        verification = verifier.verify_remaining()
        with suppress(StorageError):  # The database can be a read-only copy.
            verifier.store_result(verification)
    if as_json:
        print_json(serialize_verification(verification))
    if verification.problem:
        raise NodeError(f"{verification.problem} {BROKEN_AUDIT_CHAIN_REMEDY}")
    if as_json:
        return
    if verification.head:
        print(f"All {verification.events:,} events are intact. Keep this hash for --head:")
        print(verification.head)
    else:
        print("The audit trail has no events yet.")
