"""The GPU code paths, on the meta device, where reading a value fails."""

from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode

from salnet.data.images.roi import WHOLE_IMAGE
from salnet.features.base import FeatureExtractor
from salnet.features.cells import collate_cells
from salnet.features.encoding import encode
from salnet.features.registry import build_extractor
from salnet.utils.errors import ImageError

IMAGES = [torch.zeros(3, 60 + index, 70, dtype=torch.uint8) for index in range(3)]
CONFIGS = {
    "sift": {"kind": "sift", "words": 16},
    "map": {"kind": "sift", "cells": 12},
    "ica": {"kind": "ica"},
    "backbone": {"kind": "backbone", "name": "test_vit", "size": 32},
}


class BlockingCopyCounter(TorchFunctionMode):
    """Counts the host-to-device copies that would synchronize with queued work."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs := kwargs or {})), function.__name__
        is_blocking = name == "to" and args[0].is_cpu and not kwargs.get("non_blocking")
        self.count += (is_blocking or name in ("tensor", "new_tensor")) and result.is_meta
        return result


def test_counter_detects_blocking_copies():
    with BlockingCopyCounter() as counter:
        IMAGES[0].to("meta").new_tensor([1])
        IMAGES[0].to("meta", non_blocking=True)
    assert counter.count == 2


@pytest.mark.parametrize("with_fixations", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_forward_makes_no_blocking_copy(name, with_fixations):
    config = {"kind": "fixations", "source": CONFIGS[name]} if with_fixations else CONFIGS[name]
    extractor = build_extractor(config)
    extractor.to("meta")(IMAGES)  # fills the caches
    with BlockingCopyCounter() as counter:
        cells = extractor(IMAGES)
    assert counter.count == 0
    assert all(level.is_meta and len(level) == 3 for level in cells)


class LaunchCounter(TorchFunctionMode):
    """Counts the calls that allocate their result on the device."""

    def __init__(self):
        super().__init__()
        self.results = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            storage = result.untyped_storage()
            self.results[id(storage)] = storage
        return result


@pytest.mark.parametrize("name", ["sift", "ica", "backbone"])
def test_encode_launches_nothing_for_each_image(name, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses meta
    extractor, counts = build_extractor(CONFIGS[name]).to("meta"), []
    for image_count in (2, 2, 6):  # the first fills the caches
        with LaunchCounter() as counter:
            collate_cells(list(encode(extractor, IMAGES[:1] * image_count)), extractor.device)
        counts.append(len(counter.results))
    assert counts[1] == counts[2] > 0


@pytest.mark.parametrize("count", [0, 1, 64, 150])
def test_encode_keeps_images_and_errors_in_order(count, tmp_path):
    class FirstPixelExtractor:
        device, max_side, pixel_scale, roi = torch.device("xpu"), 8, None, WHOLE_IMAGE
        load_image = FeatureExtractor.load_image

        def attach_geometry(self, features, sizes, thumbnails):
            return features[0]

        def create_encoder(self):
            return lambda images: [torch.stack([pixels[:, :1, 0] for pixels in images])]

    images = [torch.full((1, 2, 2), index, dtype=torch.uint8) for index in range(count)]
    images[::7] = [tmp_path / "absent.png"] * len(images[::7])
    results = encode(FirstPixelExtractor(), images, to_host=True)
    values = [None if isinstance(result, ImageError) else result.item() for result in results]
    assert values == [index if index % 7 else None for index in range(count)]
