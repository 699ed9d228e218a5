"""The backbone against timm: weights, precision, gradients, edits and tracing."""

import copy
import pickle

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.models import VisionTransformer
from torch import nn

from salnet.features.backbone import Backbone, BackboneSettings
from salnet.features.backbone.precision import get_inference_network
from salnet.features.encoding import select_kernels
from salnet.features.registry import build_extractor
from salnet.kernels.dispatch import HAS_AVX2, QuantizedCache
from salnet.utils.errors import SalnetError

PIXELS = torch.randint(256, (2, 3, 64, 64), generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture
def fast_bfloat16(monkeypatch):
    monkeypatch.setattr("salnet.features.backbone.precision.has_fast_bfloat16", lambda _: True)


def create_pair(name="test_vit", **settings):
    """Return a timm network, and a backbone with the same weights."""
    backbone = Backbone(BackboneSettings(name=name, **{"size": 64, "layers": (1,)} | settings))
    network = timm.create_model(name, num_classes=0, **({"img_size": 64} if "vit" in name else {}))
    backbone.network.load_state_dict(network.state_dict())
    return network.eval(), backbone


@pytest.mark.parametrize(
    ("name", "size", "to_cells"),
    [
        ("test_resnet", 96, lambda output: output.flatten(2).mT),
        ("test_vit", 160, lambda output: output[:, 1:]),
        ("test_mambaout", 96, lambda output: output.flatten(1, 2)),
    ],
)
def test_fit_loads_timm_weights(name, size, to_cells, tmp_path):
    network = timm.create_model(name).eval()
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    state = torch.get_rng_state()
    settings = BackboneSettings(name=name, size=size, layers=(1,), weights=str(tmp_path))
    backbone = build_extractor(settings)
    backbone.fit([], 0)
    assert torch.equal(torch.get_rng_state(), state)
    pixels = torch.randint(256, (3, size, size), dtype=torch.uint8)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = to_cells(network.forward_features(((pixels / 255 - mean) / std)[None]))
    assert (backbone([pixels])[-1] - expected).norm() < 0.03 * expected.norm()

    (tmp_path / "model.safetensors").unlink()
    assert backbone.get_config()["weights"] is None
    restored = build_extractor(backbone.get_config())
    restored.load_state_dict(backbone.state_dict())
    assert torch.equal(restored([pixels])[-1], backbone([pixels])[-1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "resnet0"}, "features.name=resnet0"),
        ({"name": "test_coatnet", "size": 100}, "no feature map with features.size=100"),
        ({"name": "test_vit", "size": 100}, "multiple of 16"),
        ({"name": "test_vit", "size": 96, "weights": "/nowhere"}, "features.weights"),
        ({"name": "test_resnet", "layers": [0.75, 1]}, r"features.layers.*depths \[0.75\]"),
    ],
)
def test_fit_names_invalid_settings(settings, message):
    with pytest.raises(SalnetError, match=message):
        build_extractor({"kind": "backbone", **settings}).fit([], 0)


def test_backbone_without_intermediates_refuses_requested_layers(monkeypatch):
    monkeypatch.delattr(VisionTransformer, "forward_intermediates")
    level = Backbone(BackboneSettings(name="test_vit")).levels[-1]
    assert (level.features, level.by_channel) == (64, False)
    with pytest.raises(SalnetError, match=r"features\.layers"):
        Backbone(BackboneSettings(name="test_vit", layers=(0.5,))).fit([], 0)


def test_backbone_propagates_unexpected_errors(monkeypatch):
    monkeypatch.setattr(VisionTransformer, "forward_intermediates", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Backbone(BackboneSettings(name="test_vit"))


def test_forward_crops_no_edge():
    _, backbone = create_pair()
    plain = torch.zeros(3, 60, 180, dtype=torch.uint8)
    marked = plain.clone()
    marked[:, -3:, -6:] = 255
    before, after = backbone([plain, marked])[-1]
    assert (after - before).norm(dim=1).argmax() == 15


@pytest.mark.skipif(not HAS_AVX2, reason="needs AVX2")
@pytest.mark.parametrize("name", ["test_vit", "test_vit2"])  # the second has no final norm
def test_forward_in_int16_matches_float32_at_every_layer(name):
    _, backbone = create_pair(name, layers=(0.5, 1))
    assert backbone.get_precision_key() == "cpu int16"
    for actual, expected in zip(backbone(PIXELS), backbone(PIXELS.float()), strict=True):
        assert 0 < ((actual - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.003


@pytest.mark.skipif(not HAS_AVX2, reason="needs AVX2")
@pytest.mark.parametrize(("image_count", "precision"), [(1, "float"), (1000, "int16")])
def test_select_kernels_by_image_count(image_count, precision, fast_bfloat16):
    _, backbone = create_pair()
    with select_kernels(backbone, image_count):
        assert backbone.get_precision_key() == f"cpu {precision}"
    assert backbone.get_precision_key() == "cpu int16"


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("int16", 0.003), ("float16", 0.003), ("bfloat16", 0.05)]
)
@pytest.mark.parametrize(
    "options", [{"no_embed_class": True}, {"pre_norm": True}, {"pos_embed": "none"}]
)
@torch.no_grad()
def test_get_inference_network_matches_timm(precision, tolerance, options):
    sizes = {"img_size": 28, "patch_size": 7, "embed_dim": 64, "depth": 2, "num_heads": 2}
    network = VisionTransformer(**sizes, reg_tokens=2, dynamic_img_size=True, **options).eval()
    for parameter in network.parameters(recurse=False):
        parameter.normal_()
    converted = get_inference_network(network, precision, QuantizedCache())
    for size in ((21, 35), (35, 21), (21, 35)):
        images = torch.randn(2, 3, *size)
        inputs = images.bfloat16() if precision == "bfloat16" else images
        actual, expected = converted.forward_features(inputs), network.forward_features(images)
        assert ((actual - expected).norm(dim=2) / expected.norm(dim=2)).max() < tolerance


def test_get_inference_network_on_accelerator_copies_every_weight(monkeypatch):
    network, cache, sources = create_pair("test_resnet")[0].to("meta"), QuantizedCache(), []
    converted = get_inference_network(network, "bfloat16", cache)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, x: sources.append((target, x)))
    assert get_inference_network(network, "bfloat16", cache) is converted
    assert all(target.shape == source.shape for target, source in sources)
    assert len(sources) == len(network.state_dict())


