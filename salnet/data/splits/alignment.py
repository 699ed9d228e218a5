"""Keypoints and fine detail of an image, and the affine alignment of other images to it."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import grid_sample

from salnet.data.fingerprints import PREVIEW_SIDE
from salnet.utils.imports import isolate_imports

KEYPOINT_COUNT = 96
_CENTER = (PREVIEW_SIDE - 1) / 2  # the origin of all coordinates, which are in pixels
_DETAIL_SIGMA, _PATCH_SIGMAS = 1.2, (0.9, 1.5)
_OCTANT_MARGIN = 4
_POSITION_WEIGHT = 0.02  # of a pixel, beside a patch of unit length
_MATCH_VARIANCE = 0.36  # of the distance between the descriptors of one keypoint
_CONSENSUS_RADIUS, _INLIER_RADII = 4, (5, 3, 2, 1.5)
_RIDGE = np.diag([30, 30, 1e-3]).astype(np.float32)  # few keypoints determine only the shift
_REFINEMENT_STEPS = 3
_SYMMETRIES = np.array([np.diag(s[:2])[:: s[2]] for s in product((1, -1), repeat=3)], np.float32)
_PATCH_OFFSETS = np.mgrid[-6:7:2, -6:7:2].reshape(2, -1).T.astype(np.float32)
# Homogeneous coordinates at which images are compared. A shift or turn changes the borders.
_GRID_STEPS = np.arange(10 - _CENTER, _CENTER - 9, 2)
_GRID = np.array(list(product(_GRID_STEPS, _GRID_STEPS, [1])), np.float32)


class Surface(NamedTuple):
    """What identifies the part in an image, with P keypoints."""

    detail: np.ndarray  # int8 [PREVIEW_SIDE, PREVIEW_SIDE]
    points: np.ndarray  # [P, 2]: x and y
    symmetries: np.ndarray  # [P, 2, 2]: the flip or quarter turn that a descriptor was taken under
    descriptors: np.ndarray  # float16 [P, 51]


def describe_surface(preview: bytes) -> Surface:
    """Describe `Fingerprint.preview`, invariantly to exposure, flips and quarter turns."""
    with isolate_imports():
        from scipy.ndimage import gaussian_filter, maximum_filter

    pixels = np.frombuffer(preview, np.uint8).reshape(PREVIEW_SIDE, -1).astype(np.float32)
    dy, dx = np.gradient(gaussian_filter(pixels, _DETAIL_SIGMA))
    (dyy, dxy), dxx = np.gradient(dy), np.gradient(dx, axis=1)
    determinant = dxx * dyy - dxy**2
    # About the Hessian's smaller eigenvalue: 0 on the outlines and stripes that all parts share.
    detail = determinant * (dxx + dyy) / (dxx**2 + dyy**2 + 2 * dxy**2 + 1e-6)

    is_peak = (determinant == maximum_filter(determinant, 5))[4:-4, 4:-4]
    strongest = np.argsort(-(is_peak * determinant[4:-4, 4:-4]), None)[:KEYPOINT_COUNT]
    rows, columns = np.add(np.unravel_index(strongest, is_peak.shape), 4)
    points = np.array([columns, rows], np.float32).T - _CENTER
    # Each patch is mapped into the octant 0 <= y <= x. One near a boundary is mapped both ways.
    mapped = np.einsum("sij,pj->psi", _SYMMETRIES, points)
    is_inside = np.minimum(mapped[..., 1], mapped[..., 0] - mapped[..., 1]) > -_OCTANT_MARGIN
    indices, symmetry_indices = np.argwhere(is_inside)[:KEYPOINT_COUNT].T
    points, symmetries = points[indices], _SYMMETRIES[symmetry_indices]
    band = np.subtract(*(gaussian_filter(pixels, sigma) for sigma in _PATCH_SIGMAS))
    patch_points = points[:, None] + _PATCH_OFFSETS @ symmetries
    patches = _sample_images(_normalize_contrast(band)[None], patch_points.reshape(1, -1, 2))
    patches = _normalize_rows(patches.reshape(KEYPOINT_COUNT, -1))
    descriptors = np.hstack([patches, _POSITION_WEIGHT * mapped[indices, symmetry_indices]])
    quantized = (32 * _normalize_contrast(detail)).clip(-127, 127).round().astype(np.int8)
    return Surface(quantized, points, symmetries.astype(np.int8), descriptors.astype(np.float16))


def align_details(target: Surface, others: Sequence[Surface]) -> np.ndarray:
    """Return [1 + C, n]: the unit-length detail of `target`, then of C `others` aligned to it."""
    transforms = _fit_transforms(target, Surface(*map(np.stack, zip(*others, strict=True))))
    details = np.array([surface.detail for surface in others], np.float32)
    planes = np.array([target.detail, *np.gradient(target.detail)], np.float32)
    template, dy, dx = _sample_images(planes, np.stack(3 * [_GRID[:, :2]]))
    length = np.linalg.norm(template) + 1e-6
    jacobian = np.einsum("ni,jn->nij", _GRID, [dx, dy]).reshape(len(_GRID), -1) / length
    inverse = jacobian @ np.linalg.pinv(jacobian.T @ jacobian, hermitian=True)
    for _ in range(_REFINEMENT_STEPS):  # Lucas-Kanade
        errors = template / length - _normalize_rows(_sample_images(details, _GRID @ transforms))
        transforms += (errors @ inverse).reshape(-1, 3, 2) @ transforms[:, :2]
    return _normalize_rows(np.vstack([template, _sample_images(details, _GRID @ transforms)]))


def _fit_transforms(target: Surface, others: Surface) -> np.ndarray:
    """Return affine maps [C, 3, 2] from `target` to C stacked `others`, from matching keypoints."""
    queries, keys = (torch.from_numpy(item.descriptors).float() for item in (target, others))
    distances, nearest = (values.numpy() for values in torch.cdist(queries, keys).min(2))
    images = np.arange(len(nearest))
    matches, weights = (
        others.points[images[:, None], nearest],
        np.exp(-(distances**2) / _MATCH_VARIANCE),
    )
    # Each match proposes a symmetry and a shift. Start from the one that most matches agree with.
    symmetries = target.symmetries.swapaxes(1, 2) @ others.symmetries[images[:, None], nearest]
    shifts = matches - np.einsum("pi,cpij->cpj", target.points, symmetries)
    proposals = np.concatenate([symmetries, shifts[:, :, None]], 2)
    # The factor keeps proposals with different symmetries from agreeing.
    scaled = torch.from_numpy(np.dstack([100 * symmetries.reshape(*nearest.shape, 4), shifts]))
    agrees = torch.cdist(scaled, scaled).numpy() < _CONSENSUS_RADIUS
    transforms = initial = proposals[images, np.einsum("cpq,cq->cp", agrees, weights).argmax(1)]
    points = np.insert(target.points, 2, 1, axis=1)
    for radius in _INLIER_RADII:  # iteratively reweighted least squares
        errors = ((points @ transforms - matches) ** 2).sum(2)
        weighted = points.T * (weights / (1 + (errors / radius**2) ** 2) ** 2)[:, None]
        residuals = weighted @ (matches - points @ initial)
        transforms = initial + np.linalg.solve(weighted @ points + _RIDGE, residuals)
    return np.asarray(transforms)


def _sample_images(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the values [C, n] of `images` [C, H, W] at `points` [C, n, 2], or 0 outside."""
    grid = torch.from_numpy(points / _CENTER)[:, None]
    return grid_sample(torch.from_numpy(images)[:, None], grid, align_corners=True)[:, 0, 0].numpy()


def _normalize_contrast(values: np.ndarray) -> np.ndarray:
    """Attenuate the regions of `values` whose energy is above the mean."""
    with isolate_imports():
        from scipy.ndimage import uniform_filter

    energy = uniform_filter(values**2, 9)
    return np.asarray(values / np.sqrt(energy + energy.mean() + 1e-6))


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    return np.asarray(values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-6))
