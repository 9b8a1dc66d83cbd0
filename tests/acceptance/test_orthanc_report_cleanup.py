"""Tests that the Orthanc rule (a Lua script) deletes only the node's obsolete reports.

The node sends its reports to a scripted PACS, and each test relays them to a real Orthanc in the
order that it needs. Most tests share one Orthanc, whose forwarding always fails because it has no
modality "toponode".
"""

import itertools
import lzma
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import pytest
from pydicom import Dataset, dcmread
from pydicom.uid import CTImageStorage, generate_uid
from pynetdicom import build_context

from tests.support.images import copy_with_attributes, create_topogram, encode_dicom_file
from tests.support.node import request_association
from tests.support.ohif import DICOMWEB_PLUGIN
from tests.support.orthanc import FORWARDING_SCRIPT, Orthanc
from tests.support.pacs import REPORT_STORAGE_SOP_CLASSES, Pacs
from tests.support.polling import wait_until
from tests.support.stepped_node import SteppedNode, create_topogram_pair
from toponode.service.demo import LOOPBACK

REPOSITORY_ROOT = Path(__file__).parents[2]
RELEASE_0_1_0_DATABASE = REPOSITORY_ROOT / "tests/releases/corrections-0.1.0/toponode.sqlite.xz"

# Orthanc runs its callbacks asynchronously, in order. This addition to the rule logs each marker
# instance, which proves that the callbacks of all earlier instances have finished.
MARKER_LOGGING_SCRIPT = """
local on_stored_instance = OnStoredInstance
function OnStoredInstance(instance_id, tags)
  on_stored_instance(instance_id, tags)
  if tags.PatientID == "MARKER" then print("processed " .. instance_id) end
end
"""


@dataclass(frozen=True)
class StudyHistory:
    """The node's output for one study with three revisions.

    A negative supine topogram causes the first revision, and a late positive prone topogram the
    second. Retracting the prone topogram's job causes the rejection note and the third revision.
    """

    topograms: list[Dataset]
    first: list[Dataset]  # Each revision is [SR, capture].
    second: list[Dataset]
    note: Dataset  # Lists the second revision.
    third: list[Dataset]


def run_node_until_idle(site, pacs):
    """Return the instances that the node sends until it is idle."""
    stored_count = len(pacs.stored)
    site.run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    return pacs.stored[stored_count:]


def select_modalities(instances, *modalities):
    return [instance for instance in instances if instance.Modality in modalities]


def get_uids(instances):
    return sorted(instance.SOPInstanceUID for instance in instances)


def store_instances(archive, *instances, calling_ae_title="TOPONODE"):
    syntaxes = {(item.SOPClassUID, item.file_meta.TransferSyntaxUID) for item in instances}
    contexts = [build_context(*syntax) for syntax in syntaxes]
    association = request_association(archive.port, contexts, calling_ae_title, "ORTHANC")
    statuses = [association.send_c_store(instance).Status for instance in instances]
    association.release()
    assert set(statuses) == {0}


def read_log(archive):
    return (archive.directory / "log").read_text()


def wait_for_callbacks(archive):
    tags = {"PatientID": "MARKER", "SOPClassUID": CTImageStorage}
    marker_id = archive.request_json("/tools/create-dicom", {"Tags": tags})["ID"]
    wait_until(lambda: f"processed {marker_id}" in read_log(archive))
    archive.send_request(f"/instances/{marker_id}", method="DELETE")


def get_stored_uids(archive):
    """Return the SOP Instance UIDs that remain after the rule has processed every instance."""
    wait_for_callbacks(archive)
    instances = archive.request_json("/instances?expand")
    return sorted(instance["MainDicomTags"]["SOPInstanceUID"] for instance in instances)


def delete_all_patients(archive):
    for patient_id in archive.request_json("/patients"):
        archive.send_request(f"/patients/{patient_id}", method="DELETE")


