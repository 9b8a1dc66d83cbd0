"""Parses patient identifiers, and normalizes patient names for searching."""

import re
import unicodedata
from typing import NamedTuple, Self

_ISSUER_SEPARATOR = "^^^"
# Letters that Unicode decomposition does not reduce to ASCII, and apostrophes, which are dropped.
_LETTER_REPLACEMENTS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"}
    | dict.fromkeys("'’", "")
)


class PatientIdentifier(NamedTuple):
    """A Patient ID and its Issuer of Patient ID, which HL7 writes as ID^^^ISSUER."""

    patient_id: str
    issuer: str = ""  # Empty if the issuer is unknown.

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a plain Patient ID or ID^^^ISSUER."""
        patient_id, _, issuer = text.partition(_ISSUER_SEPARATOR)
        return cls(patient_id, issuer)

    def __str__(self) -> str:
        """Return ID^^^ISSUER. The separator remains if the issuer is empty."""
        return f"{self.patient_id}{_ISSUER_SEPARATOR}{self.issuer}"

    def matches(self, text: str) -> bool:
        """Return True if `text` is this Patient ID, either alone or with this issuer."""
        return text in (self.patient_id, str(self))


def normalize_name(name: str) -> str:
    """Return the search key of `name`: lower case, without accents, with spaces between parts."""
    decomposed = unicodedata.normalize("NFKD", name.casefold())
    unaccented = "".join(letter for letter in decomposed if not unicodedata.combining(letter))
    name_parts = re.sub(r"[\^,]", " ", unaccented.translate(_LETTER_REPLACEMENTS)).split()
    return " ".join(name_parts)
