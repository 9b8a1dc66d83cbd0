"""Tests that nothing that identifies a patient reaches a de-identified feed or data set."""

from datetime import date, datetime

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pydicom import DataElement, Dataset, config, dcmread, uid
from pydicom.datadict import DicomDictionary

from tests.support.images import (
    copy_with_attributes,
    create_topogram,
    save_dicom_file,
    transcode_image,
)
from tests.support.pacs import REPORT_STORAGE_SOP_CLASSES, Pacs
from tests.support.stepped_node import (
    LARGE_POLYP_HEADLINE,
    SteppedNode,
    create_topogram_pair,
    get_headline,
    get_withdrawn_uids,
)
from tests.support.validators import collect_validation_errors
from toponode.reports.deidentified.topogram import deidentify_file, has_burned_in_text
from toponode_db.maintenance.restore import restore_backup
from toponode_db.site_key import SiteKey
from toponode_model.dicom import get_scanner_name, read_dicom
from toponode_model.topogram import read_topogram

pytestmark = pytest.mark.filterwarnings("ignore")
TODAY = f"{date.today():%Y%m%d}"
MARKERS_BY_VR = dict.fromkeys(
    ("AE", "CS", "LO", "LT", "PN", "SH", "ST", "UC", "UR", "UT"), "MARKER"
)
MARKERS_BY_VR |= {"DA": TODAY, "DT": f"{TODAY}123456", "TM": "123456", "UI": "1.2.999.31337"}
PRESERVED_KEYWORDS = (
    "SpecificCharacterSet",
    "PhotometricInterpretation",
    "PatientPosition",
    "ImageType",
)
PIXEL_DATA_HEADER = b"\xe0\x7f\x10\x00O"  # The tag, and the first letter of the VR.


def add_marker_attributes(dataset, end_tag):
    """Put a marker in a private attribute, and in text, date and UID attributes.

    Only standard attributes whose tag is less than `end_tag` are set.
    """
    for tag, (vr, _, _, _, keyword) in DicomDictionary.items():
        is_preserved = keyword in PRESERVED_KEYWORDS or (vr == "UI" and tag in dataset)
        if vr in MARKERS_BY_VR and not is_preserved and 0x00080000 < tag < end_tag:
            dataset.add(DataElement(tag, vr, MARKERS_BY_VR[vr], validation_mode=config.IGNORE))
    dataset.private_block(0x0009, "MARKER", create=True).add_new(1, "LO", "MARKER")
    return dataset


def add_identifying_markers(image):
    """Return a copy of `image` with markers in its own attributes and in nested sequences."""
    image = copy_with_attributes(image, ImageType=[*image.ImageType, "MARKER"])
    add_marker_attributes(image, end_tag=0x7FE00000)
    image.StudyDescription = "MARKER colonography"
    for keyword in ("ProcedureCodeSequence", "IssuerOfAccessionNumberSequence", "ContentSequence"):
        item = add_marker_attributes(Dataset(), end_tag=0x00110000)
        item.ContentSequence = [add_marker_attributes(Dataset(), end_tag=0x00110000)]
        setattr(image, keyword, [item])
    return image


def collect_nonstandard_uids(datasets):
    """Return every UID in `datasets`, except those that the DICOM standard defines."""
    elements = (element for dataset in datasets for element in dataset.iterall())
    uids = {element.value for element in elements if element.VR == "UI"}
    return {value for value in uids if not value.startswith("1.2.840.10008")}


def burn_in_name(image):
    text_mask = Image.new("1", image.pixel_array.shape[::-1])
    ImageDraw.Draw(text_mask).text((20, 20), "DOE, JANE", 1, font_size=14)
    return copy_with_attributes(
        image, np.where(text_mask, image.pixel_array.max(), image.pixel_array)
    )


@pytest.fixture
def archive(exit_stack):
    return exit_stack.enter_context(
        Pacs("archive", (*REPORT_STORAGE_SOP_CLASSES, uid.CTImageStorage))
    )


