"""Detects out-of-distribution (OOD) images, which are unlike a bundle's training images.

Two Mahalanobis distances are measured. The network's pooled features detect an unusual texture,
but they retain only what the task needs, so a healthy patient can have the features of a healthy
phantom. The layout, which is the input pooled to a coarse grid, detects unusual anatomy or framing.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from toponode_model.utils.arrays import Floats

_LAYOUT_SHAPE = (12, 12)
_LAYOUT_CELL_COUNT = _LAYOUT_SHAPE[0] * _LAYOUT_SHAPE[1]
# The columns of a descriptor that each Gaussian models. The keys prefix the stored array names.
_DESCRIPTOR_COLUMNS = {
    "layout": slice(_LAYOUT_CELL_COUNT),
    "features": slice(_LAYOUT_CELL_COUNT, None),
}
_MAX_PRINCIPAL_AXES = 64
_IMAGES_PER_PRINCIPAL_AXIS = 8
# These factors multiply the 99th and the 90th percentile of the validation images' distances. The
# OOD limit is the smaller product, so that one outlier, which raises only the 99th percentile,
# cannot widen the limit.
_P99_LIMIT_FACTOR = 1.5
_P90_LIMIT_FACTOR = 2.5


def build_ood_descriptors(input_tensors: Floats, features: Floats) -> Floats:
    """Return one descriptor row for each image: its layout, followed by its pooled `features`."""
    layouts = [
        np.ravel(np.asarray(Image.fromarray(tensor).resize(_LAYOUT_SHAPE, Image.Resampling.BOX)))
        for tensor in input_tensors
    ]
    return np.hstack([layouts, features])


@dataclass(frozen=True, eq=False)
class _Gaussian:
    """A Gaussian with a variance for each principal axis, and one for all other directions.

    A full covariance matrix of 2,048 features cannot be estimated from a few hundred images.
    """

    mean: Floats
    axes: Floats
    variances: Floats  # One for each of `axes`, followed by the residual variance.

    @classmethod
    def fit(cls, training_points: Floats, validation_points: Floats) -> Self:
        """Fit to `training_points`, and scale the variances to put the OOD limit at distance 1."""
        point_count, dimension = training_points.shape
        mean = training_points.mean(axis=0, dtype=np.float64)
        _, singular_values, axes = np.linalg.svd(training_points - mean, full_matrices=False)
        supported_axis_count = point_count // _IMAGES_PER_PRINCIPAL_AXIS
        axis_count = max(1, min(_MAX_PRINCIPAL_AXES, supported_axis_count, dimension // 2))

        all_variances = singular_values**2 / point_count
        residual_variance = all_variances[axis_count:].sum() / (dimension - axis_count)
        variances = np.append(all_variances[:axis_count], residual_variance)
        # This floor keeps rounding errors, which differ between runtimes, out of the distance.
        variances += 1e-8 * np.mean(mean**2) + 1e-20
        unscaled = cls(
            mean.astype(np.float32),
            axes[:axis_count].astype(np.float32),
            variances.astype(np.float32),
        )

        p90, p99 = np.quantile(unscaled.compute_distances(validation_points), (0.9, 0.99)).tolist()
        # The typical distance of a sample from a Gaussian is the square root of the dimension.
        min_limit = _P99_LIMIT_FACTOR * dimension**0.5
        limit = max(min_limit, min(_P99_LIMIT_FACTOR * p99, _P90_LIMIT_FACTOR * p90))
        return cls(unscaled.mean, unscaled.axes, unscaled.variances * np.float32(limit**2))

    def compute_distances(self, points: Floats) -> Floats:
        """Return the Mahalanobis distance of each row of `points`."""
        centered = points - self.mean
        # `einsum` avoids BLAS, whose threads would busy-wait and take a core from the network.
        projections = np.einsum("pf,af->pa", centered, self.axes)
        residuals = centered - np.einsum("pa,af->pf", projections, self.axes)
        principal_terms = (projections**2 / self.variances[:-1]).sum(axis=1)
        residual_terms = np.square(residuals).sum(axis=1) / self.variances[-1]
        return np.asarray(np.sqrt(principal_terms + residual_terms), np.float32)


@dataclass(frozen=True, eq=False)
class OodDetector:
    """Measures the distance of an image's descriptor from those of the training images."""

    gaussians: dict[str, _Gaussian]

    @classmethod
    def fit(cls, training_descriptors: Floats, validation_descriptors: Floats) -> Self:
        """Fit to the training images, and derive the OOD limits from the validation images."""
        gaussians = {
            name: _Gaussian.fit(
                training_descriptors[:, columns], validation_descriptors[:, columns]
            )
            for name, columns in _DESCRIPTOR_COLUMNS.items()
        }
        return cls(gaussians)

    def compute_distances(self, descriptors: Floats) -> Floats:
        """Return the larger of each image's two distances. An image beyond 1 is OOD."""
        distances_by_gaussian = [
            self.gaussians[name].compute_distances(descriptors[:, columns])
            for name, columns in _DESCRIPTOR_COLUMNS.items()
        ]
        return np.asarray(np.max(distances_by_gaussian, axis=0))

    def save(self, path: Path) -> None:
        """Write the parameters to the .npz file at `path`."""
        arrays = {}
        for name, gaussian in self.gaussians.items():
            arrays[f"{name}_mean"] = gaussian.mean
            arrays[f"{name}_axes"] = gaussian.axes
            arrays[f"{name}_variances"] = gaussian.variances
        np.savez(path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the parameters that `save` wrote to `path`."""
        with np.load(path, allow_pickle=False) as arrays:
            gaussians = {
                name: _Gaussian(
                    mean=arrays[f"{name}_mean"],
                    axes=arrays[f"{name}_axes"],
                    variances=arrays[f"{name}_variances"],
                )
                for name in _DESCRIPTOR_COLUMNS
            }
        return cls(gaussians)
