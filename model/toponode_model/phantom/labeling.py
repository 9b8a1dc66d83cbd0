"""The ways in which labels are assigned in a phantom data set."""

from enum import StrEnum


class Labeling(StrEnum):
    """What determines a phantom's label. Only with `anatomy` does any body contain a polyp."""

    ANATOMY = "anatomy"  # The polyp in the body: none, small and large in equal proportions.
    NONE = "none"  # Every label is "none".
    COIN_FLIP = "coin-flip"  # The label is random.
    SCANNER = "scanner"  # The label mostly follows the scanner model.
