"""The commands that copy the whole database: `backup`, `restore` and `move`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from toponode.cli.context import open_context
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption
from toponode.errors import NodeError
from toponode_model.utils.text import format_count

app = Typer()


@app.command("backup")
def create_backup(
    backup_path: Annotated[
        Path, Argument(metavar="FILE", help="The file to create. It will contain patient data.")
    ],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Copy the whole database to one file. The node can keep running."""
    from toponode_db import audit
    from toponode_db.maintenance.backup import write_backup

    with open_context(config_path, must_exist=True) as context:
        write_backup(context.database, backup_path)
        audit.record_standalone_event(
            context.database, context.actor, "backup", file=backup_path.name
        )
    print(f"Wrote {backup_path}.")


@app.command("restore")
def restore_database(
    backup_path: Annotated[Path, Argument(metavar="FILE", help="The backup to restore.")],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Restore a backup into an empty data directory or an empty PostgreSQL database."""
    from toponode.settings.loader import load_settings
    from toponode.system.database import get_database_url
    from toponode_db import audit
    from toponode_db.maintenance.restore import restore_backup

    settings = load_settings(config_path)
    withheld_job_count = restore_backup(backup_path, settings.data_dir, get_database_url(settings))
    with open_context(config_path) as context:
        audit.record_standalone_event(
            context.database, context.actor, "restore", file=backup_path.name
        )
    print(f"Restored {context.database.backend.name}.")
    print("Repeat every change that was made after the backup, including erasures and opt-outs.")
    if withheld_job_count:
        print(
            f"The reports on {format_count(withheld_job_count, 'job')} now wait for your approval. "
            "Repeat any later retractions,\n"
            "then run: toponode queue retry --withheld --reason restored --deliver"
        )


@app.command("move")
def move_database(config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """Move the SQLite database in `data_dir` to the empty PostgreSQL database at `database_url`."""
    from toponode.settings.loader import load_settings
    from toponode.system.database import get_database_url
    from toponode_db import audit
    from toponode_db.maintenance.migrate import MOVED_FILE_NAME
    from toponode_db.maintenance.restore import move_to_postgres

    settings = load_settings(config_path)
    database_url = get_database_url(settings)
    if not database_url:
        raise NodeError(
            f"No PostgreSQL database is configured to move to. Set database_url in {config_path}."
        )
    row_counts = move_to_postgres(settings.data_dir, database_url)
    with open_context(config_path) as context:
        audit.record_standalone_event(context.database, context.actor, "moved", rows=row_counts)
    print(
        f"Moved {format_count(row_counts['jobs'], 'job')} and "
        f"{format_count(row_counts['audit_events'], 'audit event')} to "
        f"{context.database.backend.name}.\n"
        f"The SQLite file is now {settings.data_dir / MOVED_FILE_NAME}. "
        "It contains patient data, so delete it once you have checked the move."
    )
