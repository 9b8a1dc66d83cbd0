"""Runs the console's web application on a uvicorn server."""

import logging
import socket
import threading

import structlog
import uvicorn

from toponode.admin.accounts import FIRST_USER_HINT
from toponode.console.app import create_app
from toponode.settings.schema import Settings
from toponode.settings.tls import load_console_context
from toponode.system.database import open_database
from toponode.system.sockets import open_listening_socket
from toponode.system.supervision.child_main import AwaitNode
from toponode_db import accounts

log = structlog.get_logger()

_SHUTDOWN_TIMEOUT_SECONDS = 3


class ConsoleServer:
    """The HTTP server of the console process. The constructor binds the console's port."""

    def __init__(self, settings: Settings, await_node: AwaitNode) -> None:
        await_node()
        console = settings.console
        database = open_database(settings)
        self._tls_context = load_console_context(console.tls) if console.tls else None
        self._socket: socket.socket = open_listening_socket("console", console.host, console.port)
        # uvicorn's log would contain request URLs, and with them the names that users search for.
        logging.getLogger("uvicorn").setLevel(logging.CRITICAL + 1)
        self._app = create_app(settings, database)
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="none",
            proxy_headers=bool(console.proxy),
            forwarded_allow_ips=str(console.proxy or ""),
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        config.load()
        config.ssl = self._tls_context
        self._server = uvicorn.Server(config)
        log.info("console ready", url=console.url)
        if not accounts.list_users(database):
            log.warning("the console has no account yet", reason=FIRST_USER_HINT)

    def run(self) -> None:
        """Serve requests until `stop` is called."""
        # On the main thread, uvicorn would replace the process's signal handlers.
        server_thread = threading.Thread(target=self._server.run, args=[[self._socket]])
        server_thread.start()
        server_thread.join()

    def apply(self, settings: Settings) -> None:
        """Use `settings` for later requests, and reload the TLS certificate."""
        self._app.state.console.settings = settings
        if self._tls_context and settings.console.tls:
            load_console_context(settings.console.tls, self._tls_context)

    def stop(self) -> None:
        """Make `run` return after the requests in progress have finished or timed out."""
        self._server.should_exit = True
