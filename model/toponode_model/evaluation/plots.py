"""The plots of the model card. Each is returned as a PNG data URL, so the card is a single file."""

import base64
from collections.abc import Sequence
from io import BytesIO
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_auc_score, roc_curve

from toponode_model.enums import Label
from toponode_model.evaluation.metrics import (
    CalibrationMetrics,
    ImageMetrics,
    tabulate_probabilities,
)
from toponode_model.evaluation.patients import PatientResults
from toponode_model.evaluation.statistics import BoolArray, NumberArray
from toponode_model.training.history import Epoch, find_best_epoch
from toponode_model.training.predictions import Prediction


class _RocCurve(NamedTuple):
    name: str
    is_positive: BoolArray
    scores: NumberArray


def plot_patient_results(
    patients: PatientResults, baseline_scores: NumberArray, calibration: CalibrationMetrics
) -> str:
    """Plot the ROC curves of the model and of the shortcut baseline, and the calibration."""
    figure, roc_axes, calibration_axes = _create_two_panel_figure()
    curves = [
        _RocCurve("model", patients.is_positive, patients.scores),
        _RocCurve("shortcut baseline", patients.is_positive, baseline_scores),
    ]
    _draw_roc_curves(roc_axes, "ROC per patient", curves)
    _draw_calibration(calibration_axes, calibration)
    return _encode_data_url(figure)


def plot_image_results(predictions: Sequence[Prediction]) -> str:
    """Plot the one-against-rest ROC curve of each class, and the confusion matrix."""
    figure, roc_axes, confusion_axes = _create_two_panel_figure()
    classes, true_indices, probabilities = tabulate_probabilities(predictions)
    curves = [
        _RocCurve(label, true_indices == index, probabilities[:, index])
        for index, label in enumerate(classes)
    ]
    _draw_roc_curves(roc_axes, "ROC per image: each class against the rest", curves)
    confusion = np.array(ImageMetrics.from_predictions(predictions).confusion)
    _draw_confusion_matrix(confusion_axes, confusion, classes)
    return _encode_data_url(figure)


def plot_training_history(epochs: Sequence[Epoch]) -> str:
    """Plot the accuracy and the loss of each epoch, and mark the epoch whose weights were saved."""
    figure, accuracy_axes, loss_axes = _create_two_panel_figure()
    epoch_numbers = range(1, len(epochs) + 1)
    accuracies = [(epoch.accuracy, epoch.validation_accuracy) for epoch in epochs]
    losses = [(epoch.loss, epoch.validation_loss) for epoch in epochs]
    saved_epoch_number = find_best_epoch(epochs)
    for axes, title, values in (
        (accuracy_axes, "Accuracy", accuracies),
        (loss_axes, "Loss", losses),
    ):
        axes.plot(epoch_numbers, values, ".-", label=["training", "validation"])
        if saved_epoch_number is not None:
            axes.axvline(saved_epoch_number, color="gray", linestyle=":", label="saved weights")
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
    return _encode_data_url(figure)


def _create_two_panel_figure() -> tuple[Figure, Axes, Axes]:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left_axes, right_axes = figure.subplots(1, 2)
    return figure, left_axes, right_axes


def _draw_unit_square(axes: Axes, *, title: str, x_label: str, y_label: str) -> None:
    """Set both axes to the range 0 to 1, and draw the diagonal."""
    axes.plot([0, 1], [0, 1], color="lightgray", linestyle="--")
    axes.set(title=title, xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _draw_roc_curves(axes: Axes, title: str, curves: Sequence[_RocCurve]) -> None:
    _draw_unit_square(axes, title=title, x_label="1 − specificity", y_label="Sensitivity")
    for name, is_positive, scores in curves:
        if is_positive.any():
            false_positive_rates, true_positive_rates, _ = roc_curve(is_positive, scores)
            label = f"{name}, AUC {roc_auc_score(is_positive, scores):.2f}"
            axes.plot(false_positive_rates, true_positive_rates, label=label)
    axes.legend(loc="lower right", frameon=False)


def _draw_calibration(axes: Axes, calibration: CalibrationMetrics) -> None:
    _draw_unit_square(
        axes, title="Calibration", x_label="Mean score", y_label="Fraction with polyps"
    )
    mean_scores = [score_bin.mean_score for score_bin in calibration.bins]
    positive_fractions = [score_bin.with_polyps for score_bin in calibration.bins]
    axes.plot(mean_scores, positive_fractions, "o-")
    for score_bin in calibration.bins:
        # Near the right or top edge, move the label to the other side so that it stays visible.
        x_offset_points = 6 if score_bin.mean_score < 0.8 else -30
        y_offset_points = 6 if score_bin.with_polyps < 0.8 else -14
        axes.annotate(
            f"n={score_bin.patients}",
            (score_bin.mean_score, score_bin.with_polyps),
            (x_offset_points, y_offset_points),
            textcoords="offset points",
            fontsize=9,
        )


def _draw_confusion_matrix(axes: Axes, confusion: NumberArray, classes: Sequence[Label]) -> None:
    axes.imshow(confusion, cmap="Blues", vmin=0)
    for (row, column), count in np.ndenumerate(confusion):
        color = "white" if count > confusion.max() / 2 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=color)
    axes.set(title="Confusion matrix", xlabel="Predicted", ylabel="True")
    axes.set_xticks(range(len(classes)), classes)
    axes.set_yticks(range(len(classes)), classes)


def _encode_data_url(figure: Figure) -> str:
    stream = BytesIO()
    figure.savefig(stream, format="png", dpi=130, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
