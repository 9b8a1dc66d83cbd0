"""Starts a node."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from toponode.errors import NodeError
from toponode.settings.enums import Role
from toponode.settings.schema import Settings
from toponode.system.supervision.supervisor import SupervisorFactory, WorkerSupervisor

if TYPE_CHECKING:
    from toponode.service.node import Node


@contextmanager
def run_node(
    settings: Settings,
    log_level: int = logging.INFO,
    roles: Collection[Role] = tuple(Role),
    config_path: Path | None = None,
    worker: WorkerSupervisor | None = None,
    supervisor_factory: SupervisorFactory | None = None,
) -> Iterator[Node]:
    """Start a node, and yield it once every role except the console is ready.

    Leaving the context finishes the running jobs and stops the node. `worker` is the supervisor of
    a worker process that the caller has started early; by default, this function starts one.
    `log_level` applies to the child processes. The caller configures its own logging.
    """
    if not settings.database_url and set(roles) != set(Role):
        raise NodeError(
            "--role needs PostgreSQL. Set database_url in the settings, or omit --role."
        )
    supervisor_factory = supervisor_factory or SupervisorFactory()
    with ExitStack() as stack:
        if Role.WORKER in roles:
            worker = worker or supervisor_factory.create_worker(settings, log_level)
            stack.enter_context(closing(worker))
        # This import takes about a second, during which the worker loads its model.
        from toponode.service.node import run_components

        create_console = partial(supervisor_factory.create_console, log_level=log_level)
        with run_components(settings, roles, worker, create_console, config_path) as node:
            yield node
