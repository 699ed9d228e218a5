"""A network's reduced-precision copy for inference, which always follows the original's weights."""

import copy
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from salnet.features.backbone.dinov2 import resample_embeddings
from salnet.features.backbone.network import Network, is_plain_transformer
from salnet.kernels.dispatch import QuantizedCache, are_integer_kernels_skipped, load_kernels
from salnet.utils.devices import has_fast_bfloat16


@torch.no_grad()
def select_precision(network: Network) -> str:
    """Return "int16", "float16", "bfloat16" or "float": the fastest for `network` on its device.

    The first two keep a transformer's residual stream in float32, for a tenth of bfloat16's error.
    """
    weight = next(network.parameters())
    if is_plain_transformer(network):
        if weight.is_cpu and are_integer_kernels_skipped():
            return "float"
        kernels = load_kernels("transformer", weight)
        if kernels and kernels.IntegerBlock.supports(network.blocks[0]):
            return "int16"
        if weight.is_cuda and type(network.blocks[0]).__name__ == "Block":
            return "float16"
    return "bfloat16" if has_fast_bfloat16(weight.device) else "float"


@torch.no_grad()
def get_inference_network(
    network: Network, precision: str, cache: QuantizedCache[nn.Module]
) -> nn.Module:
    """Return the copy of `network` in `precision`, rebuilding the one in `cache` if it is stale."""
    if precision == "float":
        original: nn.Module = network.eval()
        return original
    tensors = _list_tensors(network)
    converted = cache.get(tensors, partial(_convert_network, network, precision))
    if not tensors[0].is_cpu:  # copying is asynchronous, whereas comparing would synchronize
        with torch.inference_mode():
            for target, source in zip(_list_tensors(converted), tensors, strict=True):
                target.copy_(source)
    return converted


def _list_tensors(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def _convert_network(network: Network, precision: str) -> Network:
    weight = next(network.parameters())
    replacements: dict[int, object] = {}  # deepcopy's memo, which spares copies in float32
    if precision == "bfloat16":
        for parameter in network.parameters():
            rounded = parameter.detach().to(torch.bfloat16, copy=True)
            replacements[id(parameter)] = nn.Parameter(rounded, requires_grad=False)
    elif precision == "int16" and (kernels := load_kernels("transformer")):
        for block in filter(kernels.IntegerBlock.supports, network.blocks):
            replacements[id(block)] = kernels.IntegerBlock(block)
        stem = getattr(network.patch_embed, "proj", None)
        if kernels.IntegerPatchConv.supports(stem):
            replacements[id(stem)] = kernels.IntegerPatchConv(stem)
    converted = copy.deepcopy(network, replacements).eval()
    if precision == "bfloat16":
        converted.to(torch.bfloat16)
    for module in converted.modules():
        if precision == "float16" and type(module).__name__ == "Block":
            for branch in (module.attn, module.mlp):
                branch.half().register_forward_pre_hook(lambda _, inputs: inputs[0].half())
        elif precision == "bfloat16" and weight.is_cpu and hasattr(module, "fused_attn"):
            vars(module)["fused_attn"] = False  # two plain products are faster on a CPU
    if weight.is_cpu and is_plain_transformer(network) and network.dynamic_img_size:
        _cache_position_embeddings(converted)
    return converted


def _cache_position_embeddings(network: Network) -> None:
    """Add the embeddings in a hook, so that they are resampled once for each shape."""
    if network.pos_embed is None:
        return
    embedding, network.pos_embed = network.pos_embed.detach(), None
    for token in (network.cls_token, network.reg_token):
        if token is not None and not network.no_embed_class:
            token += embedding[:, : token.shape[1]]
            embedding = embedding[:, token.shape[1] :]
    resample = lru_cache(32)(partial(resample_embeddings, embedding, network.patch_embed.grid_size))
    network.patch_embed.register_forward_hook(
        lambda _, __, patches: patches + resample(patches.shape[1:3])
    )
