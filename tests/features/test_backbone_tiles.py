"""The backbone's aspect ratios, tiles, layers and scales."""

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from salnet.data.images.loading import load_image
from salnet.features.backbone import Backbone, BackboneSettings
from salnet.features.backbone.tiles import list_tiles


def create_pair(**settings):
    """Return timm's test_vit, and a backbone with the same weights."""
    backbone = Backbone(BackboneSettings(name="test_vit", **{"layers": (1,), **settings}))
    network = timm.create_model("test_vit", num_classes=0, **backbone.spec.options).eval()
    backbone.network.load_state_dict(network.state_dict())
    return network.requires_grad_(False), backbone.requires_grad_(False)


@pytest.fixture(scope="module")
def pair():
    return create_pair(cells=900)


@pytest.fixture(scope="module")
def default_backbone():
    return Backbone(BackboneSettings(name="test_vit"))


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        ((2000, 2000), (30, 30)),
        ((256, 4096), (8, 120)),
        ((400, 320), (25, 20)),  # not enlarged
        ((10, 10), (21, 21)),  # enlarged to 336 pixels
        ((1, 5000), (2, 220)),
    ],
)
def test_get_grids_keeps_aspect_ratio(pair, size, shape):
    assert pair[1].get_grids(size)[-1].shape == shape


def test_get_grids_has_few_shapes_for_photographs(default_backbone):
    sizes = [(height, width) for height in range(500, 1001, 11) for width in range(500, 1001, 11)]
    assert len({default_backbone.get_grids(size)[-1].shape for size in sizes}) < 40


@given(st.integers(1, 8000), st.integers(1, 700))
@example(4096, 256)
@example(2400, 600)
def test_max_side_keeps_enough_pixels(pair, width, height):
    pixels = load_image(torch.zeros(1, height, width, dtype=torch.uint8), pair[1].max_side).pixels
    shape = pair[1].get_grids((height, width))[-1].shape
    for loaded, original, cells in zip(pixels.shape[1:], (height, width), shape, strict=True):
        assert loaded >= min(original, 16 * (cells - 0.5))


def test_forward_pads_mixed_batch_with_zeros(pair):
    network, backbone = pair
    images = [255 * torch.rand(3, *size) for size in ((400, 320), (128, 1120), (400, 320))]
    for image, pooled, cells in zip(images, *backbone(images), strict=True):
        expected = network.forward_features(image[None] / 127.5 - 1)[0]
        padded = F.pad(expected, (0, 0, 0, 561 - len(expected)))
        torch.testing.assert_close(torch.cat([pooled, cells]), padded, atol=1e-4, rtol=0)
    assert backbone.compute_feature_map(images[1].byte()).values.shape == (8, 70, 64)


@pytest.mark.parametrize(
    ("name", "stride", "shape"),
    [
        ("test_vit", 16, (40, 38)),
        ("test_vit_relpos", 16, (12, 17)),  # which has a fixed input size
        ("test_vit_relpos", 16, (4, 30)),
    ],
)
def test_forward_blends_tiles_into_one_map(name, stride, shape):
    backbone = Backbone(BackboneSettings(name=name, cells=5000, layers=(1,))).requires_grad_(False)
    # With zero blocks, a cell depends only on its patch, so tiling must change nothing.
    stem = backbone.network.patch_embed.proj
    stem.weight.normal_()
    scale = max(1, round((336**2 / stride**2 / shape[0] / shape[1]) ** 0.5 + 0.5))
    shape = scale * shape[0], scale * shape[1]
    images = torch.randint(256, (2, 3, stride * shape[0], stride * shape[1])).float()
    expected = backbone.network.norm(stem((images - backbone.mean) / backbone.std).flatten(2).mT)
    torch.testing.assert_close(backbone(images)[-1], expected, atol=1e-3, rtol=0)
    assert backbone.get_grids(images.shape[2:])[-1].shape == shape


