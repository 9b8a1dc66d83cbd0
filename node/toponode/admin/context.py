"""The objects with which a command or a console request acts on behalf of one user."""

from dataclasses import dataclass

from toponode.admin.audited_queries import AuditedQueries
from toponode.admin.job_actions import JobActions
from toponode.settings.schema import Settings
from toponode_db.database import Database


@dataclass(frozen=True)
class AdminContext:
    """An open database, its settings, and the user to whom accesses and changes are attributed."""

    database: Database
    settings: Settings
    actor: str  # The user's name in the audit trail, such as "cli:alice".
    queries: AuditedQueries

    @property
    def actions(self) -> JobActions:
        """The actions on jobs, attributed to `actor`."""
        return JobActions(self.database, self.settings, self.actor)