def add_references(note, instances):
    """Return a copy of `note` whose evidence also lists `instances`."""
    note = copy_with_attributes(note)
    for instance in instances:
        instance_item = Dataset()
        instance_item.ReferencedSOPClassUID = instance.SOPClassUID
        instance_item.ReferencedSOPInstanceUID = instance.SOPInstanceUID
        series_item = Dataset()
        series_item.SeriesInstanceUID = instance.SeriesInstanceUID
        series_item.ReferencedSOPSequence = [instance_item]
        note.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence.append(
            series_item
        )
    return note


def copy_with_new_uid(instance, **attributes):
    return copy_with_attributes(instance, SOPInstanceUID=generate_uid(), **attributes)


def copy_with_time(instance, timestamp):
    content_date, content_time, utc_offset = timestamp.split()
    return copy_with_new_uid(
        instance,
        ContentDate=content_date,
        ContentTime=content_time,
        TimezoneOffsetFromUTC=utc_offset,
    )


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    with Pacs() as pacs, SteppedNode(tmp_path_factory.mktemp("history") / "site") as site:
        site.configure(pacs.build_destination_settings())
        supine, prone = create_topogram_pair("none", "large")
        first = run_node_until_idle(site.send(supine), pacs)
        second = run_node_until_idle(site.send(prone), pacs)
        site.run_command("queue", "retract", 2)
        note, *third = run_node_until_idle(site, pacs)
    for revision in (first, second, third):
        assert [report.Modality for report in revision] == ["SR", "OT"]
    return StudyHistory([supine, prone], first, second, note, third)


@pytest.fixture(scope="module")
def shared_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared") / "orthanc"
    plugins = [str(DICOMWEB_PLUGIN)] if DICOMWEB_PLUGIN.exists() else []
    settings = {"OverwriteInstances": True, "SyncStorageArea": False, "Plugins": plugins}
    with Orthanc(directory, FORWARDING_SCRIPT + MARKER_LOGGING_SCRIPT, **settings) as archive:
        yield archive


@pytest.fixture
def archive(shared_archive):
    """An empty Orthanc. The rule must log no error other than the failure to forward."""
    delete_all_patients(shared_archive)
    log_offset = len(read_log(shared_archive))
    yield shared_archive
    log_lines = read_log(shared_archive)[log_offset:].splitlines()
    errors = [line for line in log_lines if "Toponode rule: error" in line]
    assert [line for line in errors if "cannot forward" not in line] == []


def test_newer_revision_replaces_older_although_forwarding_fails(archive, history):
    store_instances(archive, *history.topograms, calling_ae_title="SCANNER")
    store_instances(archive, *history.first, *history.second)
    assert get_stored_uids(archive) == get_uids([*history.topograms, *history.second])
    assert "cannot forward" in read_log(archive)
    assert f"deleted report {history.first[0].SOPInstanceUID}, replaced" in read_log(archive)


def test_note_deletes_listed_reports_and_stays(archive, history):
    store_instances(archive, *history.second, history.note)
    assert get_stored_uids(archive) == get_uids([history.note])
    store_instances(archive, *history.second)
    assert get_stored_uids(archive) == get_uids([history.note])


@pytest.mark.parametrize_thorough(
    "order", ["0123", "3210", "2301"], list(itertools.permutations("0123"))
)
def test_result_does_not_depend_on_arrival_order(archive, history, order):
    messages = history.first, history.second, [history.note], history.third
    for index in order:
        store_instances(archive, *messages[int(index)])
        wait_for_callbacks(archive)
    assert get_stored_uids(archive) == get_uids([history.note, *history.third])


@pytest.mark.parametrize("modality", ["SR", "OT"])
def test_destination_with_one_report_type_keeps_newest_after_resends(archive, history, modality):
    first, second = select_modalities([*history.first, *history.second], modality)
    for report in (first, second, first, second):
        store_instances(archive, report)
        wait_for_callbacks(archive)
    assert get_stored_uids(archive) == get_uids([second])


