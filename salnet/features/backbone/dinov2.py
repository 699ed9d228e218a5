"""The default network, with timm's names and outputs. timm itself is slow to import."""

from collections import OrderedDict
from typing import ClassVar, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.cells import Size

NAME = "vit_small_patch14_reg4_dinov2.lvd142m"
PATCH_SIZE = 14
_WIDTH, _DEPTH, _GRID_SIDE, _REGISTERS, _EPSILON = 384, 12, 37, 4, 1e-6


class PatchEmbed(nn.Module):
    """Maps images [B, 3, H, W] to patches [B, h, w, F]."""

    grid_size = (_GRID_SIDE, _GRID_SIDE)  # of the position embeddings

    def __init__(self) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, _WIDTH, PATCH_SIZE, PATCH_SIZE)

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.proj.forward(images).permute(0, 2, 3, 1)


class Attention(nn.Module):
    """Multi-head self-attention over tokens [B, T, F]."""

    num_heads, head_dim, attn_dim, scale = 6, 64, _WIDTH, 64**-0.5

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        heads = self.qkv(tokens).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads.unbind())
        projected: Tensor = self.proj(attended.transpose(1, 2).flatten(2))
        return projected


class Mlp(nn.Sequential):
    """A perceptron with one hidden layer."""

    def __init__(self) -> None:
        expand, contract = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
        super().__init__(OrderedDict(fc1=expand, act=nn.GELU(), fc2=contract))


class Block(nn.Module):
    """A pre-norm transformer block, with layer scale."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(_WIDTH, _EPSILON), Attention()
        self.ls1 = nn.ParameterDict({"gamma": torch.ones(_WIDTH)})
        self.norm2, self.mlp = nn.LayerNorm(_WIDTH, _EPSILON), Mlp()
        self.ls2 = nn.ParameterDict({"gamma": torch.ones(_WIDTH)})

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens)) * self.ls1["gamma"]
        return torch.add(tokens, self.mlp(self.norm2(tokens)) * self.ls2["gamma"])


class VisionTransformer(nn.Module):
    """`timm.create_model(NAME, num_classes=0, dynamic_img_size=True)`, as far as salnet uses it."""

    dynamic_img_size, no_embed_class, num_prefix_tokens = True, True, 1 + _REGISTERS
    feature_info = ({"reduction": PATCH_SIZE},) * _DEPTH
    pretrained_cfg: ClassVar = {
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        "hf_hub_id": f"timm/{NAME}",
    }

    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.reg_token = nn.Parameter(torch.zeros(1, _REGISTERS, _WIDTH))
        self.pos_embed: Tensor | None = nn.Parameter(torch.zeros(1, _GRID_SIDE**2, _WIDTH))
        self.patch_embed = PatchEmbed()
        self.blocks = nn.Sequential(*(Block() for _ in range(_DEPTH)))
        self.norm = nn.LayerNorm(_WIDTH, _EPSILON)

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last layer's tokens [B, 5 + G, F] for normalized `images` [B, 3, H, W]."""
        return self.forward_intermediates(images, [])[0]

    def forward_intermediates(
        self, images: Tensor, indices: list[int], intermediates_only: bool = False, **_: object
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return `forward_features`, and the normalized maps [B, G, F] of the blocks `indices`."""
        patches, grid_size = self.patch_embed(images), self.patch_embed.grid_size
        if self.pos_embed is not None:
            patches = patches + resample_embeddings(self.pos_embed, grid_size, patches.shape[1:3])
        prefix = torch.cat([self.cls_token, self.reg_token], 1).expand(images.shape[0], -1, -1)
        tokens, maps = torch.cat([prefix, patches.flatten(1, 2)], 1), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in indices:
                maps.append(self.norm(tokens)[:, self.num_prefix_tokens :])
            if intermediates_only and len(maps) == len(indices):
                return maps
        return self.norm(tokens), maps


def resample_embeddings(embeddings: Tensor, grid_size: Size, shape: Size) -> Tensor:
    """Resample position `embeddings` [1, G, F] from `grid_size` to [1, *`shape`, F]."""
    planes = torch.unflatten(embeddings.float(), 1, grid_size).permute(0, 3, 1, 2)
    resampled = F.interpolate(planes, shape, mode="bicubic", antialias=True)
    return resampled.permute(0, 2, 3, 1).to(embeddings.dtype)
