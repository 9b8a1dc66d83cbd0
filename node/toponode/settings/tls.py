"""Builds TLS contexts from the settings."""

import ssl
from functools import cache
from pathlib import Path

from toponode.errors import SettingsError
from toponode.settings.schema import ClientTls, ConsoleTls, ServerTls


def create_server_context(tls: ServerTls) -> ssl.SSLContext:
    """Create the DICOM listener's context, which requires a client certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.num_tickets = 0  # DICOM peers do not resume TLS sessions.
    _configure_context(context, certificate=tls.certificate, key=tls.key, ca=tls.ca)
    return context


def load_console_context(
    tls: ConsoleTls, existing_context: ssl.SSLContext | None = None
) -> ssl.SSLContext:
    """Load the console's certificate into `existing_context` or a new context, and return it.

    Passing the context of a running server replaces its certificate without a restart.
    """
    context = existing_context or ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _configure_context(context, certificate=tls.certificate, key=tls.key, ca=None)
    return context


def create_client_context(tls: ClientTls) -> ssl.SSLContext:
    """Create a context for outgoing connections, which verifies the peer's certificate and name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if tls.ca is None:
        context.load_default_certs()
    _configure_context(context, certificate=tls.certificate, key=tls.key, ca=tls.ca)
    return context


@cache
def get_client_context(tls: ClientTls) -> ssl.SSLContext:
    """Return the cached context for outgoing connections. Reloading the node clears the cache."""
    return create_client_context(tls)


def _configure_context(
    context: ssl.SSLContext, *, certificate: Path | None, key: Path | None, ca: Path | None
) -> None:
    context.minimum_version = ssl.TLSVersion.TLSv1_2  # Required by PS3.15 B.12.
    try:
        if ca:
            context.load_verify_locations(ca)
        if certificate:
            # Without a password argument, OpenSSL would prompt for the key's passphrase.
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        paths = ", ".join(str(path) for path in (certificate, key, ca) if path)
        raise SettingsError(
            f"The TLS files ({paths}) cannot be used: {error.strerror or error}. Each file must be "
            "in PEM format, and the key must be the certificate's private key, with no passphrase."
        ) from error
