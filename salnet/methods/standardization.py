"""Centring and scaling cells on the training images."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from salnet.methods.base import TrainingCells
from salnet.utils.runtime import Runtime


class Standardizer(nn.Module):
    """An affine map of each feature, which starts as the identity."""

    centre: Tensor  # [F]
    scale: Tensor  # [F]

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))

    def forward(self, cells: Tensor) -> Tensor:
        """Standardise `cells` [..., F]."""
        return (cells - self.centre).mul_(self.scale)


def fit_standardizers(
    cells: TrainingCells, rows: Sequence[int], level_names: Collection[str], runtime: Runtime
) -> list[Standardizer]:
    """Return one for each level. Those in `level_names` give `rows` mean 0 and mean square 1."""
    levels = {level.name: level for level in cells.levels}
    standardizers = {name: Standardizer(level.features) for name, level in levels.items()}
    moments = {name: torch.zeros(2, levels[name].features).double() for name in level_names}
    local_rows = runtime.distributed.shard(rows)
    for image in cells.read_rows(local_rows, "Training images") if moments else ():
        for name, total in moments.items():
            features = image[name].features[0].float()
            mean = features.mean(0)  # two passes, or a large offset would swamp a small variance
            variance, mean = (features - mean).square_().mean(0).cpu(), mean.double().cpu()
            total += torch.stack([mean, variance + mean.square()])
    for name, total in moments.items():
        mean, square = runtime.distributed.all_reduce_(total.to(runtime.device)).cpu() / len(rows)
        mean = mean * levels[name].center
        variances = square - mean.square()
        if levels[name].by_channel:  # the floor keeps a dead channel's noise from being amplified
            variances = len(variances) * variances.maximum(1e-3 * variances.mean())
        else:
            variances = variances.sum()
        standardizers[name].centre.copy_(mean)
        standardizers[name].scale.copy_(variances.clamp(min=1e-24).rsqrt())
    return list(standardizers.values())
