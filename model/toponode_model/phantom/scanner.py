"""Simulates CT scanners that image a phantom body, with the variations of real scanners.

The order of the random draws determines every phantom, so it must not change.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import UID, CTImageStorage, ExplicitVRLittleEndian

from toponode_model.dicom import SYNTHETIC_IMAGE_TYPE
from toponode_model.enums import PHANTOM_MANUFACTURER, Label, View
from toponode_model.phantom.body import DIAPHRAGM_Z_MM, make_body, project_body
from toponode_model.utils.arrays import Floats

# How far a scan extends above the diaphragm, and how far below it, in millimeters.
ScanRange = tuple[float, float]

UNSEEN_SEED = 1  # The demo bundle was trained on seed 0.

_WINDOW_WATER_MM = 360  # The water thickness that is displayed as white.
_PRONE_WIDENING = 1.04  # The abdomen spreads when the patient lies prone.
_PRONE_MIRROR_PROBABILITY = 0.7
_ROTATION_PROBABILITY = 0.15


@dataclass(frozen=True, kw_only=True)
class Scanner:
    """How a scanner model samples and stores a topogram."""

    name: str
    spacing: tuple[float, float]
    air_value: int  # The stored value of air.
    gain: float  # The increase in stored value for each millimeter of water.
    intercept: int  # The Rescale Intercept. Pixels are signed if it is 0.
    padding_value: int | None  # The stored value of a border that no attribute declares.

    @property
    def window_width(self) -> int:
        """The Window Width, which spans the pixel values from air to a thick body.

        The window depends on the scanner alone. A window fitted to each image could reveal a dense
        polyp to the shortcut baseline, which reads the window attributes.
        """
        return round(self.gain * _WINDOW_WATER_MM)

    @property
    def window_center(self) -> int:
        """The Window Center, in rescaled values, at which air is displayed as black."""
        return self.air_value + self.intercept + self.window_width // 2


SCANNERS = (
    Scanner(
        name="Phantom scanner A",
        spacing=(2.0, 2.0),
        air_value=950,
        gain=0.7,
        intercept=-1024,
        padding_value=0,
    ),
    Scanner(
        name="Phantom scanner B",
        spacing=(1.0, 1.0),
        air_value=0,
        gain=0.9,
        intercept=0,
        padding_value=-2048,
    ),
    Scanner(
        name="Phantom scanner C",
        spacing=(1.2, 1.5),
        air_value=150,
        gain=3.5,
        intercept=-1024,
        padding_value=None,
    ),
)


class PhantomStudy:
    """The CT colonography of one synthetic patient.

    The same arguments and the same sequence of calls give the same bytes. `number` identifies the
    patient. By default, the scanner and the polyp's position `polyp_at` are random.
    """

    def __init__(
        self,
        label: Label,
        number: int,
        seed: int = 0,
        scanner: Scanner | None = None,
        polyp_at: float | None = None,
    ) -> None:
        self._rng = np.random.default_rng([seed, number, list(Label).index(label)])
        self.patient_id = f"PHANTOM-{seed}-{number:05d}"
        self._patient_number = number
        self._scanner = scanner or SCANNERS[self._rng.integers(len(SCANNERS))]
        self.body = make_body(self._rng, label, polyp_at)
        self._study_uid = self._generate_uid()
        self._series_count = 0

    def scan_topograms(self, scan_range: ScanRange | None = None) -> list[Dataset]:
        """Scan the two frontal topograms of a colonography: first supine, then prone."""
        return [
            self.scan_topogram(scan_range=scan_range),
            self.scan_topogram(prone=True, scan_range=scan_range),
        ]

    def scan_topogram(
        self, *, prone: bool = False, view: View = View.FRONTAL, scan_range: ScanRange | None = None
    ) -> Dataset:
        """Scan a topogram into a new series, with random padding, mirroring and rotation.

        By default the scan extends from the lung bases to just below the pelvis.
        """
        scanner = self._scanner
        thickness_mm = self._simulate_thickness(view, scan_range, _PRONE_WIDENING if prone else 1)
        pixels = np.rint(scanner.air_value + scanner.gain * thickness_mm).astype(np.int16)
        if scanner.padding_value is not None:
            pad_widths = self._rng.integers(0, 40, (2, 2))
            pixels = np.pad(pixels, pad_widths, constant_values=scanner.padding_value)

        spacing = scanner.spacing
        row_direction = np.array((1, 0, 0) if view is View.FRONTAL else (0, 1, 0))
        column_direction = np.array((0, 0, -1))
        if prone and self._rng.random() < _PRONE_MIRROR_PROBABILITY:
            pixels = pixels[:, ::-1]
            row_direction = -row_direction
        if self._rng.random() < _ROTATION_PROBABILITY:
            pixels = np.rot90(pixels)
            spacing = spacing[::-1]
            row_direction, column_direction = column_direction, -row_direction

        image = self._build_image(
            pixels,
            image_type="LOCALIZER",
            series_description="Topogram",
            patient_position="FFP" if prone else "FFS",
        )
        image.ImageOrientationPatient = [*row_direction.tolist(), *column_direction.tolist()]
        image.PixelSpacing = list(spacing)
        image.WindowCenter = scanner.window_center
        image.WindowWidth = scanner.window_width
        return image

    def scan_slices(self, count: int) -> list[Dataset]:
        """Create a series of `count` blank 512 by 512 axial slices, which a node discards."""
        template = self._build_image(
            np.zeros((512, 512), np.int16),
            image_type="AXIAL",
            series_description="Colon 1.0",
            patient_position="FFS",
        )
        template.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        template.PixelSpacing = [0.7, 0.7]
        images = []
        for instance_number in range(1, count + 1):
            # The slices share the template's elements, so `add_new` must replace those that differ.
            image = Dataset({element.tag: element for element in template})
            image.file_meta = FileMetaDataset()
            image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            image.add_new("SOPInstanceUID", "UI", self._generate_uid())
            image.add_new("InstanceNumber", "IS", instance_number)
            images.append(image)
        return images

    def _simulate_thickness(
        self, view: View, scan_range: ScanRange | None, widening: float
    ) -> Floats:
        """Return the body's water-equivalent thickness at each pixel, off-center and with noise."""
        rng = self._rng
        row_spacing_mm, column_spacing_mm = self._scanner.spacing
        above_mm, below_mm = scan_range or (rng.uniform(25, 60), rng.uniform(440, 470))
        rows_mm = np.arange(-above_mm, below_mm, row_spacing_mm) - DIAPHRAGM_Z_MM * self.body.height
        columns_mm = np.arange(-250, 250, column_spacing_mm) + rng.uniform(-20, 20)
        thickness_mm = project_body(self.body, view, columns_mm / widening, rows_mm)
        thickness_mm += rng.uniform(0.5, 2.5) * rng.standard_normal(thickness_mm.shape, np.float32)
        return thickness_mm

    def _generate_uid(self) -> UID:
        return UID(f"2.25.{int.from_bytes(self._rng.bytes(16))}")

    def _build_image(
        self,
        pixels: NDArray[Any],
        *,
        image_type: str,
        series_description: str,
        patient_position: str,
    ) -> Dataset:
        """Build the first image of a new series, without its orientation and spacing."""
        self._series_count += 1
        image = self._build_study_dataset()
        image.preamble = bytes(128)
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.SOPClassUID = image.file_meta.MediaStorageSOPClassUID = CTImageStorage
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = self._generate_uid()

        image.Modality = "CT"
        image.BodyPartExamined = "COLON"
        image.SeriesInstanceUID = self._generate_uid()
        image.SeriesNumber = self._series_count
        image.SeriesDescription = series_description
        image.PatientPosition = patient_position
        image.FrameOfReferenceUID = self._generate_uid()
        image.PositionReferenceIndicator = ""

        image.ImageType = ["DERIVED", "SECONDARY", image_type, SYNTHETIC_IMAGE_TYPE]
        image.ImageComments = "Synthetic phantom. Not a patient."
        image.AcquisitionDate = image.StudyDate
        image.AcquisitionTime = f"09{self._series_count * 4 % 60:02d}00"  # Four minutes a series.
        image.AcquisitionNumber = 1
        image.InstanceNumber = 1
        image.BurnedInAnnotation = "NO"
        image.ImagePositionPatient = [0, 0, 0]
        image.SliceThickness = None
        image.KVP = 120
        image.RescaleSlope = 1
        image.RescaleIntercept = self._scanner.intercept
        if self._scanner.intercept != 0:
            pixels = pixels.clip(0).astype(np.uint16)
        image.set_pixel_data(
            np.ascontiguousarray(pixels), "MONOCHROME2", 16, generate_instance_uid=False
        )
        return image

    def _build_study_dataset(self) -> Dataset:
        """Build the patient, study and equipment attributes, which all images share."""
        dataset = Dataset()
        dataset.PatientName = f"Phantom^{self._patient_number:05d}"
        dataset.PatientID = self.patient_id
        dataset.PatientBirthDate = ""
        dataset.PatientSex = "O"
        dataset.StudyInstanceUID = self._study_uid
        dataset.StudyID = "1"
        dataset.AccessionNumber = f"PH{self._patient_number:07d}"
        dataset.StudyDate = "20000101"
        dataset.StudyTime = "090000"
        dataset.StudyDescription = "CT colonography (synthetic phantom)"
        dataset.ReferringPhysicianName = ""
        dataset.Manufacturer = PHANTOM_MANUFACTURER
        dataset.ManufacturerModelName = self._scanner.name
        return dataset
