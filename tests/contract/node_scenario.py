"""Drives a real `toponode serve` through DICOM, commands and HTTP, and records what it outputs."""

import json
import re
import shutil
import socket
from collections import defaultdict
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.resources import files

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from pydicom.uid import CTImageStorage
from pynetdicom import build_context

from tests.contract import declarations, formats
from tests.support import images
from tests.support.console import PASSWORD, ConsoleClient
from tests.support.node import Node
from tests.support.pacs import REPORT_STORAGE_SOP_CLASSES, Pacs
from tests.support.polling import wait_until
from tests.support.sources import ScriptedSource, build_archived_study

# Programs branch on the values of these keys, so the values are part of the contract.
ENUMERATED_KEYS = {
    "conflict",
    "feedback",
    "identity",
    "kind",
    "other_standing",
    "reason_code",
    "report",
    "role",
    "size",
    "standing",
    "state",
    "verdict",
}
# The values of these keys are compared for one job, to detect a serializer that swaps two fields.
EXAMPLE_JOB_KEYS = (
    "id", "state", "verdict", "size", "bundle", "bundle_checksum", "validated", "sender",
    "patient_id", "patient_name", "accession_number", "study_date", "study_description",
    "study_instance_uid", "sop_instance_uid", "scanner", "identity", "study_verdict",
)  # fmt: skip
STATUS_NOT_AUTHORIZED = 0x0124

# Job IDs, in the order in which `send_studies` creates the jobs.
POSITIVE_JOB = 1
NEGATIVE_JOB = 3
WAITING_JOB = 5
HELD_JOB = 6
RETRACTED_JOB = 9
VOUCHED_JOB = 11
MERGED_JOB = 13
JOB_COUNT = 15


def collect_node_interfaces(directory):
    """Run the scenario in `directory`, and return the descriptions of all recorded output."""
    with ExitStack() as exit_stack:
        scenario = NodeScenario(directory, exit_stack)
        scenario.start_node()
        scenario.send_studies()
        scenario.record_feedback()
        scenario.record_queries()
        scenario.record_api_queries()
        scenario.record_console_pages()
        scenario.record_corrections()
        scenario.record_backfill()
        scenario.run_administration()
        scenario.record_audit_trail()
        return scenario.describe_output()


def write_populated_bundle(directory):
    """Copy the demo bundle to `directory`, with every optional part of its manifest populated."""
    shutil.copytree(files("toponode_model") / "demo_bundle", directory)
    estimate = {"value": 0.8, "low": 0.7, "high": 0.9}
    figures = {"with_polyps": 40, "without_polyps": 60}
    figures |= dict.fromkeys(["sensitivity", "specificity", "auc", "auc_over_shortcuts"], estimate)
    origin = {"sites": ["North"], "months": ["2020-01", "2020-06"]}
    evaluation = figures | {
        "at": "2020-07-01T00:00:00Z",
        "dataset": "cohort",
        "synthetic": True,
        "unseen": True,
        "auc_over_headers": estimate,
        "bundle_checksum": "0",
        "weights_checksum": "0",
        "shared_patients": 0,
        "pictures": "0",
        "fingerprint": "0",
        "looks": 2,
        "widened": figures,
        "size": {"auc": estimate, "large_called_large": estimate},
        "scanners": {"Acme One": figures},
        "origin": origin,
    }
    # The margins differ from each other, so the bundle checksum depends on their order.
    margins = {"score": 0.1, "size": 0.2, "distance": 0.3}
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["name"] = directory.name
    manifest["evaluations"] = [evaluation]
    manifest["training"]["origin"] = origin
    manifest["trials"] = {"onnx-int8": {"margins": margins}, "openvino-int8": {"fault": "Error"}}
    manifest["rewritten"] = {"split.csv": "0"}
    (directory / "manifest.json").write_text(json.dumps(manifest))
    (directory / "model-card.html").write_text("<p>Model card</p>")
    return directory


def build_topograms(label, number, **attributes):
    """Return the supine and prone topograms of a phantom study with fixed identifiers."""
    identifiers = {
        "PatientID": f"P{number}",
        "IssuerOfPatientID": "ISSUER",
        "PatientName": f"Contract^Patient{number}",
        "AccessionNumber": f"A{number}",
        "StudyDate": "20200101",
        "StudyInstanceUID": f"2.25.{number}",
    }
    return [
        images.copy_with_attributes(
            topogram, SOPInstanceUID=f"2.25.{number}.{index}", **identifiers | attributes
        )
        for index, topogram in enumerate(
            images.create_phantom_study(label, 300 + number).scan_topograms()
        )
    ]


