"""NBNN's evidence, by fixation."""

from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from salnet.features.cells import Cells, Size
from salnet.methods.explanation import Explanation, MapKind

_KERNEL_SIGMA = 0.08  # as a fraction of the image


@dataclass(frozen=True, repr=False)
class FixationExplanation(Explanation):
    """The default map is the local mean of the fixations' evidence. The generic map is uniform."""

    positions: Tensor  # [B, T, 2]: y and x, as fractions of the image's crop
    terms: Tensor  # [B, K, T]: each fixation's evidence
    sampling: Cells  # the saliency map from which fixations were drawn, with mean 1

    def fixations(self, image: int) -> Tensor:
        """Locate an image's fixations.

        Args:
            image: its index in the batch.

        Returns:
            y and x in pixels of the original image, [T, 2].
        """
        fractions = self.roi.to_image_fractions(self.positions[image], self.sizes[image])
        return fractions * fractions.new_tensor(self.sizes[image])

    @override
    def evidence(self, image: int, label: str | int) -> Tensor:
        return self.terms[image, self.get_class_index(image, label)]

    @override
    def _render_map(self, image: int, class_index: int, kind: MapKind, size: Size) -> Tensor:
        if kind == "generic":
            return self.terms.new_ones(size)
        if kind == "saliency":
            saliency = self.sampling.features[image, :, 0]
            return self.sampling.grids[image].render_heatmap(saliency, size)
        return render_evidence(self.terms[image, class_index], self.positions[image], size)


def render_evidence(evidence: Tensor, positions: Tensor, size: Size) -> Tensor:
    """Smooth `evidence` [..., T] at `positions` [T, 2] into maps [..., H, W] that fade to 0."""
    kernels, count = [], len(positions)
    for length, coordinates in zip(size, positions.T, strict=True):
        offsets = (torch.arange(length).to(positions)[:, None] + 0.5) / length - coordinates
        kernels.append((-0.5 * (offsets / _KERNEL_SIGMA).square()).exp())
    row_weights, column_weights = kernels
    density = (row_weights @ column_weights.T).add_(0.01 * count)
    return torch.div(row_weights * (count * evidence[..., None, :]) @ column_weights.T, density)
