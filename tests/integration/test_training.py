"""Tests of the training loop, its checkpoints, the batch loader and the image store."""

import subprocess
import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import keras
import numpy as np
import pytest
from pydicom import dcmread

from tests.support import images
from tests.support.bundles import (
    TINY_TRAINING_SETTINGS,
    format_cli_options,
    remove_synthetic_marker,
)
from tests.support.polling import wait_until
from tests.support.subprocesses import TOPONODE_EXECUTABLE, run_toponode
from toponode_model.bundle import HISTORY_FILE_NAME, SELF_CHECK_FILE_NAME
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.errors import BundleError, ModelError
from toponode_model.training import fit
from toponode_model.training.augment import Augmentation
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.checkpoints import Checkpoints
from toponode_model.training.config import create_training_config
from toponode_model.training.history import Epoch, read_history
from toponode_model.training.image_store import open_image_store
from toponode_model.training.split import Sample, Split
from toponode_model.training.train import train_model
from toponode_model.utils.progress import ignore_progress


@pytest.fixture
def loader(tmp_path):
    """A batch loader for four phantom images, with a batch size of 5."""
    write_phantoms(tmp_path, 2)
    config = create_training_config(**TINY_TRAINING_SETTINGS | {"batch_size": 5})
    with open_image_store(tmp_path, config, ignore_progress, tmp_path) as store:
        yield BatchLoader(store, config)


def build_augmented_samples(loader: BatchLoader):
    return [
        Sample(record, augmentation)
        for record in loader.store.records
        for augmentation in Augmentation
    ]


def clear_durations(history):
    return [replace(epoch, seconds=0) for epoch in history]


def measure_store_memory_bytes(directory, patient_count):
    """Return the memory that an open image store of `patient_count` phantom patients uses."""
    write_phantoms(directory, patient_count)
    tracemalloc.start()
    try:
        with open_image_store(directory, create_training_config(), ignore_progress, directory):
            current_bytes, _ = tracemalloc.get_traced_memory()
            return current_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_killed_training_resumes_to_same_weights_as_uninterrupted_run(tmp_path):
    dataset_directory = tmp_path / "data"
    resumed_directory = tmp_path / "resumed"
    reference_directory = tmp_path / "uninterrupted"
    checkpoint_history_path = resumed_directory / "unfinished/history.json"
    write_phantoms(dataset_directory, 18)
    settings = TINY_TRAINING_SETTINGS | {"epochs": 8, "seed": 3}
    arguments = [
        "train",
        dataset_directory,
        "--out",
        resumed_directory,
        *format_cli_options(settings),
    ]

    with subprocess.Popen([TOPONODE_EXECUTABLE, *map(str, arguments)]) as process:
        wait_until(checkpoint_history_path.exists, timeout_seconds=120)
        process.kill()
    partial_history = read_history(checkpoint_history_path)
    assert len(partial_history) < 8

    with pytest.raises(BundleError, match="differs in learning_rate"):
        train_model(
            dataset_directory,
            resumed_directory,
            create_training_config(**settings | {"learning_rate": 1}),
        )

    run_toponode(*arguments)
    reference = train_model(
        dataset_directory, reference_directory, create_training_config(**settings)
    )

    resumed_history = read_history(resumed_directory / HISTORY_FILE_NAME)
    assert resumed_history[: len(partial_history)] == partial_history
    assert clear_durations(resumed_history) == clear_durations(reference.history)
    assert not (resumed_directory / "unfinished").exists()
    np.testing.assert_array_equal(
        np.load(resumed_directory / SELF_CHECK_FILE_NAME)["logits"],
        np.load(reference_directory / SELF_CHECK_FILE_NAME)["logits"],
    )
    assert "already holds a bundle" in run_toponode(*arguments, expect_success=False).stderr


@pytest.mark.slow
def test_mixed_precision_training_writes_fp32_bundle(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "can_keras_use_gpu", lambda: True)
    original_run_epoch = fit.Learner.run_epoch
    dtypes_and_optimizers = []

    def record_precision(learner, *arguments):
        compute_dtype = learner.network.get_layer("block1_conv1").compute_dtype
        dtypes_and_optimizers.append((compute_dtype, type(learner.network.optimizer)))
        return original_run_epoch(learner, *arguments)

    monkeypatch.setattr(fit.Learner, "run_epoch", record_precision)
    write_phantoms(tmp_path / "data", 9)

    result = train_model(
        tmp_path / "data",
        tmp_path / "bundle",
        create_training_config(**TINY_TRAINING_SETTINGS, epochs=1),
    )

    assert dtypes_and_optimizers == [("float16", keras.optimizers.LossScaleOptimizer)]
    assert np.isfinite(result.history[0].loss)
    assert np.load(tmp_path / "bundle" / SELF_CHECK_FILE_NAME)["features"].dtype == np.float32


