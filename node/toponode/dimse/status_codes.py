"""The DIMSE status codes and ranges that the node sends or interprets (PS3.7 Annex C, PS3.4)."""

SUCCESS = 0x0000
CANCEL = 0xFE00
PENDING_STATUSES = (0xFF00, 0xFF01)

# A warning means that the operation was performed. Each service class defines its own warnings
# within the range, and the general ones apply to every service class.
GENERAL_WARNINGS = (0x0001, 0x0107, 0x0116)
WARNING_RANGE = range(0xB000, 0xC000)

PROCESSING_FAILURE = 0x0110
DUPLICATE_SOP_INSTANCE = 0x0111
RESOURCE_LIMITATION = 0x0213
OUT_OF_RESOURCES = 0xA700
OUT_OF_RESOURCES_RANGE = range(0xA700, 0xA800)
MOVE_DESTINATION_UNKNOWN = 0xA801
CANNOT_UNDERSTAND = 0xC000  # The name for C-STORE.
UNABLE_TO_PROCESS = 0xC000  # The name for C-FIND, C-MOVE and C-GET.


def is_warning(status: int) -> bool:
    """Return True if `status` reports that the operation was performed, with a warning."""
    return status in GENERAL_WARNINGS or status in WARNING_RANGE
