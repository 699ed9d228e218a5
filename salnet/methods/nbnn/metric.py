"""Learning a projection in which fixations from different images of a class lie close together."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.features.whitening import compute_whitening
from salnet.methods.nbnn.penalties import ClassMapper
from salnet.methods.nbnn.settings import SearchSettings

_MIN_IMAGES = 100  # in classes of two or more; with fewer, the projection overfits
_IMAGES_PER_CLASS, _FIXATIONS_PER_IMAGE, _MATCHED_IMAGES = 30, 64, 4
_SHRINKAGE = 0.2  # of the mean within-class variance


def fit_metric(
    fixations: Tensor, labels: Tensor, settings: SearchSettings, map_classes: ClassMapper
) -> Tensor:
    """Return discriminant axes [F, dimensions] of `fixations` [N, T, F + 2], or the identity."""
    feature_count, sizes = fixations.shape[2] - 2, labels.bincount()
    dimensions = settings.dimensions or feature_count
    if dimensions >= feature_count or sizes[sizes > 1].sum() < _MIN_IMAGES:
        return torch.eye(feature_count)
    compute_scatters = partial(_compute_scatters, fixations, labels, settings.alpha)
    scatters = map_classes(compute_scatters, (sizes > 1).nonzero()[:, 0].tolist())
    within, total = sum(scatters, torch.zeros(())).double()
    within.diagonal().add_(_SHRINKAGE * within.diagonal().mean())
    whitening = compute_whitening(within, floor=1e-3)
    axes = torch.linalg.eigh(whitening.T @ total @ whitening).eigenvectors[:, -dimensions:]
    return F.normalize((whitening @ axes).flatten(), dim=0).view(feature_count, -1).float()


def _compute_scatters(fixations: Tensor, labels: Tensor, alpha: float, label: int) -> Tensor:
    """Return the scatter of nearest-neighbour differences and the total scatter, [2, F, F]."""
    rows = (labels == label).nonzero()[:_IMAGES_PER_CLASS, 0]
    sample = fixations[rows, :_FIXATIONS_PER_IMAGE].float()
    image_count, fixation_count, _ = sample.shape
    features = sample[..., :-2].flatten(0, 1)
    points = torch.cat([features, sample[..., -2:].flatten(0, 1) * alpha**0.5], 1)
    nearest = torch.cdist(points, points).view(2 * sample.shape[:2]).min(3)
    nearest.values.diagonal(dim1=0, dim2=2).fill_(torch.inf)
    images = nearest.values.topk(min(_MATCHED_IMAGES, image_count - 1), largest=False).indices
    matches = (images * fixation_count + nearest.indices.gather(2, images)).flatten(0, 1)
    # The sum over pairs of (a - b)(a - b)', as one product with the pairs' graph Laplacian.
    differences = features[:, None] - features[matches]
    laplacian = differences.sum(1)
    laplacian.index_add_(0, matches.flatten(), differences.flatten(0, 1), alpha=-1)
    within = features.T @ laplacian / matches.shape[1]
    return torch.stack([within, features.T @ features]) / fixation_count
