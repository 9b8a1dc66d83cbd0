"""Compares the tables of docs/conformance.md with the behavior of the node."""

import json
import re
import socket
from contextlib import closing
from dataclasses import replace
from datetime import date
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from pydicom import Dataset, dcmread, uid
from pydicom.charset import python_encoding
from pydicom.datadict import DicomDictionary, dictionary_description, keyword_for_tag
from pydicom.sr.coding import Code
from pynetdicom import build_context, build_role, evt, pdu_primitives, sop_class
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.service_class import StorageServiceClass

from tests.support import report_factories
from tests.support.node import request_association
from tests.support.pacs import REPORT_STORAGE_SOP_CLASSES, Pacs
from tests.support.report_factories import (
    encode_raw_sequence,
    make_report_input,
    make_source,
    read_reports,
)
from toponode import __version__
from toponode.backfill import identifiers, query_retrieve_client, responses
from toponode.backfill.date_range import DateRange
from toponode.delivery import commitment, response_status, stow, timing
from toponode.delivery.cstore import CStoreClient
from toponode.dimse import errors, limits
from toponode.dimse.status_codes import PENDING_STATUSES
from toponode.errors import NodeError
from toponode.intake import header_parser, listener, presentation_contexts
from toponode.intake.access_control import PeerPermissions
from toponode.intake.receiver import Receiver
from toponode.reports import codes
from toponode.reports.build import build_reports
from toponode.reports.patient_study import build_patient_study_dataset
from toponode.service.demo import LOOPBACK, find_free_port
from toponode.settings.schema import DicomDestination, Sender, Settings, Source, WebDestination
from toponode_db.errors import StorageError
from toponode_db.queue import storage_commitment
from toponode_db.records import Report
from toponode_model.dicom import MAX_TOPOGRAM_BYTES, get_text
from toponode_model.errors import ImageError

STATEMENT_TEXT = (Path(__file__).parents[2] / "docs/conformance.md").read_text()

EXPLICIT_VR = uid.ExplicitVRLittleEndian
IMPLICIT_VR = uid.ImplicitVRLittleEndian
CT_STORAGE = uid.CTImageStorage
VERIFICATION = sop_class.Verification
PRIVATE_UID = uid.UID("2.25.7")

SENDER_AE_TITLE = "STORESCU"
DESTINATION_AE_TITLE = "PACS"
PEER_SETTINGS = {"name": "pacs", "ae_title": DESTINATION_AE_TITLE, "host": LOOPBACK}
SOURCE_SETTINGS = Source(**PEER_SETTINGS, port=1)


# Markdown parsing


def get_section_text(heading):
    return STATEMENT_TEXT.split(f"# {heading}\n")[1].split("\n#")[0]


