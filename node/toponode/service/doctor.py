"""Implements `toponode doctor`: checks everything that the node needs, and sends no report."""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from toponode.admin.health import NOT_RUNNING_MESSAGE, get_health
from toponode.admin.oidc import create_oidc_client
from toponode.atna.syslog import send_syslog_frames
from toponode.backfill.query_retrieve_client import QueryRetrieveClient
from toponode.delivery.clients import create_client
from toponode.errors import USER_FACING_ERRORS, NodeError, SettingsError
from toponode.service.housekeeping import BACKUP_NAME_GLOB
from toponode.settings.certificates import iter_expiry_warnings, read_certificates
from toponode.settings.enums import Role
from toponode.settings.loader import load_settings
from toponode.settings.schema import (
    BackupSettings,
    ConsoleSettings,
    Destination,
    ListenSettings,
    OidcSettings,
    Settings,
    Source,
    SyslogSettings,
)
from toponode.settings.tls import create_server_context, load_console_context
from toponode.settings.validation_warnings import iter_settings_warnings
from toponode.system.database import is_role_running, open_database
from toponode.system.sockets import open_listening_socket
from toponode_db.queue import job_queries
from toponode_db.stats import heartbeats
from toponode_model.bundle import open_bundle
from toponode_model.classifier import Classifier
from toponode_model.utils.gpu import count_gpus, get_gpu_unavailable_reason


