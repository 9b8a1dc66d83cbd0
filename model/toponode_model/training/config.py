"""The training config: every setting that determines the result of a training run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from toponode_model.architectures import IMAGENET_WEIGHTS, NO_PRETRAINED_WEIGHTS, PUBLISHED_SETTINGS
from toponode_model.enums import View
from toponode_model.errors import ModelError
from toponode_model.manifest import Framing, Manifest, NetworkSpec, Preprocessing, SplitProtocol
from toponode_model.records import Record

# Keyed by framing. 512 mm contains a typical scan, and the colon of a tall adult.
_FIELD_OF_VIEW_MM = {"colon": 512.0, "centre": 450.0}


class TrainingConfig(Record):
    """The settings of one training run. Manifests and checkpoints store the field names."""

    network: NetworkSpec
    size: Annotated[int, Field(le=1024)]  # The width and height of the input, in pixels.
    batch_size: Annotated[int, Field(ge=1)]
    optimizer: Literal["sgd", "rmsprop", "adam"]
    learning_rate: Annotated[float, Field(gt=0)]
    classes: Literal[2, 3] = 3
    views: Annotated[tuple[View, ...], Field(min_length=1)] = (View.FRONTAL,)
    epochs: Annotated[int, Field(ge=1)] = 50
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    protocol: SplitProtocol = "patient"
    # "imagenet", "none" or a file path. None selects "none" for phantoms, and otherwise "imagenet".
    weights: str | None = None
    # The fraction of the validation patients with polyps that the threshold must flag.
    sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None

    # No option sets this. It is "centre" only in a config restored from a bundle of format 1.
    framing: Framing = "colon"

    # Only the control runs of `toponode evaluate` set the remaining fields.
    shuffled_labels: bool = False
    fold: int = 0  # The index of the cross-validation fold that is held out.
    folds: int | None = None

    @model_validator(mode="after")
    def _check_input_size(self) -> Self:
        paper_settings = PUBLISHED_SETTINGS[self.network.architecture]
        if self.size < paper_settings.min_size:
            raise ValueError(
                f"--size is {self.size}, but {paper_settings.name} needs a size of at least "
                f"{paper_settings.min_size}"
            )
        return self

    @property
    def preprocessing(self) -> Preprocessing:
        """The size, pixel spacing and framing of the network's input."""
        spacing_mm = round(_FIELD_OF_VIEW_MM[self.framing] / self.size, 4)
        return Preprocessing(size=self.size, spacing_mm=spacing_mm, framing=self.framing)

    @property
    def settings(self) -> dict[str, Any]:
        """The manifest's `training.settings`: the fields that have no other manifest key."""
        return self.model_dump(
            exclude={"network", "size", "framing", "classes", "views", "protocol"}
        )


def create_training_config(**overrides: Any) -> TrainingConfig:
    """Create a config from the paper's settings for a network, and `overrides`.

    The keys of `overrides` are the fields of the config and of NetworkSpec. A value of None is
    ignored. Raise ModelError, which names the command-line option, if a value is invalid.
    """
    values = {name: value for name, value in overrides.items() if value is not None}
    network_values = {name: values.pop(name) for name in NetworkSpec.model_fields if name in values}
    try:
        network = NetworkSpec(**network_values)
        if values.get("weights", NO_PRETRAINED_WEIGHTS) not in (
            IMAGENET_WEIGHTS,
            NO_PRETRAINED_WEIGHTS,
        ):
            values["weights"] = str(_resolve_weights_path(Path(values["weights"]), network))
        paper_settings = PUBLISHED_SETTINGS[network.architecture]
        defaults: dict[str, Any] = {
            "size": paper_settings.size,
            "batch_size": paper_settings.batch_size,
            "optimizer": paper_settings.optimizer,
            "learning_rate": paper_settings.learning_rate,
        }
        return TrainingConfig(network=network, **(defaults | values))
    except ValidationError as error:
        raise ModelError(_format_validation_error(error)) from error


def _resolve_weights_path(path: Path, network: NetworkSpec) -> Path:
    """Return the absolute path of the weights. A directory has a file for each architecture."""
    path = path.absolute()
    return path / f"{network.architecture}.h5" if path.is_dir() else path


def _format_validation_error(error: ValidationError) -> str:
    """Describe the first invalid value, with the command-line option that sets it."""
    details = error.errors()[0]
    message = details["msg"].removeprefix("Value error, ").removesuffix(".")
    if not details["loc"]:
        return f"{message}."
    option_name = str(details["loc"][0]).replace("_", "-")
    return f"Invalid --{option_name} {details['input']}: {message}."


def restore_training_config(manifest: Manifest, **overrides: Any) -> TrainingConfig:
    """Return the config with which the bundle of `manifest` was trained, with `overrides`."""
    manifest_values = {
        "size": manifest.preprocessing.size,
        "framing": manifest.preprocessing.framing,
        "classes": len(manifest.classes),
        "views": manifest.views,
        "protocol": manifest.training.protocol,
    }
    values = manifest.network.model_dump() | manifest_values | manifest.training.settings
    return create_training_config(**(values | overrides))