@pytest.fixture
def feed(site, archive, pacs):
    """A node that sends de-identified copies to `archive`, and identified reports to `pacs`."""
    return site.configure(
        archive.build_destination_settings(deidentify=True), pacs.build_destination_settings()
    )


def test_feed_contains_no_original_marker_uid_or_date(feed, archive, pacs):
    sources = [add_identifying_markers(image) for image in create_topogram_pair("large")]
    feed.send(*sources).run_worker_and_deliver()
    assert [instance.Modality for instance in archive.stored] == ["CT", "CT", "SR", "OT"]
    assert [get_headline(instance) for instance in archive.stored[2:]] == [LARGE_POLYP_HEADLINE] * 2
    feed.run_command("queue", "retract", 2)
    feed.run_worker_and_deliver()
    device_uid = pacs.stored[0].ContentSequence[4].UID  # Identifies the product, not a patient.
    identifying_uids = collect_nonstandard_uids([*sources, *pacs.stored]) - {device_uid}
    forbidden_values = "MARKER", TODAY, "123456", "12:34", *identifying_uids
    for encoded_instance in archive.offered:
        header_text = encoded_instance.partition(PIXEL_DATA_HEADER)[0].decode("latin-1")
        assert [value for value in forbidden_values if value in header_text] == []
    assert (
        len({(instance.PatientID, instance.StudyInstanceUID) for instance in archive.stored}) == 1
    )
    assert get_withdrawn_uids(archive) == {
        instance.SOPInstanceUID for instance in archive.stored[:4]
    }
    assert len(archive.stored) == 8
    assert len({instance.SOPInstanceUID for instance in archive.stored}) == 8
    assert {instance.PatientID for instance in pacs.stored} == {"MARKER"}
    assert all(instance.DeidentificationMethodCodeSequence for instance in archive.stored)
    assert (archive.stored[0].pixel_array == sources[0].pixel_array).all()


