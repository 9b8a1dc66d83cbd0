"""Creates UIDs and unvalidated data sets, and encodes instances as DICOM files.

This module does not import highdicom, so processes that build no report can use it.
"""

import uuid
from io import BytesIO
from typing import Any

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.dataset import FileMetaDataset
from pydicom.uid import UID, ExplicitVRLittleEndian, generate_uid

from toponode import IMPLEMENTATION_NAME, IMPLEMENTATION_UID
from toponode_db.records import Report
from toponode_db.report_kind import ReportKind

# Changing this value would split the reports of a study in progress into two series.
_UID_NAMESPACE = uuid.UUID("6f1c0b52-8d3e-4a77-9b1e-52c4e0d7a913")


def create_uid() -> str:
    """Return a new random UID under the root 2.25."""
    return str(generate_uid(prefix=None))


def derive_uid(*parts: str) -> str:
    """Return a UID that depends only on `parts`, on any machine (PS3.5 B.2)."""
    return f"2.25.{uuid.uuid5(_UID_NAMESPACE, ascii(parts)).int}"


def build_dataset(**attributes: Any) -> Dataset:
    """Build a data set from attribute keywords and values, without pydicom's validation.

    A source's invalid identifier must be kept, and pydicom would quote it in a warning.
    """
    dataset = Dataset()
    for keyword, value in attributes.items():
        dataset.add(
            DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE)
        )
    return dataset


def encode_instance(kind: ReportKind, instance: Dataset) -> Report:
    """Encode `instance` as a DICOM file in Explicit VR Little Endian, replacing its file meta."""
    instance.file_meta = FileMetaDataset()
    instance.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    instance.file_meta.ImplementationClassUID = UID(IMPLEMENTATION_UID)
    instance.file_meta.ImplementationVersionName = IMPLEMENTATION_NAME
    stream = BytesIO()
    with config.disable_value_validation():
        instance.save_as(stream, enforce_file_format=True)
    return Report(
        kind=kind,
        sop_class_uid=str(instance.SOPClassUID),
        sop_instance_uid=str(instance.SOPInstanceUID),
        series_instance_uid=str(instance.SeriesInstanceUID),
        data=stream.getvalue(),
    )
