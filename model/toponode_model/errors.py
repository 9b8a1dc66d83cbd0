"""Errors that a user can act on. Each message names the cause and the remedy."""


class ModelError(Exception):
    """The base class of this package's errors."""


class ImageError(ModelError):
    """A file cannot be read as a topogram."""


class BundleError(ModelError):
    """A bundle is missing or damaged, or cannot run on this machine."""


class DatasetError(ModelError):
    """A data set is missing, malformed, or unsuitable for the requested operation."""
