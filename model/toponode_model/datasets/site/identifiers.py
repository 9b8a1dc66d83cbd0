"""Matches the IDs in a table to the IDs in images, although a spreadsheet may have altered them."""

import re
from collections import defaultdict
from collections.abc import Iterable

from toponode_model.datasets.labels import Unresolved
from toponode_model.datasets.table import is_rounded_id


class IdResolver:
    """Resolves the IDs of one kind, such as accession numbers, from a table to the images."""

    def __init__(self, id_name: str, image_ids: Iterable[str], table_ids: Iterable[str]) -> None:
        """Index all IDs of both sides. Messages call this kind of ID `id_name`."""
        self._id_name = id_name
        self._image_ids = _group_by_normalized_id(image_ids)
        self._table_ids = _group_by_normalized_id(table_ids)

    def resolve_id(self, table_id: str) -> str | Unresolved:
        """Return the only image ID that `table_id` can refer to, or why there is none."""
        normalized_id = _normalize_id(table_id)
        candidates = self._image_ids[normalized_id]
        # An image ID is claimed if a row contains it exactly, and then matches no other row.
        unclaimed_candidates = candidates - self._table_ids[normalized_id]
        # The table's "7" may have been "007". It is an exact match for the images' "7" only if
        # the images have no "007" that is still unclaimed.
        may_have_lost_zeros = table_id == normalized_id and table_id.isdigit()
        if table_id in candidates and not (may_have_lost_zeros and unclaimed_candidates):
            return table_id
        if len(candidates) == 1 and unclaimed_candidates:
            (image_id,) = candidates
            return image_id
        if unclaimed_candidates:
            return Unresolved(
                f"The {self._id_name} could be {' or '.join(map(repr, sorted(candidates)))}. "
                "Write each ID in full, in a column that is formatted as text."
            )
        if is_rounded_id(table_id):
            return Unresolved(
                f"A spreadsheet has rounded the {self._id_name}. "
                "Restore it in a column that is formatted as text."
            )
        return Unresolved(
            f"No topogram has this {self._id_name}. Correct the row, or add the study."
        )


def _group_by_normalized_id(identifiers: Iterable[str]) -> defaultdict[str, set[str]]:
    groups = defaultdict(set)
    for identifier in identifiers:
        groups[_normalize_id(identifier)].add(identifier)
    return groups


def _normalize_id(identifier: str) -> str:
    """Remove what a spreadsheet may change: letter case, leading zeros and a trailing ".0"."""
    if match := re.fullmatch(r"(\d+)(?:[.,]00?)?", identifier):
        return match[1].lstrip("0") or "0"
    return identifier.casefold()
