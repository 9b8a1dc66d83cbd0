"""The commands that set up, check and run a node: `init`, `doctor` and `serve`."""

import importlib
import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Option, Typer

from toponode.cli.context import open_context
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, JsonFlag
from toponode.cli.output import create_private_file, escape_control_characters, print_json_array
from toponode.errors import NodeError
from toponode.settings.enums import Role
from toponode.system.signals import catch_signals

if TYPE_CHECKING:
    from toponode.service.doctor import Check

app = Typer()

_ROLE_NAMES = ", ".join(Role)


@app.command("init")
def create_settings_file(config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """Write a commented settings file, which accepts the AE title STORESCU from this machine."""
    from toponode.settings.loader import TEMPLATE_PATH

    config_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with create_private_file(config_path) as settings_file:
            settings_file.write(TEMPLATE_PATH.read_bytes())
    except FileExistsError:
        raise NodeError(
            f"{config_path} exists already. Edit that file, or give another path with --config."
        ) from None
    print(f"Wrote {config_path}. Add your scanner and your PACS to it, then run `toponode doctor`.")


@app.command("doctor")
def check_installation(
    *,
    destination_name: str | None = Option(
        None,
        "--send",
        metavar="NAME",
        help="Send a test patient's study to this destination, instead of running the checks.",
    ),
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
) -> None:
    """Check the settings, ports, database, bundle, GPU and health, and send each peer a C-ECHO."""
    from toponode.service.doctor import run_checks

    if destination_name:
        pending_checks = _iter_test_study_checks(config_path, destination_name)
    else:
        pending_checks = run_checks(config_path)
    checks = []
    for check in pending_checks:
        checks.append(check)
        if not as_json:
            detail = "\n".join(map(escape_control_characters, check.detail.splitlines()))
            print(f"{check.status:8} {check.name}: {detail}", flush=True)
    if as_json:
        print_json_array(map(_serialize_check, checks))
    if failed_names := [check.name for check in checks if check.status == "failed"]:
        raise NodeError(f"These checks failed: {', '.join(failed_names)}.")


def _iter_test_study_checks(config_path: Path, destination_name: str) -> Iterator[Check]:
    """Send the test study, and yield a passed check for each step that completes."""
    from toponode.service.commissioning import send_test_study
    from toponode.service.doctor import Check

    with open_context(config_path) as context:
        steps = send_test_study(context.database, context.settings, context.actor, destination_name)
        for step in steps:
            yield Check("test", "ok", step)


def _serialize_check(check: Check) -> dict[str, str]:
    return {"name": check.name, "status": check.status, "detail": check.detail}


@app.command("serve")
def serve_node(
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    requested_roles: list[Role] | None = Option(
        None,
        "--role",
        case_sensitive=False,
        metavar="ROLE",
        help=f"Run only this role, which requires PostgreSQL: {_ROLE_NAMES}. "
        "Repeat the option for several roles.",
    ),
) -> None:
    """Run the node until Ctrl-C or SIGTERM. SIGHUP reloads the settings and the model."""
    from toponode.system.memory_tuning import optimize_imports
    from toponode.system.supervision.child_process import ChildProcess

    roles = requested_roles or list(Role)
    with ExitStack() as stack:
        worker_process = None
        if Role.WORKER in roles:
            # The worker has the longest startup, so its process starts before any slow import.
            worker_process = ChildProcess("worker")
            stack.callback(worker_process.stop, 0)
        with optimize_imports():
            from toponode.service.serve import run_node
            from toponode.settings.loader import load_settings
            from toponode.system.logging_setup import call_and_log_errors, start_logging
            from toponode.system.supervision.supervisor import WorkerSupervisor

            settings = load_settings(config_path)
            start_logging()
            signals = catch_signals()
            worker = None
            if worker_process:
                # This sends the settings, so the worker loads its model during the next import.
                worker = WorkerSupervisor(settings, logging.INFO, worker_process)
            importlib.import_module("toponode.service.node")

        with run_node(settings, roles=roles, config_path=config_path, worker=worker) as node:
            while next(signals) == signal.SIGHUP:
                call_and_log_errors(node.reload, "settings not reloaded")
