"""Opens the node's database for a command, on behalf of the operating system user who runs it."""

import getpass
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from toponode_db.errors import NoDatabaseError, StorageError

if TYPE_CHECKING:
    from toponode.admin.context import AdminContext


@contextmanager
def open_context(config_path: Path, *, must_exist: bool = False) -> Iterator[AdminContext]:
    """Load the settings in `config_path`, and open their database until the block ends.

    A missing database is created, unless `must_exist` is set. Set it for commands such as
    `backup`, whose success on a new, empty database would be misleading.
    """
    from toponode.admin.audited_queries import AuditedQueries
    from toponode.admin.context import AdminContext
    from toponode.settings.loader import load_settings
    from toponode.system.database import open_database
    from toponode_db import audit

    settings = load_settings(config_path)
    actor = f"cli:{getpass.getuser()}"
    has_audit_failed = False

    def record_access(
        action: str, resource: str, job_ids: Collection[int], **detail: object
    ) -> None:
        """Record an access, or warn once and continue if the database cannot be written.

        The operating system user can read the database's files anyway, and needs the commands to
        diagnose a storage failure.
        """
        nonlocal has_audit_failed
        if has_audit_failed:
            return
        try:
            audit.record_access(database, actor, action, resource, job_ids, **detail)
        except StorageError as error:
            has_audit_failed = True
            print(f"Warning: this access is not in the audit trail. {error}", file=sys.stderr)

    try:
        database = open_database(settings, create=not must_exist)
    except NoDatabaseError as error:
        raise NoDatabaseError(f"{error} The settings file is {config_path}.") from None
    with database:
        yield AdminContext(database, settings, actor, AuditedQueries(database, record_access))
