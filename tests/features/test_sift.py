"""Dense SIFT and its pyramid of words, against kornia and brute force."""

import numpy as np
import pytest
import torch
from helpers import PHOTOS
from hypothesis import given
from hypothesis import strategies as st
from kornia.feature import DenseSIFTDescriptor
from skimage import data
from torch.overrides import TorchFunctionMode

from salnet.features.dense.padded import PaddedBatch, iterate_padded_batches
from salnet.features.dense.sift import DenseSift
from salnet.features.registry import build_extractor
from salnet.features.sift.codebook import assign_words, learn_codebook, partition_codebook

CPU = torch.device("cpu")
PHOTO = torch.from_numpy(data.camera()[::2, ::2].copy())[None]


def build_sift(**settings):
    return build_extractor({"kind": "sift", **settings})


def build_with_codebook(codebook, **settings):
    extractor = build_sift(words=len(codebook.words), **settings)
    extractor.load_state_dict({"words": codebook.words, "word_bias": codebook.bias}, strict=False)
    return extractor


@pytest.fixture(scope="module")
def descriptors():
    return DenseSift(4, (2, 3, 4, 5, 6, 8, 10)).compute_descriptors(PHOTO)[::5]


@pytest.fixture(scope="module")
def codebook(descriptors):
    return learn_codebook(descriptors, 20, 0, CPU, mirror=True, whiten=True)


@given(
    st.integers(1, 10), st.integers(1, 7), st.integers(32, 60), st.integers(32, 60), st.booleans()
)
def test_dense_sift_matches_kornia(size, step, height, width, root):
    pixels = PHOTO[:, 40 : 40 + height, 90 : 90 + width]
    module = DenseSIFTDescriptor(spatial_bin_size=size, stride=step, padding=0, rootsift=root)
    expected = module(pixels[None] / 255).detach().view(8, 16, -1).permute(2, 1, 0).flatten(1)
    for image in (pixels, pixels.float()):
        actual = DenseSift(step, [size], root).compute_descriptors(image)
        # Compare squares, since the root magnifies rounding in an almost empty bin.
        torch.testing.assert_close(actual**2, expected**2, atol=1e-5, rtol=0)


def test_dense_sift_floor_suppresses_only_noise():
    def compute_similarity(first, second, floor):
        sift = DenseSift(4, [5], floor=floor)
        return (sift.compute_descriptors(first) * sift.compute_descriptors(second)).sum(1).min()

    noise, photo = torch.rand(2, 1, 40, 40), PHOTO[:, 40:80, 90:130]
    assert compute_similarity(*noise, 0) < 0.97 < 0.999 < compute_similarity(*noise, 0.003)
    assert compute_similarity(photo, photo.mT, 0.003) < 0.85


def test_dense_sift_mirror_matches_flipped_patch():
    patch, sift = PHOTO[:, 60:76, 100:116], DenseSift(4, [5])
    expected = sift.compute_descriptors(patch.flip(2))
    torch.testing.assert_close(
        sift.mirror(sift.compute_descriptors(patch)), expected, atol=2e-3, rtol=0
    )


def test_assign_words_finds_nearest_centroid(descriptors):
    codebook = learn_codebook(descriptors, 50, 0, CPU, mirror=False, whiten=False)
    expected = torch.cdist(descriptors.double(), codebook.words.double()).argmin(1)
    assert (assign_words(descriptors, codebook) == expected).float().mean() > 0.999


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("size", [40, 41])
def test_learn_codebook_orders_mirror_pairs(descriptors, whiten, size):
    codebook = learn_codebook(descriptors, size, 0, CPU, mirror=True, whiten=whiten)
    words = assign_words(descriptors, codebook)
    mirrored_words = assign_words(DenseSift.mirror(descriptors), codebook)
    assert (words + mirrored_words == size - 1).float().mean() > 0.99


