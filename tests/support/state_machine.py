"""A Hypothesis state machine that applies random events to two studies on a stepped node.

The checks compare the reports that each PACS receives with the machine's own record of the events.
They read the stored state of jobs and disputes, but not the properties that the node derives.
"""

import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from enum import Enum, IntEnum
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.support.images import copy_with_attributes, create_phantom_study
from tests.support.pacs import Pacs
from tests.support.stepped_node import (
    SENDER_AE_TITLES,
    WITHDRAWN_HEADLINE,
    SteppedNode,
    get_headline,
    get_withdrawn_uids,
    load_cached_classifier,
)
from toponode_db import audit
from toponode_db.queue import retention
from toponode_model.bundle import open_bundle
from toponode_model.phantom.scanner import SCANNERS
from toponode_model.topogram import read_topogram

DEMO_BUNDLE = "demo"
VALIDATED_BUNDLE = "validated"
FORWARDER_ONLY = (SENDER_AE_TITLES[1],)


class ImageSpec(NamedTuple):
    """The ground truth and the attributes of one topogram."""

    label: str
    patient_position: str
    study_number: int


# An image's index in this list is also the minute of its Acquisition Time, and the last component
# of its SOP Instance UID. That identifies the image in an SR and in a job.
_IMAGE_SPECS = [
    ImageSpec("large", "HFS", study_number=1),
    ImageSpec("none", "FFP", study_number=1),
    ImageSpec("small", "FFP", study_number=1),
    ImageSpec("none", "HFS", study_number=2),
    ImageSpec("none", "FFP", study_number=2),
]


class Variant(Enum):
    """The attributes with which an image is sent. Each study has two patients, P and Q."""

    ORIGINAL = "original"
    NEW_COMMENT = "new comment"
    CORRECTED_NAME = "corrected name"
    # The remaining variants are sent under patient Q.
    OTHER_PATIENT = "other patient"
    NEW_UIDS = "new UIDs"
    CHEST_STUDY = "chest study"  # The node holds it.
    AXIAL_SLICE = "axial slice"  # The node discards it, but records its patient.


class Severity(IntEnum):
    """A result for an image. A study's result is the maximum over its images."""

    NO_POLYP = 0
    SMALL_POLYP = 1
    LARGE_POLYP = 2


class StudyKey(NamedTuple):
    """Identifies a study. One Study Instance UID can arrive under several patients."""

    patient_id: str
    study_uid: str


_PATIENT_P_VARIANTS = (Variant.ORIGINAL, Variant.NEW_COMMENT, Variant.CORRECTED_NAME)
_SEVERITY_BY_ASSESSMENT = {
    ("no_polyp_found", None): Severity.NO_POLYP,
    ("polyp_found", "small"): Severity.SMALL_POLYP,
    ("polyp_found", "large"): Severity.LARGE_POLYP,
}
_SEVERITY_BY_REPORT_TEXT = {
    "polyp found, large": Severity.LARGE_POLYP,
    "polyp found, small": Severity.SMALL_POLYP,
    "no polyp found": Severity.NO_POLYP,
}
_TRUSTED_IDENTITY_STATUSES = ("unquestioned", "vouched")
_IDENTITY_ACTIONS = ["release", "retract", "merge"]
_PACS_STATUS_BY_CHANGE = {"pacs_busy": 0xA700, "pacs_refusing": 0xA900, "pacs_accepting": 0}

# A value that is repeated in one of these lists is drawn more often.
_WEIGHTED_VARIANTS = [Variant.ORIGINAL, Variant.ORIGINAL, Variant.OTHER_PATIENT, *Variant]
_WEIGHTED_ACTIONS = [*_IDENTITY_ACTIONS * 2, "retry", "deliver", "resend", "reclassify", "give_up"]
_WEIGHTED_CHANGES = [
    "restart",
    "bundle",
    "bundle",
    "destination_name",
    "destination_senders",
    "purge",
    *_PACS_STATUS_BY_CHANGE,
]