def parse_table(heading):
    """Return the body rows of the table under `heading`, each as a list of cells."""
    lines = [line for line in get_section_text(heading).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def find_code_spans(markdown):
    return re.findall("`(.*?)`", markdown)


def strip_backticks(cell):
    return cell.strip("`")


def get_first_word(cell):
    return re.match(r"\w+", cell)[0]


def parse_quantity(cell):
    """Convert a cell such as "2 min" or "64 MB" to seconds, bytes or a count."""
    factors = {"": 1, "s": 1, "min": 60, "h": 3600, "days": 86400, "MB": 1 << 20, "GB": 1 << 30}
    number, _, unit = cell.replace(",", "").partition(" ")
    return int(number) * factors[unit]


def parse_sop_class_uids(rows):
    """Return the UID in each row's second cell, after checking the name in its first cell."""
    sop_class_uids = [uid.UID(strip_backticks(row[1])) for row in rows]
    assert [class_uid.name for class_uid in sop_class_uids] == [row[0] for row in rows]
    return sop_class_uids


def parse_tag(row):
    """Return the tag in the second cell of `row`, after checking the name in its first cell."""
    tag = int(re.sub(r"\W", "", row[1]), 16)
    assert dictionary_description(tag) == row[0]
    return tag


# Version and configuration


def test_statement_names_current_version():
    assert f"Toponode {__version__} " in STATEMENT_TEXT


def test_default_settings_match_statement():
    for _, default_cell, key_cell in parse_table("Configuration"):
        section_name, field_name = strip_backticks(key_cell).split(".")
        default_value = getattr(getattr(Settings(), section_name), field_name)
        assert str(default_value).removesuffix(".0") == strip_backticks(default_cell)


def test_fixed_limits_match_statement():
    documented_values = [parse_quantity(cell) for _, cell in parse_table("Fixed times and limits")]
    assert documented_values == [
        limits.HANDSHAKE_TIMEOUT_SECONDS,
        limits.CONNECT_TIMEOUT_SECONDS,
        limits.RESPONSE_TIMEOUT_SECONDS,
        query_retrieve_client.FIND_TIMEOUT_SECONDS,
        query_retrieve_client.RETRIEVE_TIMEOUT_SECONDS,
        limits.PDU_TIMEOUT_SECONDS,
        timing.ASSOCIATION_IDLE_TIMEOUT_SECONDS,
        timing.PROBE_INTERVAL_SECONDS,
        timing.INITIAL_COMMITMENT_DELAY_SECONDS,
        timing.MAX_COMMITMENT_DELAY_SECONDS,
        timing.DELIVERY_TIMEOUT.total_seconds(),
        storage_commitment.MAX_REPORTS_PER_REQUEST,
        storage_commitment.MAX_SEND_COUNT,
        query_retrieve_client.MAX_MATCHES,
        MAX_TOPOGRAM_BYTES,
        limits.MAX_HEADER_BYTES,
        header_parser.MAX_SEQUENCE_DEPTH,
        limits.MAX_INSTANCE_BYTES,
    ]


# The node as association acceptor


@pytest.fixture
def start_listener(database, exit_stack):
    """Return a function that starts a listener and returns its port.

    The listener admits one sender and one destination that uses storage commitment.
    """

    def start_listener(**limit_settings):
        settings = Settings(
            listen={"port": find_free_port()},
            limits=limit_settings,
            senders=[{"ae_title": SENDER_AE_TITLE}],
            destinations=[PEER_SETTINGS | {"port": 1, "commitment": True}],  # Never connected to.
        )
        exit_stack.callback(
            listener.Listener(settings, database, Receiver(settings, database)).close
        )
        return settings.listen.port

    return start_listener


@pytest.fixture
def connect_to_listener(exit_stack):
    """Return a function that opens an association, which is released after the test."""

    def connect_to_listener(port, *sop_class_uids, **options):
        requested_contexts = [build_context(class_uid, EXPLICIT_VR) for class_uid in sop_class_uids]
        association = request_association(port, requested_contexts, **options)
        exit_stack.callback(association.release)
        return association

    return connect_to_listener


def assert_association_parameters(primitive):
    """Assert that the A-ASSOCIATE `primitive` has the documented association parameters."""
    version_name = next(
        item.implementation_version_name
        for item in primitive.user_information
        if isinstance(item, pdu_primitives.ImplementationVersionNameNotification)
    )
    rows = parse_table("Association parameters")
    assert {name: strip_backticks(value) for name, value in rows} == {
        "Application Context Name": primitive.application_context_name,
        "Implementation Class UID": primitive.implementation_class_uid,
        "Implementation Version Name": version_name,
        "Maximum PDU length received": str(primitive.maximum_length_received),
    }


def test_listener_ignores_optional_negotiation_items(start_listener, connect_to_listener):
    operations_window = pdu_primitives.AsynchronousOperationsWindowNegotiation()
    operations_window.maximum_number_operations_invoked = 5
    user_identity = pdu_primitives.UserIdentityNegotiation()
    user_identity.user_identity_type = 1
    user_identity.primary_field = b"test"
    user_identity.positive_response_requested = True
    extended_negotiation = pdu_primitives.SOPClassExtendedNegotiation()
    extended_negotiation.sop_class_uid = CT_STORAGE
    extended_negotiation.service_class_application_information = b"\2\0"
    items = [operations_window, user_identity, extended_negotiation]

    association = connect_to_listener(start_listener(), CT_STORAGE, ext_neg=items)

    assert association.is_established
    assert_association_parameters(association.acceptor.primitive)
    assert association.acceptor.extended_negotiation == []


def test_association_rejections_match_statement(start_listener, connect_to_listener, monkeypatch):
    monkeypatch.setattr(listener, "_MIN_IDLE_SECONDS_FOR_EVICTION", 3600)
    port = start_listener(associations=1)
    # This association stays open, so every later request also exceeds the limit.
    request_pdu = A_ASSOCIATE_RQ(connect_to_listener(port, VERIFICATION).requestor.primitive)

    def get_rejection(version=1, calling_ae_title=SENDER_AE_TITLE, called_ae_title="TOPONODE"):
        """Return the result, source and reason of the A-ASSOCIATE-RJ PDU."""
        request_pdu.protocol_version = version
        request_pdu.calling_ae_title = calling_ae_title
        request_pdu.called_ae_title = called_ae_title
        with socket.create_connection((LOOPBACK, port)) as peer, peer.makefile("rb") as response:
            peer.sendall(request_pdu.encode())
            return list(response.read(10)[7:])

    rows = parse_table("Rejections")
    assert [[int(get_first_word(cell)) for cell in row[1:]] for row in rows] == [
        get_rejection(version=2, calling_ae_title="OTHER"),
        get_rejection(calling_ae_title=SENDER_AE_TITLE.lower(), called_ae_title="OTHER"),
        get_rejection(called_ae_title="toponode"),
        get_rejection(),
    ]


def map_sop_classes_to_rows():
    """Map every SOP class that pynetdicom knows, and a private one, to the row that covers it."""
    *named_rows, storage_row, private_row, other_row = parse_table("Accepted SOP classes")
    rows_by_class = dict(zip(parse_sop_class_uids(named_rows), named_rows, strict=True))
    rows_by_class[PRIVATE_UID] = private_row
    rows_by_class[uid.MediaStorageDirectoryStorage] = storage_row
    for member in vars(sop_class).values():
        if isinstance(member, sop_class.SOPClass) and member not in rows_by_class:
            is_storage = issubclass(member.service_class, StorageServiceClass)
            rows_by_class[member] = storage_row if is_storage else other_row
    return rows_by_class


@pytest.mark.parametrize(
    ("calling_ae_title", "column_index"), [(SENDER_AE_TITLE, 2), (DESTINATION_AE_TITLE, 3)]
)
def test_accepted_sop_classes_match_statement(
    start_listener, connect_to_listener, calling_ae_title, column_index
):
    rows_by_class = map_sop_classes_to_rows()
    sop_class_uids = list(rows_by_class)
    port = start_listener()
    batch_size = 127  # An association has at most 128 contexts, and one is for Verification.

    accepted_classes = set()
    for start_index in range(0, len(sop_class_uids), batch_size):
        batch = sop_class_uids[start_index : start_index + batch_size]
        association = connect_to_listener(port, VERIFICATION, *batch, calling=calling_ae_title)
        accepted_classes |= {context.abstract_syntax for context in association.accepted_contexts}

    assert accepted_classes == {
        class_uid for class_uid, row in rows_by_class.items() if row[column_index] == "yes"
    }


def test_transfer_syntax_ranking_matches_statement():
    def rank_syntaxes(syntaxes):
        requested_contexts = [build_context(CT_STORAGE, syntax) for syntax in syntaxes]
        permissions = PeerPermissions(Sender(ae_title=SENDER_AE_TITLE), False)
        [context] = presentation_contexts.build_supported_contexts(requested_contexts, permissions)
        return context.transfer_syntax

    rows = parse_table("Accepted transfer syntaxes")
    ranks = {strip_backticks(uid_cell): int(rank) for rank, _, uid_cell in rows if uid_cell}
    standard_rank, private_rank = (int(rank) for rank, _, uid_cell in rows if not uid_cell)

    assert ranks.keys() <= set(uid.AllTransferSyntaxes)
    for syntaxes in (uid.AllTransferSyntaxes, uid.AllTransferSyntaxes[::-1]):
        expected_order = sorted(syntaxes, key=lambda syntax: ranks.get(syntax, standard_rank))
        assert rank_syntaxes([PRIVATE_UID, *syntaxes]) == expected_order
    assert rank_syntaxes([PRIVATE_UID]) == [PRIVATE_UID]
    assert private_rank > max(ranks.values())


def send_commitment_result(association):
    """Send an N-EVENT-REPORT for an unknown transaction, and return the status data set."""
    event_information = commitment.build_request("2.25.8", [(CT_STORAGE, "2.25.9")])
    status, _ = association.send_n_event_report(
        event_information,
        1,
        commitment.STORAGE_COMMITMENT_SOP_CLASS,
        commitment.STORAGE_COMMITMENT_SOP_INSTANCE,
    )
    return status


def test_sent_statuses_match_statement(start_listener, connect_to_listener, monkeypatch):
    def raise_storage_error(*_):
        raise StorageError("The disk is full.")

    port = start_listener()
    scp_role = build_role(commitment.STORAGE_COMMITMENT_SOP_CLASS, scp_role=True)
    sender = connect_to_listener(port, VERIFICATION, CT_STORAGE)
    destination = connect_to_listener(
        port,
        commitment.STORAGE_COMMITMENT_SOP_CLASS,
        calling=DESTINATION_AE_TITLE,
        ext_neg=[scp_role],
    )
    destination_without_role = connect_to_listener(
        port, commitment.STORAGE_COMMITMENT_SOP_CLASS, calling=DESTINATION_AE_TITLE
    )
    nested_attributes = {}
    for _ in range(header_parser.MAX_SEQUENCE_DEPTH + 1):
        nested_attributes = {"ContentSequence": encode_raw_sequence(nested_attributes)}

    echo_response = sender.send_c_echo()
    stored_response = sender.send_c_store(make_source())
    too_deep_response = sender.send_c_store(make_source(**nested_attributes))
    recorded_response = send_commitment_result(destination)
    assert sender.send_c_store(make_source(ImageType="ORIGINAL\\PRIMARY\\AXIAL")) == stored_response
    assert send_commitment_result(destination_without_role) == recorded_response
    assert too_deep_response.ErrorComment

    monkeypatch.setattr("toponode.intake.receiver.enqueue_arrival", raise_storage_error)
    monkeypatch.setattr(storage_commitment, "record_commitment_result", raise_storage_error)
    not_stored_response = sender.send_c_store(make_source())
    not_recorded_response = send_commitment_result(destination)

    responses = [
        ("C-ECHO", echo_response),
        ("C-STORE", stored_response),
        ("C-STORE", not_stored_response),
        ("C-STORE", too_deep_response),
        ("N-EVENT-REPORT", recorded_response),
        ("N-EVENT-REPORT", not_recorded_response),
    ]
    assert [row[:2] for row in parse_table("Statuses sent")] == [
        [request_name, f"`{response.Status:04X}`"] for request_name, response in responses
    ]


# The node as association requestor


def capture_association_request(create_client):
    """Return the A-ASSOCIATE request that `create_client(peer_settings)` sends to a PACS."""
    requests = []

    def record_request(event):
        requests.append(event.assoc.requestor.primitive)

    query_retrieve_models = [f"1.2.840.10008.5.1.4.1.2.2.{suffix}" for suffix in "123"]
    pacs = Pacs(
        classes=(
            *REPORT_STORAGE_SOP_CLASSES,
            commitment.STORAGE_COMMITMENT_SOP_CLASS,
            *query_retrieve_models,
        )
    )
    pacs.handlers = [(evt.EVT_REQUESTED, record_request)]
    with pacs, closing(create_client(PEER_SETTINGS | {"port": pacs.port})) as client:
        client.probe()
    [request] = requests
    assert_association_parameters(request)
    return request


def list_proposed_contexts(request):
    return sorted(
        (context.abstract_syntax, context.transfer_syntax)
        for context in request.presentation_context_definition_list
    )


def list_role_selections(request):
    """Return the user information items that follow the three association parameters."""
    return [
        (item.sop_class_uid, item.scu_role, item.scp_role) for item in request.user_information[3:]
    ]


@pytest.mark.parametrize("uses_commitment", [False, True])
def test_contexts_proposed_to_destination_match_statement(uses_commitment):
    def create_client(peer_settings):
        return CStoreClient(
            DicomDestination(**peer_settings, commitment=uses_commitment), "TOPONODE"
        )

    rows = parse_table("Proposed to a destination")
    if not uses_commitment:
        rows = [row for row in rows if row[2] == "always"]

    request = capture_association_request(create_client)

    assert list_proposed_contexts(request) == sorted(
        (class_uid, [syntax])
        for class_uid in parse_sop_class_uids(rows)
        for syntax in (EXPLICIT_VR, IMPLICIT_VR)
    )
    assert list_role_selections(request) == []


def parse_retrieve_syntaxes():
    """Return the transfer syntaxes that the statement lists for retrieving CT images."""
    rows = parse_table("Accepted transfer syntaxes")
    lossless_syntaxes = [strip_backticks(uid_cell) for rank, _, uid_cell in rows if rank == "1"]
    text_before_table = get_section_text("Proposed to a source").split("|")[0]
    return lossless_syntaxes + find_code_spans(text_before_table)


@pytest.mark.parametrize("retrieve_method", ["move", "get"])
def test_contexts_proposed_to_source_match_statement(retrieve_method):
    def create_client(peer_settings):
        return query_retrieve_client.QueryRetrieveClient(
            Source(**peer_settings, retrieve=retrieve_method), "TOPONODE"
        )

    rows = [
        row
        for row in parse_table("Proposed to a source")
        if strip_backticks(row[3]) in ("either", retrieve_method)
    ]
    expected_contexts = []
    for class_uid in parse_sop_class_uids(rows):
        if class_uid == CT_STORAGE:
            expected_contexts += [(class_uid, [syntax]) for syntax in parse_retrieve_syntaxes()]
        else:
            expected_contexts.append((class_uid, [EXPLICIT_VR, IMPLICIT_VR]))
    expected_roles = [(strip_backticks(row[1]), False, True) for row in rows if row[2] == "SCP"]

    request = capture_association_request(create_client)

    assert list_proposed_contexts(request) == sorted(expected_contexts)
    assert list_role_selections(request) == expected_roles


class IdentifierKeys(NamedTuple):
    """The level of a C-FIND, C-MOVE or C-GET identifier, and the names of its keys."""

    level: str
    matching_keys: set[str]
    return_keys: set[str]


def get_identifier_keys(identifier):
    elements = [element for element in identifier if element.keyword != "QueryRetrieveLevel"]
    matching_keys = {element.name for element in elements if not element.is_empty}
    return_keys = {element.name for element in elements} - matching_keys
    return IdentifierKeys(identifier.QueryRetrieveLevel, matching_keys, return_keys)


def parse_identifier_keys(level_cell, matching_cell, return_cell=None):
    [level] = find_code_spans(level_cell)
    return_keys = set() if return_cell is None else set(return_cell.split(", "))
    return IdentifierKeys(level, set(matching_cell.split(", ")), return_keys)


def test_query_keys_match_statement():
    study_date = date(2020, 1, 1)
    queries = [
        identifiers.build_date_query(DateRange(study_date, study_date, 60, 120)),
        identifiers.build_accession_query("A1"),
        identifiers.build_series_query("2.25.1"),
        identifiers.build_image_query("2.25.1", "2.25.2"),
    ]
    documented_keys = [parse_identifier_keys(*row) for row in parse_table("Query keys")]
    assert documented_keys == [get_identifier_keys(query) for query in queries]


def test_retrieve_keys_match_statement():
    series_identifier = identifiers.build_retrieve_identifier("2.25.1", "2.25.2", None)
    image_identifier = identifiers.build_retrieve_identifier("2.25.1", "2.25.2", "2.25.3")
    documented_keys = [parse_identifier_keys(*row) for row in parse_table("Retrieve keys")]
    assert documented_keys == [
        get_identifier_keys(series_identifier),
        get_identifier_keys(image_identifier),
    ]


def test_dicomweb_requests_match_statement(monkeypatch):
    base_url = "https://archive.invalid"
    client = stow.StowClient(WebDestination(name="web", url=base_url))
    request_lines = []
    request_headers = []

    def record_request(method, url, headers, **_):
        request_lines.append((method, url.removeprefix(base_url)))
        request_headers.append(headers)
        return closing(SimpleNamespace(status=200, read1=lambda _: b"", close=lambda: None))

    monkeypatch.setattr(client._pool, "request", record_request)

    client.send(Report("sr", REPORT_STORAGE_SOP_CLASSES[0], "2.25.1", "2.25.2", b""))
    client.probe()

    rows = parse_table("DICOMweb")
    assert [(strip_backticks(row[0]), strip_backticks(row[1])) for row in rows] == request_lines
    [documented_content_type] = find_code_spans(rows[0][2])
    assert request_headers[0]["Content-Type"].startswith(documented_content_type)
    for headers in request_headers:
        assert f"Both accept `{headers['Accept']}`" in STATEMENT_TEXT


def assert_status_outcomes(rows, status_texts, get_outcome):
    """Assert that each status has the outcome of its first matching row, and every row is used.

    A row's first cell lists statuses, in which "x" is any digit. A cell that lists none matches
    every status. The first word of the second cell is the outcome.
    """
    patterns = [re.compile("|".join(find_code_spans(cell)).replace("x", ".")) for cell, _ in rows]
    used_row_indexes = set()
    for status_text in status_texts:
        row_index = next(
            index for index, pattern in enumerate(patterns) if pattern.match(status_text)
        )
        assert get_outcome(status_text) == get_first_word(rows[row_index][1]), status_text
        used_row_indexes.add(row_index)
    assert len(used_row_indexes) == len(rows)


def get_delivery_outcome(check_response, *arguments):
    """Return the statement's word for the result of `check_response(*arguments)`."""
    try:
        check_response(*arguments)
    except errors.PeerError as error:
        outcomes = {errors.TransientError: "Retried", errors.UnreachableError: "Down"}
        return outcomes.get(type(error), "Failed")
    return "Sent"


def get_store_outcome(status):
    return get_delivery_outcome(response_status.check_dimse_status, status, "pacs")


def get_find_outcome(status):
    if status in PENDING_STATUSES:
        return "Pending"
    try:
        is_incomplete = responses.is_result_truncated(status, 0, SOURCE_SETTINGS)
    except responses.RequestError:
        return "Failed"
    return "Truncated" if is_incomplete else "Complete"


def get_retrieve_outcome(status):
    if status in PENDING_STATUSES:
        return "Pending"
    counts = {"NumberOfFailedSuboperations": 0, "NumberOfCompletedSuboperations": 1}
    response = SimpleNamespace(Status=status, get=counts.get)
    try:
        responses.check_retrieve_response(response, 1, SOURCE_SETTINGS, "")
    except responses.RequestError:
        return "Failed"
    except NodeError:
        return "Stopped"
    return "Complete"


def iter_sample_statuses():
    """Yield the general statuses (PS3.7 C), all of A7xx, and both ends of each block of 256."""
    for status in range(0x10000):
        high_byte, low_byte = divmod(status, 0x100)
        if status < 0x300 or high_byte == 0xA7 or low_byte < 8 or low_byte >= 0xFE:
            yield status


@pytest.mark.parametrize(
    ("request_name", "get_outcome"),
    [
        ("C-STORE", get_store_outcome),
        ("C-FIND", get_find_outcome),
        ("C-MOVE, C-GET", get_retrieve_outcome),
    ],
)
def test_received_dimse_status_outcomes_match_statement(request_name, get_outcome):
    rows = [row[1:] for row in parse_table("Statuses received") if row[0] == request_name]
    status_texts = [f"{status:04X}" for status in iter_sample_statuses()]
    assert_status_outcomes(rows, status_texts, lambda digits: get_outcome(int(digits, 16)))


def test_received_http_status_outcomes_match_statement():
    # A Referenced SOP Sequence that lists the instance as stored.
    response_body = json.dumps({"00081199": {"Value": [{"00081155": {"Value": ["2.25.1"]}}]}})

    def get_outcome(status_text):
        return get_delivery_outcome(
            stow.check_response, int(status_text), response_body.encode(), "2.25.1", "web"
        )

    status_texts = [str(status) for status in range(200, 600)]
    assert_status_outcomes(parse_table("HTTP statuses received"), status_texts, get_outcome)


# Created objects


@pytest.mark.filterwarnings("ignore:Failed to encode")  # From pydicom, for the source's names.
def test_written_character_sets_match_statement():
    (preserved_cell, _), (_, default_cell), (_, fallback_cell) = parse_table("Character sets")
    known_sets = [*python_encoding, "\\ISO 2022 IR 87"]
    ascii_or_unknown_sets = ["", "ISO_IR 6", "ISO 2022 IR 6", "UNKNOWN"]
    expected_sets = dict.fromkeys(known_sets, strip_backticks(fallback_cell))
    expected_sets |= dict.fromkeys(ascii_or_unknown_sets, strip_backticks(default_cell))
    expected_sets |= {name: name for name in find_code_spans(preserved_cell)}

    for declared_set, expected_set in expected_sets.items():
        dataset = build_patient_study_dataset(make_source(SpecificCharacterSet=declared_set))
        assert dataset.SpecificCharacterSet == expected_set, declared_set


def build_note_dataset(source, reports):
    return dcmread(BytesIO(report_factories.build_rejection_note_for_source(source, reports).data))


def build_all_objects(report_input):
    """Return the SR, the Secondary Capture and the rejection note for `report_input`."""
    reports = build_reports(report_input)
    report_datasets = [dcmread(BytesIO(report.data)) for report in reports]
    return [*report_datasets, build_note_dataset(report_input.revision.header, reports)]


@pytest.fixture(scope="module")
def maximal_objects():
    """Return the objects for a topogram with every attribute of the patient and study groups."""
    sequence_item = {
        "CodeValue": "113100",
        "CodingSchemeDesignator": "DCM",
        "CodeMeaning": "Basic Profile",
        "UniversalEntityID": "2.25.9",
        "UniversalEntityIDType": "ISO",
    }
    values_by_vr = {
        "DA": "20200101",
        "TM": "0820",
        "AS": "060Y",
        "DS": "1",
        "UI": "2.25.1",
        "US": b"11",
        "SQ": encode_raw_sequence(sequence_item),
    } | dict.fromkeys(["CS", "LO", "PN", "SH", "LT"], "O")
    groups = (0x08, 0x10, 0x12, 0x20, 0x32, 0x38)
    attributes = {
        keyword: values_by_vr[vr]
        for tag, (vr, _, _, is_retired, keyword) in DicomDictionary.items()
        if tag >> 16 in groups and vr in values_by_vr and not is_retired
    }
    attributes |= {"SpecificCharacterSet": None, "PatientIdentityRemoved": "YES"}
    source = make_source(**attributes, BurnedInAnnotation="NO", RequestedProcedureID="RP-1")
    earlier_reports = [Report("sr", REPORT_STORAGE_SOP_CLASSES[0], "2.25.8", "2.25.9", b"")]
    report_input = make_report_input(classes=3, source=source, earlier_reports=earlier_reports)
    return build_all_objects(report_input)


@pytest.fixture(scope="module")
def minimal_objects():
    """Return the objects for a topogram that has only its three instance UIDs."""
    source = Dataset()
    source.StudyInstanceUID = source.SeriesInstanceUID = source.SOPInstanceUID = "2.25.1"
    return build_all_objects(make_report_input(reason="The image is blank.", source=source))


def get_presence(dataset, tag):
    if tag not in dataset:
        return "absent"
    return "empty" if dataset[tag].is_empty else "present"


def test_copied_attributes_match_statement(maximal_objects, minimal_objects):
    for row in parse_table("Attributes from the topogram"):
        tag = parse_tag(row)
        if_missing_cell = row[2]
        assert {get_presence(dataset, tag) for dataset in maximal_objects} == {"present"}, row
        if if_missing_cell == "no object is made":
            with pytest.raises(ImageError):
                build_patient_study_dataset(make_source(**{keyword_for_tag(tag): None}))
        else:
            presences = {get_presence(dataset, tag) for dataset in minimal_objects}
            assert presences == {if_missing_cell}, row


def assert_attribute_matches_cell(tag, cell, maximal_object, minimal_object):
    """Assert that the attribute `tag` is as `cell` of the table "Other attributes" describes it."""
    datasets = (maximal_object, minimal_object)
    presences = [get_presence(dataset, tag) for dataset in datasets]
    if cell.startswith("`"):
        values = {get_text(dataset, keyword_for_tag(tag)) for dataset in datasets}
        assert values == {strip_backticks(cell)}
    elif cell.startswith("if "):
        assert presences == ["present", "absent"], cell
    elif cell.startswith("TID "):
        assert maximal_object[tag][0].TemplateIdentifier == cell.removeprefix("TID ")
    else:
        expected_presence = {"": "absent", "empty": "empty"}.get(cell, "present")
        assert set(presences) == {expected_presence}, tag


@pytest.mark.parametrize("object_index", range(3), ids=["sr", "capture", "note"])
def test_other_attributes_match_statement(maximal_objects, minimal_objects, object_index):
    maximal_object = maximal_objects[object_index]
    minimal_object = minimal_objects[object_index]
    cells = {parse_tag(row): row[2 + object_index] for row in parse_table("Other attributes")}
    copied_tags = {parse_tag(row) for row in parse_table("Attributes from the topogram")}

    written_tags = {*maximal_object.keys(), *minimal_object.keys()}
    assert written_tags - copied_tags == {tag for tag, cell in cells.items() if cell}
    for tag, cell in cells.items():
        assert_attribute_matches_cell(tag, cell, maximal_object, minimal_object)


def format_code(code_sequence):
    [code] = code_sequence
    return f'({code.CodeValue}, {code.CodingSchemeDesignator}, "{code.CodeMeaning}")'


def iter_content_items(item, level=""):
    """Yield a pair for `item` and for each descendant, depth first.

    A pair has the first four cells of the item's table row, and a set with the item's coded value
    or measurement unit, if it has one.
    """
    concept_name = ""
    if "ConceptNameCodeSequence" in item:
        concept_name = format_code(item.ConceptNameCodeSequence)
    cells = (level, item.get("RelationshipType", ""), item.ValueType, concept_name)
    value = item.get("MeasuredValueSequence", [item])[0]
    code_sequence = value.get("ConceptCodeSequence") or value.get("MeasurementUnitsCodeSequence")
    yield cells, {format_code(code_sequence)} if code_sequence else set()
    for child in item.get("ContentSequence", []):
        yield from iter_content_items(child, f"{level}>")


def is_row_applicable(row, true_conditions):
    """Return whether `row` is unconditional, or its "if CONDITION:" is in `true_conditions`."""
    value_cell = row[4]
    if not value_cell.startswith("if "):
        return True
    return value_cell.removeprefix("if ").split(":")[0] in true_conditions


def assert_content_trees(heading, cases):
    """Assert that documents have the content items and the codes of the table under `heading`.

    `cases` has pairs of a document and the table's conditions that are true for it. Together, the
    documents must use every row and every code of the table.
    """
    rows = parse_table(heading)
    used_codes = {}
    for document, true_conditions in cases:
        row_indexes = [
            index for index, row in enumerate(rows) if is_row_applicable(row, true_conditions)
        ]
        items = list(iter_content_items(document))
        assert [cells for cells, _ in items] == [tuple(rows[index][:4]) for index in row_indexes]
        for row_index, (_, item_codes) in zip(row_indexes, items, strict=True):
            used_codes.setdefault(row_index, set()).update(item_codes)
    documented_codes = [set(re.findall(r'\(\S+, \w+, ".*?"\)', row[4])) for row in rows]
    assert used_codes == dict(enumerate(documented_codes))


def test_structured_report_content_matches_statement():
    size_conditions = ["assessed", "detected and assessed for size"]
    undetermined = ["the study is undetermined", "the topogram is undetermined"]
    negative = make_report_input(0.1, 3)
    partial_result = replace(negative.images[0].result, is_partial=True)
    partial_negative = replace(
        negative, images=[replace(negative.images[0], result=partial_result)]
    )
    complete_study = make_report_input(
        0.1, 3, others=[report_factories.make_supine_image(0.1, 3)]
    ).study
    complete_negative = replace(negative, study=complete_study)
    cases = [
        (make_report_input(classes=3), size_conditions),
        (make_report_input(classes=3, size="small"), size_conditions),
        (make_report_input(0.1, 3), ["assessed", "the study is undetermined"]),
        (partial_negative, ["assessed", *undetermined]),
        (make_report_input(), ["assessed"]),
        (make_report_input(classes=3, reason="The image is blank."), undetermined),
        (complete_negative, ["assessed"]),
    ]
    document_cases = [
        (read_reports(report_input)[0], conditions) for report_input, conditions in cases
    ]
    assert_content_trees("Content of the SR", document_cases)


def test_rejection_note_content_matches_statement():
    structured_report, capture = build_reports(make_report_input())
    cases = [
        (build_note_dataset(make_source(), [structured_report]), ["an SR was sent"]),
        (build_note_dataset(make_source(), [capture, capture]), ["a capture was sent"]),
    ]
    assert_content_trees("Content of the rejection note", cases)


def test_private_codes_match_statement(maximal_objects):
    [scheme] = maximal_objects[0].CodingSchemeIdentificationSequence
    designator = scheme.CodingSchemeDesignator
    assert f'`{designator}`, named "{scheme.CodingSchemeName}", has no UID' in STATEMENT_TEXT
    assert "CodingSchemeUID" not in scheme

    defined_codes = [*vars(codes).values(), *codes.PROBABILITIES.values()]
    private_codes = {
        code.value: code.meaning
        for code in defined_codes
        if isinstance(code, Code) and code.scheme_designator == designator
    }
    rows = parse_table("Private coding scheme")
    assert {strip_backticks(value): meaning for value, meaning in rows} == private_codes
