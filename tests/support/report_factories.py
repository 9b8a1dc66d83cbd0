"""Builds the input of the report builders for tests, without a neural network or a bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from io import BytesIO
from typing import Any

import numpy as np
from pydicom import Dataset, config, dcmread, dcmwrite
from pydicom.datadict import tag_for_keyword
from pydicom.tag import ItemTag
from pydicom.uid import CTImageStorage

from toponode.reports.acquisition import get_patient_position
from toponode.reports.build import build_reports
from toponode.reports.report_input import (
    ImageResult,
    ReportInput,
    Revision,
    SourceImage,
    StudyResult,
)
from toponode.reports.report_text import format_source_label
from toponode.reports.retraction import build_study_rejection_note
from toponode.study_attributes import read_study_attributes
from toponode_db.records import Result
from toponode_model.assessment import Attention
from toponode_model.dicom import read_dicom
from toponode_model.enums import LABELS_BY_CLASS_COUNT, View
from toponode_model.evaluation_record import DetectionMetrics, Evaluation, SizeMetrics
from toponode_model.manifest import (
    WEIGHTS_FILE_NAME,
    Calibration,
    DistributionSummary,
    Manifest,
    NetworkSpec,
    Preprocessing,
    Training,
)
from toponode_model.phantom.scanner import SCANNERS
from toponode_model.records import Estimate
from toponode_model.topogram import Topogram

_FIXED_TIME = datetime(2020, 1, 1, tzinfo=UTC)
_HEADER = {
    "ImageType": "ORIGINAL\\PRIMARY\\LOCALIZER",
    "SOPClassUID": CTImageStorage,
    "SOPInstanceUID": "2.25.3",
    "SeriesInstanceUID": "2.25.2",
    "StudyInstanceUID": "2.25.1",
    "StudyDate": "20200101",
    "StudyTime": "082000",
    "AcquisitionTime": "082703.34",
    "AccessionNumber": "ACC-1",
    "StudyDescription": "CT colonography",
    "StudyID": "1",
    "ReferringPhysicianName": "Test^Referrer",
    "PatientName": "Test^Patient",
    "PatientID": "TEST-1",
    "IssuerOfPatientID": "TEST-SITE",
    "PatientBirthDate": "19600101",
    "PatientSex": "F",
    "PatientPosition": "FFP",
}

# Each value is a Specific Character Set, its Python codec, and a fictitious name.
NAMES_BY_SCRIPT = {
    "latin-1": ("ISO_IR 100", "latin_1", "Prüfung^Ærøé"),
    "cyrillic": ("ISO_IR 144", "iso8859_5", "Тест^Пациент"),
    "japanese-iso-2022": ("\\ISO 2022 IR 87", "iso2022_jp", "Test^Kanja=試験^患者=しけん^かんじゃ"),
    "japanese-utf-8": ("ISO_IR 192", "utf_8", "Test^Kanja=試験^患者=しけん^かんじゃ"),
}

type RawValue = str | bytes | None


def _encode_attributes(attributes: Mapping[str, RawValue]) -> bytes:
    """Encode Implicit VR Little Endian without pydicom, so that malformed values are possible."""
    stream = b""
    for keyword in sorted(attributes, key=tag_for_keyword):
        value = attributes[keyword]
        if value is None:
            continue
        data = value.encode() if isinstance(value, str) else value
        if len(data) % 2:
            data += b" "
        stream += _encode_element(tag_for_keyword(keyword), data)
    return stream


def encode_raw_sequence(*items: Mapping[str, RawValue]) -> bytes:
    """Encode `items` as the raw value of a sequence attribute, for `make_source`."""
    return b"".join(_encode_element(int(ItemTag), _encode_attributes(item)) for item in items)


def _encode_element(tag: int, data: bytes) -> bytes:
    group, element = (half.to_bytes(2, "little") for half in divmod(tag, 0x10000))
    return group + element + len(data).to_bytes(4, "little") + data


def make_source(**changes: RawValue) -> Dataset:
    """Return a localizer's header, as read from a file. A value of None removes an attribute."""
    return read_dicom(_encode_attributes(_HEADER | changes))


def make_source_in_script(script: str) -> Dataset:
    """Return a header whose Patient's Name is that of `script` in NAMES_BY_SCRIPT."""
    character_set, codec, name = NAMES_BY_SCRIPT[script]
    return make_source(SpecificCharacterSet=character_set, PatientName=name.encode(codec))


def make_topogram(
    shape: tuple[int, int] = (240, 200),
    spacing: tuple[float, float] = (2.0, 2.0),
    view: View = View.FRONTAL,
    level: float = 0.7,
) -> Topogram:
    """Return a topogram whose pixels all have the intensity `level`."""
    center = shape[0] * spacing[0] / 2, shape[1] * spacing[1] / 2
    return Topogram(np.full(shape, level, np.float32), spacing, view, center, "0" * 64)


def make_estimate(low):
    """Return an estimate whose confidence interval starts at `low`."""
    return Estimate(value=low + 0.1, low=low, high=min(1, low + 0.2))