@given(st.integers(2, 120), st.integers(2, 120), st.none() | st.integers(4, 40))
def test_list_tiles_covers_map_with_unit_weight(rows, columns, fixed_side):
    tiles, max_cells = list_tiles((rows, columns), fixed_side, "cpu"), (fixed_side or 37) ** 2
    total = torch.zeros(rows, columns) if tiles else torch.ones(rows, columns)
    for tile in tiles:
        total[tile.rows, tile.columns] += tile.weights
    assert (tiles[0].weights if tiles else total).numel() <= max_cells
    torch.testing.assert_close(total, torch.ones_like(total))


def test_forward_with_tiles_compiles_and_passes_gradients():
    _, backbone = create_pair(cells=2000, layers=(0.2,))
    images = (255 * torch.rand(2, 1, 64, 5600)).requires_grad_()
    compiled = torch.compile(backbone, fullgraph=True, backend="eager")
    compiled(images[..., :3000].detach())  # after which torch tries a symbolic size
    levels = compiled(images)  # a trace batches the tiles, as a GPU does
    with torch.no_grad():
        torch.testing.assert_close(levels, backbone(images))
    levels[-1].backward(torch.randn_like(levels[-1]))
    assert images.grad.any(2).all()


def test_forward_with_tiles_in_reduced_precision_matches_float32():
    _, backbone = create_pair(cells=2000, layers=(0.2,))
    images = torch.randint(256, (1, 1, 64, 5600), dtype=torch.uint8)
    for actual, expected in zip(backbone(images), backbone(images.float()), strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(("layers", "blocks"), [((0.5, 1), (2, 5)), ((0.7, 0.3), (1, 3))])
def test_layers_are_concatenated_after_final_norm(layers, blocks):
    network, backbone = create_pair(size=160, layers=layers)
    outputs, image = [], 255 * torch.rand(1, 3, 160, 160)
    for index in blocks:
        network.blocks[index].register_forward_hook(lambda _, __, output: outputs.append(output))
    network(image / 127.5 - 1)
    expected = torch.cat([network.norm(output)[:, 1:] for output in outputs], 2)
    pooled, cells = backbone(image)
    torch.testing.assert_close(cells, expected, atol=1e-4, rtol=0)
    assert [level.features for level in backbone.levels] == [pooled.shape[2], 128]


@pytest.mark.parametrize(("layers", "side_cells"), [((0.75, 1), 3), ((0.6, 0.8), 6)])
def test_layers_select_deepest_convolutional_stage(layers, side_cells):
    backbone = Backbone(BackboneSettings(name="test_resnet", size=96, layers=layers))
    cells = backbone(torch.zeros(1, 3, 96, 96))[-1]
    assert cells.shape == (1, side_cells**2, backbone.map_features)
    assert backbone.levels[-1].grid.rows.step == 1 / side_cells


@pytest.mark.parametrize(
    ("name", "is_concatenated"),
    [
        ("test_vit", True),
        ("test_resnet", False),
        ("test_vit_relpos", True),
        ("test_coatnet", False),
    ],
)
def test_default_settings_suit_each_family(name, is_concatenated):
    backbone = Backbone(BackboneSettings(name=name))
    pooled, cells = backbone(torch.zeros(1, 3, 20, 60))
    assert cells.shape[1] == backbone.get_grids((20, 60))[-1].cell_count
    assert backbone.levels[-1].by_channel == is_concatenated == (cells.shape[2] > pooled.shape[2])


@pytest.mark.parametrize(
    ("size", "counts"),
    [
        ((30, 40), [576]),
        ((400, 500), [576]),
        ((640, 640), [576, 1600]),
        ((2000, 8000), [576, 2304, 9216, 36864, 62500]),
    ],
)
def test_list_scales_rises_to_native_resolution(default_backbone, size, counts):
    scales = default_backbone.list_scales(size)
    assert [settings.cells for settings in scales] == counts
    for settings in scales[1:]:
        finer = Backbone(settings)
        expected = 16 * (settings.cells / size[0] / size[1]) ** 0.5
        assert finer.compute_scale(size) == pytest.approx(expected, rel=0.04)
        assert finer.list_scales(size) == [settings]


def test_list_scales_keeps_explicit_size():
    backbone = Backbone(BackboneSettings(name="test_vit", size=64))
    assert backbone.list_scales((400, 6400)) == [backbone.settings]
    assert backbone.compute_scale((400, 6400)) == 0.04
