"""Builds a topogram's de-identified header from an allowlist of attributes, with no free text."""

import re
from collections.abc import Collection
from datetime import date, timedelta

from pydicom import Dataset
from pydicom.uid import CTImageStorage
from pydicom.valuerep import DSfloat

from toponode.reports import report_text, value_sanitizer
from toponode.reports.encoding import build_dataset
from toponode_db.site_key import SiteKey
from toponode_model.colonography import ExamDescription
from toponode_model.dicom import (
    SYNTHETIC_IMAGE_TYPE,
    get_image_type_values,
    get_numbers,
    get_text,
    is_synthetic,
)
from toponode_model.utils.dates import parse_dicom_date

# Code Value and Code Meaning, in the scheme DCM.
_DEIDENTIFICATION_METHODS = {
    "113100": "Basic Application Confidentiality Profile",
    "113104": "Clean Structured Content Option",
    "113105": "Clean Descriptors Option",
    "113107": "Retain Longitudinal Temporal Information Modified Dates Option",
    "113108": "Retain Patient Characteristics Option",
}
_DECIMAL_VALUE_COUNTS = {
    "PatientSize": 1, "PatientWeight": 1, "PixelSpacing": 2, "ImageOrientationPatient": 6,
    "ImagePositionPatient": 3, "SliceThickness": 1, "KVP": 1, "RescaleSlope": 1,
    "RescaleIntercept": 1, "WindowCenter": 1, "WindowWidth": 1, "TableHeight": 1,
    "DistanceSourceToDetector": 1, "DistanceSourceToPatient": 1,
}  # fmt: skip
_INTEGER_KEYWORDS = "XRayTubeCurrent", "SeriesNumber", "InstanceNumber"
_MAX_COPIED_NUMBER = 99_999  # A larger number could be a date or an ID.
_DEFINED_TERM_PATTERNS = {
    "PatientPosition": "[HF]F(S|P|D[LR])",
    "PhotometricInterpretation": "MONOCHROME[12]",
    "LossyImageCompression": "0[01]",
}
_EMPTY_BY_DEFAULT_KEYWORDS = (
    "PatientBirthDate", "StudyTime", "ReferringPhysicianName", "StudyID", "AccessionNumber",
    "PositionReferenceIndicator", "AcquisitionNumber", "SeriesNumber", "InstanceNumber", "KVP",
    "SliceThickness", "PatientPosition",
)  # fmt: skip
# The profile retains the scanner's manufacturer and model, and validation depends on them. Both
# are free text, so they are copied only if they consist of these tokens and a few digits.
_SCANNER_NAME_TOKENS = set(
    """
    a all alexion alpha anatom apex aquilion as ascend asteion b big biograph bore brightspeed
    brilliance c canon cardiac corporation ct definition discovery drive edge elite emotion evo
    flash force frontier fujifilm ge go hd healthcare healthineers hispeed hitachi i ict incisive
    ingenuity iqon lightning lightspeed maxima medical mx naeotom neusoft neuviz now one open optima
    perspective phantom philips plus prime pro qx revolution scanner scenaria scope sensation
    siemens somatom sp spectral supria systems top toponode toshiba uct uih ultra up vct volume x
    zoom
    """.split()  # noqa: SIM905
)
_MAX_SCANNER_NAME_DIGIT_COUNT = 4
_MAX_AGE_YEARS = 90  # A higher age is rare enough to identify a patient.
_DEFAULT_STUDY_DATE = date(2000, 1, 1)


def build_deidentified_header(
    source: Dataset, key: SiteKey, pseudonym: str, generation: int = 0
) -> Dataset:
    """Build the header of `source` under `pseudonym`. Equal arguments give equal headers.

    `generation` is the number of the study's withdrawn report sets. Each generation gets a new SOP
    Instance UID, because an archive may refuse a UID that a rejection note has listed.
    """

    def replace_uid(keyword: str, *salt: str) -> str:
        original_uid = get_text(source, keyword) or get_text(source, "SeriesInstanceUID")
        return key.derive_uid(pseudonym, original_uid, *salt)

    is_original = get_image_type_values(source)[:1] == ["ORIGINAL"]
    image_type = ["ORIGINAL" if is_original else "DERIVED", "PRIMARY", "LOCALIZER"]
    if is_synthetic(source):
        image_type.append(SYNTHETIC_IMAGE_TYPE)
    header = build_dataset(
        **dict.fromkeys(_EMPTY_BY_DEFAULT_KEYWORDS),
        StudyInstanceUID=replace_uid("StudyInstanceUID"),
        SeriesInstanceUID=replace_uid("SeriesInstanceUID"),
        SOPInstanceUID=replace_uid("SOPInstanceUID", str(generation)),
        FrameOfReferenceUID=key.derive_uid(replace_uid("FrameOfReferenceUID")),
        SOPClassUID=CTImageStorage,
        Modality="CT",
        ImageType=image_type,
        BodyPartExamined="ABDOMEN",
        PatientSex=value_sanitizer.sanitize_sex(get_text(source, "PatientSex")),
        StudyDate=f"{_shift_study_date(source, key, pseudonym):%Y%m%d}",
        Manufacturer=_deidentify_scanner_name(get_text(source, "Manufacturer"), key),
        ManufacturerModelName=_deidentify_scanner_name(
            get_text(source, "ManufacturerModelName"), key
        ),
        RescaleSlope=1,
        RescaleIntercept=0,
    )
    header.update(build_pseudonymous_patient(pseudonym))
    if ExamDescription.from_header(source).is_colonography():
        header.StudyDescription = "CT colonography"
    if age := _get_capped_age(source):
        header.PatientAge = age
    _copy_numbers(source, header)
    _copy_defined_terms(source, header)
    return header


