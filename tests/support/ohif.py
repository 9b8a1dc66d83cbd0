"""Serves the OHIF viewer over a real Orthanc, and drives it in a browser."""

import json
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from threading import Thread
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from PIL import Image

from tests.support.orthanc import Orthanc
from toponode.service.demo import LOOPBACK

OHIF_DIRECTORY = Path(__file__).parents[2] / "build" / "ohif"
DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")

_CONFIG = {
    "routerBasename": None,
    "extensions": [],
    "modes": [],
    "showStudyList": True,
    "maxNumberOfWebWorkers": 1,
    "investigationalUseDialog": {"option": "never"},
    "defaultDataSourceName": "orthanc",
    "dataSources": [
        {
            "namespace": "@ohif/extension-default.dataSourcesModule.dicomweb",
            "sourceName": "orthanc",
            "configuration": {
                "name": "orthanc",
                "qidoRoot": "/dicom-web",
                "wadoRoot": "/dicom-web",
                "imageRendering": "wadors",
                "thumbnailRendering": "wadors",
                "enableStudyLazyLoad": True,
                "omitQuotationForMultipartRequest": True,
            },
        }
    ],
}
# These replace OHIF's own configuration and service worker, which refer to public servers.
_SCRIPT_OVERRIDES = {
    "/app-config.js": f"window.config = {json.dumps(_CONFIG)};",
    "/init-service-worker.js": "",
    "/sw.js": "",
}
# OHIF's error boundary cancels these events, after which Playwright would not report them.
_INIT_SCRIPT = """
localStorage.setItem("shownTours", '["basicViewerTour"]');
addEventListener("error", event => recordError(event.message));
addEventListener("unhandledrejection", ({reason}) => recordError(`${reason?.stack ?? reason}`));
"""


class _RequestHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        with suppress(ConnectionError):  # The page was closed.
            if self.path.startswith("/dicom-web/"):
                self._relay_to_orthanc()
            elif self.path in _SCRIPT_OVERRIDES:
                self._send_body(200, "text/javascript", _SCRIPT_OVERRIDES[self.path].encode())
            else:
                if self.path.startswith("/viewer?"):
                    self.path = "/"
                super().do_GET()

    def _relay_to_orthanc(self):
        headers = {name: self.headers[name] for name in ("Accept", "Host")}
        request = Request(self.server.orthanc.url + self.path, headers=headers)
        try:
            response = build_opener(ProxyHandler({})).open(request)
        except HTTPError as error_response:
            response = error_response
        with response:
            content_type = response.headers.get("Content-Type", "")
            self._send_body(response.status, content_type, response.read())

    def _send_body(self, status, content_type, body):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def open_viewer(browser, orthanc_directory, lua=None):
    """Yield a `Viewer` over a new, empty Orthanc that runs the script `lua`."""
    for required_path in (OHIF_DIRECTORY / "index.html", DICOMWEB_PLUGIN):
        if not required_path.exists():
            pytest.skip(f"{required_path} is missing")
    handler = partial(_RequestHandler, directory=OHIF_DIRECTORY)
    with (
        Orthanc(orthanc_directory, lua, Plugins=[str(DICOMWEB_PLUGIN)]) as orthanc,
        ThreadingHTTPServer((LOOPBACK, 0), handler) as server,
    ):
        server.orthanc = orthanc
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            with browser.new_context(
                base_url=f"http://{LOOPBACK}:{server.server_port}",
                viewport={"width": 1440, "height": 720},
            ) as context:
                yield Viewer(context.new_page(), orthanc)
        finally:
            server.shutdown()


class Viewer:
    """One OHIF page, with two viewports side by side."""

    def __init__(self, page, orthanc):
        self.page = page
        self.orthanc = orthanc
        self.errors = []
        self.panes = page.locator('[data-cy="viewport-pane"]')
        page.set_default_timeout(60_000)
        page.expose_function("recordError", lambda message: self.errors.append(message))
        page.add_init_script(_INIT_SCRIPT)

    def open_study(self, study_uid):
        self.errors.clear()
        self.page.goto(f"/viewer?StudyInstanceUIDs={study_uid}")
        self.panes.locator("canvas").first.wait_for()
        self.page.locator('[data-cy="Layout"]').click()
        self.page.locator('[data-cy="Layout-1-0"]').click()
        self.panes.nth(1).wait_for()

    def find_thumbnail(self, series_description):
        selector = '[data-cy^="study-browser-thumbnail"]'
        return self.page.locator(selector, has_text=series_description).first

    def display_series(self, pane_index, series_description):
        """Select a viewport and double-click a thumbnail, as a reader does. Return the viewport."""
        self.panes.nth(pane_index).click()
        self.find_thumbnail(series_description).dblclick()
        return self.panes.nth(pane_index)

    def take_screenshot(self, element):
        png_bytes = self.page.screenshot(clip=element.bounding_box())
        return Image.open(BytesIO(png_bytes)).convert("RGB")
