"""Reports a missing optional dependency with the command that installs it."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from toponode_model.errors import ModelError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert a failed import in the block into a `ModelError` that says how to install `extra`.

    `feature` is the subject of the message, such as "Training".
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModelError(
            f"{feature} needs {error.name}, which is not installed. {format_install_hint(extra)}"
        ) from error


def format_install_hint(extra: str) -> str:
    """Return a sentence with the pip command that installs `extra`.

    The command names the source from which Toponode was installed. The bare package name would
    find nothing on PyPI, or an unrelated package.
    """
    direct_url = _read_direct_url()
    url = urlsplit(direct_url.get("url", ""))
    if vcs_info := direct_url.get("vcs_info"):
        # Older releases of pip reject a VCS URL that has no host.
        repository = direct_url["url"].replace("file:///", "file://localhost/", 1)
        arguments = [f"toponode[{extra}] @ {vcs_info['vcs']}+{repository}@{vcs_info['commit_id']}"]
    elif url.scheme in ("http", "https"):
        arguments = [f"toponode[{extra}] @ {direct_url['url']}"]
    elif url.scheme == "file" and (path := Path(unquote(url.path))).exists():
        options = ["--editable"] if direct_url.get("dir_info", {}).get("editable") else []
        arguments = [*options, f"{path}[{extra}]"]
    else:
        return f'In Toponode\'s source directory, run: pip install ".[{extra}]"'
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', *arguments])}"


def _read_direct_url() -> dict[str, Any]:
    """Return the installer's record of Toponode's source (PEP 610), or {} if there is none."""
    try:
        content = metadata.distribution("toponode").read_text("direct_url.json")
        return dict(json.loads(content or "{}"))
    except metadata.PackageNotFoundError, ValueError:
        return {}