@pytest.mark.parametrize(("mirror", "size"), [(False, 256), (True, 257)])
def test_quantized_words_agree_with_exact_words(descriptors, mirror, size):
    codebook = learn_codebook(descriptors, size, 0, CPU, mirror, whiten=mirror)
    extractor = build_with_codebook(codebook, mirror=mirror)
    scores = (
        extractor.sift.compute_descriptors(PHOTO).double() @ codebook.words.double().T
        + codebook.bias
    )
    words, float_words = (
        extractor.compute_words(PaddedBatch.from_batch(x[None]))[0] for x in (PHOTO, PHOTO.float())
    )
    assert (words == scores.argmax(1)).float().mean() > 0.98
    assert (words == float_words).float().mean() > 0.995


@pytest.mark.parametrize("seed", range(4))
def test_symmetric_patch_gets_first_word_of_pair(descriptors, seed):
    extractor = build_with_codebook(learn_codebook(descriptors, 40, seed, CPU, True, True))
    pixels = torch.randint(256, (1, 90, 1), dtype=torch.uint8).repeat(1, 1, 90)
    pixels[:, :45] = 255
    points = extractor.sift.compute_descriptors(pixels)
    symmetric = (points - DenseSift.mirror(points)).abs().amax(1) < 1e-7
    assert symmetric.float().mean() > 0.5
    assert extractor.compute_words(PaddedBatch.from_batch(pixels[None]))[0, symmetric].max() < 20
    assert assign_words(points, extractor.codebook)[symmetric].max() < 20


@pytest.fixture(scope="module")
def partitioned():
    extractor = build_sift(step=2)
    extractor.fit(PHOTOS, 0)
    return extractor


@pytest.mark.parametrize("size", [(50, 60), (14, 70), (3, 3)])
def test_each_scale_searches_its_part_of_codebook(partitioned, size):
    extractor = build_extractor(partitioned.get_config())
    extractor.load_state_dict(partitioned.state_dict())
    pixels = PHOTO[:, 40 : 40 + size[0], 90 : 90 + size[1]]
    parts = torch.arange(1536).minimum(torch.arange(1536).flip(0)) // 256
    expected = torch.zeros(1536)
    for bin_size, part in zip((2, 3, 4, 5, 6, 8, 10), (0, 0, 1, 1, 2, 2, 2), strict=True):
        points = DenseSift(2, [bin_size]).compute_descriptors(pixels)
        scores = points @ extractor.words.T + extractor.word_bias
        expected += scores.where(parts == part, -9).argmax(1).bincount(minlength=1536)
    for batch in (pixels[None], pixels[None].float(), pixels.expand(2, -1, -1, -1)):
        counts = extractor.count_words(PaddedBatch.from_batch(batch))[0].sum(0)
        assert (counts - expected).abs().sum() <= 0.06 * expected.sum()


def test_partitioned_codebook_keeps_mirror_order(partitioned):
    torch.testing.assert_close(DenseSift.mirror(partitioned.words), partitioned.words.flip(0))


def test_partition_codebook_shares_words_if_a_group_lacks_samples():
    sample_counts = torch.tensor([9000, 9000, 9000, 9000, 100, 0, 0])
    assert partition_codebook(1536, sample_counts, mirror=True) == [(0, 1536)] * 7


@pytest.mark.parametrize("settings", [{"mirror": False}, {"bin_sizes": [4, 8]}])
def test_auto_words_is_1000_without_partition(settings):
    assert len(build_sift(**settings).words) == 1000


@pytest.mark.parametrize("overlap", [True, False])
def test_forward_matches_slow_histograms(codebook, overlap):
    extractor = build_with_codebook(codebook, bin_sizes=[3, 6], levels=4, overlap=overlap)
    pixels, centers = PHOTO[:, :101, :77], []
    words = extractor.compute_words(PaddedBatch.from_batch(pixels[None]))[0].numpy()
    for size in (3, 6):  # the centers that kornia documents
        extent = 3 * size + size % 2
        for y in range(0, 102 - extent, 4):
            xs = range(0, 78 - extent, 4)
            centers += [((y + extent / 2) / 101, (x + extent / 2) / 77) for x in xs]
    centers = np.array(centers)
    for side_cells, cells in zip((1, 2, 4, 8), extractor([pixels]), strict=True):
        width = min(1, (1.5 if overlap else 1) / side_cells)
        origins = np.linspace(0, 1 - width, side_cells)
        corners = [(top, left) for top in origins for left in origins]
        for cell, corner in zip(cells[0], corners, strict=True):
            inside = ((centers >= corner) & (centers < np.add(corner, width))).all(1)
            counts = np.bincount(words[inside], minlength=20)
            assert cell.numpy() == pytest.approx(np.sqrt(counts / max(1, counts.sum())), abs=1e-5)


