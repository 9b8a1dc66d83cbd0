"""The exceptions of the node package. Each message names the cause and the remedy."""

from toponode_db.errors import QueueError
from toponode_model.errors import ModelError


class NodeError(Exception):
    """The base class of this package's exceptions."""


class SettingsError(NodeError):
    """The settings file, or a file or an environment variable that it names, cannot be used."""


# The exceptions whose messages are written for users, and can be shown without a traceback.
USER_FACING_ERRORS = (NodeError, ModelError, QueueError)
