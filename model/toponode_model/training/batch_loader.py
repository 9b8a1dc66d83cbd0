"""Loads samples as batches of augmented input tensors and class indices."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from toponode_model.enums import get_class_index
from toponode_model.training.augment import augment_tensor
from toponode_model.training.config import TrainingConfig
from toponode_model.training.image_store import ImageStore
from toponode_model.training.split import Sample
from toponode_model.utils.arrays import Floats

# Each prefetched batch is loaded in its own thread, because reading and resampling release the GIL.
_PREFETCH_BATCH_COUNT = 4


class Batch(NamedTuple):
    """The network's inputs for one step, and the true class index of each."""

    input_tensors: Floats
    targets: NDArray[np.int32]


@dataclass(frozen=True)
class BatchLoader:
    """Reads samples from an image store, with the batch size and seed of a training config."""

    store: ImageStore
    config: TrainingConfig

    def get_targets(self, samples: Sequence[Sample]) -> NDArray[np.int32]:
        """Return the true class index of each sample."""
        labels = [sample.record.example.label for sample in samples]
        return np.array([get_class_index(label, self.config.classes) for label in labels], np.int32)

    def load_tensors(self, samples: Sequence[Sample], epoch_number: int = 0) -> Floats:
        """Return the augmented input tensors of `samples`, stacked along the first axis.

        An augmentation depends only on the seed, the image and `epoch_number`, so a resumed run
        sees the same tensors as an uninterrupted run.
        """
        return np.stack([self._load_tensor(sample, epoch_number) for sample in samples])

    def iter_sample_batches(self, samples: Sequence[Sample]) -> Iterator[Sequence[Sample]]:
        """Divide `samples` into batches, of which the last may be short."""
        return batched(samples, self.config.batch_size, strict=False)

    def prefetch_batches(self, samples: Sequence[Sample], epoch_number: int = 0) -> Iterator[Batch]:
        """Yield the batches of `samples` in order, while threads load the next few."""

        def load_batch(batch_samples: Sequence[Sample]) -> Batch:
            return Batch(
                self.load_tensors(batch_samples, epoch_number), self.get_targets(batch_samples)
            )

        pending_batches: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(_PREFETCH_BATCH_COUNT) as executor:
            for batch_samples in self.iter_sample_batches(samples):
                pending_batches.append(executor.submit(load_batch, batch_samples))
                if len(pending_batches) > _PREFETCH_BATCH_COUNT:
                    yield pending_batches.popleft().result()
            while pending_batches:
                yield pending_batches.popleft().result()

    def _load_tensor(self, sample: Sample, epoch_number: int) -> Floats:
        # The paper augments each image once, so its protocol uses the same copies in every epoch.
        epoch_seed = 0 if self.config.protocol == "paper" else epoch_number
        entropy = [
            self.config.seed,
            int(sample.record.pixel_digest, 16),
            sample.augmentation,
            epoch_seed,
        ]
        return augment_tensor(
            self.store.read_tensor(sample.record),
            sample.augmentation,
            np.random.default_rng(entropy),
        )
