"""Builds and checks the console's own URLs."""

import re

from fastapi import Request
from fastapi.responses import RedirectResponse

# Browsers read both "//host" and "/\host" as a URL of another host.
_LOCAL_URL_PATTERN = re.compile(r"/(?![/\\])[!-~]*")


def redirect_to(url: str) -> RedirectResponse:
    """Return a 303 response, which makes the browser load `url` with GET."""
    return RedirectResponse(url, 303)


def sanitize_next_url(next_url: str) -> str:
    """Return `next_url` if it is a path on this host, and otherwise "/".

    Clients supply the URL to return to after a form, so this check prevents an open redirect.
    """
    return next_url if _LOCAL_URL_PATTERN.fullmatch(next_url) else "/"


def build_local_url(path: str, query: str) -> str:
    """Append the query string `query` to `path`, unless `query` is empty."""
    return f"{path}?{query}" if query else path


def build_list_url(request: Request, **parameters: object) -> str:
    """Return the URL of the current list with `parameters` replaced. None removes a parameter.

    The pagination cursor is always removed, so the URL leads to the newest page unless `parameters`
    has `before` or `after`.
    """
    url = request.url.remove_query_params(["before", "after", *parameters])
    url = url.include_query_params(**{name: value for name, value in parameters.items() if value})
    return build_local_url(url.path, url.query)
