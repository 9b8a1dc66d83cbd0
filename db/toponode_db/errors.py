"""The exceptions of the database package. Each message names the cause and the remedy."""


class QueueError(Exception):
    """The base class of this package's exceptions."""


class StorageError(QueueError):
    """The database cannot currently be opened, read or written."""


class NoDatabaseError(StorageError):
    """No database has been created at the configured location."""


class CorruptDatabaseError(StorageError):
    """The database's files are corrupt."""


class CorruptBlobError(QueueError):
    """One stored image or report is corrupt. The rest of the database remains usable."""


class QueueFullError(StorageError):
    """The number of queued jobs has reached its limit, so no image can be accepted."""


class StateError(QueueError):
    """The state of a job or a user does not allow the requested operation."""


class NoSuchJobError(StateError):
    """No job has the requested ID."""


class NoSuchPatientError(StateError):
    """No study has the requested Patient ID."""


class StudyChangedError(QueueError):
    """A study changed while its reports were being built, and is due for reporting again."""


class LeaseLostError(QueueError):
    """A worker's lease on a job was revoked, so that worker must not finish the job."""