@dataclass(frozen=True)
class Check:
    """One line of the output of `toponode doctor`."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def run_checks(config_path: Path) -> Iterator[Check]:
    """Yield the result of each check of the node that `config_path` configures."""
    try:
        settings = load_settings(config_path)
    except SettingsError as error:
        yield Check("settings", "failed", str(error))
        return
    yield Check("settings", "ok", str(config_path))
    with ThreadPoolExecutor() as pool:  # Each unreachable peer blocks until its timeout.
        peer_checks = _start_peer_checks(pool, settings)
        database_check = _run_probe("database", partial(_probe_database, settings))
        bundle_check = _run_probe("bundle", partial(_probe_bundle, settings))
        yield database_check
        yield _run_probe("port", partial(_probe_dicom_port, settings))
        yield _run_probe("console", partial(_probe_console_port, settings))
        yield bundle_check
        yield _check_gpu()
        if settings.backup:
            yield _run_probe("backup", partial(_probe_backup_directory, settings.backup))
        yield from (future.result() for future in peer_checks)
    expiry_warnings = list(iter_expiry_warnings(read_certificates(settings)))
    yield from (Check("certificate", "warning", warning) for warning in expiry_warnings)
    if database_check.status != "ok":
        return
    yield from (check for check in _check_health(settings) if check.detail not in expiry_warnings)
    if bundle_check.status == "ok":
        for warning in iter_settings_warnings(
            settings, open_bundle(settings.model.bundle).manifest, {}
        ):
            yield Check("settings", "warning", warning)


def _start_peer_checks(pool: ThreadPoolExecutor, settings: Settings) -> list[Future[Check]]:
    ae_title = settings.listen.ae_title
    probes: dict[str, Callable[[], str]] = {}
    for destination in settings.destinations:
        probe = partial(_probe_destination, destination, ae_title)
        probes[f"destination {destination.name}"] = probe
    for source in settings.sources:
        probes[f"source {source.name}"] = partial(_probe_source, source, ae_title)
    if syslog_settings := settings.audit.syslog:
        probes["audit repository"] = partial(_probe_syslog, syslog_settings)
    if oidc_settings := settings.console.oidc:
        probes["single sign-on"] = partial(_probe_identity_provider, oidc_settings)
    return [pool.submit(_run_probe, name, probe) for name, probe in probes.items()]


def _run_probe(name: str, probe: Callable[[], str]) -> Check:
    """Run `probe`, which returns the detail of a passed check or raises a user-facing error."""
    try:
        return Check(name, "ok", probe())
    except USER_FACING_ERRORS as error:
        return Check(name, "failed", str(error))


def _check_health(settings: Settings) -> Iterator[Check]:
    """Yield the node's health problems.

    A stopped node is not reported, because operators run `doctor` before they start the node.
    """
    with open_database(settings) as database:
        node_health = get_health(database, settings)
    if not node_health.problems:
        yield Check("health", "ok", "the node is running and has no problems")
    is_failing = node_health.status == "failing" and NOT_RUNNING_MESSAGE not in node_health.problems
    problems = [problem for problem in node_health.problems if problem != NOT_RUNNING_MESSAGE]
    for index, problem in enumerate(problems):  # The most severe problem comes first.
        yield Check("health", "failed" if is_failing and index == 0 else "warning", problem)


def _check_gpu() -> Check:
    gpu_count = count_gpus()
    if not gpu_count:
        return Check("gpu", "ok", "none found; the CPU is used")
    if unavailable_reason := get_gpu_unavailable_reason():
        return Check("gpu", "warning", f"{gpu_count} found, but unused. {unavailable_reason}")
    return Check("gpu", "ok", f"{gpu_count} found")


def _probe_backup_directory(backup_settings: BackupSettings) -> str:
    directory = backup_settings.folder
    nearest_existing = next(path for path in (directory, *directory.parents) if path.exists())
    if not (nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK)):
        raise NodeError(
            f"backup.folder {directory} cannot be written. Correct the path or its permissions."
        )
    newest_backup = max(directory.glob(BACKUP_NAME_GLOB), default=None)
    return f"the newest is {newest_backup}" if newest_backup else f"none yet in {directory}"


def _probe_database(settings: Settings) -> str:
    with open_database(settings) as database:
        heartbeats.check_writable(database)
        job_counts = job_queries.count_jobs_by_state(database)
        summary = ", ".join(f"{count} {state}" for state, count in job_counts.items())
        return f"{database.backend.name}: {summary or 'no jobs yet'}"


def _probe_dicom_port(settings: Settings) -> str:
    if settings.listen.tls:
        create_server_context(settings.listen.tls)
    return _probe_address("listen", settings.listen, Role.RECEIVER, settings)


def _probe_console_port(settings: Settings) -> str:
    if not settings.console.enabled:
        return "switched off"
    if settings.console.tls:
        load_console_context(settings.console.tls)
    return _probe_address("console", settings.console, Role.CONSOLE, settings)


def _probe_address(
    section: str, address: ListenSettings | ConsoleSettings, role: Role, settings: Settings
) -> str:
    try:
        open_listening_socket(section, address.host, address.port).close()
    except NodeError:
        if not is_role_running(settings, role):
            raise
        return f"{address.host}:{address.port} is in use, and this node is running"
    return f"{address.host}:{address.port} is free"


def _probe_bundle(settings: Settings) -> str:
    classifier = Classifier(open_bundle(settings.model.bundle), settings.model.runtime)
    if settings.model.shadow:
        Classifier(open_bundle(settings.model.shadow), settings.model.runtime)
    manifest = classifier.manifest
    detail = (
        f"{manifest.name} passed its self-check on {classifier.runtime.name}; "
        f"{'validated' if manifest.validated else 'not validated'} on patients"
    )
    if scanners := manifest.validation_status.scanners:
        detail += f", from {', '.join(scanners)}"
    if classifier.fallback_reason:
        detail += f". {classifier.fallback_reason}"
    return detail


def _probe_syslog(syslog_settings: SyslogSettings) -> str:
    send_syslog_frames(syslog_settings, [])
    return "answers"


def _probe_identity_provider(oidc_settings: OidcSettings) -> str:
    asyncio.run(create_oidc_client(oidc_settings))
    return "answers"


def _probe_destination(destination: Destination, ae_title: str) -> str:
    with closing(create_client(destination, ae_title)) as client:
        client.probe()
    return "answers"


def _probe_source(source: Source, ae_title: str) -> str:
    with QueryRetrieveClient(source, ae_title) as client:
        client.probe()
    return f"answers, and offers C-FIND and C-{source.retrieve.upper()}"