def test_prefetch_batches_yields_all_samples_in_order(loader: BatchLoader):
    samples = build_augmented_samples(loader) * 3

    batches = list(loader.prefetch_batches(samples, epoch_number=2))

    input_tensors = np.concatenate([batch.input_tensors for batch in batches])
    targets = np.concatenate([batch.targets for batch in batches])
    np.testing.assert_array_equal(input_tensors, loader.load_tensors(samples, epoch_number=2))
    np.testing.assert_array_equal(targets, loader.get_targets(samples))


def test_prefetch_batches_loads_bounded_number_of_batches(loader: BatchLoader, monkeypatch):
    get_targets = Mock()  # Called once for each batch that is loaded.
    monkeypatch.setattr(BatchLoader, "get_targets", get_targets)
    batches = loader.prefetch_batches(build_augmented_samples(loader) * 100)

    next(batches)
    batches.close()

    assert 0 < get_targets.call_count < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("uses_xla", "expected_batch_sizes"), [(True, [5, 5, 5]), (False, [5, 2, 2])]
)
def test_run_epoch_pads_last_batch_only_for_xla(
    loader, uses_xla, expected_batch_sizes, monkeypatch
):
    learner = fit.Learner(loader.config, "none")
    learner._model.jit_compile = uses_xla
    original_prefetch_batches = BatchLoader.prefetch_batches
    batch_shapes = []

    def record_batch_shapes(*arguments):
        for batch in original_prefetch_batches(*arguments):
            batch_shapes.append(batch.input_tensors.shape)
            yield batch

    monkeypatch.setattr(BatchLoader, "prefetch_batches", record_batch_shapes)
    samples = build_augmented_samples(loader)
    split = Split(train=samples[:7], validation=samples[:2], test=[])

    epoch = learner.run_epoch(loader, split, [], ignore_progress)

    assert batch_shapes == [(batch_size, 48, 48) for batch_size in expected_batch_sizes]
    assert np.isfinite(epoch.loss)


def test_checkpoints_raise_error_of_background_write(tmp_path):
    checkpoints = Checkpoints(tmp_path, {})
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    epoch = Epoch(
        learning_rate=1, loss=1, accuracy=1, validation_loss=1, validation_accuracy=1, seconds=1
    )
    (tmp_path / "unfinished/history.json.part").symlink_to("/dev/full")

    with (
        pytest.raises(OSError, match="No space left"),
        checkpoints.open_writer() as save_checkpoint,
    ):
        save_checkpoint(network, [epoch])

    assert checkpoints.load_history() == []


def test_train_on_real_data_never_defaults_to_random_weights(tmp_path):
    write_phantoms(tmp_path / "data", 9)
    dataset_directory = remove_synthetic_marker(tmp_path / "data")

    # A scaled Xception has no ImageNet weights, so the default cannot be loaded.
    with pytest.raises(ModelError, match="--weights none"):
        train_model(
            dataset_directory, tmp_path / "bundle", create_training_config(**TINY_TRAINING_SETTINGS)
        )


def test_image_store_merges_patients_with_same_image_and_excludes_unusable_images(tmp_path):
    # Each patient has two consecutive images, and the labels repeat every three patients.
    examples = write_phantoms(tmp_path, 6)
    # The patients of examples 0 and 6 have the same label.
    images.save_dicom_file(images.mirror_image(dcmread(examples[0].file)), examples[6].file)
    images.save_dicom_file(dcmread(examples[2].file), examples[4].file)  # A conflicting label.
    examples[10].file.write_text("not DICOM")

    with open_image_store(
        tmp_path, create_training_config(**TINY_TRAINING_SETTINGS), ignore_progress, tmp_path
    ) as store:
        patients_by_path = {record.example.file: record.example.patient for record in store.records}
        excluded_paths = {image.example.file for image in store.excluded_images}

    assert excluded_paths == {examples[index].file for index in (2, 4, 6, 10)}
    assert patients_by_path[examples[7].file] == examples[0].patient


def test_image_store_keeps_input_tensors_out_of_memory(tmp_path):
    small_store_bytes = measure_store_memory_bytes(tmp_path / "small", patient_count=4)
    large_store_bytes = measure_store_memory_bytes(tmp_path / "large", patient_count=40)

    additional_image_count = 2 * (40 - 4)
    tensor_bytes = 299**2 * 4
    assert large_store_bytes - small_store_bytes < 0.1 * additional_image_count * tensor_bytes