def step_optimizer(norm):
    norm.bias.grad = torch.full_like(norm.bias, -3)
    torch.optim.SGD([norm.bias], lr=1, fused=True).step()


@pytest.mark.parametrize(("name", "path"), [("test_resnet", "bn1"), ("test_vit", "blocks.1.norm2")])
@pytest.mark.parametrize("shared_memory", [False, True])
def test_forward_reflects_every_edit(name, path, shared_memory, fast_bfloat16):
    _, backbone = create_pair(name)
    if shared_memory:
        backbone.share_memory()
    norm = backbone.network.get_submodule(path)
    edits = [
        lambda: step_optimizer(norm),
        lambda: norm.bias.detach().add_(3),
        lambda: norm.bias.data[5:6].fill_(30),
        lambda: norm.bias.detach().numpy().fill(3),
        lambda: setattr(norm.bias, "data", norm.bias.data + 3),
        lambda: setattr(norm, "bias", nn.Parameter(norm.bias + 3)),
        lambda: norm.load_state_dict({"bias": norm.bias + 3}, strict=False),
        lambda: next(norm.buffers(), norm.weight).data.sub_(3),
        lambda: backbone.half().float().network.get_submodule(path).bias.data.mul_(2),
    ]
    before = backbone(PIXELS)[-1]
    for edit in edits:
        edit()
        after = backbone(PIXELS)[-1]
        assert not torch.equal(after, before)
        assert torch.equal(after, copy.deepcopy(backbone)(PIXELS)[-1])
        before = after


def test_pickle_omits_quantized_copy(fast_bfloat16):
    _, backbone = create_pair()
    size = len(pickle.dumps(backbone))
    backbone(PIXELS)
    assert len(pickle.dumps(backbone)) < 1.05 * size


def test_forward_gradients_match_timm():
    network, backbone = create_pair()
    images, reference_images = (PIXELS.float().requires_grad_() for _ in range(2))
    direction = torch.randn(2, 16, 64)
    backbone(images)[-1].backward(direction)
    network.forward_features(reference_images / 127.5 - 1)[:, 1:].backward(direction)
    torch.testing.assert_close(images.grad, reference_images.grad, atol=1e-5, rtol=1e-3)
    for actual, expected in zip(backbone.parameters(), network.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=1e-3, rtol=1e-3)


def test_train_keeps_batch_norm_in_eval_mode():
    _, backbone = create_pair("test_resnet")
    before, state = backbone(PIXELS.float())[-1], copy.deepcopy(backbone.state_dict())
    nn.Sequential(backbone).train()
    assert torch.equal(backbone(PIXELS.float())[-1], before)
    torch.testing.assert_close(backbone.state_dict(), state, atol=0, rtol=0)


def test_forward_exports_with_any_batch_size():
    _, backbone = create_pair(layers=(0.2,))
    backbone(PIXELS)
    images, shapes = PIXELS[..., :50, :].float(), [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(backbone, (images,), dynamic_shapes=shapes).module()
    images = torch.cat([255 - images, images[:1]])
    torch.testing.assert_close(exported(images), backbone(images))


@torch.no_grad()
def test_default_network_matches_timm():
    backbone = Backbone(BackboneSettings(cells=6))
    network = timm.create_model(backbone.settings.name, num_classes=0, dynamic_img_size=True).eval()
    for name, parameter in network.named_parameters():
        if parameter.dim() != 2:  # timm's initial layer scales would hide the blocks
            parameter.normal_(std=0.05 if "proj.weight" in name else 0.5)
    backbone.network.load_state_dict(network.state_dict())
    pixels, config = PIXELS[..., :28, :42], network.pretrained_cfg
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    tokens, maps = network.forward_intermediates(
        (pixels / 255 - mean) / std, [5, 11], norm=True, output_fmt="NLC"
    )
    for images, tolerance in ((pixels.float(), 1e-4), (pixels, 0.02)):
        pooled, cells = backbone(images)
        torch.testing.assert_close(pooled, tokens[:, :1], atol=tolerance, rtol=0)
        torch.testing.assert_close(cells, torch.cat(maps, 2), atol=tolerance, rtol=0)
    assert backbone.network.pretrained_cfg["hf_hub_id"] == config["hf_hub_id"]