@cache
def _create_base_image(image_index):
    spec = _IMAGE_SPECS[image_index]
    image = create_phantom_study(spec.label, 300 + image_index, scanner=SCANNERS[0]).scan_topogram()
    return copy_with_attributes(
        image, PatientPosition=spec.patient_position, AcquisitionTime=f"08{image_index:02}00"
    )


def _create_image(image_index, variant):
    study_number = _IMAGE_SPECS[image_index].study_number
    patient_id = f"P{study_number}" if variant in _PATIENT_P_VARIANTS else f"Q{study_number}"
    study_uid = f"2.25.{study_number}7" if variant is Variant.NEW_UIDS else f"2.25.{study_number}"
    given_name = "Corrected" if variant is Variant.CORRECTED_NAME else "First"
    image = copy_with_attributes(
        _create_base_image(image_index),
        PatientID=patient_id,
        PatientName=f"{patient_id}^{given_name}",
        AccessionNumber="A",
        StudyInstanceUID=study_uid,
        SOPInstanceUID=f"{study_uid}.{image_index}",
        ImageComments=variant.value,
    )
    if variant is Variant.CHEST_STUDY:
        image.StudyDescription = "CT chest"
    if variant is Variant.AXIAL_SLICE:
        image.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    return image


@cache
def _classify_image(bundle_directory, image_index):
    """Return the `Severity` that the bundle gives the image, without involving the node."""
    topogram = read_topogram(_create_base_image(image_index))
    (assessment,) = load_cached_classifier(bundle_directory).assess([topogram])
    return _SEVERITY_BY_ASSESSMENT[assessment.verdict, assessment.size]


def _parse_severity(report_text):
    for phrase, severity in _SEVERITY_BY_REPORT_TEXT.items():
        if phrase in report_text.lower():
            return severity
    raise AssertionError(f"The report text {report_text!r} states no result.")


def _parse_image_severities(structured_report):
    """Return the `Severity` that `structured_report` states for each image, by image index."""
    severities = {}
    for measurement_group in structured_report.ContentSequence[1].ContentSequence:
        summary = measurement_group.ContentSequence[0].TextValue
        acquisition_minute = int(summary.split(", 08:")[1][:2])
        severities[acquisition_minute] = _parse_severity(summary)
    return severities


def _get_image_index(job):
    return int(job.sop_instance_uid.rpartition(".")[2])


def _get_study_key(job):
    return StudyKey(job.study.patient_id, job.study.study_instance_uid)


def _select_trusted_jobs(jobs):
    return [job for job in jobs if job.identity_status in _TRUSTED_IDENTITY_STATUSES]


def _has_undecided_dispute(jobs):
    """Return True if one of `jobs` is in a dispute in which neither party has been reviewed."""
    return any(
        dispute.status == dispute.other_status == "open" for job in jobs for dispute in job.disputes
    )


def _list_stored_reports(pacs, study_uid, modality):
    return [
        report
        for report in pacs.stored
        if report.StudyInstanceUID == study_uid and report.Modality == modality
    ]


def _find_displayed_report(reports, series_uid):
    """Return the report that a viewer opens in the series: the lowest Instance Number."""
    series_reports = [report for report in reports if report.SeriesInstanceUID == series_uid]
    return min(series_reports, key=lambda report: report.InstanceNumber)


