"""Opens listening sockets."""

import socket

from toponode.errors import NodeError


def open_listening_socket(section: str, host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`, whose settings are in `section`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server_socket = socket.create_server((host, port), family=family)
    except OSError as error:
        raise build_listen_error(section, host, port, error) from error
    # Accepted connections inherit TCP_NODELAY. Without it, each response waits 40 ms for an ACK.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket


def build_listen_error(section: str, host: str, port: int, error: OSError) -> NodeError:
    """Build the error for a failed bind, which names the settings keys to change."""
    return NodeError(
        f"Cannot listen on {host}:{port}: {error.strerror or error}. "
        f"Stop the program that uses that port, or change {section}.host or {section}.port."
    )
