"""Each family's cell positions against the pixels that their gradients reach."""

import pytest
import torch

from salnet.features.backbone import Backbone, BackboneSettings

NOISE = torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))


def create_symmetric_backbone(name, size, **settings):
    """Use spatially constant kernels, so that a receptive field is symmetric about its center."""
    backbone = Backbone(BackboneSettings(name=name, size=size, **settings)).requires_grad_(False)
    for weight in backbone.parameters():
        if weight.dim() in (2, 4) and len(weight) > 1:
            values = NOISE[: weight.numel()].view_as(weight) / weight[0].numel() ** 0.5
            weight.copy_(values.mean((2, 3), keepdim=True) if weight.dim() == 4 else values / 50)
    return backbone


@pytest.mark.parametrize(
    ("name", "size", "side_cells"),
    [
        ("test_vit", 80, 5),
        ("deit_tiny_distilled_patch16_224", 64, 4),
        ("resnet18", 176, 6),
        ("test_efficientnet", 160, 5),
        ("tf_mobilenetv3_small_minimal_100", 192, 6),
        ("convnext_atto", 176, 5),
        ("swin_tiny_patch4_window7_224", 144, 5),
        ("pit_ti_distilled_224", 160, 5),
        ("coat_lite_tiny", 128, 4),
        ("volo_d1_224", 80, 5),
        ("crossvit_tiny_240", 120, 7),
        ("pvt_v2_b0", 160, 5),
        ("test_mambaout", 160, 5),
    ],
)
def test_grid_is_centered_on_receptive_fields(name, size, side_cells):
    backbone = create_symmetric_backbone(name, size)
    grid = backbone.levels[-1].grid
    pixels = (255 * torch.rand(2, 3, size, size)).requires_grad_()
    cells = backbone(pixels)[-1]
    assert grid.shape == (side_cells, side_cells) and cells.shape[1] == grid.cell_count
    index = (side_cells - 1) // 2 * side_cells + (side_cells + 1) // 2
    cells[:, index].backward(torch.randn_like(cells[:, index]))
    energy = pixels.grad.square().sum((0, 1))
    profiles = torch.stack([energy.sum(0), energy.sum(1)]) / energy.sum()
    measured = profiles @ (torch.arange(size) + 0.5) / size
    left, top, right, bottom = grid.compute_boxes()[index]
    error = measured - torch.stack([left + right, top + bottom]) / 2
    assert error.abs().max() < 0.2 * grid.rows.step


@pytest.mark.parametrize("crop", [False, True])
def test_crop_leaves_a_margin_unseen(crop):
    backbone = create_symmetric_backbone("test_convnext", 95, crop=crop)
    pixels = (255 * torch.rand(1, 3, 95, 95)).requires_grad_()
    backbone(pixels)[-1].square().sum().backward()
    assert pixels.grad[..., -1, -1].any() != crop
    assert backbone.levels[-1].grid.compute_boxes().max() == pytest.approx(64 / 95 if crop else 1)


def test_empty_layers_read_pit_class_token():
    backbone = create_symmetric_backbone("pit_ti_224", 64, layers=(), crop=True)
    pooled, cells = backbone(torch.rand(1, 3, 64, 64))
    assert torch.equal(pooled, cells)
