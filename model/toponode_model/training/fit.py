"""Runs the training loop, one epoch at a time."""

import math
import os
import time
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops

from toponode_model.architectures import NO_PRETRAINED_WEIGHTS
from toponode_model.networks.network import build_network, use_dtype_policy
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.calibration import compute_class_weights, compute_cross_entropy
from toponode_model.training.checkpoints import Checkpoints
from toponode_model.training.config import TrainingConfig
from toponode_model.training.history import Epoch, compute_next_learning_rate
from toponode_model.training.split import Sample, Split
from toponode_model.utils.arrays import Floats
from toponode_model.utils.gpu import can_keras_use_gpu
from toponode_model.utils.progress import Progress

# By default TensorFlow returns each large tensor's memory to the system, so every step page-faults
# gigabytes of new memory. TensorFlow reads this variable at its first operation.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")


def fit_network(
    loader: BatchLoader, split: Split, checkpoints: Checkpoints, progress: Progress
) -> list[Epoch]:
    """Train the epochs that `checkpoints` does not contain yet, and return the whole history."""
    config = loader.config
    history = checkpoints.load_history()
    if len(history) >= config.epochs:
        return history
    if history:
        learner = Learner(config, NO_PRETRAINED_WEIGHTS)
        learner.network.load_weights(checkpoints.get_weights_path(len(history)))
    else:
        learner = Learner(config, config.weights or NO_PRETRAINED_WEIGHTS)
    with checkpoints.open_writer() as save_checkpoint:
        while len(history) < config.epochs:
            history.append(learner.run_epoch(loader, split, history, progress))
            save_checkpoint(learner.network, history)
    return history


class Learner:
    """A network and its optimizer.

    The host reads the metrics from the device only at the end of an epoch, so a GPU does not wait
    for the host between steps.
    """

    def __init__(self, config: TrainingConfig, initial_weights: str) -> None:
        """Build the network from `initial_weights`: "imagenet", "none" or a file path."""
        keras.backend.clear_session()
        keras.utils.set_random_seed(config.seed)
        with use_dtype_policy("mixed_float16" if can_keras_use_gpu() else "float32"):
            self.network = build_network(
                config.network, config.size, config.classes, initial_weights
            )
            # The network needs three channels. Replicating the gray channel on the device reduces
            # the transfer from the host to a third.
            gray_input = keras.Input((config.size, config.size))
            self._model = keras.Model(
                gray_input, self.network(ops.stack([gray_input] * 3, axis=-1))
            )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        # Keras compiles the step with XLA, except for TensorFlow on a CPU, where XLA is slower.
        self._model.compile(_create_optimizer(config), loss, metrics=["accuracy"])
        self._model.optimizer.build(self._model.trainable_variables)
        # Compiling the inner network too makes its checkpoints include the optimizer's state.
        self.network.compile(self._model.optimizer)

    def run_epoch(
        self, loader: BatchLoader, split: Split, history: Sequence[Epoch], progress: Progress
    ) -> Epoch:
        """Train and validate the epoch that follows `history`, and return its metrics."""
        config = loader.config
        epoch_number = len(history) + 1
        start_time = time.monotonic()
        learning_rate = compute_next_learning_rate(history, config.learning_rate)
        self._model.optimizer.learning_rate = learning_rate
        class_weights = compute_class_weights(loader.get_targets(split.train), config.classes)
        permutation = np.random.default_rng([config.seed, epoch_number]).permutation(
            len(split.train)
        )
        shuffled_samples = [split.train[index] for index in permutation]
        samples = self._pad_last_batch(shuffled_samples, config.batch_size)
        step_count = math.ceil(len(samples) / config.batch_size)
        progress_detail = f"epoch {epoch_number} of {config.epochs}"
        if history:
            progress_detail += f", validation accuracy {history[-1].validation_accuracy:.0%}"

        def report_progress(epoch_steps_done: int) -> None:
            steps_done = len(history) * step_count + epoch_steps_done
            progress("Training", steps_done, config.epochs * step_count, progress_detail)

        weighted_batches = (
            (input_tensors, targets, class_weights[targets])
            for input_tensors, targets in loader.prefetch_batches(samples, epoch_number)
        )
        training_metrics = self._model.fit(
            weighted_batches,
            steps_per_epoch=step_count,
            shuffle=False,
            verbose=0,
            callbacks=[_ProgressCallback(report_progress)],
        ).history
        report_progress(step_count)
        logits = self._predict_logits(loader, split.validation)
        targets = loader.get_targets(split.validation)
        return Epoch(
            learning_rate=learning_rate,
            loss=training_metrics["loss"][0],
            accuracy=training_metrics["accuracy"][0],
            validation_loss=compute_cross_entropy(logits, targets, class_weights[targets]),
            validation_accuracy=float(np.mean(logits.argmax(axis=1) == targets)),
            seconds=time.monotonic() - start_time,
        )

    def _predict_logits(self, loader: BatchLoader, samples: Sequence[Sample]) -> Floats:
        batch_size = loader.config.batch_size
        padded_samples = self._pad_last_batch(samples, batch_size)
        inputs = ((batch.input_tensors,) for batch in loader.prefetch_batches(padded_samples))
        logits = self._model.predict(inputs, steps=math.ceil(len(samples) / batch_size), verbose=0)
        return np.asarray(logits[: len(samples)])

    def _pad_last_batch(self, samples: Sequence[Sample], batch_size: int) -> Sequence[Sample]:
        """Repeat the first samples to fill the last batch, if the step is compiled with XLA.

        XLA would compile the step again for a shorter batch. Padding with blank images would skew
        the statistics of batch normalization.
        """
        if not self._model.jit_compile:
            return samples
        missing_count = -len(samples) % batch_size
        return [*samples, *(samples[index % len(samples)] for index in range(missing_count))]


class _ProgressCallback(keras.callbacks.Callback):
    """Reports progress at the start of each training step.

    A callback at the end of a step would make Keras wait for the device.
    """

    def __init__(self, report_progress: Callable[[int], None]) -> None:
        super().__init__()
        self._report_progress = report_progress

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        """Report the number of finished steps, which equals the index `batch`."""
        self._report_progress(batch)


def _create_optimizer(config: TrainingConfig) -> keras.Optimizer:
    # The paper gives only the learning rate. The other values are from each network's own paper.
    if config.optimizer == "sgd":
        return keras.optimizers.SGD(config.learning_rate, momentum=0.9)
    if config.optimizer == "rmsprop":
        return keras.optimizers.RMSprop(config.learning_rate, rho=0.9, epsilon=1.0)
    return keras.optimizers.Adam(config.learning_rate)
