"""Stores this release's database, bundle and data set as fixtures for every later release."""

import hashlib
import json
import lzma
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path

from pydicom.uid import CTImageStorage
from sqlalchemy import select

from tests.support.images import (
    create_phantom_study,
    create_topogram,
    reset_patient_numbers,
    save_dicom_file,
)
from tests.support.node import Node
from tests.support.pacs import REPORT_STORAGE_SOP_CLASSES, Pacs
from tests.support.polling import wait_until
from tests.support.subprocesses import run_toponode, run_toponode_json
from toponode import __version__
from toponode.admin import accounts
from toponode_db import accounts as account_storage
from toponode_db import audit, schema
from toponode_db.accounts import UserRole
from toponode_model.bundle import open_bundle
from toponode_model.enums import View

PASSWORD = "a password of this release"
SINGLE_SIGN_ON_USER = "sso:reader"
OPTED_OUT_PATIENT_ID = "Opted-Out-1"
FEED_PATIENT_ID = "Feed-1"


def populate_queue(node, pacs):
    """Create jobs that are done, skipped, held, retracted, undelivered and queued."""
    node.send(
        create_topogram("large", PatientName="Phantöm^Eins", PatientID=FEED_PATIENT_ID),
        create_phantom_study("none").scan_topogram(view=View.LATERAL),
        create_topogram(
            StudyDescription="CT chest", ProtocolName="Chest", SeriesDescription="Scout"
        ),
    )
    node.wait_until_idle(3)
    incomplete_negative, first_retracted, second_retracted = (
        create_topogram(label) for label in ("none", "large", "large")
    )
    node.send(incomplete_negative, first_retracted, second_retracted)
    node.wait_until_idle(6)
    node.run_command("queue", "retract", 5)  # Its rejection notes are delivered.
    node.wait_until_idle(6)
    node.run_command("erase", "--patient", OPTED_OUT_PATIENT_ID, "--opt-out", "--yes")

    pacs.stop()
    node.run_command("queue", "retract", 6)  # Its rejection note to `pacs` stays pending.
    node.send(create_topogram("small"))
    wait_until(lambda: count_pending_by_destination(node) == {"pacs": 3})
    wait_until(lambda: "destination down" in node.log)
    node.send_worker_signal(signal.SIGSTOP)
    node.send(create_topogram("none"))


def load_pending_reports(node):
    """Return the destination, SOP Instance UID and bytes of every pending delivery."""
    query = (
        select(schema.deliveries.c.destination, schema.reports.c.sop_instance_uid)
        .add_columns(schema.blobs.c.data)
        .join_from(schema.deliveries, schema.reports)
        .join(schema.blobs)
        .where(schema.deliveries.c.state == "pending")
    )
    with node.database.read() as connection:
        return connection.execute(query).all()


def count_pending_by_destination(node):
    destinations = [report.destination for report in load_pending_reports(node)]
    return {name: destinations.count(name) for name in destinations}


def store_data_set(output_directory, scratch_directory):
    run_toponode("dataset", "phantoms", "--out", scratch_directory / "data-set", "--patients", 2)
    with tarfile.open(output_directory / "data-set.tar.xz", "w:xz") as archive:
        archive.add(scratch_directory / "data-set", "data-set")


def store_release(output_directory, scratch_directory):
    """Write the fixtures, and `expected.json` with the values that this release reads from them."""
    output_directory.mkdir()
    for directory in (output_directory, scratch_directory):
        shutil.copytree(open_bundle().directory, directory / "bundle")
    with (
        Node(scratch_directory / "site") as node,
        Pacs() as pacs,
        Pacs("feed", (*REPORT_STORAGE_SOP_CLASSES, CTImageStorage)) as feed,
    ):
        node.configure(
            pacs.build_destination_settings(),
            feed.build_destination_settings(deidentify=True),
            model={"bundle": scratch_directory / "bundle", "runtime": "onnx"},
        )
        populate_queue(node.start(), pacs)
        node.kill_all_processes()
        accounts.add_user(node.database, "keep", "operator", UserRole.OPERATOR, PASSWORD)
        account_storage.sync_single_sign_on_user(
            node.database, SINGLE_SIGN_ON_USER, UserRole.VIEWER
        )
        node.run_command("feedback", "add", 1, "large")
        image_path = save_dicom_file(create_topogram("small"), scratch_directory / "image.dcm")
        (classification,) = run_toponode_json("classify", image_path, "--runtime", "onnx")
        expected = {
            "jobs": node.run_json_command("queue", "list"),
            "head": audit.verify_chain(node.database).head,
            "probabilities": classification["probabilities"],
            "feed_pseudonym": feed.stored[0].PatientID,
            "pending_report_digests": {
                report.sop_instance_uid: hashlib.sha256(report.data).hexdigest()
                for report in load_pending_reports(node)
            },
        }
        node.run_command("backup", scratch_directory / "toponode.sqlite")
    for name in ("toponode.sqlite", "image.dcm"):
        compressed = lzma.compress((scratch_directory / name).read_bytes())
        (output_directory / f"{name}.xz").write_bytes(compressed)
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    store_data_set(output_directory, scratch_directory)


if __name__ == "__main__":
    reset_patient_numbers(300)  # The demo bundle classifies these phantoms correctly.
    with tempfile.TemporaryDirectory() as scratch_path:
        store_release(Path(__file__).with_name(__version__), Path(scratch_path))
    print("Now add a toponode.toml that sets every key of this release.")
