"""Finds the CT localizers among DICOM files, reading only the start of every other file."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset
from pydicom.filereader import read_partial
from pydicom.pixels.utils import get_expected_length

from toponode_model.colonography import ExamDescription
from toponode_model.datasets.summary import Exclusion
from toponode_model.dicom import get_text, is_localizer, read_dicom
from toponode_model.enums import View
from toponode_model.errors import ImageError
from toponode_model.pixels.orientation import get_view, read_cosines
from toponode_model.utils.progress import Progress, ignore_progress

_SOP_CLASS_UID_TAG = 0x00080016  # Image Type has a lower tag, so it is read first.


@dataclass(frozen=True, kw_only=True)
class Localizer:
    """A CT localizer file, with the attributes by which a label is matched to it."""

    path: Path
    file_digest: str
    view: View
    patient_id: str
    issuer: str
    accession_number: str
    study_uid: str
    description: ExamDescription = field(compare=False)

    @property
    def patient_key(self) -> str:
        """The manifest's `patient` value: the Patient ID, or else a hash of the study or file."""
        if self.patient_id:
            return self.patient_id
        study_hash = hashlib.sha256((self.study_uid or self.file_digest).encode(errors="replace"))
        return f"no-id-{study_hash.hexdigest()[:12]}"


@dataclass
class LocalizerScan:
    """The result of searching files for CT localizers."""

    localizers: list[Localizer] = field(default_factory=list)
    unreadable_files: list[Exclusion] = field(default_factory=list)
    other_object_count: int = 0  # Valid DICOM objects that are not CT localizers.


def find_localizers(paths: Sequence[Path], progress: Progress = ignore_progress) -> LocalizerScan:
    """Classify the files at `paths` as localizers, other DICOM objects or unreadable files."""
    scan = LocalizerScan()
    for done_count, path in enumerate(paths, 1):
        try:
            if _is_localizer_file(path):
                scan.localizers.append(_read_localizer(path))
            else:
                scan.other_object_count += 1
        except ImageError as error:
            scan.unreadable_files.append(Exclusion("file", str(path), str(error)))
        progress("Reading headers", done_count, len(paths))
    return scan


def _is_localizer_file(path: Path) -> bool:
    """Decide from the first attributes if possible, and otherwise from the whole header."""
    # pydicom raises many exception types here. read_dicom() then reports the cause as ImageError.
    with suppress(Exception), path.open("rb") as file:
        partial_header = read_partial(
            file, lambda tag, *_: int(tag) > _SOP_CLASS_UID_TAG, force=True
        )
        if "SOPClassUID" in partial_header:
            return is_localizer(partial_header)
    return is_localizer(read_dicom(path, pixels=False))


def _read_localizer(path: Path) -> Localizer:
    image = read_dicom(path)
    if not _has_complete_pixel_data(image):
        raise ImageError(
            "The topogram's Pixel Data is missing or truncated. Export the file again."
        )
    return Localizer(
        path=path,
        file_digest=hashlib.sha256(path.read_bytes()).hexdigest(),
        view=get_view(read_cosines(image)),
        patient_id=get_text(image, "PatientID").strip(),
        issuer=get_text(image, "IssuerOfPatientID").strip(),
        accession_number=get_text(image, "AccessionNumber").strip(),
        study_uid=get_text(image, "StudyInstanceUID").strip(),
        description=ExamDescription.from_header(image),
    )


def _has_complete_pixel_data(image: Dataset) -> bool:
    """Check the length of Pixel Data, without decoding it."""
    try:
        is_compressed = image.file_meta.TransferSyntaxUID.is_compressed
        min_length = 1 if is_compressed else get_expected_length(image)
        return len(image.PixelData) >= min_length
    except Exception:  # A required attribute is absent or cannot be parsed.
        return False
