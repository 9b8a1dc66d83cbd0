"""Runs a real Orthanc server, and calls its REST API."""

import json
import subprocess
from base64 import b64encode
from io import BytesIO
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from pydicom import dcmread

from tests.support.polling import wait_until
from tests.support.subprocesses import find_system_program
from toponode.service.demo import LOOPBACK, find_free_port

# The Lua script that Toponode ships, which forwards topograms to the modality "toponode".
FORWARDING_SCRIPT = (Path(__file__).parents[2] / "deploy/orthanc/toponode.lua").read_text()


class Orthanc:
    """An Orthanc server on free ports, which runs while the context manager is entered.

    Leaving the context kills the server. Entering it again restarts the server on the same data.
    """

    def __init__(self, directory, lua=None, **settings):
        """Write the configuration into the new `directory`.

        `lua` is the source of a Lua script, and `settings` are Orthanc's configuration options.
        """
        directory.mkdir(parents=True)
        self.directory = directory
        self.port = find_free_port()
        self.http_port = find_free_port()
        self.url = f"http://{LOOPBACK}:{self.http_port}"
        if lua:
            script_path = directory / "script.lua"
            script_path.write_text(lua)
            settings["LuaScripts"] = [str(script_path)]
        default_settings = {
            "DicomAet": "ORTHANC",
            "DicomPort": self.port,
            "HttpPort": self.http_port,
            "StorageDirectory": str(directory / "storage"),
            "IndexDirectory": str(directory / "storage"),
            "AuthenticationEnabled": False,
        }
        (directory / "orthanc.json").write_text(json.dumps(default_settings | settings))
        self._headers = {}
        for username, password in settings.get("RegisteredUsers", {}).items():
            credentials = b64encode(f"{username}:{password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {credentials}"

    def build_destination_settings(self, **overrides):
        """Return a `[[destinations]]` entry of toponode.toml for this server."""
        address = {"name": "orthanc", "ae_title": "ORTHANC", "host": LOOPBACK, "port": self.port}
        return address | overrides

    def send_request(self, path, body=None, method=None):
        """Send an HTTP request, and return the response body.

        A dict or list in `body` is sent as JSON. `method` defaults to POST with a body, and to GET
        without one.
        """
        payload = json.dumps(body).encode() if isinstance(body, dict | list) else body
        http_request = Request(self.url + path, payload, self._headers, method=method)
        with build_opener(ProxyHandler({})).open(http_request) as response:
            return response.read()

    def request_json(self, path, body=None, method=None):
        """Send an HTTP request, and return the response body parsed as JSON."""
        return json.loads(self.send_request(path, body, method))

    def download_files(self):
        """Return the bytes of every stored DICOM file."""
        instance_ids = self.request_json("/instances")
        return [self.send_request(f"/instances/{instance_id}/file") for instance_id in instance_ids]

    def download_datasets(self):
        """Return every stored instance as a pydicom data set."""
        return [dcmread(BytesIO(file_bytes)) for file_bytes in self.download_files()]

    def __enter__(self):
        log_path = self.directory / "log"
        arguments = [find_system_program("Orthanc"), self.directory / "orthanc.json"]
        with log_path.open("w") as log_file:
            self.process = subprocess.Popen(arguments, stderr=log_file, env={"TCP_NODELAY": "1"})
        wait_until(
            lambda: "Orthanc has started" in log_path.read_text() or self.process.poll() is not None
        )
        assert self.process.poll() is None, log_path.read_text()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