def test_full_retraction_leaves_only_what_the_node_sent_afterwards(archive, site, pacs):
    site.configure(pacs.build_destination_settings())
    retracted = run_node_until_idle(site.send(create_topogram("large")), pacs)
    site.run_command("queue", "retract", 1)
    withdrawal = run_node_until_idle(site, pacs)
    store_instances(archive, *retracted, *withdrawal)
    assert get_stored_uids(archive) == get_uids(withdrawal)


def test_note_never_deletes_instances_that_the_node_did_not_create(archive, history):
    report, capture = history.first
    from_scanner = [*history.topograms, copy_with_new_uid(report), copy_with_new_uid(capture)]
    uploaded = copy_with_new_uid(capture)
    from_node_ae_title = [
        copy_with_new_uid(report, Manufacturer="Other vendor"),
        copy_with_new_uid(capture, Manufacturer="Other vendor"),
        copy_with_new_uid(history.topograms[0], SeriesNumber=9002, SeriesInstanceUID="2.25.1"),
    ]
    foreign = [*from_scanner, uploaded, *from_node_ae_title]
    note = add_references(history.note, foreign)
    store_instances(archive, *from_scanner, calling_ae_title="SCANNER")
    archive.send_request("/instances", encode_dicom_file(uploaded))
    store_instances(archive, *from_node_ae_title, *history.second, note, *history.third)
    assert get_stored_uids(archive) == get_uids([*foreign, note, *history.third])


def test_report_that_another_sender_overwrote_stays(archive, history):
    store_instances(archive, *history.second)
    edited = copy_with_attributes(history.second[1], ImageComments="Annotated by a reader")
    store_instances(archive, edited, calling_ae_title="WORKSTATION")
    store_instances(archive, history.note, *history.third)
    assert get_stored_uids(archive) == get_uids([edited, history.note, *history.third])


@pytest.mark.parametrize("replacements", [{"PatientID": "OTHER"}, {"StudyDescription": "Edited"}])
def test_copies_that_orthanc_modified_stay(archive, history, replacements):
    store_instances(archive, *history.second)
    [patient_id] = archive.request_json("/patients")
    kept_tags = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
    [study_id] = archive.request_json("/studies")
    path = f"/patients/{patient_id}" if "PatientID" in replacements else f"/studies/{study_id}"
    archive.send_request(
        f"{path}/modify", {"Replace": replacements, "Keep": kept_tags, "Force": True}
    )
    store_instances(archive, history.note)
    assert get_stored_uids(archive) == get_uids([*history.second, history.note])


def test_notes_and_revisions_from_other_senders_delete_nothing(archive, history):
    store_instances(archive, *history.second)
    uploaded_note = copy_with_new_uid(history.note)
    archive.send_request("/instances", encode_dicom_file(uploaded_note))
    store_instances(archive, history.note, *history.third, calling_ae_title="WORKSTATION")
    expected = [*history.second, uploaded_note, history.note, *history.third]
    assert get_stored_uids(archive) == get_uids(expected)


def test_key_object_selection_with_another_title_deletes_nothing(archive, history):
    selection = copy_with_attributes(history.note)
    selection.ConceptNameCodeSequence[0].CodeValue = "113000"  # Of Interest
    store_instances(archive, *history.second, selection)
    assert get_stored_uids(archive) == get_uids([*history.second, selection])


