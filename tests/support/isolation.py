"""Isolates the tests from the real network, because Debian's Orthanc listens on every interface."""

import ctypes
import fcntl
import socket
import struct
import sys

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914  # The ioctl that sets an interface's flags.
_IFF_UP = 0x01
_IFF_RUNNING = 0x40
_IFREQ_FORMAT = "16sH22x"  # struct ifreq: the interface name, the flags and padding.


def enter_network_namespace():
    """Move this process into a new network namespace that has only a loopback interface.

    Do nothing if the platform or the user's privileges do not allow it.
    """
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNET) != 0:
        return
    enable_loopback_request = struct.pack(_IFREQ_FORMAT, b"lo", _IFF_UP | _IFF_RUNNING)
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SIOCSIFFLAGS, enable_loopback_request)
