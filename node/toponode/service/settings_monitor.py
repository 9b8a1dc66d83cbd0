"""Detects settings, certificates and bundles on disk that differ from those the node uses."""

from collections.abc import Iterator
from pathlib import Path

from toponode.errors import USER_FACING_ERRORS
from toponode.settings.certificates import iter_expiry_warnings, read_certificates
from toponode.settings.diff import RESTART_REQUIRED_KEYS, iter_changed_keys
from toponode.settings.loader import load_settings
from toponode.settings.schema import ModelSettings, Settings
from toponode.system.health_conditions import Condition, Problem
from toponode.system.supervision.supervisor import WorkerSupervisor
from toponode_db.database import Database
from toponode_db.stats.loaded_models import get_loaded_model
from toponode_model.bundle import open_bundle

_RELOAD_REMEDY = "Reload the node with `systemctl reload toponode` or SIGHUP."


class SettingsMonitor:
    """Reports unapplied changes and expiring certificates as health problems."""

    def __init__(
        self,
        settings: Settings,
        config_path: Path | None,
        database: Database,
        worker: WorkerSupervisor | None,
    ) -> None:
        self._settings = settings
        self._loaded_certificates = read_certificates(settings)
        self._config_path = config_path
        self._database = database
        self._worker = worker
        self.reload_error: str | None = None  # Why the last reload was refused.
        self.problems: list[Problem] = []

    def detect_changed_files(self) -> None:
        """Read the files on disk, and update `problems`."""
        try:
            changes = list(self._describe_changes())
        except USER_FACING_ERRORS as error:
            cause = " ".join(str(error).split())
            changes = [f"The node could not start again with the current files. {cause}"]
        expiry_warnings = iter_expiry_warnings(self._loaded_certificates)
        self.problems = [
            *(Problem(Condition.CERTIFICATE, warning) for warning in expiry_warnings),
            *(Problem(Condition.SETTINGS_CHANGED, change) for change in changes),
        ]

    def _describe_changes(self) -> Iterator[str]:
        if not self._config_path:
            return
        file_settings = load_settings(self._config_path)
        # The worker may have kept its previous model after a reload.
        active_model = self._worker.settings.model if self._worker else file_settings.model
        active_settings = self._settings.model_copy(update={"model": active_model})
        keys = list(iter_changed_keys(active_settings, file_settings))
        if restart_keys := [key for key in keys if key in RESTART_REQUIRED_KEYS]:
            yield f"A change to {', '.join(restart_keys)} is not in effect. Restart the node."

        changed_items = [key for key in keys if key not in RESTART_REQUIRED_KEYS]
        changed_items += self._find_changed_certificates()
        if active_model == file_settings.model:
            changed_items += self._iter_changed_bundles(active_model)
        model_reload_error = self._worker.model_reload_error if self._worker else None
        error = self.reload_error or model_reload_error
        if changed_items:
            remedy = (
                f"The last reload failed. {error} {_RELOAD_REMEDY}" if error else _RELOAD_REMEDY
            )
            yield f"A change to {', '.join(changed_items)} is not in effect. {remedy}"
        elif model_reload_error:
            yield f"The model could not be loaded again. {model_reload_error} {_RELOAD_REMEDY}"

    def _find_changed_certificates(self) -> list[str]:
        file_certificates = read_certificates(self._settings)
        return [
            str(path)
            for path, loaded_pem in self._loaded_certificates.items()
            if file_certificates[path] != loaded_pem
        ]

    def _iter_changed_bundles(self, model_settings: ModelSettings) -> Iterator[str]:
        if not (self._worker and self._worker.is_ready):
            return
        for role, bundle in (("primary", model_settings.bundle), ("shadow", model_settings.shadow)):
            active_model = get_loaded_model(self._database, role)
            if (
                bundle
                and active_model
                and active_model.fingerprint != open_bundle(bundle).manifest.fingerprint
            ):
                yield f"the bundle in {bundle}"
