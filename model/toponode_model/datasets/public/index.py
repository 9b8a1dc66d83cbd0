"""Lists a collection's CT series from the index that is installed with idc-index, offline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import idc_index_data
from pyarrow import parquet

COLONOGRAPHY_COLLECTION = "ct_colonography"
TCGA_COAD_COLLECTION = "tcga_coad"

_COLUMNS = ["collection_id", "PatientID", "SeriesInstanceUID", "instanceCount", "series_size_MB"]


@dataclass(frozen=True, kw_only=True)
class Series:
    """One series in the index of the Imaging Data Commons."""

    collection_id: str
    patient_id: str
    uid: str
    instance_count: int
    size_bytes: int


def list_series(collection_ids: Sequence[str]) -> list[Series]:
    """Return the CT series of `collection_ids`, ordered by collection, patient and UID."""
    # IDCClient would load every column of every collection, which takes nearly 2 GB of memory.
    table = parquet.read_table(
        idc_index_data.IDC_INDEX_PARQUET_FILEPATH,
        columns=_COLUMNS,
        filters=[("collection_id", "in", collection_ids), ("Modality", "=", "CT")],
    )
    rows = sorted(zip(*table.to_pydict().values(), strict=True))
    return [
        Series(
            collection_id=collection_id,
            patient_id=patient_id,
            uid=uid,
            instance_count=instance_count,
            size_bytes=round(size_mb * 1e6),
        )
        for collection_id, patient_id, uid, instance_count, size_mb in rows
    ]


def sum_series_bytes(all_series: Iterable[Series]) -> int:
    """Return the total download size of `all_series`."""
    return sum(series.size_bytes for series in all_series)
