"""The commands `train`, `evaluate` and `compare`.

The training and evaluation modules are imported inside each command, because they load slowly and
need the `train` extra.
"""

import json
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from toponode.cli.options import JsonFlag
from toponode.cli.output import escape_control_characters, print_json, show_progress
from toponode.errors import NodeError
from toponode_model.architectures import Architecture
from toponode_model.utils.extras import require_extra

if TYPE_CHECKING:
    from toponode_model.training.image_store import ExcludedImage

app = Typer()

_STDERR_DESCRIPTOR = 2
_SUMMARY_LINE_WIDTH = 100


def _create_training_option(help_text: str, metavar: str | None = None) -> Any:
    """Create an option in the help panel that `train` and `compare` share."""
    panel_title = "Training settings (the defaults are the paper's)"
    return Option(help=help_text, metavar=metavar, rich_help_panel=panel_title)


DatasetArgument = Annotated[
    Path, Argument(help="A data set directory that `toponode dataset` wrote.")
]
WeightsOption = Annotated[
    str | None,
    _create_training_option(
        "Initial weights: imagenet, none, a file or a directory. For phantoms the default is none.",
        metavar="SOURCE",
    ),
]
SizeOption = Annotated[
    int | None, _create_training_option("Width and height of the input, in pixels.")
]
WidthOption = Annotated[
    float | None, _create_training_option("Fraction of Xception's channels; 1 is the full network.")
]
DepthOption = Annotated[
    int | None,
    _create_training_option("Number of modules in Xception's middle flow; 8 is the full network."),
]
EpochsOption = Annotated[
    int, _create_training_option("Number of epochs. Each uses six copies of every training image.")
]
BatchSizeOption = Annotated[int | None, _create_training_option("Number of images in each step.")]
OptimizerOption = Annotated[
    Literal["sgd", "rmsprop", "adam"] | None, _create_training_option("Optimization algorithm.")
]
LearningRateOption = Annotated[
    float | None,
    _create_training_option(
        "Initial learning rate. It is halved after three epochs without a lower validation loss."
    ),
]
SeedOption = Annotated[
    int, _create_training_option("Random seed for the split, the initial weights and augmentation.")
]
ViewsOption = Annotated[
    list[str] | None,
    _create_training_option(
        "A view to train on: frontal (the default) or lateral. Repeat the option for both.",
        metavar="VIEW",
    ),
]


@app.command("train")
def train_bundle(
    dataset: DatasetArgument,
    *,
    bundle_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The directory for the new bundle.")
    ],
    name: Annotated[
        str | None, Option(help="The model's name in reports. Default: the name of --out.")
    ] = None,
    network: Annotated[
        Architecture, Option(case_sensitive=False, help="The network architecture.")
    ] = Architecture.XCEPTION,
    activation: Annotated[
        Literal["swish", "relu"], Option(help="The activation function.")
    ] = "swish",
    classes: Annotated[
        int, Option(help="2 for polyp or no polyp; 3 to also classify the polyp as small or large.")
    ] = 3,
    protocol: Annotated[
        Literal["patient", "paper"],
        Option(help="Split by patient, or as in the paper, which leaks test images into training."),
    ] = "patient",
    sensitivity: Annotated[
        float | None,
        Option(
            help="Set the threshold to flag this fraction of patients with polyps, such as 0.9."
        ),
    ] = None,
    weights: WeightsOption = None,
    size: SizeOption = None,
    width: WidthOption = None,
    depth: DepthOption = None,
    epochs: EpochsOption = 50,
    batch_size: BatchSizeOption = None,
    optimizer: OptimizerOption = None,
    learning_rate: LearningRateOption = None,
    seed: SeedOption = 0,
    views: ViewsOption = None,
) -> None:
    """Train a network on a data set, and write a bundle. Repeat the command to resume."""
    from toponode_model.training.config import create_training_config

    config = create_training_config(
        architecture=network,
        activation=activation,
        classes=classes,
        protocol=protocol,
        sensitivity=sensitivity,
        weights=weights,
        size=size,
        width=width,
        depth=depth,
        epochs=epochs,
        batch_size=batch_size,
        optimizer=optimizer,
        learning_rate=learning_rate,
        seed=seed,
        views=tuple(views) if views else None,
    )
    with require_extra("train", "Training"):
        _import_keras_quietly()
        from toponode_model.training.train import train_model

    with show_progress() as progress:
        result = train_model(dataset, bundle_directory, config, name, progress)
    _print_excluded_images(result.excluded_images)
    for runtime_name, precision_check in result.bundle.manifest.trials.items():
        print(f"The {runtime_name} graph {precision_check.summary}.")
    print(f"Wrote the bundle {result.bundle.manifest.name} to {bundle_directory}.")
    print(f"The bundle is not validated. To evaluate it, run: toponode evaluate {bundle_directory}")


