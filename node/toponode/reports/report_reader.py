"""Converts a stored report to plain text or an image, for display outside a DICOM viewer."""

from collections.abc import Iterator

from PIL import Image
from pydicom import Dataset

from toponode_model.dicom import get_sequence_items, get_text

_PROSE_CONCEPT_NAMES = ("Summary", "Comment")


def extract_sr_text(structured_report: Dataset) -> str:
    """Return the results in `structured_report`, one item on each line, without their context."""
    return "\n".join(_iter_container_lines(structured_report))


def extract_capture_image(capture: Dataset) -> Image.Image:
    """Return the pixels of the Secondary Capture `capture`."""
    return Image.fromarray(capture.pixel_array)


def _iter_container_lines(container: Dataset) -> Iterator[str]:
    # The leaf items of the root container are context, such as the language and the observer.
    is_root = "SOPClassUID" in container
    for item in get_sequence_items(container, "ContentSequence"):
        if get_text(item, "ValueType") == "CONTAINER":
            yield from _iter_container_lines(item)
        elif not is_root and get_text(item, "RelationshipType") != "HAS OBS CONTEXT":
            yield from _iter_item_lines(item)


def _iter_item_lines(item: Dataset) -> Iterator[str]:
    name = _get_code_meaning(item, "ConceptNameCodeSequence")
    match get_text(item, "ValueType"):
        case "TEXT" if name in _PROSE_CONCEPT_NAMES:
            yield from filter(None, get_text(item, "TextValue").splitlines())
        case "TEXT":
            yield f"{name}: {get_text(item, 'TextValue')}"
        case "CODE":
            yield f"{name}: {_get_code_meaning(item, 'ConceptCodeSequence')}"
        case "NUM":
            for measurement in get_sequence_items(item, "MeasuredValueSequence"):
                unit = _get_code_meaning(measurement, "MeasurementUnitsCodeSequence")
                yield f"{name}: {get_text(measurement, 'NumericValue')}{unit}"


def _get_code_meaning(item: Dataset, keyword: str) -> str:
    return "".join(get_text(code, "CodeMeaning") for code in get_sequence_items(item, keyword))
