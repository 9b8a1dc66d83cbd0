"""Classifies the samples of a data set with a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from toponode_model.assessment import Assessment
from toponode_model.classifier import Classifier
from toponode_model.errors import BundleError
from toponode_model.preprocessing import Frame
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.split import Sample
from toponode_model.utils.progress import Progress


@dataclass(frozen=True)
class Prediction:
    """A sample and the classifier's assessment of it, without the attention map."""

    sample: Sample
    assessment: Assessment

    @property
    def decision(self) -> tuple[str, str | None]:
        """The verdict and the polyp size, on which all runtimes of a bundle must agree."""
        return self.assessment.verdict, self.assessment.size

    @property
    def probabilities(self) -> list[float]:
        """The probability of each class, in the order of the bundle's classes."""
        return list((self.assessment.probabilities or {}).values())


def predict_samples(
    classifier: Classifier, loader: BatchLoader, samples: Sequence[Sample], progress: Progress
) -> list[Prediction]:
    """Classify `samples` in order. Raise BundleError if an output is not finite."""
    predictions: list[Prediction] = []
    for batch_samples in loader.iter_sample_batches(samples):
        # The attention maps are discarded, so the position of each frame does not matter.
        frames = [Frame(top=0, left=0, contains_colon=True)] * len(batch_samples)
        assessments = classifier.classify_tensors(loader.load_tensors(batch_samples), frames)
        for sample, assessment in zip(batch_samples, assessments, strict=True):
            if not assessment.probabilities:
                raise BundleError(
                    "The network's output is not finite. Train again with a lower --learning-rate."
                )
            predictions.append(Prediction(sample, replace(assessment, attention=None)))
        progress(f"Scoring on {classifier.runtime.name}", len(predictions), len(samples))
    return predictions
