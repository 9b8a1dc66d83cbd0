"""Decodes compressed frames in a child process, so that a crash or a hang affects one image only.

The parent pickles a data set to the child's standard input. The child pickles either the pixel
array or a `FrameDecodingError` to its standard output.
"""

import atexit
import os
import pickle
import re
import resource
import select
import subprocess
import sys
import threading
from typing import Any

from numpy.typing import NDArray
from pydicom import Dataset

from toponode_model.pixels.frame_decoder import FrameDecodingError, decode_frame

type _Response = NDArray[Any] | FrameDecodingError

_DECODER_TIMEOUT_SECONDS = 20.0
_MEMORY_LIMIT_BYTES = 2 << 30  # A stream can declare a far larger image than its DICOM header.
_LIBJPEG_CORRUPTION_WARNING = re.compile(
    rb"premature end|bad huffman|instead of RST", re.IGNORECASE
)


class DecoderProcess:
    """Manages the child process, which starts on first use and restarts after a failure."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def decode(self, dataset: Dataset) -> NDArray[Any]:
        """Return the first frame of `dataset`, or raise `FrameDecodingError`."""
        with self._lock:
            try:
                response = self._send_request(dataset)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                self._stop()
                raise FrameDecodingError("the decoder crashed or timed out") from error
        if isinstance(response, FrameDecodingError):
            raise response
        return response

    def _send_request(self, dataset: Dataset) -> _Response:
        if self._child is None or self._child.poll() is not None:
            self._child = _start_child()
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        pickle.dump(dataset, self._child.stdin)
        self._child.stdin.flush()
        readable, _, _ = select.select([self._child.stdout], [], [], _DECODER_TIMEOUT_SECONDS)
        if not readable:
            raise TimeoutError
        response: _Response = pickle.load(self._child.stdout)
        return response

    def _stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None


def _start_child() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each BLAS thread reserves memory.
        start_new_session=True,  # Otherwise Ctrl-C would cause a false `FrameDecodingError`.
    )


def _serve_requests() -> None:
    """Run the child's loop, which ends with `EOFError` when the parent closes the pipe."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    stderr_read_fd, stderr_write_fd = os.pipe()
    os.set_blocking(stderr_read_fd, False)
    os.set_blocking(stderr_write_fd, False)
    os.dup2(stderr_write_fd, sys.stderr.fileno())
    while True:
        dataset = pickle.load(sys.stdin.buffer)
        pickle.dump(_handle_request(dataset, stderr_read_fd), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _handle_request(dataset: Dataset, stderr_read_fd: int) -> _Response:
    """Decode `dataset`, and treat a corruption warning as an error.

    libjpeg fills in the missing part of a corrupt stream, and reports that only on standard error.
    """
    response: _Response
    try:
        response = decode_frame(dataset)
    except FrameDecodingError as error:
        response = error
    try:
        stderr_output = os.read(stderr_read_fd, 1 << 20)
    except BlockingIOError:
        return response
    if _LIBJPEG_CORRUPTION_WARNING.search(stderr_output):
        return FrameDecodingError("the compressed stream is corrupt")
    return response


if __name__ == "__main__":
    _serve_requests()
