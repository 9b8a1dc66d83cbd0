"""The buffer between a socket and the PDU parsers."""

import random
from types import SimpleNamespace

import pytest

from toponode.dimse.receive_buffer import ReceiveBuffer

CAPACITY_BYTES = 64


@pytest.mark.parametrize("seed", range(20))
def test_receive_buffer_preserves_bytes_for_any_read_sizes(seed):
    rng = random.Random(seed)
    stream = rng.randbytes(5000)
    unsent = bytearray(stream)

    def recv_into(view):
        chunk = unsent[: rng.randint(1, len(view))]
        view[: len(chunk)] = chunk
        del unsent[: len(chunk)]
        return len(chunk)

    source = SimpleNamespace(recv_into=recv_into, settimeout=lambda _: None)
    buffer = ReceiveBuffer(CAPACITY_BYTES)

    offset = 0
    while offset < len(stream):
        size = rng.randint(0, CAPACITY_BYTES)
        peeked = buffer.peek(source, size, timeout_seconds=1)
        assert peeked == stream[offset : offset + size]
        consumed_size = rng.randint(0, len(peeked))
        buffer.consume(consumed_size)
        offset += consumed_size
    assert not buffer.peek(source, 1, timeout_seconds=1)
