"""Matrix products that run in int16 where `load_kernels` allows it, and otherwise in torch."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.kernels.dispatch import is_tracing, load_kernels
from salnet.utils.devices import parallel_map

_KERNEL_ROWS, _TORCH_ROWS = 288, 8192  # per block, whose output fits L2, or a GPU's memory


def multiply_quantized(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows` [..., K] @ `matrix` [K, N], to about 1e-5 of the vectors' norms."""
    if not (kernels := load_kernels("linear", rows, matrix)):
        return rows @ matrix
    layer = kernels.IntegerLinear(matrix.T, None)
    blocks = list(parallel_map(layer, rows.flatten(0, -2).split(_KERNEL_ROWS)))
    return torch.cat(blocks).view(*rows.shape[:-1], matrix.shape[1]).to(rows.dtype)


def compute_linear_argmin(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the argmin [R] of `F.linear` on `rows` [R, K], `weight` [N, K] and `bias` [N]."""
    rows = rows.detach()
    if kernels := load_kernels("linear", rows, weight, bias):
        layer = kernels.IntegerLinear(weight, bias)
        indices = parallel_map(lambda x: layer(x).numpy().argmin(1), rows.split(_KERNEL_ROWS))
        return torch.from_numpy(np.concatenate(list(indices)))
    blocks = [rows] if is_tracing() else rows.split(_TORCH_ROWS)  # a trace takes any R
    return torch.cat([F.linear(block, weight, bias).argmin(1) for block in blocks])
