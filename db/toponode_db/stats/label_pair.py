"""The text form of a pair of labels, as counters, job rows and the console's filters use it."""

from typing import NamedTuple, Self

_SEPARATOR = ">"


class LabelPair(NamedTuple):
    """One cell of a comparison table.

    It holds either the primary and the shadow bundle's verdicts, or a reader's finding and the
    study's verdict.
    """

    first: str
    second: str

    def encode(self) -> str:
        """Return the stored form, such as "polyp_found>no_polyp_found"."""
        return f"{self.first}{_SEPARATOR}{self.second}"

    @classmethod
    def decode(cls, text: str) -> Self:
        """Parse the stored form. `second` is empty if `text` has no separator."""
        first, _, second = text.partition(_SEPARATOR)
        return cls(first, second)


def encode_disagreement(primary_checksum: str, shadow_checksum: str, verdicts: LabelPair) -> str:
    """Return the value of the column jobs.disagreement for two bundles that gave `verdicts`."""
    return primary_checksum + shadow_checksum + verdicts.encode()
