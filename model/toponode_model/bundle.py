"""Reads and writes a bundle: a directory with a manifest and the files that the manifest lists."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from toponode_model.errors import BundleError
from toponode_model.manifest import BUNDLE_FORMAT_VERSION, WEIGHTS_FILE_NAME, Manifest
from toponode_model.utils.files import replace_atomically

MANIFEST_FILE_NAME = "manifest.json"
GRAPH_FILE_NAME = "network.onnx"
INT8_GRAPH_FILE_NAME = "network-int8.onnx"
OOD_FILE_NAME = "familiarity.npz"
SELF_CHECK_FILE_NAME = "self-check.npz"
SPLIT_FILE_NAME = "split.csv"
HISTORY_FILE_NAME = "history.json"
MODEL_CARD_FILE_NAME = "model-card.html"  # The model card of the latest evaluation.
RUNTIME_FILES = {
    "onnx": GRAPH_FILE_NAME,
    "onnx-int8": INT8_GRAPH_FILE_NAME,
    "keras": WEIGHTS_FILE_NAME,
    "keras-fp16": WEIGHTS_FILE_NAME,
}

DEMO_BUNDLE_NAME = "demo"
_DAMAGED_BUNDLE_REMEDY = "Copy the whole bundle again from where it was trained."


@dataclass(frozen=True)
class Bundle:
    """A bundle's directory and its parsed manifest."""

    directory: Path
    manifest: Manifest

    @property
    def has_graph(self) -> bool:
        """Whether there is an ONNX graph. A bundle that was trained on JAX runs only on Keras."""
        return GRAPH_FILE_NAME in self.manifest.checksums

    def get_verified_path(self, file_name: str) -> Path:
        """Return the path of the bundle's file `file_name`, after verifying its checksum.

        Raise `BundleError` if the file is unreadable or has changed.
        """
        path = self.directory / file_name
        # A file that was rewritten after training has a second valid checksum.
        expected_checksums = (
            self.manifest.checksums.get(file_name),
            self.manifest.rewritten.get(file_name),
        )
        try:
            actual_checksum = compute_file_checksum(path)
        except OSError as error:
            raise BundleError(
                f"{path} cannot be read: {error.strerror}. {_DAMAGED_BUNDLE_REMEDY}"
            ) from error
        if actual_checksum not in expected_checksums:
            raise BundleError(
                f"{path} does not match its checksum in {MANIFEST_FILE_NAME}. "
                f"{_DAMAGED_BUNDLE_REMEDY}"
            )
        return path

    def with_files(self, *file_names: str) -> Bundle:
        """Return a copy whose manifest also has the current checksums of `file_names`."""
        new_checksums = {name: compute_file_checksum(self.directory / name) for name in file_names}
        checksums = self.manifest.checksums | new_checksums
        return Bundle(self.directory, self.manifest.model_copy(update={"checksums": checksums}))


def compute_file_checksum(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def open_bundle(location: str | Path = DEMO_BUNDLE_NAME) -> Bundle:
    """Read the manifest of the bundle in the directory `location`.

    The string "demo" selects the bundle that ships with Toponode. Raise `BundleError` if the
    manifest is missing or invalid. The other files are verified when they are loaded.
    """
    if location == DEMO_BUNDLE_NAME:
        directory = Path(__file__).with_name("demo_bundle")
    else:
        directory = Path(location)
    fields = _read_manifest_json(directory)
    match fields:
        case {"format": int(format_version)} if format_version > BUNDLE_FORMAT_VERSION:
            raise BundleError(
                f"{directory} has bundle format {format_version}, but this version of Toponode "
                f"reads formats up to {BUNDLE_FORMAT_VERSION}. Upgrade Toponode."
            )
    try:
        return Bundle(directory, Manifest.model_validate(fields))
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "the top level"
        raise BundleError(
            f"{directory / MANIFEST_FILE_NAME} is invalid at {field_path}: {first_error['msg']}. "
            f"{_DAMAGED_BUNDLE_REMEDY}"
        ) from error


def _read_manifest_json(directory: Path) -> object:
    path = directory / MANIFEST_FILE_NAME
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise BundleError(
            f"{directory} is not a bundle: {MANIFEST_FILE_NAME} cannot be read ({error.strerror}). "
            f'Specify a directory that `toponode train` wrote, or "{DEMO_BUNDLE_NAME}".'
        ) from error
    except ValueError as error:
        raise BundleError(f"{path} is not valid JSON: {error}. {_DAMAGED_BUNDLE_REMEDY}") from error


def write_manifest(directory: Path, manifest: Manifest) -> Bundle:
    """Write `manifest` atomically into `directory` in the current format, and return the bundle."""
    manifest = manifest.model_copy(update={"format": BUNDLE_FORMAT_VERSION})
    with replace_atomically(directory / MANIFEST_FILE_NAME) as temporary_path:
        temporary_path.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return Bundle(directory, manifest)