class NodeStateMachine(RuleBasedStateMachine):
    """Drives a node that has a research destination and a clinical destination.

    `validated_bundle_directory` holds a validated bundle whose results differ from the demo
    bundle's. `database_url` selects an empty PostgreSQL database instead of SQLite.
    """

    def __init__(self, validated_bundle_directory, database_url=None):
        super().__init__()
        self._exit_stack = ExitStack()
        directory = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()))
        self._site = self._exit_stack.enter_context(SteppedNode(directory / "site", database_url))
        self._research_pacs = self._start_pacs("research")
        self._clinical_pacs = self._start_pacs("clinical")
        self._bundle_directories = {
            DEMO_BUNDLE: open_bundle().directory,
            VALIDATED_BUNDLE: validated_bundle_directory,
        }
        self._pacs_status = 0
        self._violations = []

        # The record of the images that were sent.
        self._patient_ids_by_study_uid = defaultdict(set)
        self._patient_ids_by_image = defaultdict(set)
        self._patient_names_by_study = defaultdict(list)  # In the order of their first arrival.
        self._senders_by_study_and_image = defaultdict(lambda: defaultdict(set))

        # The record of the other events.
        self._has_identity_decision = False
        self._has_merged = False
        self._has_purged = False
        self._has_given_up = False
        self._needs_operator_retry = False  # True if a report may need an approval or a retry.

    def teardown(self):
        """Let the node finish its work, and check the final state of every study."""
        with self._exit_stack:
            if self._site.list_jobs() and not self._violations:
                self._finish_pending_work()
                self._check_final_state()

    def _start_pacs(self, name):
        pacs = self._exit_stack.enter_context(Pacs(name))
        pacs.respond_to_store = partial(self._on_store, pacs)
        return pacs

    def _apply_settings(self):
        routing = {"senders": list(self._research_senders)} if self._research_senders else {}
        self._site.configure(
            self._research_pacs.build_destination_settings(name=self._research_name, **routing),
            self._clinical_pacs.build_destination_settings(research_archive=False),
            model={"bundle": self._bundle_directories[self._bundle_name]},
        )

    def _list_study_jobs(self, study_key):
        return [job for job in self._site.list_jobs() if _get_study_key(job) == study_key]

    # Events

    @initialize(
        bundle_name=st.sampled_from([DEMO_BUNDLE, VALIDATED_BUNDLE]),
        research_senders=st.sampled_from([(), (), FORWARDER_ONLY]),
        image_indexes=st.sampled_from([[0, 1], [0], [1, 2]]),
        should_deliver=st.booleans(),
    )
    def start_node(self, *, bundle_name, image_indexes, should_deliver, research_senders=()):
        """Configure the node and classify a first study, which most defects need to occur.

        If `research_senders` is not empty, the research destination receives only their studies.
        """
        self._bundle_name = bundle_name
        self._research_name = self._research_pacs.name
        self._research_senders = research_senders
        self._apply_settings()
        self.send_images(image_indexes)
        if should_deliver:
            self._site.deliver()

    @rule(
        image_indexes=st.sampled_from([[0, 1], [0], [1], [2], [3, 4], [3], [0, 1, 2]]),
        variant=st.sampled_from(_WEIGHTED_VARIANTS),
        sender=st.sampled_from(SENDER_AE_TITLES),
        should_run_worker=st.booleans(),
    )
    def send_images(
        self,
        image_indexes,
        *,
        variant=Variant.ORIGINAL,
        sender=SENDER_AE_TITLES[0],
        should_run_worker=True,
    ):
        """Send the images to the node, and record under which identity each was sent."""
        for image_index in image_indexes:
            image = _create_image(image_index, variant)
            self._site.send(image, calling=sender)
            self._patient_ids_by_study_uid[image.StudyInstanceUID].add(image.PatientID)
            if variant is not Variant.AXIAL_SLICE:
                self._record_topogram(image, image_index, sender)
        # A research destination that has no earlier delivery for a study could be a renamed
        # clinical destination, so the node requires a confirmation.
        if sender in self._research_senders:
            self._needs_operator_retry = True
        if should_run_worker:
            self._site.run_worker()

    def _record_topogram(self, image, image_index, sender):
        study_key = StudyKey(image.PatientID, image.StudyInstanceUID)
        self._patient_ids_by_image[image_index].add(image.PatientID)
        self._senders_by_study_and_image[study_key][image_index].add(sender)
        if image.PatientName not in self._patient_names_by_study[study_key]:
            self._patient_names_by_study[study_key].append(image.PatientName)

    @rule(should_expire_waits=st.booleans())
    def process_queue(self, *, should_expire_waits):
        """Run the worker, and deliver the pending reports."""
        self._site.run_worker()
        if should_expire_waits:
            self._site.expire_study_waits().run_worker()
        self._site.deliver()

    @rule(
        actions=st.lists(st.sampled_from(_WEIGHTED_ACTIONS), min_size=1, max_size=2),
        job_index=st.integers(0, 9),
        surviving_patient_letter=st.sampled_from("PQ"),
    )
    def apply_actions(self, actions, *, job_index, surviving_patient_letter="P"):
        """Apply operator actions to one job. `job_index` wraps around the list of jobs."""
        for action in actions:
            jobs = self._site.list_jobs()
            job = jobs[job_index % len(jobs)]
            options = {}
            if action == "merge":
                study_number = job.study.patient_id[1]
                options["patient"] = f"{surviving_patient_letter}{study_number}"
            (result,) = self._site.actions.run_bulk_action(action, [job.id], **options)
            if not result.message:
                assert self._site.list_jobs() == jobs, "A refused action changed a job."
            elif result.changed_job_ids:
                self._record_action(action)
                if action in _IDENTITY_ACTIONS:
                    self._check_action_is_idempotent(action, job.id, options)

    def _record_action(self, action):
        if action in _IDENTITY_ACTIONS:
            self._has_identity_decision = True
        if action == "merge":
            self._has_merged = True
        if action in ("retry", "reclassify"):
            self._needs_operator_retry = True
        if action == "give_up":
            self._has_given_up = True

    def _check_action_is_idempotent(self, action, job_id, options):
        jobs_before = self._site.list_jobs()
        list(self._site.actions.run_bulk_action(action, [job_id], **options))
        assert self._site.list_jobs() == jobs_before, "A repeated action changed a job."

    @rule(change=st.sampled_from(_WEIGHTED_CHANGES))
    def change_environment(self, change):
        """Change the PACS's response status, run retention, or restart with changed settings."""
        if change in _PACS_STATUS_BY_CHANGE:
            self._pacs_status = _PACS_STATUS_BY_CHANGE[change]
            if change == "pacs_refusing":
                self._needs_operator_retry = True
        elif change == "purge":
            if retention.purge_old_files(self._site.database, timedelta()):
                self._has_purged = True
        else:
            self._restart_with_change(change)

    def _restart_with_change(self, change):
        if change == "bundle":
            is_demo = self._bundle_name == DEMO_BUNDLE
            self._bundle_name = VALIDATED_BUNDLE if is_demo else DEMO_BUNDLE
        elif change == "destination_name":
            self._research_name += "2"
            self._needs_operator_retry = True
        elif change == "destination_senders":
            self._research_senders = () if self._research_senders else FORWARDER_ONLY
            self._needs_operator_retry = True
        self._apply_settings()

    # Checks of each report as a PACS receives it

    @invariant()
    def check_no_forbidden_report_was_sent(self):
        """Raise the first violation that a PACS has recorded."""
        if self._violations:
            raise self._violations[0]

    def _on_store(self, pacs, event):
        report = event.dataset
        try:
            if report.Modality != "KO" and get_headline(report) != WITHDRAWN_HEADLINE:
                self._check_received_report(pacs, report)
        except Exception as violation:
            # Raised in this handler, it would only make the PACS respond with a failure status.
            self._violations.append(violation)
        return self._pacs_status

    def _check_received_report(self, pacs, report):
        study_key = StudyKey(report.PatientID, report.StudyInstanceUID)
        bundle_name = report.ContributingEquipmentSequence[0].SoftwareVersions[1].split()[0]
        if pacs is self._clinical_pacs:
            assert bundle_name == VALIDATED_BUNDLE, "An unvalidated report reached the clinic."
        if not self._has_identity_decision:
            patient_ids = self._patient_ids_by_study_uid[study_key.study_uid]
            assert len(patient_ids) == 1, "A report was sent for a disputed study."
        if not self._has_merged:
            latest_name = self._patient_names_by_study[study_key][-1]
            assert report.PatientName == latest_name, "A report has an outdated patient name."
        trusted_jobs = _select_trusted_jobs(self._list_study_jobs(study_key))
        assert trusted_jobs, "A report was sent for a patient who has no trusted image."
        if report.Modality == "SR":
            self._check_image_results(report, bundle_name, trusted_jobs)

    def _check_image_results(self, structured_report, bundle_name, trusted_jobs):
        severities = _parse_image_severities(structured_report)
        assert _parse_severity(get_headline(structured_report)) == max(severities.values())
        trusted_image_indexes = {_get_image_index(job) for job in trusted_jobs}
        for image_index, severity in severities.items():
            expected_severity = _classify_image(self._bundle_directories[bundle_name], image_index)
            assert severity == expected_severity, "A report quotes another bundle's result."
            if not self._has_identity_decision:
                patient_ids = self._patient_ids_by_image[image_index]
                assert len(patient_ids) == 1, "A report covers a disputed image."
            assert image_index in trusted_image_indexes, "A report covers an untrusted job."

    # Checks of the final state

    def _finish_pending_work(self):
        """Make each PACS accept reports, and run every approval and retry that is required."""
        site = self._site
        self._pacs_status = 0
        site.run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
        if not self._needs_operator_retry:
            return
        for _ in range(2):  # Reports that the first round builds may need an approval too.
            job_ids = [job.id for job in site.list_jobs()]
            list(replace(site.actions, is_confirmed=True).run_bulk_action("deliver", job_ids))
            site.run_command(
                "queue", "retry", "--failed", "--stranded", "--yes", expect_success=None
            )
            site.run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    def _check_final_state(self):
        self.check_no_forbidden_report_was_sent()
        assert not audit.verify_chain(self._site.database).problem
        jobs = self._site.list_jobs()
        for job in jobs:
            assert job.state not in ("queued", "running")
            assert job.reports_due_at is None
        for study_key in {_get_study_key(job) for job in jobs}:
            final_jobs = self._list_jobs_of_final_result(study_key)
            for pacs in (self._research_pacs, self._clinical_pacs):
                if final_jobs:
                    self._check_study_result(pacs, study_key, final_jobs)
                self._check_rejection_notes(pacs, study_key)

    def _has_identity_conflict(self, study_key):
        """Return True if the study's UID or one of its images was sent under another patient."""
        if len(self._patient_ids_by_study_uid[study_key.study_uid]) > 1:
            return True
        image_indexes = self._senders_by_study_and_image[study_key]
        return any(len(self._patient_ids_by_image[index]) > 1 for index in image_indexes)

    def _list_jobs_of_final_result(self, study_key):
        """Return the jobs that the study's reports must cover, or none if no report is required."""
        jobs = self._list_study_jobs(study_key)
        if self._has_purged:
            return []
        if _has_undecided_dispute(jobs):
            if not self._has_merged:
                assert self._has_identity_conflict(study_key), "A dispute has no identity conflict."
            return []
        final_jobs = [job for job in _select_trusted_jobs(jobs) if job.state == "done"]
        # Patient Q's images may be held. Without a conflict or an identity decision, each image of
        # patient P must have a result.
        is_patient_p = study_key.patient_id.startswith("P")
        if (
            is_patient_p
            and not self._has_identity_decision
            and not self._has_identity_conflict(study_key)
        ):
            sent_indexes = set(self._senders_by_study_and_image[study_key])
            final_indexes = {_get_image_index(job) for job in final_jobs}
            assert final_indexes == sent_indexes, "An undisputed image has no result."
        return final_jobs

    def _is_routed_to(self, pacs, study_key, image_indexes, bundle_name):
        if pacs is self._clinical_pacs:
            return bundle_name == VALIDATED_BUNDLE
        if not self._research_senders:
            return True
        senders_by_image = self._senders_by_study_and_image[study_key]
        return any(
            sender in senders_by_image.get(image_index, ())
            for image_index in image_indexes
            for sender in self._research_senders
        )

    def _check_study_result(self, pacs, study_key, final_jobs):
        """Check that the SR and the secondary capture that a viewer opens state the result."""
        (bundle_name,) = {job.result.bundle for job in final_jobs}
        image_indexes = {_get_image_index(job) for job in final_jobs}
        if not self._is_routed_to(pacs, study_key, image_indexes, bundle_name):
            return
        patient_ids = self._patient_ids_by_study_uid[study_key.study_uid]
        has_other_patient = bool(patient_ids - {study_key.patient_id})
        for modality in ("SR", "OT"):
            reports = _list_stored_reports(pacs, study_key.study_uid, modality)
            if not self._has_merged:
                reports = [report for report in reports if study_key.patient_id == report.PatientID]
            assert reports, "A study's result did not reach a destination."
            report = _find_displayed_report(reports, reports[-1].SeriesInstanceUID)
            if study_key.patient_id == report.PatientID or not has_other_patient:
                self._check_displayed_report(pacs, report, image_indexes, bundle_name)

    def _check_displayed_report(self, pacs, report, image_indexes, bundle_name):
        bundle_directory = self._bundle_directories[bundle_name]
        expected_severity = max(_classify_image(bundle_directory, index) for index in image_indexes)
        report_headline = get_headline(report)
        assert report_headline != WITHDRAWN_HEADLINE, (
            "A withdrawal notice hides the study's result."
        )
        assert _parse_severity(report_headline) == expected_severity, "The result is outdated."
        assert report.SOPInstanceUID not in get_withdrawn_uids(pacs)
        positions = {_IMAGE_SPECS[index].patient_position for index in image_indexes}
        if expected_severity is Severity.NO_POLYP and len(positions) < 2:
            assert report_headline.startswith("Incomplete")

    def _find_retracted_image_indexes(self, study_key):
        """Return the images that have been reported, and only by jobs that are now retracted."""
        reported_jobs = [job for job in self._list_study_jobs(study_key) if job.reports]
        retracted = {
            _get_image_index(job) for job in reported_jobs if job.identity_status == "retracted"
        }
        remaining = {
            _get_image_index(job) for job in reported_jobs if job.identity_status != "retracted"
        }
        return retracted - remaining

    def _can_receive_rejection_notes(self, pacs):
        """Return False if a rejection note may have been abandoned, or have no route to `pacs`."""
        if self._has_given_up:
            return False
        is_renamed = pacs is self._research_pacs and self._research_name != pacs.name
        return not (is_renamed and self._research_senders)

    def _check_rejection_notes(self, pacs, study_key):
        """Check that each SR on a retracted image has a rejection note and a later revision."""
        if not self._can_receive_rejection_notes(pacs):
            return
        retracted_indexes = self._find_retracted_image_indexes(study_key)
        reports = _list_stored_reports(pacs, study_key.study_uid, "SR")
        for report in reports:
            if (
                study_key.patient_id != report.PatientID
                or get_headline(report) == WITHDRAWN_HEADLINE
            ):
                continue
            if retracted_indexes.isdisjoint(_parse_image_severities(report)):
                continue
            assert report.SOPInstanceUID in get_withdrawn_uids(pacs), (
                "A report has no rejection note."
            )
            if not self._has_merged:
                displayed_report = _find_displayed_report(reports, report.SeriesInstanceUID)
                is_hidden = displayed_report.InstanceNumber < report.InstanceNumber
                assert is_hidden, "A viewer opens a retracted report."
