"""One epoch of Toponode's training. Every run decodes the files again, as a first epoch does."""

from pathlib import Path

from tests.benchmarks.baseline_process import serve_workload
from toponode_model.architectures import NO_PRETRAINED_WEIGHTS
from toponode_model.training.augment import Augmentation
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.checkpoints import Checkpoints
from toponode_model.training.config import create_training_config
from toponode_model.training.fit import Learner
from toponode_model.training.image_store import open_image_store
from toponode_model.training.split import Sample, Split
from toponode_model.utils.progress import ignore_progress


def create_workload(dataset_path, output_path, settings, training_file_count):
    config = create_training_config(**settings)
    learner = Learner(config, NO_PRETRAINED_WEIGHTS)
    output_directory = Path(output_path)
    history = []

    def run_epoch():
        with open_image_store(
            Path(dataset_path), config, ignore_progress, output_directory
        ) as image_store:
            training_images = image_store.records[:training_file_count]
            validation_images = image_store.records[training_file_count:]
            split = Split(
                train=[
                    Sample(image, augmentation)
                    for image in training_images
                    for augmentation in Augmentation
                ],
                validation=[Sample(image) for image in validation_images],
                test=[],
            )
            with Checkpoints(output_directory, {}).open_writer() as save_checkpoint:
                history.append(
                    learner.run_epoch(
                        BatchLoader(image_store, config), split, history, ignore_progress
                    )
                )
                save_checkpoint(learner.network, history)

    return run_epoch


if __name__ == "__main__":
    serve_workload(create_workload)