def describe_metrics(text):
    """Describe each Prometheus metric by its type, its sample names and its labels."""
    metrics = {}
    for family in text_string_to_metric_families(text):
        description = defaultdict(set)
        for sample in family.samples:
            description["samples"].add(f"{sample.name}{{{','.join(sorted(sample.labels))}}}")
            for label, value in sample.labels.items():
                description[f"label {label}"].add(value)
        metrics[family.name] = {key: sorted(values) for key, values in description.items()}
        metrics[family.name]["type"] = family.type
    return metrics


class NodeScenario:
    """A node with its peers and HTTP clients, and the output that has been recorded from it."""

    def __init__(self, directory, exit_stack):
        self.directory = directory
        self.archive = exit_stack.enter_context(
            Pacs("archive", (*REPORT_STORAGE_SOP_CLASSES, CTImageStorage))
        )
        self.refusing_pacs = exit_stack.enter_context(Pacs("refusing"))
        self.refusing_pacs.respond_to_store = lambda event: STATUS_NOT_AUTHORIZED
        self.source = exit_stack.enter_context(ScriptedSource())
        self.node = exit_stack.enter_context(Node(directory / "node"))
        console_url = f"http://127.0.0.1:{self.node.console_port}"
        self.api_client = exit_stack.enter_context(ConsoleClient(console_url))
        self.browser_client = exit_stack.enter_context(ConsoleClient(console_url))
        self.command_documents = defaultdict(list)
        self.api_responses = defaultdict(list)
        self.descriptions = defaultdict(dict)

    def start_node(self):
        """Start the node with a shadow bundle, and one destination for each delivery state."""
        self.node.run_command("users", "add", "admin", "--role", "operator", input=PASSWORD)
        token = self.node.run_command("users", "token", "admin").stdout.strip()
        self.api_client.headers["Authorization"] = f"Bearer {token}"
        bundle = write_populated_bundle(self.directory / "populated")
        self.node.configure(
            self.archive.build_destination_settings(),
            self.archive.build_destination_settings(name="deidentified", deidentify=True),
            self.archive.build_destination_settings(name="clinical", research_archive=False),
            self.refusing_pacs.build_destination_settings(),
            Pacs("offline").build_destination_settings(),
            wait_seconds=900,
            console={},
            model={"bundle": bundle, "shadow": "demo", "runtime": "onnx"},
            sources=[self.source.build_source_settings()],
        ).start()
        wait_until(self.is_console_listening, 120)
        # The README names this one log event. All others are messages, which may be reworded.
        self.descriptions["log events"] = re.findall(r"\] (ready) ", self.node.log)

    def is_console_listening(self):
        """Return whether the console's port accepts connections."""
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.node.console_port)) == 0

    def send_studies(self):
        """Create jobs in every non-transient state, two disputes, a dropped study and a refusal."""
        positive = build_topograms("large", 1)
        self.send_and_wait(*positive, *build_topograms("none", 2))
        self.send_and_wait(
            build_topograms("none", 3)[0],
            build_topograms("none", 4, StudyDescription="CT head", ProtocolName="Head")[0],
            build_topograms("none", 5, PixelSpacing=None)[0],
            images.copy_with_attributes(
                build_topograms("none", 6)[0], np.zeros((300, 300), np.uint16)
            ),
            *build_topograms("none", 7),
        )
        for number in (8, 9):
            supine, prone = build_topograms("none", number)
            self.send_and_wait(supine)
            self.send_and_wait(images.copy_with_attributes(prone, PatientID=f"OTHER{number}"))
        self.send_and_wait(positive[0], images.create_phantom_study("none", 310).scan_slices(1)[0])
        self.send_and_wait(images.create_phantom_study("none", 311).scan_topogram(view="lateral"))
        self.node.associate([build_context(CTImageStorage)]).abort()
        self.node.associate([build_context(CTImageStorage)], calling="UNKNOWN")
        for action in ("connection.broken", "sender.refused"):
            self.wait_for_audit_action(action)
        wait_until(lambda: self.node.run_json_command("queue", "refused"))
        wait_until(lambda: self.node.run_json_command("queue", "dropped"))
        wait_until(self.has_tried_all_destinations, 60, 0.1)
        self.wait_for_delivery_reason("unreachable")
        assert len(self.node.run_json_command("queue", "list")) == JOB_COUNT

    def send_and_wait(self, *instances):
        """Store `instances` on the node, and wait until it has processed them."""
        assert self.node.send(*instances) == [0] * len(instances)
        wait_until(self.is_queue_idle, 120, 0.1)

    def is_queue_idle(self):
        """Return whether every job, report and delivery that can progress has finished."""
        now = datetime.now(UTC)
        for job in self.api_client.get("/api/jobs").json():
            if job["state"] in ("queued", "running"):
                return False
            if job["reports_due_at"] and datetime.fromisoformat(job["reports_due_at"]) <= now:
                return False
            for delivery in job["deliveries"]:
                if delivery["state"] == "pending" and delivery["destination"] != "offline":
                    return False
        return True

    def wait_for_audit_action(self, action):
        """Wait until the audit trail has an event with `action`."""
        query = {"action": action}
        wait_until(lambda: self.api_client.get("/api/audit.jsonl", params=query).text, 60, 0.1)

    def has_tried_all_destinations(self):
        """Return whether the node knows for each destination whether it is reachable."""
        destinations = self.api_client.get("/api/overview").json()["health"]["destinations"]
        return all(destination["reachable"] is not None for destination in destinations)

    def wait_for_delivery_reason(self, reason_code):
        """Wait until some delivery has `reason_code`."""

        def list_reason_codes():
            jobs = self.api_client.get("/api/jobs").json()
            return [delivery["reason_code"] for job in jobs for delivery in job["deliveries"]]

        wait_until(lambda: reason_code in list_reason_codes(), 60, 0.1)

    def record_command(self, command, *arguments, **options):
        """Run `toponode COMMAND ARGUMENTS --json`, and record and return its output."""
        document = self.node.run_json_command(*command.split(), *arguments, **options)
        self.command_documents[f"toponode {command}"].append(document)
        return document

    def record_request(self, route, body=None, **path_parameters):
        """Request `route`, given as "METHOD /path", and record and return the response."""
        method, path = route.split()
        response = self.api_client.request(method, path.format(**path_parameters), json=body)
        assert response.is_success, f"{route} returned {response.status_code}: {response.text}"
        self.api_responses[route].append(response)
        return response

    def record_feedback(self):
        """Give feedback that populates both accuracy metrics and the excluded studies."""
        self.record_request(
            "PUT /api/jobs/{job_id}/feedback", {"label": "large"}, job_id=POSITIVE_JOB
        )
        for job_id in (NEGATIVE_JOB, HELD_JOB):
            self.node.run_command("feedback", "add", job_id, "none")

    def record_queries(self):
        """Record the commands that only read."""
        for command in ("status", "drift", "users list", "feedback show", "audit verify"):
            self.record_command(command)
        self.record_command("doctor", expect_success=False)  # One destination is offline.
        self.record_command("queue dropped")
        self.record_command("queue refused")
        jobs = self.record_command("queue list")
        for job in jobs:
            self.record_command("queue show", job["id"])
        self.record_command("queue show", POSITIVE_JOB, "--out", self.directory / "reports")
        for command in ("queue list --csv", "feedback export", "audit export"):
            output = self.node.run_command(*command.split()).stdout
            self.descriptions["csv output"][f"toponode {command}"] = formats.describe_csv(output)
        csv_rows = formats.parse_csv(self.node.run_command("queue", "list", "--csv").stdout)
        self.descriptions["example job"] = {
            "json": {key: jobs[0][key] for key in EXAMPLE_JOB_KEYS},
            "csv": {key: csv_rows[0][key] for key in EXAMPLE_JOB_KEYS},
        }
        self.descriptions["demo bundle checksum"] = jobs[0]["shadow"]["bundle_checksum"]

    def record_api_queries(self):
        """Record the API routes that only read, the monitoring routes, and the error format."""
        for name in ("overview", "jobs", "dropped", "refused", "model", "feedback"):
            self.record_request(f"GET /api/{name}")
        for job_id in range(1, JOB_COUNT + 1):
            self.record_request("GET /api/jobs/{job_id}", job_id=job_id)
        self.record_request("GET /api/jobs.csv")
        self.record_request("GET /api/feedback.csv")
        for export_format in ("csv", "jsonl"):
            self.record_request("GET /api/audit.{form}", form=export_format)
        self.record_request("GET /api/jobs/{job_id}/{kind}.dcm", job_id=POSITIVE_JOB, kind="sr")
        self.record_request("GET /api/jobs/{job_id}/{kind}.png", job_id=POSITIVE_JOB, kind="sc")
        self.record_request("GET /healthz")
        self.descriptions["metrics"] = describe_metrics(self.record_request("GET /metrics").text)
        self.api_responses["GET /api/jobs/{job_id}"].append(self.api_client.get("/api/jobs/999"))
        openapi = self.api_client.get("/api/openapi.json").json()
        self.descriptions["openapi"] = declarations.describe_openapi(openapi)

    def record_console_pages(self):
        """Record the status and the form fields of each page, in a browser session."""
        paths = [
            "/login", "/", "/queue", "/dropped", "/refused", "/model", "/model/card", "/feedback",
            "/audit", "/account", "/erase?patient=P1", f"/jobs/{POSITIVE_JOB}",
            f"/jobs/{VOUCHED_JOB}/dispute",
        ]  # fmt: skip
        self.browser_client.log_in("admin")
        for path in paths:
            response = self.browser_client.get(path)
            self.descriptions["console pages"][path] = {
                "status": response.status_code,
                "form fields": formats.list_form_fields(response.text),
            }
        self.browser_client.submit_form("/logout")

    def record_corrections(self):
        """Resolve both disputes, correct a name, release a held job, and retract a study."""
        action_route = "POST /api/jobs/{job_id}/{action}"
        self.record_request(action_route, job_id=VOUCHED_JOB, action="release")
        self.record_request(action_route, {"patient": "OTHER9"}, job_id=MERGED_JOB, action="merge")
        self.node.run_command("queue", "release", HELD_JOB)
        self.record_request(action_route, job_id=POSITIVE_JOB, action="retry")
        self.send_and_wait(build_topograms("none", 3, PatientName="Contract^Corrected")[1])
        self.record_command("queue retract", RETRACTED_JOB, RETRACTED_JOB + 1)
        wait_until(self.is_queue_idle, 120, 0.1)
        self.record_command("queue list")
        self.record_command("queue show", VOUCHED_JOB)

    def record_backfill(self):
        """Retrieve one past study, exclude another, and approve the withheld reports."""
        self.source.images = build_archived_study() + build_archived_study(
            StudyDescription="CT head"
        )
        self.record_command(
            "backfill", "--since", "2024-03-05", "--until", "2024-03-05", "--rate", 6000
        )
        wait_until(self.is_queue_idle, 120, 0.1)
        self.wait_for_delivery_reason("past_study")
        # The command fails, because the clinical destination's reports remain withheld.
        retry_options = ["--withheld", "--reason", "past_study", "--deliver", "--yes"]
        self.node.run_command("queue", "retry", *retry_options, expect_success=False)

    def run_administration(self):
        """Run the administrative operations, for the audit events that they write."""
        self.record_command("doctor", "--send", "archive")
        self.node.run_command("users", "add", "reader", input=PASSWORD)
        self.node.run_command("users", "password", "reader", input=PASSWORD)
        wait_until(lambda: self.browser_client.log_in("reader", "wrong").status_code == 429)
        self.node.run_command("users", "remove", "reader")
        self.node.stop()
        self.node.run_command("erase", "--patient", "P2", "--yes")
        self.node.run_command("erase", "--patient", "UNSEEN", "--opt-out", "--yes")
        backup_path = self.directory / "backup.sqlite"
        # A backup's own audit event is written after the copy, so only a later backup holds it.
        self.node.run_command("backup", self.directory / "earlier-backup.sqlite")
        self.node.run_command("backup", backup_path)
        self.node.configure(data_dir=self.directory / "restored")
        self.node.run_command("restore", backup_path)

    def record_audit_trail(self):
        """Record the keys of the audit export, and the actors and detail keys of each action."""
        events = formats.parse_json_lines(self.node.run_command("audit", "export", "--json").stdout)
        self.command_documents["toponode audit export"] = [
            event | {"detail": {}} for event in events
        ]
        events_by_action = defaultdict(list)
        for event in events:
            events_by_action[event["action"]].append(event)
        for action, action_events in events_by_action.items():
            details = [event["detail"] for event in action_events]
            actors = {event["actor"].partition(":")[0] for event in action_events}
            self.descriptions["audit events"][action] = {
                "actors": sorted(actors),
                "detail": formats.describe_json(*details, enumerated_keys=ENUMERATED_KEYS),
            }

    def describe_output(self):
        """Return the descriptions of everything that has been recorded."""
        json_output = {
            command: describe_documents(documents)
            for command, documents in self.command_documents.items()
        }
        http_responses = {
            route: describe_responses(responses) for route, responses in self.api_responses.items()
        }
        return {**self.descriptions, "json output": json_output, "http responses": http_responses}


def describe_documents(documents):
    """Describe JSON output. Audit details are described by action, under "audit events"."""
    return formats.describe_json(
        *documents, enumerated_keys=ENUMERATED_KEYS, opaque_keys={"detail"}
    )


def describe_responses(responses):
    """Describe the bodies of one route's `responses`, by status and media type."""
    responses_by_type = defaultdict(list)
    for response in responses:
        content_type = response.headers["Content-Type"] if response.content else ""
        media_type = content_type.partition(";")[0]
        responses_by_type[response.status_code, media_type].append(response.text)
    descriptions = {}
    for (status, media_type), bodies in responses_by_type.items():
        match media_type:
            case "application/json":
                description = describe_documents(map(json.loads, bodies))
            case "application/jsonl":
                description = describe_documents(formats.parse_json_lines("".join(bodies)))
            case "text/csv":
                description = formats.describe_csv(bodies[0])
            case _:
                description = {}
        descriptions[f"{status} {media_type}".strip()] = description
    return descriptions
