"""Warnings about settings that are valid, but probably do not do what the operator expects."""

from collections.abc import Iterator, Mapping

from toponode.settings.schema import Settings
from toponode_model.manifest import Manifest


def iter_settings_warnings(
    settings: Settings, manifest: Manifest | None, pending_counts: Mapping[str, int]
) -> Iterator[str]:
    """Yield every warning about `settings`.

    `manifest` describes the configured bundle, if that can be read. `pending_counts` gives the
    number of pending deliveries by destination name.
    """
    if not settings.senders and not settings.sources:
        yield (
            "No sender or source is configured, so the node accepts no images. Add a "
            "[[senders]] entry for each scanner or PACS."
        )
    if not settings.destinations:
        yield (
            "No destination is configured, so reports stay in the queue. To send them, add a "
            "[[destinations]] entry."
        )
    if manifest:
        yield from _iter_bundle_warnings(settings, manifest)
    yield from iter_stranded_delivery_warnings(settings, pending_counts)


def iter_stranded_delivery_warnings(
    settings: Settings, pending_counts: Mapping[str, int]
) -> Iterator[str]:
    """Yield a warning for each removed destination that still has pending deliveries."""
    configured_names = {destination.name for destination in settings.destinations}
    for name in sorted(pending_counts.keys() - configured_names):
        yield (
            f"{pending_counts[name]} reports wait for {name}, which is no longer a destination. "
            "Restore that name in [[destinations]], or run `toponode queue retry --stranded` to "
            "send them to the current destinations."
        )


def _iter_bundle_warnings(settings: Settings, manifest: Manifest) -> Iterator[str]:
    validation = manifest.validation_status
    if manifest.format == 1:
        yield (
            f"The bundle {manifest.name} has format 1. Its scores are unchanged, but it counts as "
            f"unvalidated until it is evaluated again. {validation.next_step}"
        )
    if validation.scanners:
        return
    limitation = "has no scanner in scope" if validation.validated else "is not validated"
    for destination in settings.destinations:
        if not destination.research_archive:
            yield (
                f"The bundle {manifest.name} {limitation}, so its reports are withheld from "
                f"{destination.name}. If no clinician reads that archive, set "
                "research_archive = true for it."
            )