@pytest.mark.slow
def test_deidentified_objects_are_valid(feed, archive, tmp_path, samples_directory):
    feed.configure(
        archive.build_destination_settings(deidentify=True),
        senders=[{"ae_title": "STORESCU", "studies": "all"}],
    )
    real_topogram = dcmread(samples_directory / "topograms/siemens-prone-frontal.dcm")
    feed.send(
        real_topogram, *map(add_identifying_markers, create_topogram_pair("large"))
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    feed.run_command("queue", "retract", 1)
    feed.run_worker_and_deliver()
    assert {instance.Modality for instance in archive.stored} == {"CT", "SR", "OT", "KO"}
    for instance in archive.stored:
        assert not collect_validation_errors(save_dicom_file(instance, tmp_path / "object.dcm"))


def test_pseudonyms_are_stable_across_backup_and_restore(feed, archive, tmp_path):
    feed.send(
        create_topogram(PatientID="A", StudyDate="20200101")
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    feed.run_command("backup", tmp_path / "copy")
    restore_backup(tmp_path / "copy", tmp_path / "restored")
    with SteppedNode(tmp_path / "again", data_dir=tmp_path / "restored") as restored:
        restored.configure(archive.build_destination_settings(deidentify=True), wait_seconds=0)
        restored.send(
            create_topogram(PatientID="A", StudyDate="20200131"), create_topogram(PatientID="B")
        ).run_worker_and_deliver()
        first, second, third = (
            instance for instance in archive.stored if instance.Modality == "CT"
        )
        assert first.PatientID == second.PatientID
        assert first.PatientID != third.PatientID
        study_dates = [
            datetime.strptime(instance.StudyDate, "%Y%m%d") for instance in (first, second)
        ]
        assert (study_dates[1] - study_dates[0]).days == 30
        # The node recognizes its own copies if they are forwarded back, and creates no job.
        assert len(restored.send(first, second).list_jobs()) == 3


@pytest.mark.parametrize(
    "add_burned_in_text",
    [burn_in_name, lambda image: copy_with_attributes(image, BurnedInAnnotation="YES")],
)
def test_image_with_burned_in_text_is_withheld(feed, archive, pacs, add_burned_in_text):
    supine, prone = create_topogram_pair()
    feed.send(supine, add_burned_in_text(prone)).run_worker_and_deliver()
    feed.run_command("queue", "retry", "--withheld", expect_success=False)
    feed.run_worker_and_deliver()
    assert not archive.offered
    assert feed.list_jobs()[0].deliveries[0].reason_code == "burned_in"
    assert len(pacs.stored) == 2


def test_pending_identified_reports_are_withheld_once_deidentify_is_set(site, archive):
    site.configure(archive.build_destination_settings()).send(*create_topogram_pair()).run_worker()
    site.configure(archive.build_destination_settings(deidentify=True)).deliver()
    assert not archive.offered
    site.run_command("queue", "retry", "--withheld")
    site.run_worker_and_deliver()
    assert [instance.PatientIdentityRemoved for instance in archive.stored] == ["YES"] * 4


def test_dataset_import_uses_the_feed_pseudonyms(feed, archive, tmp_path):
    sources = [add_identifying_markers(image) for image in create_topogram_pair()]
    feed.send(*sources).run_worker_and_deliver()
    for index, instance in enumerate([*sources, burn_in_name(create_topogram())]):
        save_dicom_file(instance, tmp_path / f"in/none/MARKER{index}.dcm")
    summary = feed.run_json_command(
        "dataset", "import", tmp_path / "in", "--out", tmp_path / "out", "--deidentify"
    )
    assert summary["images"] == 2
    assert "text in its pixels" in summary["left_out"][0]["reason"]
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(b"MARKER" in bytes(path) + path.read_bytes() for path in files)
    copy_uids = {dcmread(path).SOPInstanceUID for path in files if path.suffix == ".dcm"}
    assert copy_uids == {instance.SOPInstanceUID for instance in archive.stored[:2]}
    assert archive.stored[0].PatientID in (tmp_path / "out/manifest.csv").read_text()


def test_deidentified_copy_keeps_pixels_and_scanner(samples_directory, tmp_path):
    compressed = save_dicom_file(
        transcode_image(create_topogram(), uid.JPEGLossless, tmp_path), tmp_path / "jpeg.dcm"
    )
    for file in (*samples_directory.glob("topograms/*.dcm"), compressed):
        source = read_dicom(file)
        assert not has_burned_in_text(source), file
        assert has_burned_in_text(burn_in_name(source)), file
        copy = read_dicom(deidentify_file(file, SiteKey())[1])
        assert (read_topogram(copy).pixels == read_topogram(source).pixels).all()
        assert get_scanner_name(copy) == get_scanner_name(source)


def test_identified_retraction_fails_once_deidentify_is_set(site, archive):
    site.configure(archive.build_destination_settings()).send(
        *create_topogram_pair()
    ).run_worker_and_deliver()
    site.configure(archive.build_destination_settings(deidentify=True)).run_command(
        "queue", "retract", 1, 2
    )
    assert "by hand" in site.run_worker_and_deliver().list_jobs()[0].deliveries[-1].reason
    assert len(archive.offered) == 2


def test_retraction_uses_original_pseudonym_after_merge(site, archive):
    supine, prone = create_topogram_pair(PatientID="OLD")
    site.configure(archive.build_destination_settings(deidentify=True), wait_seconds=0).send(
        supine
    ).run_worker_and_deliver()
    site.send(copy_with_attributes(prone, IssuerOfPatientID="LATE")).run_worker_and_deliver()
    site.send(copy_with_attributes(supine, PatientID="KEPT")).run_worker_and_deliver().run_command(
        "queue", "merge", 1, "--patient", "KEPT"
    )
    sent_uids = {instance.SOPInstanceUID for instance in archive.stored}
    site.run_worker_and_deliver().run_command("queue", "retract", 1, 2)
    site.run_worker_and_deliver()
    assert len({instance.PatientID for instance in archive.stored}) == 1
    assert get_withdrawn_uids(archive) == sent_uids
