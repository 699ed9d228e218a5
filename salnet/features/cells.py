"""Cells: patch features with their positions in the image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from salnet.features.grid import Grid

Size = tuple[int, int]  # height and width


@dataclass(frozen=True)
class Level:
    """The specification of one set of cells that an extractor computes for every image."""

    name: str
    grid: Grid  # of every image or, if the grid follows the aspect ratio, of a square one
    features: int  # F
    group: str  # training weights groups against each other
    weight: float = 1.0  # within its group
    standardize: bool = False  # center and scale the cells with training statistics
    center: bool = True  # False only scales, for a head that cannot absorb the mean
    by_channel: bool = False  # scale each feature separately
    movable: bool = False  # default to shared weights, with saliency on the simplex
    mirror: Callable[[Tensor], Tensor] | None = None  # linear map [..., F] of a horizontal flip

    def mirror_cells(self, cells: Tensor) -> Tensor:
        """Return the `cells` or weights [B, G or 1, F] of the horizontally flipped image."""
        assert self.mirror is not None
        rows = cells.unflatten(1, (-1, min(cells.shape[1], self.grid.columns.count)))
        return self.mirror(rows.flip(2).flatten(1, 2))


@dataclass(frozen=True)
class Cells:
    """One level's patch features for a batch of B images, whose cell counts may differ.

    With a region of interest, grids, boxes and thumbnails span its bounding box.

    Args:
        features: [B, G, F]. An image with fewer than G cells is padded with zeros.
        grids: each image's grid. A traced batch has one for all its images.
        sizes: each image's original height and width.
        thumbnails: [B, 4, 32, 32] from 0 to 1: each image's red, green, blue and detail.
            None if the cells did not come from images.

    Example:
        >>> grids = [Grid.from_count(2), Grid.from_count(1)]
        >>> cells = Cells(torch.zeros(2, 4, 8), grids, [(9, 9)] * 2)
        >>> cells.padding[1].tolist(), cells.boxes[0, 1].tolist()
        ([False, True, True, True], [0.5, 0.0, 1.0, 0.5])
    """

    features: Tensor
    grids: list[Grid]
    sizes: list[Size]
    thumbnails: Tensor | None = None

    @property
    def boxes(self) -> Tensor:
        """Each cell's left, top, right and bottom as fractions of the image, [B, G, 4]."""
        boxes = pad_sequence([grid.compute_boxes() for grid in self.grids], batch_first=True)
        return boxes.to(self.features.device).expand(self.features.shape[0], -1, -1)

    @property
    def padding(self) -> Tensor:
        """Which cells are padding, bool [B, G]."""
        counts = torch.tensor([grid.cell_count for grid in self.grids])
        counts = counts.to(self.features.device, non_blocking=True)
        padding = torch.arange(self.features.shape[1], device=counts.device) >= counts[:, None]
        return padding.expand(self.features.shape[:2])


Levels = dict[str, Cells]  # by level name


def collate_cells(images: Sequence[Levels], device: torch.device) -> Levels:
    """Pad the cells [1, G, F] of single `images` into one float32 batch on `device`."""
    levels, parts = {}, [next(iter(image.values())).thumbnails for image in images]
    present = [part for part in parts if part is not None]
    thumbnails = torch.cat(present).float() if present else None
    if thumbnails is not None:
        thumbnails = thumbnails.to(device, non_blocking=device.type != "cpu")
    for name in images[0]:
        items = [image[name] for image in images]
        if len({item.features.shape for item in items}) == 1:  # padding copies each image in turn
            features = torch.cat([item.features for item in items])
        else:
            features = pad_sequence([item.features[0] for item in items], batch_first=True)
        grids, sizes = [item.grids[0] for item in items], [item.sizes[0] for item in items]
        levels[name] = Cells(features.to(device).float(), grids, sizes, thumbnails)
    return levels