def copy_with_evaluations(manifest, *changes):
    """Return a copy of `manifest` with one passing evaluation for each dictionary of `changes`.

    Without `changes`, the evaluations validate the model for the phantoms' scanners.
    """
    metrics = DetectionMetrics(
        with_polyps=40,
        without_polyps=60,
        sensitivity=Estimate(value=0.82, low=0.70, high=0.91),
        specificity=Estimate(value=0.77, low=0.65, high=0.86),
        auc=Estimate(value=0.85, low=0.78, high=0.92),
        auc_over_shortcuts=Estimate(value=0.1, low=0.02, high=0.2),
    )
    passing_fields = dict(metrics) | {
        "at": _FIXED_TIME,
        "dataset": "test",
        "synthetic": False,
        "unseen": True,
        "shared_patients": 0,
        "looks": 1,
        "bundle_checksum": manifest.checksum,
        "weights_checksum": manifest.weights_checksum,
        "size": SizeMetrics(auc=make_estimate(0.8), large_called_large=make_estimate(0.8)),
        "scanners": {f"Toponode {scanner.name}": metrics for scanner in SCANNERS},
    }
    changes = changes or ({"held_out": True}, {})
    evaluations = tuple(Evaluation(**passing_fields | change) for change in changes)
    training = manifest.training.model_copy(update={"synthetic": False})
    return manifest.model_copy(update={"evaluations": evaluations, "training": training})


def make_manifest(
    classes: int = 2, *, threshold: float = 0.35, synthetic: bool = False, validated: bool = False
) -> Manifest:
    manifest = Manifest(
        name="test-model",
        created=_FIXED_TIME,
        network=NetworkSpec(),
        classes=LABELS_BY_CLASS_COUNT[classes],
        views=(View.FRONTAL,),
        preprocessing=Preprocessing(size=256, spacing_mm=2),
        calibration=Calibration(temperature=1),
        threshold=threshold,
        training=Training(
            dataset="test",
            fingerprint="0",
            synthetic=synthetic,
            protocol="patient",
            patients=200,
            images=400,
            seconds=1,
            settings={},
        ),
        reference=DistributionSummary(
            images=1, flagged=0, not_assessed=0, scores=[1] + [0] * 9, scanners={}
        ),
        checksums={WEIGHTS_FILE_NAME: "0"},
    )
    return copy_with_evaluations(manifest) if validated else manifest


def make_image(
    score: float = 0.87,
    classes: int = 2,
    *,
    reason: str | None = None,
    topogram: Topogram | None = None,
    source: Dataset | None = None,
    threshold: float = 0.35,
    size: str | None = "large",
) -> ImageResult:
    """Return the result for one image, which is prone unless `source` says otherwise.

    `size` applies only to a polyp found by a three-class model. A `reason` makes the image not
    assessed but keeps its probabilities, so that a test can check that no report shows them.
    """
    topogram = topogram or make_topogram()
    source = source or make_source()
    class_fractions = {"polyp": 1.0} if classes == 2 else {"small": 0.25, "large": 0.75}
    probabilities = {"none": 1 - score} | {
        label: score * fraction for label, fraction in class_fractions.items()
    }
    heatmap = np.zeros((8, 8), np.float32)
    heatmap[2, 5] = 1  # Above the body's center, and to its right in the image.
    attention = Attention(heatmap, topogram.center[0] - 256, topogram.center[1] - 256, 512)
    if reason:
        verdict = "not_assessed"
    elif score >= threshold:
        verdict = "polyp_found"
    else:
        verdict = "no_polyp_found"
    result = Result(
        verdict=verdict,
        reason=reason,
        size=size if classes == 3 and verdict == "polyp_found" else None,
        probabilities=probabilities,
        distance=0.5,
        image_label=format_source_label(source),
        bundle="b",
        bundle_checksum="c",
        graph_checksum="g",
        runtime="onnx",
        validated=False,
        position=get_patient_position(source),
        attention=attention.as_json(),
    )
    return ImageResult(result, SourceImage(source, topogram))


def make_supine_image(
    score: float = 0.1, classes: int = 2, number: int = 1, **changes: Any
) -> ImageResult:
    """Return the result for a supine image of the same study. `number` varies its UIDs."""
    source = make_source(
        SOPInstanceUID=f"2.25.4{number}",
        SeriesInstanceUID=f"2.25.5{number}",
        PatientPosition="HFS",
        AcquisitionTime=f"0820{number:02}",
    )
    return make_image(score, classes, source=source, **changes)


def make_report_input(
    score: float = 0.87,
    classes: int = 2,
    *,
    manifest: Manifest | None = None,
    others: Sequence[ImageResult] = (),
    reason: str | None = None,
    topogram: Topogram | None = None,
    source: Dataset | None = None,
    size: str | None = "large",
    **revision_fields: Any,
) -> ReportInput:
    """Return the input for a study of the images in `others`, followed by one from `make_image`."""
    manifest = manifest or make_manifest(classes)
    last_image = make_image(
        score,
        classes,
        reason=reason,
        topogram=topogram,
        source=source,
        threshold=manifest.threshold,
        size=size,
    )
    images = [
        replace(image, result=replace(image.result, validated=manifest.validated))
        for image in (*others, last_image)
    ]
    results = [image.result for image in images]
    study = StudyResult(results, sum(result.verdict == "not_assessed" for result in results))
    revision = Revision(header=last_image.image.source, **revision_fields)
    return ReportInput(study, images, manifest, revision)


def read_reports(report_input: ReportInput) -> tuple[Dataset, Dataset]:
    """Build the SR and the capture, and parse them as an archive would."""
    sr, sc = build_reports(report_input)
    return dcmread(BytesIO(sr.data)), dcmread(BytesIO(sc.data))


def build_rejection_note_for_source(source: Dataset, reports):
    """Build the rejection note for `reports` as the node does, from the stored `source` image."""
    stream = BytesIO()
    with config.disable_value_validation():
        source = Dataset(dict(source.items()))
        source.SOPClassUID = CTImageStorage
        dcmwrite(stream, source, implicit_vr=True, little_endian=True)
        return build_study_rejection_note(
            read_study_attributes(source, ""), stream.getvalue(), reports, None
        )
