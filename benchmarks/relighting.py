"""Photographs of faces under one hard lamp, with shading, cast shadows and sensor noise.

The shape is a generic head, with fine relief taken from the photograph, so that edges change with
the light's direction as they do on a real face.
"""

import torch
import torch.nn.functional as F
from kornia.filters import gaussian_blur2d

# Centre y and x, spread in y and x, and height, on an image that runs from -1 to 1.
BUMPS = [
    (0.12, 0, 0.2, 0.1, 0.2),  # nose
    (0.26, 0, 0.08, 0.14, 0.12),
    (-0.08, -0.36, 0.1, 0.2, -0.12),  # eye sockets
    (-0.08, 0.36, 0.1, 0.2, -0.12),
    (-0.25, 0, 0.07, 0.6, 0.06),  # brow
    (0.52, 0, 0.07, 0.25, 0.06),  # lips
]


def relight_faces(photos, azimuth, elevation):
    """uint8 [B, 1, H, W] from photographs of that shape, and the lamp's angles [B] in radians."""
    photos = (photos + 8.0) / 263
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in photos.shape[2:]), indexing="ij")
    head = 0.9 * (1.05 - (x / 1.05) ** 2 - (y / 1.6) ** 2).clamp(min=0.01).sqrt()
    for top, left, down, across, height in BUMPS:
        head = head + height * (-0.5 * (((y - top) / down) ** 2 + ((x - left) / across) ** 2)).exp()
    fine, coarse = (gaussian_blur2d(photos.log(), 25, (s, s), "replicate") for s in (1.2, 5.0))
    depth = head + 0.1 * (fine - coarse)

    lamp = torch.stack(
        [elevation.sin(), elevation.cos() * azimuth.sin(), elevation.cos() * azimuth.cos()], 1
    )[..., None, None]
    slopes = torch.gradient(depth, spacing=[2 / n for n in y.shape], dim=(2, 3))
    normals = F.normalize(torch.cat([-slopes[0], -slopes[1], torch.ones_like(depth)], 1), dim=1)
    light = (normals * lamp).sum(1, keepdim=True).clamp(min=0)
    for step in torch.linspace(0.04, 1.2, 30):  # is anything in the way of the lamp?
        ray = step * lamp
        positions = torch.stack([x + ray[:, 1], y + ray[:, 0]], 3)
        there = F.grid_sample(depth, positions, align_corners=True)
        light = light * (1 - ((there - depth - ray[:, 2:]) / 0.03).clamp(0, 1))
    ambient = 0.04 * normals[:, 2:]
    pixels = 230 * photos**0.7 * (light + ambient)
    pixels += torch.randn_like(pixels) * (0.5 + 0.02 * pixels).sqrt()
    return pixels.round().clamp(0, 255).byte()