def build_pseudonymous_patient(pseudonym: str) -> Dataset:
    """Build the patient attributes for `pseudonym`, with the de-identification method."""
    return build_dataset(
        PatientID=pseudonym,
        PatientName=f"{pseudonym}^",
        PatientIdentityRemoved="YES",
        DeidentificationMethod=f"{report_text.PRODUCT_NAME}, by a list of what is allowed",
        DeidentificationMethodCodeSequence=[
            build_dataset(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)
            for value, meaning in _DEIDENTIFICATION_METHODS.items()
        ],
        LongitudinalTemporalInformationModified="MODIFIED",
    )


def derive_pseudonym(source: Dataset, key: SiteKey, used_pseudonyms: Collection[str] = ()) -> str:
    """Derive the pseudonym of the patient of `source` from the Patient ID and its issuer.

    `used_pseudonyms` are those of the study's earlier reports. If one of them was derived before
    the issuer was known, it is returned again.

    A study without a Patient ID counts as a separate patient. Its pseudonym is derived from the
    Study Instance UID and the patient's name. A used pseudonym takes precedence, because retention
    may since have removed the name.
    """
    patient_id = get_text(source, "PatientID")

    def format_pseudonym(*qualifiers: str) -> str:
        return f"TN-{key.compute_digest('patient', patient_id, *qualifiers).hex()[:20].upper()}"

    if not patient_id:
        name = get_text(source, "PatientName").casefold().rstrip("^ ")
        return min(
            used_pseudonyms, default=format_pseudonym(get_text(source, "StudyInstanceUID"), name)
        )
    if (unqualified_pseudonym := format_pseudonym("")) in used_pseudonyms:
        return unqualified_pseudonym
    return format_pseudonym(get_text(source, "IssuerOfPatientID"))


def _copy_numbers(source: Dataset, header: Dataset) -> None:
    value_counts = _DECIMAL_VALUE_COUNTS | dict.fromkeys(_INTEGER_KEYWORDS, 1)
    for keyword, value_count in value_counts.items():
        values = get_numbers(source, keyword)[:value_count]
        if len(values) < value_count or max(map(abs, values)) > _MAX_COPIED_NUMBER:
            continue
        if keyword in _INTEGER_KEYWORDS:
            setattr(header, keyword, [int(value) for value in values])
        else:
            setattr(header, keyword, [DSfloat(value, auto_format=True) for value in values])


def _copy_defined_terms(source: Dataset, header: Dataset) -> None:
    for keyword, pattern in _DEFINED_TERM_PATTERNS.items():
        if match := re.fullmatch(pattern, get_text(source, keyword).upper()):
            setattr(header, keyword, match[0])


def _shift_study_date(source: Dataset, key: SiteKey, pseudonym: str) -> date:
    """Return the Study Date moved back by 1 to 10 years, equally for all of a patient's studies."""
    offset_days = 365 + int.from_bytes(key.compute_digest("shift", pseudonym)) % (9 * 365)
    study_date = parse_dicom_date(get_text(source, "StudyDate")) or _DEFAULT_STUDY_DATE
    return study_date - timedelta(days=offset_days)


def _get_capped_age(source: Dataset) -> str:
    """Return the patient's age in years, at most 90, or "" if it is not known in years."""
    birth_date = parse_dicom_date(get_text(source, "PatientBirthDate"))
    study_date = parse_dicom_date(get_text(source, "StudyDate"))
    age = value_sanitizer.sanitize_age(get_text(source, "PatientAge"))
    if not age and birth_date and study_date and birth_date < study_date:
        age = f"{int((study_date - birth_date).days / 365.25):03}Y"
    return min(age, f"{_MAX_AGE_YEARS:03}Y") if age.endswith("Y") else ""


def _deidentify_scanner_name(name: str, key: SiteKey) -> str:
    """Return `name` if all its tokens are allowlisted, else a pseudonym derived from `name`."""
    tokens = re.findall(r"[a-z]+|\d+|[^ ./_+-]", name.lower())
    digit_tokens = [token for token in tokens if token.isascii() and token.isdigit()]
    has_only_known_tokens = _SCANNER_NAME_TOKENS.issuperset(set(tokens) - set(digit_tokens))
    if has_only_known_tokens and len("".join(digit_tokens)) <= _MAX_SCANNER_NAME_DIGIT_COUNT:
        return name[:64]
    return f"Unlisted {key.compute_digest('scanner', name).hex()[:8]}"