def test_reports_received_by_stow_rs_stay(archive, site):
    if not DICOMWEB_PLUGIN.exists():
        pytest.skip(f"{DICOMWEB_PLUGIN} is missing")
    site.configure({"name": "web", "url": f"{archive.url}/dicom-web", "research_archive": True})
    site.send(
        create_topogram("large")
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    retracted_uids = get_stored_uids(archive)
    assert len(retracted_uids) == 2
    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()
    assert set(get_stored_uids(archive)) > set(retracted_uids)
    for instance_id in archive.request_json("/instances"):
        metadata = archive.request_json(f"/instances/{instance_id}/metadata?expand")
        assert metadata["Origin"] == "Plugins"
        assert "HttpUsername" not in metadata


def test_deidentified_feed_loses_retracted_reports_and_keeps_topograms(archive, site, exit_stack):
    feed = exit_stack.enter_context(Pacs(classes=[*REPORT_STORAGE_SOP_CLASSES, CTImageStorage]))
    site.configure(feed.build_destination_settings(deidentify=True))
    supine, prone = create_topogram_pair("none", "large")
    run_node_until_idle(site.send(supine), feed)
    run_node_until_idle(site.send(prone), feed)
    site.run_command("queue", "retract", 2)
    newest_revision = select_modalities(run_node_until_idle(site, feed), "SR", "OT")
    store_instances(archive, *feed.stored)
    expected = [*select_modalities(feed.stored, "CT", "KO"), *newest_revision]
    assert get_stored_uids(archive) == sorted(set(get_uids(expected)))


@pytest.mark.parametrize(
    "other_patient",
    [{"PatientID": "OTHER"}, {"IssuerOfPatientID": "OTHER"}],
    ids=["other-id", "other-issuer"],
)
def test_other_patient_with_same_study_uid_keeps_reports(
    archive, history, site, pacs, other_patient
):
    site.configure(pacs.build_destination_settings())
    other_reports = run_node_until_idle(
        site.send(copy_with_attributes(history.topograms[0], **other_patient)), pacs
    )
    store_instances(
        archive, *other_reports, *history.first, *history.second, history.note, *history.third
    )
    assert get_stored_uids(archive) == get_uids([*other_reports, history.note, *history.third])


def test_sr_in_another_series_deletes_its_predecessor_with_its_capture(archive, history):
    merged_revision = [
        copy_with_attributes(
            report, PatientID="KEPT", SeriesInstanceUID=f"{report.SeriesInstanceUID}.1"
        )
        for report in history.second
    ]
    store_instances(archive, *history.first, *merged_revision)
    assert get_stored_uids(archive) == get_uids(merged_revision)


def test_note_under_merged_patient_deletes_reports_under_former_patient(archive, history):
    note = copy_with_attributes(history.note, PatientID="KEPT")
    store_instances(archive, *history.second, note)
    assert get_stored_uids(archive) == get_uids([note])


@pytest.mark.parametrize(
    ("earlier_timestamp", "later_timestamp"),
    [
        ("20270101 120000.25 +0000", "20270101 120000.5 +0000"),
        ("20280301 080000 +0900", "20280229 233000 +0000"),
        ("20270101 000000 +0000", "20261231 203100 -0330"),
    ],
)
def test_equal_revision_numbers_are_ordered_by_utc_content_time(
    archive, history, earlier_timestamp, later_timestamp
):
    earlier = [copy_with_time(report, earlier_timestamp) for report in history.second]
    later = [copy_with_time(report, later_timestamp) for report in history.second]
    store_instances(archive, earlier[0], later[0], later[1], earlier[1])
    assert get_stored_uids(archive) == get_uids(later)


def test_equal_revision_numbers_without_utc_offset_are_ordered_by_arrival(archive, history):
    earlier = copy_with_new_uid(history.second[1], TimezoneOffsetFromUTC=None)
    later = copy_with_new_uid(earlier)
    store_instances(archive, earlier)
    arrival_second = int(time.time())
    wait_until(lambda: int(time.time()) > arrival_second)  # The resolution of ReceptionDate.
    store_instances(archive, later)
    assert get_stored_uids(archive) == get_uids([later])


def test_lower_revision_created_later_by_restored_node_stays(archive, history):
    before_restore = [copy_with_time(report, "20270101 120000 +0000") for report in history.third]
    after_restore = [copy_with_time(report, "20270102 120000 +0000") for report in history.second]
    store_instances(archive, *before_restore, *after_restore)
    assert get_stored_uids(archive) == get_uids([*before_restore, *after_restore])


def test_reports_of_release_0_1_0_stay_until_a_revision_replaces_them(
    archive, tmp_path, pacs, exit_stack
):
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    database_path = data_directory / "toponode.sqlite"
    database_path.write_bytes(lzma.decompress(RELEASE_0_1_0_DATABASE.read_bytes()))
    with closing(sqlite3.connect(database_path)) as connection:
        blobs = [dcmread(BytesIO(data)) for (data,) in connection.execute("SELECT data FROM blobs")]
    study = [instance for instance in blobs if instance.PatientID == "QUOTED"]
    per_image_reports = select_modalities(study, "SR", "OT")
    assert len(per_image_reports) == 4
    other_issuer = copy_with_new_uid(per_image_reports[1], IssuerOfPatientID="OTHER")
    store_instances(archive, *per_image_reports, other_issuer)
    assert get_stored_uids(archive) == get_uids([*per_image_reports, other_issuer])

    site = exit_stack.enter_context(SteppedNode(tmp_path / "site", data_dir=data_directory))
    run_node_until_idle(site.configure(pacs.build_destination_settings()), pacs)
    late_image = create_topogram(
        PatientID="QUOTED", StudyInstanceUID="2.25.4", AccessionNumber="A4"
    )
    revision = run_node_until_idle(site.send(late_image), pacs)
    assert len(revision) == 2
    store_instances(archive, *revision)
    assert get_stored_uids(archive) == get_uids([*revision, other_issuer])
    store_instances(archive, *per_image_reports)
    assert get_stored_uids(archive) == get_uids([*revision, other_issuer])


def test_rule_cleans_existing_studies_at_startup_and_uses_configured_ae_title(tmp_path, history):
    archive = Orthanc(
        tmp_path / "orthanc", "function OnStoredInstance() end" + MARKER_LOGGING_SCRIPT
    )
    foreign_report = history.second[0]
    other_study = [
        copy_with_new_uid(report, StudyInstanceUID="2.25.1")
        for report in (history.first[1], history.second[1])
    ]
    with archive:
        store_instances(archive, foreign_report, calling_ae_title="TOPONODE")
        store_instances(
            archive, history.second[1], history.note, *other_study, calling_ae_title="AI_NODE"
        )
        assert len(get_stored_uids(archive)) == 5

    rule = FORWARDING_SCRIPT.replace('NODE_AE_TITLE = "TOPONODE"', 'NODE_AE_TITLE = "AI_NODE"')
    (archive.directory / "script.lua").write_text(rule + MARKER_LOGGING_SCRIPT)
    expected_uids = get_uids([foreign_report, history.note, other_study[1]])
    with archive:
        wait_until(lambda: get_stored_uids(archive) == expected_uids)
        # Without OverwriteInstances, a duplicate does not change who sent the stored file.
        store_instances(archive, foreign_report, calling_ae_title="AI_NODE")
        assert get_stored_uids(archive) == expected_uids


def test_node_stays_healthy_when_orthanc_cannot_commit_to_a_replaced_report(
    start_orthanc, node, monkeypatch
):
    """The modality is added last, so Orthanc first answers after it has deleted revision 1."""
    monkeypatch.setattr("toponode.delivery.timing.INITIAL_COMMITMENT_DELAY_SECONDS", 0.1)
    archive = start_orthanc(lua=FORWARDING_SCRIPT + MARKER_LOGGING_SCRIPT)
    node.configure(
        archive.build_destination_settings(research_archive=True, commitment=True)
    ).start()
    for job_count, image in enumerate(create_topogram_pair("none", "large"), start=1):
        node.send(image)
        node.wait_until_idle(job_count)
    newest_uids = get_stored_uids(archive)
    assert len(newest_uids) == 2

    archive.send_request("/modalities/toponode", ["TOPONODE", LOOPBACK, node.port], method="PUT")
    wait_until(lambda: len(node.get_audit_details("delivery.withheld")) == 2)
    wait_until(lambda: {item.state for item in node.list_jobs()[1].deliveries} == {"committed"})
    assert {event["reason_code"] for event in node.get_audit_details("delivery.withheld")} == {
        "replaced"
    }
    assert get_stored_uids(archive) == newest_uids
    assert read_log(archive).count("deleted report") == 2  # Revision 1 was not sent again.
    node.wait_for_conditions()