def test_padded_batch_matches_single_images(codebook):
    extractor = build_with_codebook(codebook, bin_sizes=[3, 6])
    images = [PHOTO[:, 50 : 50 + h, 80 : 80 + w] for h, w in [(70, 40), (33, 96), (12, 12), (1, 1)]]
    images.append(torch.randint(256, (3, 50, 45), dtype=torch.uint8))
    for counts, pixels in zip(
        extractor.count_words(PaddedBatch.from_images(images, CPU)), images, strict=True
    ):
        expected = extractor.count_words(PaddedBatch.from_batch(pixels.expand(2, -1, -1, -1)))[
            0
        ]  # no kernel
        assert counts.sum() == expected.sum()
        assert (counts - expected).abs().sum() <= 2


class DeviceCallCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.count += getattr(result, "is_meta", False)
        return result


def test_forward_on_accelerator_never_synchronizes_or_loops(codebook):
    extractor = build_with_codebook(codebook, bin_sizes=[3, 6]).to("meta")  # reading a value fails
    images, counts = [PHOTO[:, :50, :70], PHOTO[:, :64, :33].expand(3, -1, -1)], []
    for repeats in (1, 1, 20):
        with DeviceCallCounter() as counter:
            levels = extractor(repeats * images)
        counts.append(counter.count)
    assert counts[1] == counts[2] > 0
    assert [level.shape for level in levels] == [(40, count, 20) for count in (1, 4, 16)]


def test_iterate_padded_batches_isolates_panorama():
    images = [torch.zeros(1, 400, 400, dtype=torch.uint8)] * 63
    images.insert(40, torch.zeros(1, 8, 40000, dtype=torch.uint8))
    batches = list(iterate_padded_batches(images, torch.device("meta")))
    assert sum(len(batch.pixels) for batch in batches) == 64
    assert sum(batch.pixels.numel() for batch in batches) < 1.1 * 64 * 400 * 400


@pytest.mark.parametrize(
    "weights", [[1], [1 / 2, 1 / 2], [1 / 4, 1 / 4, 1 / 2], [1 / 8, 1 / 8, 1 / 4, 1 / 2]]
)
def test_level_weights_match_lazebnik(weights):
    assert [level.weight for level in build_sift(levels=len(weights)).levels] == weights


@given(st.integers(0, 3), st.integers(30, 200), st.integers(30, 200), st.integers(0, 63))
def test_pyramid_heatmap_peaks_inside_cell(level, height, width, index):
    grid = build_sift(levels=4).levels[level].grid
    index %= grid.cell_count
    heatmap = grid.render_heatmap(torch.eye(grid.cell_count)[index], (height, width))
    row, column = divmod(int(heatmap.argmax()), width)
    left, top, right, bottom = grid.compute_boxes()[index]
    assert left <= (column + 0.5) / width <= right and top <= (row + 0.5) / height <= bottom
    constant = grid.render_heatmap(torch.ones(grid.cell_count), (height, width))
    torch.testing.assert_close(constant, torch.ones(height, width))


def test_compute_feature_map_returns_first_bin_size():
    extractor = build_sift(max_side=120, bin_sizes=[4, 8])
    pixels = PHOTO[:, 40:80, 90:150]  # already at a third of max_side
    expected = DenseSift(4, [4]).compute_descriptors(pixels).unflatten(0, (8, 13))
    torch.testing.assert_close(extractor.compute_feature_map(pixels).values, expected)
