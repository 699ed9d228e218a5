"""The saliency latent SVM as a PyTorch module."""

import math
from collections.abc import Sequence
from typing import get_args, override

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from salnet.methods.svm.saliency import (
    MAX_FINITE_LAM,
    Constraint,
    Loss,
    compute_cell_evidence,
    compute_margin_loss,
    compute_regularizer,
    compute_responses,
    compute_saliency,
    project_to_simplex,
    resize_generic,
)
from salnet.utils.errors import SalnetError

type Bags = Tensor | ArrayLike | Sequence[Tensor | ArrayLike]  # [B, G, F], or B bags [n, F]


class SaliencyLatentSVM(nn.Module):
    """Scores each class with the saliency map that maximises it (Sharma et al., CVPR 2012).

    For one class, cell c of an image has features h_c and response a_c = w_c . h_c, and

        f = max over s of  s . a - lam |s - s_bar|^2  + b
        L = |w|^2 / 2 + gamma |s_bar - 1|^2 / 2 + C sum over images of max(0, 1 - y f)^2

    | Paper | Here               | Shape          |
    |-------|--------------------|----------------|
    | H     | `cells`            | [B, G, F]      |
    | w     | `weight`           | [K, G or 1, F] |
    | s_bar | `generic_saliency` | [K, G]         |
    | b     | `bias`             | [K]            |
    | D_w H | `response(cells)`  | [B, K, G]      |
    | s*    | `saliency(cells)`  | [B, K, G]      |
    | f     | `forward(cells)`   | [B, K]         |
    | L     | `loss(scores, y)`  | []             |

    Args:
        num_cells: G. Where images differ in size, the nominal number, to which s_bar sums.
        num_features: F.
        num_classes: K.
        lam: the penalty on deviating from s_bar. `math.inf` gives a linear SVM.
        shared_weights: one w for every cell, so that an object may be anywhere.
        constraint: with "none", s* = s_bar + a / (2 lam). "simplex" keeps s >= 0 with a sum of G,
            so that lam runs from max pooling (below 1 / G^2) to average pooling (above 1 / G).
        multiple_instance: keep s_bar uniform, and use lam n / G for a bag of n cells. Reordering
            a bag, or repeating all of it, then keeps its scores. Requires `shared_weights`.
        generator: draws the initial weights, in place of the global generator.

    Example:
        >>> head = SaliencyLatentSVM(49, 512, 10, 1e-3, True, "simplex", multiple_instance=True)
        >>> head([torch.rand(60, 512), torch.rand(35, 512)]).shape
        torch.Size([2, 10])
    """

    generic_saliency: Tensor

    def __init__(
        self,
        num_cells: int,
        num_features: int,
        num_classes: int,
        lam: float = 1.0,
        shared_weights: bool = False,
        constraint: Constraint = "none",
        multiple_instance: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if min(num_cells, num_features, num_classes) < 1:
            raise SalnetError("num_cells, num_features and num_classes must each be at least 1.")
        if not lam > 0:
            raise SalnetError(f"lam must be above 0, not {lam}.")
        if constraint not in get_args(Constraint):
            raise SalnetError(f'constraint must be "none" or "simplex", not {constraint!r}.')
        if multiple_instance and not shared_weights:
            raise SalnetError("multiple_instance=True requires shared_weights=True.")
        self.num_cells, self.num_features, self.num_classes = num_cells, num_features, num_classes
        self.lam, self.constraint = float(lam), constraint
        self.shared_weights, self.multiple_instance = shared_weights, multiple_instance
        shape = num_classes, 1 if shared_weights else num_cells, num_features
        self.weight = nn.Parameter(torch.empty(shape))
        generic = torch.empty(num_classes, num_cells)
        self.generic_saliency = nn.Buffer(generic) if multiple_instance else nn.Parameter(generic)
        self.bias = nn.Parameter(torch.empty(num_classes))
        self.reset_parameters(generator)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw `weight` from nn.Linear's range, divided by G because saliency sums to G."""
        bound = 1 / (self.num_cells * math.sqrt(self.num_features))
        nn.init.uniform_(self.weight, -bound, bound, generator)
        nn.init.ones_(self.generic_saliency)
        nn.init.zeros_(self.bias)

    def forward(self, cells: Bags, padding: Tensor | None = None) -> Tensor:
        """Compute f.

        Args:
            cells: [B, G, F], or a list of B bags [n, F]. With shared weights, the number of cells
                is free for a list, with `padding`, or with `multiple_instance`.
            padding: bool [B, G], true for cells that only fill the batch, which are ignored.

        Returns:
            The scores, [B, K].
        """
        evidence = self.compute_terms(cells, padding)[-1]
        return (evidence.sum(-1) + self.bias).to(self.bias.dtype)

    def response(self, cells: Bags, padding: Tensor | None = None) -> Tensor:
        """Return a [B, K, G], in at least float32. The arguments are those of `forward`."""
        return self.compute_terms(cells, padding)[0]

    def saliency(self, cells: Bags, padding: Tensor | None = None) -> Tensor:
        """Return s* [B, K, G]. The arguments are those of `forward`."""
        return self.compute_terms(cells, padding)[1]

    def compute_terms(self, cells: Bags, padding: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return a, s*, s_bar and the evidence that sums to f - b, all [B, K, G]. See `forward`."""
        cells, padding = self._prepare_inputs(cells, padding)
        response = compute_responses(cells.to(self.weight.dtype), self.weight)
        response = response.to(torch.promote_types(response.dtype, torch.float32))
        generic = self.generic_saliency
        lam: float | Tensor = self.lam
        if padding is not None:
            padding = padding[:, None]
            response = response.masked_fill(padding, 0)
            generic = resize_generic(generic, padding, self.num_cells)
            if self.multiple_instance and self.lam <= MAX_FINITE_LAM:
                lam = (~padding).sum(2, keepdim=True).clamp(min=1) * (self.lam / self.num_cells)
        saliency = compute_saliency(
            response, generic, lam, self.constraint, self.num_cells, padding
        )
        # s* is a maximiser, so the gradient of f is exact without passing through it.
        evidence = compute_cell_evidence(response, saliency.detach(), generic, lam)
        return response, saliency, generic.expand_as(response), evidence

    def _prepare_inputs(self, cells: Bags, padding: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if not isinstance(cells, Tensor):
            bags = [bag.to(self.weight.device) for bag in list_bags(cells, padding)]
            sizes = torch.tensor([len(bag) for bag in bags], device=self.weight.device)
            cells = nn.utils.rnn.pad_sequence(bags, batch_first=True)
            padding = torch.arange(cells.shape[1], device=sizes.device) >= sizes[:, None]
        elif padding is not None:
            _check_padding(padding, cells)
            if self.weight.requires_grad and torch.is_grad_enabled():  # padding may hold NaN
                cells = cells.masked_fill(padding[..., None], 0)
        elif self.multiple_instance:
            padding = cells.new_zeros(cells.shape[:2], dtype=torch.bool)
        is_any_size = self.shared_weights and padding is not None and cells.dim() == 3
        if cells.shape[1:] != (
            cells.shape[1] if is_any_size else self.num_cells,
            self.num_features,
        ):
            raise SalnetError(
                f"Expected cells of shape [B, {self.num_cells}, {self.num_features}], not "
                f"{list(cells.shape)}. For a feature map, pass map.flatten(2).transpose(1, 2). "
                "Another number of cells needs multiple_instance, or shared_weights and padding."
            )
        return cells, padding

    def loss(
        self,
        scores: Tensor,
        labels: Tensor,
        C: float = 1.0,
        gamma: float = 1.0,
        kind: Loss = "squared_hinge",
    ) -> Tensor:
        """Compute L.

        Args:
            scores: [B, K].
            labels: class indices [B], or a table [B, K] that is above 0 where a class is present.
            C: the weight of the loss terms.
            gamma: the penalty on a non-uniform s_bar.
            kind: "squared_hinge", or the paper's "hinge".

        Returns:
            A scalar, summed over classes.
        """
        losses, _ = compute_margin_loss(scores, encode_one_vs_rest(labels, self.num_classes), kind)
        penalty = compute_regularizer(self.weight, self.generic_saliency, gamma)
        return penalty.sum() + C * losses.sum()

    @torch.no_grad()
    def project_(self) -> None:
        """Project s_bar back onto the simplex after an optimiser step, under that constraint."""
        if self.constraint == "simplex":
            self.generic_saliency.copy_(project_to_simplex(self.generic_saliency.float()))

    @override
    def get_extra_state(self) -> Tensor:
        # Scores depend on these, so they belong in the state_dict. Casts do not reach them here.
        flags = (self.constraint == "simplex") + 2 * self.multiple_instance
        return torch.tensor([self.lam, flags], dtype=torch.float64, device="cpu")

    @override
    def set_extra_state(self, state: Tensor) -> None:
        self.lam, flags = float(state[0]), int(state[1])
        self.constraint = "simplex" if flags & 1 else "none"
        self.multiple_instance = bool(flags & 2)

    @override
    def extra_repr(self) -> str:
        return (
            f"{self.num_cells}, {self.num_features}, {self.num_classes}, lam={self.lam:g}, "
            f"shared_weights={self.shared_weights}, constraint={self.constraint!r}"
        ) + ", multiple_instance=True" * self.multiple_instance


def list_bags(cells: Bags, padding: Tensor | None = None) -> list[Tensor]:
    """Return each bag of `cells` as a tensor [n, F], without its `padding` [B, G]."""
    if not isinstance(cells, Tensor | np.ndarray | Sequence):
        raise SalnetError(
            f"cells must be a tensor, an array or a list, not {type(cells).__name__}."
        )
    bags = [bag if isinstance(bag, Tensor) else torch.tensor(np.array(bag, "f4")) for bag in cells]
    if padding is not None and bags:
        padding = torch.as_tensor(padding)
        _check_padding(padding, bags)
        bags = [bag[~mask.to(bag.device)] for bag, mask in zip(bags, padding, strict=True)]
    shapes = [list(shape) for shape in dict.fromkeys(bag.shape for bag in bags)]
    if not bags or any(
        len(shape) != 2 or 0 in shape or shape[1] != shapes[0][1] for shape in shapes
    ):
        raise SalnetError(
            "cells must be [N, G, F], or a list of bags [n, F] with one F, and no bag may be empty "
            f"or all padding. The bags' shapes include {shapes[:8]}."
        )
    return bags


def _check_padding(padding: Tensor, cells: Tensor | list[Tensor]) -> None:
    shape = cells.shape[:2] if isinstance(cells, Tensor) else (len(cells), *cells[0].shape[:1])
    if padding.dtype != torch.bool or padding.shape != shape:
        raise SalnetError(f"padding must be a bool tensor of shape {list(shape)}.")


def encode_one_vs_rest(labels: Tensor, num_classes: int) -> Tensor:
    """Return targets of +1 and -1 [B, K] from class indices [B], or a table [B, K] of presence."""
    if not isinstance(labels, Tensor):
        raise SalnetError(f"labels must be a tensor of class indices, not {type(labels).__name__}.")
    presence = nn.functional.one_hot(labels.long(), num_classes) if labels.dim() == 1 else labels
    return torch.where(presence > 0, 1.0, -1.0)
