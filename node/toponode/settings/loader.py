"""Loads the settings file."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from toponode.errors import SettingsError
from toponode.settings.error_messages import format_validation_error
from toponode.settings.field_types import BASE_DIRECTORY_CONTEXT_KEY
from toponode.settings.schema import Settings

# `toponode init` copies this file.
TEMPLATE_PATH = Path(__file__).with_name("toponode.example.toml")


def load_settings(path: Path) -> Settings:
    """Read and validate the settings file, resolving relative paths against its directory.

    Raise `SettingsError` with one line for each invalid key.
    """
    document = _read_toml(path)
    context = {BASE_DIRECTORY_CONTEXT_KEY: path.absolute().parent}
    try:
        return Settings.model_validate(document, context=context)
    except ValidationError as error:
        lines = "".join(f"\n  {format_validation_error(details)}" for details in error.errors())
        # The cause is dropped because pydantic's own message quotes secret values.
        raise SettingsError(f"{path} has errors:{lines}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        # "utf-8-sig" skips the byte order mark that some Windows editors write.
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise SettingsError(
            f"The settings file {path} does not exist. Create it with `toponode init`, or specify "
            "another file with --config."
        ) from None
    except OSError as error:
        raise SettingsError(
            f"The settings file {path} cannot be read: {error.strerror}. Check its path and "
            "permissions."
        ) from None
    except UnicodeDecodeError:
        raise SettingsError(f"The settings file {path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"The settings file {path} is not valid TOML: {error}. Strings need straight quotes, "
            "true and false are lower case, and each sender or destination starts with a heading "
            "in [[double brackets]]."
        ) from None
