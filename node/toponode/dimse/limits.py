"""The fixed size limits and timeouts of the node's DICOM connections."""

MAX_PDU_BYTES = 1 << 20
MAX_COMMAND_BYTES = 64 << 10
MAX_HEADER_BYTES = 2 << 20  # The part that is buffered of an instance that will not be stored.
MAX_INSTANCE_BYTES = 8 << 30  # The connection is aborted rather than read beyond this.

CONNECT_TIMEOUT_SECONDS = 10.0
HANDSHAKE_TIMEOUT_SECONDS = 10.0  # For the TLS handshake, and again for the A-ASSOCIATE-RQ.
RESPONSE_TIMEOUT_SECONDS = 30.0
PDU_TIMEOUT_SECONDS = 30.0  # For the whole of a PDU, once its first bytes have arrived.
IDLE_TIMEOUT_SECONDS = 120.0
