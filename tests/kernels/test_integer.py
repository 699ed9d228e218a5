"""The int16 kernels against torch in floating point."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import SwiGLU
from timm.models.vision_transformer import Block
from torch import nn

from salnet.kernels.dispatch import load_kernels
from salnet.kernels.linear import compute_linear_argmin, multiply_quantized


@pytest.fixture
def kernels():
    with torch.no_grad():
        yield load_kernels("transformer") or pytest.skip("needs AVX2")


@pytest.mark.parametrize("seed", range(12))
def test_multiply_quantized_any_shape_and_scale(seed):
    torch.manual_seed(seed)
    count, depth, width = (int(torch.randint(1, limit, ())) for limit in (700, 200, 100))
    rows = torch.randn(2, count, depth) * (8 * torch.randn(2, count, 1)).exp()
    rows[0, 0] = 0
    matrix = torch.randn(depth, width) ** 3
    error = multiply_quantized(rows, matrix) - rows.double() @ matrix.double()
    norms = (rows.norm(dim=2, keepdim=True) + 1e-9) * matrix.norm(dim=0)
    assert (error / norms).abs().max() < 1e-4


@pytest.mark.parametrize("width", [32, 6144])
def test_multiply_quantized_parallel_flat_and_peaked_rows_do_not_overflow(width):
    rows = torch.randn(48, width)
    rows[0], rows[1], rows[2:12], rows[12] = 1, rows[1].sign(), 0, 1e12 * rows[12]
    for count in range(1, 10):
        rows[2 + count, :count] = 1
    rows = torch.cat([rows, -rows])
    error = multiply_quantized(rows, rows.T) - rows.double() @ rows.double().T
    norms = rows.double().norm(dim=1)
    assert (error.abs() <= 2e-3 * norms.outer(norms)).all()


def test_multiply_quantized_passes_gradients():
    rows, matrix = torch.randn(5, 7, requires_grad=True), torch.randn(7, 3)
    multiply_quantized(rows, matrix).sum().backward()
    torch.testing.assert_close(rows.grad, matrix.sum(1).expand(5, 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
@pytest.mark.parametrize(("count", "size", "depth"), [(1, 1, 1), (700, 33, 5), (289, 300, 130)])
def test_compute_linear_argmin_matches_brute_force(count, size, depth, dtype):
    rows, weight, bias = torch.randn(count, depth), torch.randn(size, depth), torch.randn(size)
    indices = compute_linear_argmin(rows.to(dtype), weight.to(dtype), bias.to(dtype))
    outputs = F.linear(rows.double(), weight.double(), bias.double())
    assert (outputs[range(count), indices] - outputs.amin(1)).max() < 0.005


def create_block(num_heads=2, **options):
    """Return a block with outlying channels and sharp attention, like a trained one."""
    block = Block(128, num_heads, **{"init_values": 1, "qkv_bias": True} | options).eval()
    for name, weight in block.named_parameters():
        weight.normal_(std=1.2 / weight.shape[-1] ** 0.5 if weight.dim() == 2 else 0.5)
        if "norm" in name or "gamma" in name or "fc1.bias" in name:
            weight[5::64] *= 8
    return block


@pytest.mark.parametrize(
    ("token_count", "options"),
    [
        (4, {}),
        (32, {"num_heads": 4}),
        (263, {}),
        (48, {"init_values": None, "qkv_bias": False, "proj_bias": False}),
    ],
)
def test_integer_block_matches_timm(kernels, token_count, options):
    block, tokens = create_block(**options), torch.randn(2, token_count, 128)
    tokens[:, 1, 3] = 100
    assert kernels.IntegerBlock.supports(block)
    actual, expected = kernels.IntegerBlock(block)(tokens), block(tokens)
    assert ((actual - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.003


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": True},
        {"mlp_layer": SwiGLU},
        {"act_layer": lambda: nn.GELU("tanh")},
        {"norm_layer": nn.RMSNorm},
        {"scale_mlp_norm": True},
        {"num_heads": 8},
    ],
)
def test_integer_block_rejects_other_layers(kernels, options):
    assert not kernels.IntegerBlock.supports(create_block(**options))


def test_integer_block_is_independent_of_threads_and_batch(kernels, monkeypatch):
    block, tokens = kernels.IntegerBlock(create_block()), torch.randn(2, 143, 128)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = block(tokens[1:])
    for count in (2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        assert torch.equal(block(tokens)[1:], expected)


def test_integer_patch_conv_matches_torch(kernels):
    convolution, images = nn.Conv2d(3, 20, 7, 7), torch.randn(2, 3, 23, 35)
    actual = kernels.IntegerPatchConv(convolution)(images)
    torch.testing.assert_close(actual, convolution(images), atol=1e-3, rtol=0)
    assert not kernels.IntegerPatchConv.supports(nn.Conv2d(3, 20, 7, 4))
