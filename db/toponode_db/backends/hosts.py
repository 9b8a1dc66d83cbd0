"""Detection of loopback hosts, to which a connection needs no TLS."""

import re


def is_loopback(host: str) -> bool:
    """Return True if `host` is "localhost" or a loopback IP address. It does no DNS lookup."""
    return bool(re.fullmatch(r"localhost|127(\.\d+){3}|::1", host))
