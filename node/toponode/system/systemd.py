"""Reports the node's state to systemd (sd_notify(3))."""

import contextlib
import os
import socket


def notify(state: str) -> None:
    """Send `state`, such as "READY=1", to systemd. Do nothing if systemd did not start the node."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # The abstract socket namespace.
        address = f"\0{address[1:]}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client, contextlib.suppress(OSError):
        client.settimeout(0)
        client.sendto(state.encode(), address)


def get_ping_interval_seconds() -> float | None:
    """Return a third of systemd's watchdog timeout, or None if the watchdog is off."""
    timeout_seconds = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6
    return timeout_seconds / 3 if timeout_seconds else None
