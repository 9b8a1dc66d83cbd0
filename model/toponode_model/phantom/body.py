"""A simple 3-D model of a body, and its parallel projection.

Lengths are millimeters in patient coordinates, with the origin in the middle of the abdomen.
Densities are multiples of water's, and are added to the density of the surrounding tissue.

The order of the random draws determines every phantom, so it must not change.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from toponode_model.enums import Label, View
from toponode_model.utils.arrays import Floats

type _Array = NDArray[np.float64]
type _Vector = tuple[float, float, float]

_POLYP_DIAMETER_RANGES_MM = {Label.SMALL: (6.0, 9.0), Label.LARGE: (13.0, 22.0)}
# Real polyps are about as dense as water and are barely visible. Phantom polyps are far denser, so
# that a network can learn to detect them.
_POLYP_DENSITY = 15.0
_GAS_DENSITY = -1.0
_LUNG_DENSITY = -0.7

# The colon's centerline from the cecum to the rectum. x and y are fractions of the trunk's half
# width and half depth, and z is in millimeters toward the head.
_COLON_CONTROL_POINTS = np.array([
    (-0.50, -0.2, -65), (-0.62, 0.1, 0), (-0.60, 0.1, 70), (-0.45, -0.2, 105), (-0.20, -0.5, 65),
    (0.10, -0.5, 55), (0.40, -0.3, 100), (0.58, 0.2, 125), (0.65, 0.2, 50), (0.58, 0.1, -35),
    (0.35, -0.3, -80), (0.05, -0.4, -60), (-0.05, 0.1, -105), (0.0, 0.4, -170),
])  # fmt: skip
_COLON_SPHERE_COUNT = 130

# The z coordinates of landmarks in a body whose `height` is 1.
DIAPHRAGM_Z_MM = 170
_PELVIC_FLOOR_Z_MM = -215
_SHOULDER_Z_MM = 410
_THIGH_Z_MM = -275

_SUPERELLIPSE_EXPONENT = 2.6  # The shape of the cross-section of the trunk and the thighs.


@dataclass(frozen=True, eq=False)
class Organ:
    """A union of axis-aligned ellipsoids with one density."""

    centers: _Array  # Shape: (ellipsoids, 3).
    radii: _Array  # Shape: (ellipsoids, 3).
    density: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Body:
    """The outline and the organs of one phantom patient."""

    half_width_mm: float
    half_depth_mm: float
    waist_narrowing: float  # How much narrower the waist is than the hips, as a fraction.
    height: float  # A factor that scales every z coordinate.
    organs: tuple[Organ, ...]  # The colon is the first, and a polyp, if any, is the last.


def make_body(rng: np.random.Generator, label: Label, polyp_at: float | None = None) -> Body:
    """Generate a random body, with a polyp if `label` is small or large.

    `polyp_at` is the polyp's position, from 0 at the cecum to 1 at the rectum. It is random by
    default.
    """
    half_width_mm = rng.uniform(145, 205)
    half_depth_mm = rng.uniform(95, 140)
    height = rng.uniform(0.95, 1.15)
    colon = _build_colon(rng, scale=(min(half_width_mm, 180), half_depth_mm, height))
    skeleton = _build_skeleton(rng, half_width_mm, half_depth_mm, height)
    lungs = _build_organ_pair(
        left_center=(0.45 * half_width_mm, 0, 265 * height),
        radii=(0.38 * half_width_mm, 0.65 * half_depth_mm, 105),
        density=_LUNG_DENSITY,
    )
    organs = [colon, *skeleton, lungs]
    if label in _POLYP_DIAMETER_RANGES_MM:
        organs.append(_build_polyp(rng, colon, label, polyp_at))
    return Body(
        half_width_mm=half_width_mm,
        half_depth_mm=half_depth_mm,
        waist_narrowing=rng.uniform(-0.05, 0.15),
        height=height,
        organs=tuple(organs),
    )


def _build_colon(rng: np.random.Generator, scale: _Vector) -> Organ:
    """Build a gas-filled tube of spheres, which has haustra and narrows toward the rectum."""
    control_points = _COLON_CONTROL_POINTS * scale + rng.normal(0, 7, _COLON_CONTROL_POINTS.shape)
    centerline = _sample_smooth_curve(control_points, _COLON_SPHERE_COUNT)
    positions = np.linspace(0, 1, len(centerline))
    haustra = 1 + 0.12 * np.sin(positions * rng.uniform(170, 230))
    radii = rng.uniform(20, 28) * (1.15 - 0.45 * positions) * haustra
    return Organ(centerline, np.repeat(radii[:, None], 3, axis=1), _GAS_DENSITY)


def _build_polyp(
    rng: np.random.Generator, colon: Organ, label: Label, position: float | None
) -> Organ:
    """Build a sphere that touches the wall of `colon` from the inside."""
    radius = rng.uniform(*_POLYP_DIAMETER_RANGES_MM[label]) / 2
    if position is None:
        position = rng.random()
    centerline = colon.centers
    index = 1 + round((len(centerline) - 3) * position)
    tangent = centerline[index + 1] - centerline[index - 1]
    normal = np.cross(tangent, rng.normal(size=3))
    center = centerline[index] + normal / np.linalg.norm(normal) * (colon.radii[index, 0] - radius)
    return Organ(center[None], np.full((1, 3), radius), _POLYP_DENSITY)


def _build_skeleton(
    rng: np.random.Generator, half_width_mm: float, half_depth_mm: float, height: float
) -> list[Organ]:
    density = rng.uniform(0.5, 0.9)
    spine_y = 0.45 * half_depth_mm
    vertebra_z = np.arange(-60, 520, 33) * height
    vertebra_x = rng.normal(0, 5) * np.sin(vertebra_z / 90)
    vertebrae = np.column_stack([vertebra_x, np.full_like(vertebra_z, spine_y), vertebra_z])
    hip_x = min(half_width_mm, 175)

    spine = Organ(vertebrae, np.tile((22.0, 18.0, 14.0), (len(vertebrae), 1)), density)
    sacrum = Organ(np.array([(0, spine_y, -110 * height)]), np.array([(38.0, 14, 45)]), density)
    ilia = _build_organ_pair((0.52 * hip_x, 0.3 * spine_y, -85 * height), (48, 14, 50), density)
    femoral_heads = _build_organ_pair((0.50 * hip_x, 0, -175 * height), (25, 25, 25), density)
    pubic_bones = _build_organ_pair((0.22 * hip_x, -spine_y, -195 * height), (34, 12, 12), density)
    femurs = _build_organ_pair((0.64 * hip_x, 0, -380 * height), (17, 17, 200 * height), density)
    return [spine, sacrum, ilia, femoral_heads, pubic_bones, femurs]


def _build_organ_pair(left_center: _Vector, radii: _Vector, density: float) -> Organ:
    """Build an ellipsoid at `left_center`, and its mirror image on the right."""
    x, y, z = left_center
    return Organ(np.array([(x, y, z), (-x, y, z)]), np.array([radii, radii], float), density)


def _sample_smooth_curve(points: _Array, sample_count: int) -> _Array:
    """Round the corners of a polyline by Chaikin's algorithm, and return evenly spaced samples."""
    for _ in range(3):
        starts, ends = points[:-1], points[1:]
        cut_points = np.stack([0.75 * starts + 0.25 * ends, 0.25 * starts + 0.75 * ends], axis=1)
        points = np.vstack([points[:1], cut_points.reshape(-1, 3), points[-1:]])
    arc_lengths = np.r_[0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()]
    sample_lengths = np.linspace(0, arc_lengths[-1], sample_count)
    return np.column_stack(
        [np.interp(sample_lengths, arc_lengths, coordinates) for coordinates in points.T]
    )