@app.command("evaluate")
def evaluate_model(
    bundle: Annotated[
        str, Argument(help='A bundle directory, or "demo". With --scores, the data set directory.')
    ],
    dataset: Annotated[
        Path | None,
        Argument(
            help="A data set of other patients. Default: the patients that training held out."
        ),
    ] = None,
    *,
    output_directory: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="The output directory. Default: ./NAME-evaluation-N."),
    ] = None,
    held_out: Annotated[
        bool,
        Option("--held-out", help="DATASET is the bundle's own training data set, at a new path."),
    ] = False,
    shuffled_labels: Annotated[
        bool,
        Option("--shuffled-labels", help="Also train on shuffled labels, as a negative control."),
    ] = False,
    folds: Annotated[
        int | None,
        Option(min=2, max=20, help="Also cross-validate, with one training run for each fold."),
    ] = None,
    scores: Annotated[
        Path | None,
        Option(metavar="TABLE", help="Evaluate another model's scores, listed by file or patient."),
    ] = None,
    threshold: Annotated[
        float | None, Option(help="With --scores: the lowest score that is positive. Default: 0.5.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a bundle, or another model's scores, on unseen patients, and write a model card."""
    from toponode_model.bundle import MODEL_CARD_FILE_NAME, open_bundle

    if scores and any((dataset, held_out, shuffled_labels, folds)):
        raise NodeError(
            "--scores cannot be combined with a bundle, --held-out, --shuffled-labels or --folds. "
            "Run `toponode evaluate --scores TABLE DATASET`."
        )
    _check_threshold(threshold, scores)
    with require_extra("train", "Evaluation"), show_progress() as progress:
        if scores:
            from toponode_model.evaluation.scores import evaluate_scores

            output_directory = output_directory or _choose_evaluation_directory(scores.stem)
            results = evaluate_scores(scores, Path(bundle), output_directory, threshold, progress)
        else:
            opened_bundle = open_bundle(bundle)
            _import_keras_quietly()
            from toponode_model.evaluation.evaluate import EvaluationRequest, evaluate_bundle

            output_directory = output_directory or _choose_evaluation_directory(
                opened_bundle.manifest.name
            )
            request = EvaluationRequest(
                opened_bundle,
                output_directory,
                dataset,
                held_out=held_out,
                shuffled_labels=shuffled_labels,
                fold_count=folds,
            )
            results = evaluate_bundle(request, progress)
    if as_json:
        print_json(results.model_dump(mode="json"))
        return
    for paragraph in results.conclusion:
        print(textwrap.fill(escape_control_characters(paragraph), _SUMMARY_LINE_WIDTH), end="\n\n")
    print(f"The model card is {output_directory / MODEL_CARD_FILE_NAME}.")


@app.command("compare")
def compare_networks(
    dataset: DatasetArgument,
    *,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The directory for the tables and the bundles.")
    ],
    network: Annotated[
        list[Architecture] | None,
        Option(
            case_sensitive=False, help="An architecture to train; repeatable. Default: all eight."
        ),
    ] = None,
    activation: Annotated[
        Literal["swish", "relu", "both"], Option(help="The activation functions to compare.")
    ] = "both",
    classes: Annotated[
        Literal["2", "3", "both"], Option(help="The numbers of classes to compare.")
    ] = "both",
    protocol: Annotated[
        Literal["patient", "paper", "both"], Option(help="The split protocols to compare.")
    ] = "patient",
    weights: WeightsOption = None,
    size: SizeOption = None,
    width: WidthOption = None,
    depth: DepthOption = None,
    epochs: EpochsOption = 50,
    batch_size: BatchSizeOption = None,
    optimizer: OptimizerOption = None,
    learning_rate: LearningRateOption = None,
    seed: SeedOption = 0,
    views: ViewsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train several networks, and write the paper's Tables 3 to 8. Repeat the command to resume."""
    from toponode_model.training.config import create_training_config

    variants = product(
        dict.fromkeys(network or Architecture),
        _expand_choice(activation, both=("relu", "swish")),
        # Three classes come first, so a data set without sizes is rejected before any training.
        _expand_choice(classes, both=("3", "2")),
        _expand_choice(protocol, both=("patient", "paper")),
    )
    configs = [
        create_training_config(
            architecture=architecture,
            activation=activation_name,
            classes=int(class_count),
            protocol=protocol_name,
            weights=weights,
            size=size,
            width=width,
            depth=depth,
            epochs=epochs,
            batch_size=batch_size,
            optimizer=optimizer,
            learning_rate=learning_rate,
            seed=seed,
            views=tuple(views) if views else None,
        )
        for architecture, activation_name, class_count, protocol_name in variants
    ]
    with require_extra("train", "Comparing"):
        _import_keras_quietly()
        from toponode_model.evaluation.compare import compare_configs
        from toponode_model.evaluation.tables import format_comparison_tables

    with show_progress() as progress:
        entries = compare_configs(dataset, output_directory, configs, progress)
    markdown_tables = format_comparison_tables(entries)
    json_entries = [entry.model_dump(mode="json") for entry in entries]
    (output_directory / "tables.md").write_text(markdown_tables, encoding="utf-8")
    json_text = json.dumps(json_entries, indent=2)
    (output_directory / "comparison.json").write_text(json_text, encoding="utf-8")
    if as_json:
        print_json(json_entries)
    else:
        print(markdown_tables, end="")


def _print_excluded_images(excluded_images: Sequence[ExcludedImage]) -> None:
    """Print one line for each reason, with the first file that it applies to."""
    paths_by_reason = defaultdict(list)
    for image in excluded_images:
        paths_by_reason[image.reason].append(image.example.file)
    for reason, (first_path, *other_paths) in paths_by_reason.items():
        subject = f"{first_path} and {len(other_paths)} more" if other_paths else first_path
        print(escape_control_characters(f"Excluded {subject}: {reason}"))


def _check_threshold(threshold: float | None, scores_path: Path | None) -> None:
    if threshold is None:
        return
    if scores_path is None:
        raise NodeError(
            "--threshold requires --scores, because a bundle has its own threshold. "
            "Remove --threshold."
        )
    if not math.isfinite(threshold):
        raise NodeError(f"--threshold is {threshold}. Pass a finite number, such as 0.5.")


def _choose_evaluation_directory(model_name: str) -> Path:
    """Return the first directory NAME-evaluation-N that contains no model card."""
    from toponode_model.bundle import MODEL_CARD_FILE_NAME

    directories = (Path(f"{model_name}-evaluation-{number}") for number in count(1))
    return next(
        directory for directory in directories if not (directory / MODEL_CARD_FILE_NAME).exists()
    )


def _expand_choice(choice: str, *, both: tuple[str, str]) -> tuple[str, ...]:
    return both if choice == "both" else (choice,)


def _import_keras_quietly() -> None:
    """Import Keras with standard error redirected to the null device.

    TensorFlow writes to the file descriptor while it loads, before it reads its own log level.
    """
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        import keras  # noqa: F401
    finally:
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
