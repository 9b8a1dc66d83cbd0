"""Selects the Specific Character Set of a report."""

from pydicom import Dataset
from pydicom.charset import convert_encodings, default_encoding, python_encoding

from toponode_model.dicom import get_text, get_text_values

_LATIN_1 = "ISO_IR 100"
_UTF_8 = "ISO_IR 192"
# PS3.3 Table C.12-2: the ISO 8859 alphabets.
_SINGLE_BYTE_SETS = {f"ISO_IR {number}" for number in (100, 101, 109, 110, 126, 127, 138, 144, 148)}
# dciodvfy counts bytes where the standard counts characters. These attributes are not used to
# file a report, so they can be truncated to pass that validator.
_MAX_BYTES_BY_KEYWORD = {
    "StudyDescription": 64,
    "StudyID": 16,
    "CodeMeaning": 64,
    "DeidentificationMethod": 64,
}


def set_character_set(patient_study: Dataset, source: Dataset, report_text: str) -> None:
    """Declare in `patient_study` a character set that encodes its values and `report_text`.

    The single-byte set of `source` is preferred: the archive is known to read it, and a name keeps
    its bytes and therefore its length. A source that declares no known set is read as Latin-1.
    """
    is_known = convert_encodings(get_text_values(source, "SpecificCharacterSet")) != [
        default_encoding
    ]
    source_set = get_text(source, "SpecificCharacterSet") if is_known else _LATIN_1
    values = [str(element.value) for element in patient_study.iterall() if element.VR != "SQ"]
    if source_set in _SINGLE_BYTE_SETS and _can_encode(source_set, "".join(values) + report_text):
        patient_study.SpecificCharacterSet = source_set
    else:
        patient_study.SpecificCharacterSet = _UTF_8
        _truncate_to_byte_limits(patient_study)


def _can_encode(character_set: str, value: str) -> bool:
    try:
        value.encode(python_encoding[character_set])
    except UnicodeEncodeError:
        return False
    return True


def _truncate_to_byte_limits(dataset: Dataset) -> None:
    for element in dataset.iterall():
        if max_bytes := _MAX_BYTES_BY_KEYWORD.get(element.keyword):
            values = element.value if element.VM > 1 else [element.value]
            element.value = [value.encode()[:max_bytes].decode(errors="ignore") for value in values]
