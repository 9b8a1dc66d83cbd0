"""Decides from an image's header whether it is a topogram, and whether to queue or hold it."""

import re
from collections.abc import Sequence

from pydicom import Dataset
from pydicom.uid import UID, CTImageStorage

from toponode.settings.enums import StudySelection
from toponode.settings.schema import Sender
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_model.colonography import ExamDescription, is_unnamed
from toponode_model.dicom import get_image_type_values, get_numbers, get_text

_LOCALIZER_SYNONYMS = re.compile("LOCAL|SCOUT|TOPO|SURVIEW|SCANO|PILOT")
_COMPLETE_IMAGE_TYPE_LENGTH = 3  # The third value distinguishes AXIAL from LOCALIZER.
_MAX_GANTRY_TILT_SINE = 0.6  # About 37 degrees, which is slightly more than a gantry can tilt.


def get_hold_reason(
    header: Dataset, sender: Sender, colonography_patterns: Sequence[re.Pattern[str]] = ()
) -> Reason | None:
    """Return why a topogram is held, or None if `sender.studies` includes its study."""
    if sender.studies is StudySelection.ALL:
        return None
    description = ExamDescription.from_header(header)
    if description.is_colonography(colonography_patterns):
        return None
    if not is_unnamed(description.study):
        cause = "The study is not described as a CT colonography"
        wider_setting = StudySelection.ALL
    elif sender.studies is StudySelection.COLONOGRAPHY:
        cause = "The study's description is blank or generic"
        wider_setting = StudySelection.COLONOGRAPHY_OR_UNNAMED
    else:
        return None
    return create_reason(
        ReasonCode.NOT_COLONOGRAPHY, cause, wider=wider_setting.value, sender=sender.ae_title
    )


def is_ambiguous_localizer(header: Dataset) -> bool:
    """Return True if an instance that is not a conformant CT localizer may still be a topogram."""
    image_type = get_image_type_values(header)
    sop_class = UID(get_text(header, "SOPClassUID"))
    if sop_class != CTImageStorage:
        is_unknown_sop_class = not sop_class.keyword
        return is_unknown_sop_class and "LOCALIZER" in image_type
    if "AXIAL" in image_type:
        return False
    if _LOCALIZER_SYNONYMS.search(" ".join(image_type)):
        return True
    return len(image_type) < _COMPLETE_IMAGE_TYPE_LENGTH and "DERIVED" not in image_type


def is_axial(header: Dataset) -> bool:
    """Return True if Image Orientation (Patient) is that of a slice, which no topogram has."""
    match get_numbers(header, "ImageOrientationPatient"):
        case [_, _, row_z, _, _, column_z]:
            return max(abs(row_z), abs(column_z)) < _MAX_GANTRY_TILT_SINE
        case _:
            return False
