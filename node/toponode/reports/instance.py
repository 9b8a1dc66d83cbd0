"""Adapts highdicom's SOP classes to sources that are malformed or no longer stored.

highdicom copies the patient and the study from a source data set, and raises on many values that
real scanners write. Each instance is therefore constructed from stubs that hold only UIDs, and
`complete_instance` then sets the sanitized attributes.
"""

from collections.abc import Iterable
from datetime import datetime

from highdicom import ContributingEquipment, SOPClass
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import ComprehensiveSRStorage, SecondaryCaptureImageStorage

from toponode import __version__
from toponode.reports import report_text
from toponode.reports.encoding import build_dataset
from toponode.reports.patient_study import ReferencedInstance
from toponode_model.manifest import Manifest

_PROCESSING_EQUIPMENT = Code("109102", "DCM", "Processing Equipment")
_TYPE_2_PATIENT_STUDY_KEYWORDS = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
)
_TYPE_2_REQUEST_KEYWORDS = (
    "ReferencedStudySequence",
    "PlacerOrderNumberImagingServiceRequest",
    "FillerOrderNumberImagingServiceRequest",
    "RequestedProcedureDescription",
    "RequestedProcedureCodeSequence",
)


def build_stubs(instances: Iterable[ReferencedInstance], patient_study: Dataset) -> list[Dataset]:
    """Build the minimal data set that highdicom needs to reference each distinct instance."""
    distinct_instances = {instance.sop_instance_uid: instance for instance in instances}
    stubs = []
    for instance in distinct_instances.values():
        stub = build_dataset(
            **dict.fromkeys(_TYPE_2_PATIENT_STUDY_KEYWORDS),
            StudyInstanceUID=patient_study.StudyInstanceUID,
            SeriesInstanceUID=instance.series_instance_uid,
            SOPClassUID=instance.sop_class_uid,
            SOPInstanceUID=instance.sop_instance_uid,
        )
        if instance.sop_class_uid != ComprehensiveSRStorage:
            # highdicom references a data set as an IMAGE only if it has these attributes.
            stub.Rows = None
            stub.Columns = None
        stubs.append(stub)
    return stubs


def build_contributing_equipment(manifest: Manifest | None) -> list[ContributingEquipment]:
    """Build the item that names this software and, for a result, the model bundle."""
    software_versions = [__version__]
    if manifest:
        software_versions.append(report_text.format_bundle_name(manifest))
    equipment = ContributingEquipment(
        report_text.PRODUCT_NAME,
        _PROCESSING_EQUIPMENT,
        manufacturer_model_name=report_text.PRODUCT_NAME,
        contribution_description=report_text.RESEARCH_NOTICE,
    )
    # The constructor would raise on a bundle name that is too long or has a backslash.
    equipment.update(build_dataset(SoftwareVersions=software_versions))
    return [equipment]


def complete_instance(instance: SOPClass, patient_study: Dataset, content_time: datetime) -> None:
    """Set the patient, study, equipment and time attributes that all three object types share.

    Each timestamp that highdicom read from the node's clock is replaced, so that the instance has
    one UTC offset. If `content_time` is naive, the instance states no offset.
    """
    instance.update(patient_study)
    instance.ManufacturerModelName = report_text.PRODUCT_NAME
    instance.SoftwareVersions = __version__
    instance.ContentQualification = "RESEARCH"

    date_value = f"{content_time:%Y%m%d}"
    time_value = f"{content_time:%H%M%S.%f}"
    instance.update(
        build_dataset(
            ContentDate=date_value,
            ContentTime=time_value,
            InstanceCreationDate=date_value,
            InstanceCreationTime=time_value,
        )
    )
    if content_time.tzinfo:
        instance.TimezoneOffsetFromUTC = f"{content_time:%z}"
    for equipment in instance.ContributingEquipmentSequence:
        equipment.pop("ContributionDateTime", None)

    if instance.SOPClassUID == SecondaryCaptureImageStorage:
        instance.DateOfSecondaryCapture = date_value
        instance.TimeOfSecondaryCapture = time_value
    else:
        _convert_requests_for_document(instance)


def _convert_requests_for_document(document: SOPClass) -> None:
    """Replace Request Attributes Sequence, which only images have, by a document's equivalent."""
    if "RequestAttributesSequence" not in document:
        return
    document.ReferencedRequestSequence = [
        build_dataset(
            **dict.fromkeys(_TYPE_2_REQUEST_KEYWORDS),
            StudyInstanceUID=document.StudyInstanceUID,
            AccessionNumber=document.AccessionNumber,
            RequestedProcedureID=request.RequestedProcedureID,
        )
        for request in document.RequestAttributesSequence
    ]
    del document.RequestAttributesSequence
