"""Synthetic defects on good images, so that variants are compared without any test image."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

STRUCTURAL_DEFECTS = ("scratch", "stain", "dent", "patch")
LOGICAL_DEFECTS = ("missing", "swapped", "color")


def add_synthetic_defect(image, kind, seed):
    """Return a copy of a PIL `image` with a defect of `kind`, and the defect's boolean mask."""
    generator = np.random.default_rng(seed)
    pixels = np.asarray(image.convert("RGB"), dtype=np.float32)
    side = np.sqrt(image.width * image.height)
    center, other_center = sample_detailed_positions(image, generator)
    radius = side * generator.uniform(*((0.07, 0.11) if kind in LOGICAL_DEFECTS else (0.015, 0.04)))
    alpha = draw_disk(pixels.shape[:2], center, radius)
    direction = np.exp(2j * np.pi * generator.random())
    direction = np.array([direction.real, direction.imag])
    if kind == "scratch":
        line = Image.new("F", image.size)
        ends = [tuple((center + sign * radius * direction)[::-1]) for sign in (-1, 1)]
        ImageDraw.Draw(line).line(ends, 1.0, max(1, round(side / 250)))
        alpha = np.asarray(line)[..., None]
    if kind in ("scratch", "stain"):
        content = pixels + generator.uniform(20, 50) * (
            1 if pixels[tuple(center)].mean() < 128 else -1
        )
    elif kind == "dent":
        content = np.roll(pixels, (0.4 * radius * direction).astype(int), (0, 1))
    elif kind == "missing":
        content = np.median(pixels[::8, ::8], (0, 1)) + generator.normal(
            0, 1, (*alpha.shape[:2], 1)
        )
    elif kind == "color":
        content = pixels * generator.permutation([0.7, 1, 1.3])
    else:
        content = np.roll(pixels, center - other_center, (0, 1))
    result = pixels + alpha * (content - pixels)
    if kind == "swapped":
        other_alpha = draw_disk(pixels.shape[:2], other_center, radius)
        result += other_alpha * (np.roll(pixels, other_center - center, (0, 1)) - result)
        alpha = np.maximum(alpha, other_alpha)
    return Image.fromarray(result.clip(0, 255).astype(np.uint8)), alpha[..., 0] > 0.5


def sample_detailed_positions(image, generator):
    """Return two pixels' rows and columns [2, 2], drawn mostly from the object."""
    gray = np.asarray(image.convert("L").resize((128, 128)), dtype=np.float64)
    weights = ndimage.gaussian_filter(np.abs(ndimage.laplace(gray)), 3)[8:-8, 8:-8] ** 2
    indices = generator.choice(weights.size, 2, p=weights.ravel() / weights.sum())
    positions = np.stack(np.unravel_index(indices, weights.shape), 1) + 8
    return positions * (image.height, image.width) // 128


def draw_disk(shape, center, radius):
    """Return the opacity [H, W, 1] of a disk with a soft edge."""
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    distances = np.hypot(rows - center[0], columns - center[1]).astype(np.float32)
    return (0.5 + 3 * (1 - distances / radius)).clip(0, 1)[..., None]