def _project_soft_tissue(body: Body, view: View, columns_mm: _Array, rows_mm: _Array) -> _Array:
    """Return the thickness of a trunk that narrows into a neck and divides into two thighs."""
    if view is View.FRONTAL:
        half_width_mm, half_thickness_mm = body.half_width_mm, body.half_depth_mm
        thigh_offset = 0.5
    else:
        half_width_mm, half_thickness_mm = body.half_depth_mm, body.half_width_mm
        thigh_offset = 0.15
    z = -rows_mm[:, None] / body.height

    def compute_chord_lengths(relative_offsets: _Array) -> _Array:
        remainder = np.clip(1 - np.abs(relative_offsets) ** _SUPERELLIPSE_EXPONENT, 0, None)
        return np.asarray(2 * half_thickness_mm * remainder ** (1 / _SUPERELLIPSE_EXPONENT))

    neck_scale = np.interp(z, (_SHOULDER_Z_MM - 20, _SHOULDER_Z_MM + 30), (1, 0.4))
    trunk_scale = neck_scale * (1 - body.waist_narrowing * np.exp(-((z / 90) ** 2)))
    trunk = trunk_scale * compute_chord_lengths(columns_mm / (half_width_mm * trunk_scale))
    offsets_in_thigh = (np.abs(columns_mm) / half_width_mm - thigh_offset) / (0.97 - thigh_offset)
    thighs = 0.8 * compute_chord_lengths(offsets_in_thigh)
    thigh_weight = np.interp(z, (_THIGH_Z_MM, _PELVIC_FLOOR_Z_MM), (1, 0))
    return np.asarray(trunk + thigh_weight * (thighs - trunk))


def project_body(body: Body, view: View, columns_mm: _Array, rows_mm: _Array) -> Floats:
    """Return an upright image of the water-equivalent thickness of `body`, in millimeters.

    `columns_mm` and `rows_mm` are the increasing coordinates of the pixels, rightward and downward
    from the body's origin.
    """
    horizontal_axis, ray_axis = (0, 1) if view is View.FRONTAL else (1, 0)
    thickness = _project_soft_tissue(body, view, columns_mm, rows_mm)
    for organ in body.organs:
        chord_lengths = np.zeros_like(thickness)
        for center, radii in zip(organ.centers, organ.radii, strict=True):
            # In these coordinates, the ellipsoid is the unit sphere.
            x = (columns_mm - center[horizontal_axis]) / radii[horizontal_axis]
            z = (rows_mm + center[2]) / radii[2]
            rows = slice(*np.searchsorted(z, (-1, 1)))
            columns = slice(*np.searchsorted(x, (-1, 1)))
            half_chords = np.sqrt(np.clip(1 - z[rows, None] ** 2 - x[columns] ** 2, 0, None))
            chord_lengths[rows, columns] = np.maximum(
                chord_lengths[rows, columns], 2 * radii[ray_axis] * half_chords
            )
        thickness += organ.density * chord_lengths
    return np.asarray(thickness, np.float32)
