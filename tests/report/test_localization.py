import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.measure import label
from sklearn.metrics import average_precision_score, roc_auc_score

from salnet.report.localization import bin_pixels, compute_pixel_metrics


def compute_reference_aupro(maps, masks):
    """MVTec AD's definition: the mean overlap of the regions, up to 30% false positives."""
    normal = np.sort(maps[~masks])[::-1]
    rates = np.linspace(0, 0.3, 3001)
    thresholds = normal[(rates * len(normal)).astype(int)]
    overlaps = []
    for values, regions in zip(maps, map(label, masks), strict=True):
        for index in range(1, regions.max() + 1):
            overlaps.append((values[regions == index][:, None] > thresholds).mean(0))
    return np.trapezoid(np.mean(overlaps, 0), rates) / 0.3


@pytest.mark.parametrize("contrast", [0, 2, 6])
def test_compute_pixel_metrics_matches_exact_references(contrast):
    rng = np.random.default_rng(contrast)
    masks = np.zeros((4, 200, 300), bool)
    masks[0, 20:70, 30:90] = masks[0, 150:153, 200:204] = masks[1, 100:110, :12] = True
    masks[1, 110:112, 12:14] = True  # joined by a corner
    noise = ndimage.gaussian_filter(rng.normal(size=masks.shape), (0, 2, 2))
    maps = (noise / noise.std() + contrast * masks).astype(np.float32)
    maps[0, 150:153, 200:204] -= contrast / 2  # a small, faint region matters to AUPRO alone
    bins = [bin_pixels(*map(torch.tensor, pair)) for pair in zip(maps, masks, strict=True)]
    expected = {
        "pixel_auroc": roc_auc_score(masks.ravel(), maps.ravel()),
        "pixel_ap": average_precision_score(masks.ravel(), maps.ravel()),
        "aupro": compute_reference_aupro(maps, masks),
    }
    assert compute_pixel_metrics(bins) == pytest.approx(expected, abs=2e-3)
    assert max(map(len, bins)) <= 1024


@pytest.mark.parametrize("is_inside", [False, True])
def test_compute_pixel_metrics_needs_both_kinds_of_pixel(is_inside):
    assert compute_pixel_metrics([bin_pixels(torch.eye(4), torch.full((4, 4), is_inside))]) == {}
