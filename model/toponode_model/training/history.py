"""The metrics of each epoch, their file `history.json`, and the learning rate schedule."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_PLATEAU_EPOCH_COUNT = 3  # As in the paper.
_LEARNING_RATE_FACTOR = 0.5  # The paper gives no factor.


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """The metrics of one finished epoch."""

    learning_rate: float
    loss: float
    accuracy: float
    validation_loss: float
    validation_accuracy: float
    seconds: float

    def to_json(self) -> dict[str, float]:
        """Return this epoch's entry in `history.json`."""
        return {
            "learning_rate": self.learning_rate,
            "loss": self.loss,
            "accuracy": self.accuracy,
            "validation_loss": self.validation_loss,
            "validation_accuracy": self.validation_accuracy,
            "seconds": self.seconds,
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, float]) -> Self:
        """Parse one entry of `history.json`."""
        return cls(
            learning_rate=entry["learning_rate"],
            loss=entry["loss"],
            accuracy=entry["accuracy"],
            validation_loss=entry["validation_loss"],
            validation_accuracy=entry["validation_accuracy"],
            seconds=entry["seconds"],
        )


def find_best_epoch(history: Sequence[Epoch]) -> int | None:
    """Return the number, from 1, of the first epoch with the lowest validation loss.

    Return None if no epoch has a finite validation loss.
    """
    finite_losses = {
        epoch_number: epoch.validation_loss
        for epoch_number, epoch in enumerate(history, 1)
        if math.isfinite(epoch.validation_loss)
    }
    return min(finite_losses, key=finite_losses.__getitem__, default=None)


def compute_next_learning_rate(history: Sequence[Epoch], initial_rate: float) -> float:
    """Return the learning rate of the epoch that follows `history`.

    The rate is halved after every three epochs that do not lower the validation loss.
    """
    if not history:
        return initial_rate
    epochs_since_best = len(history) - (find_best_epoch(history) or 0)
    if epochs_since_best > 0 and epochs_since_best % _PLATEAU_EPOCH_COUNT == 0:
        return history[-1].learning_rate * _LEARNING_RATE_FACTOR
    return history[-1].learning_rate


def write_history(history: Sequence[Epoch], path: Path) -> None:
    """Write `history` to `path` as a JSON array with one object for each epoch."""
    path.write_text(json.dumps([epoch.to_json() for epoch in history], indent=1), encoding="utf-8")


def read_history(path: Path) -> list[Epoch]:
    """Read the epochs that `write_history` wrote to `path`."""
    return [Epoch.from_json(entry) for entry in json.loads(path.read_bytes())]


def format_minutes_and_seconds(duration_seconds: float) -> str:
    """Format a duration as "M:SS", which is how the paper gives training times."""
    minutes, seconds = divmod(round(duration_seconds), 60)
    return f"{minutes}:{seconds:02d}"
