"""Checks the TLS files that the settings name, and warns before their certificates expire."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from toponode.settings.schema import ClientTls, ConsoleTls, Section, ServerTls, Settings
from toponode.settings.tls import (
    create_client_context,
    create_server_context,
    get_client_context,
    load_console_context,
)

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

# The warning period is the shorter of these two, so that a short-lived certificate that is renewed
# automatically does not cause a permanent warning.
_MAX_WARNING_PERIOD = timedelta(days=30)
_MAX_WARNING_FRACTION_OF_LIFETIME = 0.25


def read_certificates(settings: Settings) -> dict[Path, bytes]:
    """Return the contents of every certificate and CA file. An unreadable file counts as empty."""
    contents_by_path = {}
    for tls in _iter_tls_sections(settings):
        ca_path = None if isinstance(tls, ConsoleTls) else tls.ca
        for path in (tls.certificate, ca_path):
            if path:
                contents_by_path[path] = _read_file_or_empty(path)
    return contents_by_path


def reload_tls_files(settings: Settings) -> None:
    """Load every TLS file, and make new outgoing connections use the current contents.

    If a file cannot be used, raise `SettingsError` and leave the cached contexts unchanged.
    """
    for tls in _iter_tls_sections(settings):
        if isinstance(tls, ClientTls):
            create_client_context(tls)
        elif isinstance(tls, ServerTls):
            create_server_context(tls)
        else:
            load_console_context(tls)
    get_client_context.cache_clear()


def iter_expiry_warnings(pem_by_path: Mapping[Path, bytes]) -> Iterator[str]:
    """Yield a warning for each certificate file that has expired or expires soon."""
    for path, pem in pem_by_path.items():
        certificate = _find_limiting_certificate(pem)
        if certificate is None:
            continue
        expires_at = certificate.not_valid_after_utc
        lifetime = expires_at - certificate.not_valid_before_utc
        remaining_time = expires_at - datetime.now(UTC)
        if remaining_time < min(_MAX_WARNING_PERIOD, lifetime * _MAX_WARNING_FRACTION_OF_LIFETIME):
            verb = "expires" if remaining_time > timedelta() else "expired"
            yield (
                f"The certificate {path} {verb} on {expires_at:%Y-%m-%d}. Replace it, and reload "
                "the node."
            )


def _find_limiting_certificate(pem: bytes) -> Certificate | None:
    """Return the certificate whose expiry makes the file unusable, or None if `pem` is invalid.

    In a chain, that is the first certificate. In a CA bundle, it is the one that expires last.
    """
    from cryptography import x509  # Deferred, because only a node that uses TLS needs it.

    try:
        certificates = x509.load_pem_x509_certificates(pem)
        first = certificates[0]
        is_self_signed = first.issuer == first.subject
        if len(certificates) > 1 and not is_self_signed and first.issuer == certificates[1].subject:
            return first
        return max(certificates, key=lambda certificate: certificate.not_valid_after_utc)
    except ValueError:
        return None


def _read_file_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _iter_tls_sections(value: object) -> Iterator[ClientTls | ServerTls | ConsoleTls]:
    """Yield the TLS sections in `value`, searching its sections and lists recursively."""
    if isinstance(value, ClientTls | ServerTls | ConsoleTls):
        yield value
    elif isinstance(value, Section):
        for _, field_value in value:
            yield from _iter_tls_sections(field_value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_tls_sections(item)
