"""Stores the state of an unfinished training run, so that repeating the command resumes it."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import keras

from toponode_model.errors import BundleError
from toponode_model.training.history import Epoch, find_best_epoch, read_history, write_history
from toponode_model.utils.files import replace_atomically

_CHECKPOINT_DIRECTORY_NAME = "unfinished"


class Checkpoints:
    """The history of one training run, with the weights of its latest and its best epoch."""

    def __init__(self, bundle_directory: Path, run_settings: Mapping[str, object]) -> None:
        """Create or reopen the checkpoints in `bundle_directory`.

        Raise BundleError if finished epochs were trained with other `run_settings`.
        """
        self._directory = bundle_directory / _CHECKPOINT_DIRECTORY_NAME
        self._history_path = self._directory / "history.json"
        settings_path = self._directory / "run.json"
        self._directory.mkdir(exist_ok=True)
        if not self._history_path.exists():
            settings_path.write_text(json.dumps(run_settings), encoding="utf-8")
        stored_settings = json.loads(settings_path.read_bytes())
        changed_keys = [
            key for key in run_settings if run_settings[key] != stored_settings.get(key)
        ]
        if changed_keys:
            raise BundleError(
                f"{bundle_directory} contains an unfinished training run that differs in "
                f"{', '.join(changed_keys)}. Repeat the original command to finish that run, "
                "or choose another --out."
            )

    def load_history(self) -> list[Epoch]:
        """Return the metrics of the epochs that have been saved completely."""
        return read_history(self._history_path) if self._history_path.exists() else []

    def get_weights_path(self, epoch_number: int) -> Path:
        """Return the path of the weights after `epoch_number`, which counts from 1."""
        return self._directory / f"epoch-{epoch_number}.weights.h5"

    @contextmanager
    def open_writer(self) -> Iterator[Callable[[keras.Model, list[Epoch]], None]]:
        """Yield a function that saves the network and the history after an epoch.

        A background thread flushes the files to disk while the next epoch runs. An error in that
        thread is raised by the next save, or when the context exits.
        """
        pending_commit: Future[None] | None = None
        with ThreadPoolExecutor(1) as executor:

            def save_checkpoint(network: keras.Model, history: list[Epoch]) -> None:
                nonlocal pending_commit
                if pending_commit:
                    # A commit that is still running could delete the file that is written next.
                    pending_commit.result()
                network.save_weights(self.get_weights_path(len(history)))
                pending_commit = executor.submit(self._commit_epoch, list(history))

            yield save_checkpoint
            if pending_commit:
                pending_commit.result()

    def delete(self) -> None:
        """Delete the checkpoint directory with all of its files."""
        shutil.rmtree(self._directory)

    def _commit_epoch(self, history: list[Epoch]) -> None:
        """Make the last epoch of `history` durable, and delete weights that are no longer needed.

        An epoch counts as saved once the history lists it, so the history is replaced atomically,
        and only after the weights are on disk.
        """
        latest_weights_path = self.get_weights_path(len(history))
        with latest_weights_path.open("rb") as weights_file:
            os.fsync(weights_file.fileno())
        with replace_atomically(self._history_path) as temporary_path:
            write_history(history, temporary_path)
        best_weights_path = self.get_weights_path(find_best_epoch(history) or len(history))
        for path in self._directory.glob("epoch-*"):
            if path not in (latest_weights_path, best_weights_path):
                path.unlink()
