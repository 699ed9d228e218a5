"""The default backbone from images to scores, beside timm's bare float32 network.

It also says how far the cells and scores are from float32's. With --processor-time it counts
processor seconds, which suits one thread of a busy machine.
"""

from common import print_row

import sys
import time

import timm
import torch
from PIL import Image

import salnet
from salnet.data.datasets.registry import load_dataset
from salnet.data.settings import DatasetSettings
from salnet.features.encoding import encode_differentiably
from salnet.utils.devices import parallel_map

CLOCK = time.process_time if "--processor-time" in sys.argv else time.perf_counter
SIDE, CLASSES, ROUNDS, THREADS = 336, 4, 3, torch.get_num_threads()

samples = load_dataset(DatasetSettings("caltech101")).train
by_class = [[item.path for item in samples if item.labels == (n,)] for n in range(1, CLASSES + 1)]
paths = [path for item in by_class for path in item[:4]]
settings = salnet.BackboneSettings(cells=(SIDE // 14) ** 2)
model = salnet.fit(paths, [path.parent.name for path in paths], settings, device="cpu")
test_paths = [path for item in by_class for path in item[-2 * THREADS :]]
images = [Image.open(path).convert("RGB").resize((400, 400)) for path in test_paths]
network = timm.create_model(settings.name, pretrained=True, img_size=SIDE).eval()
plain = torch.inference_mode()(network.forward_features)
pixels = torch.randn(max(4, 2 * THREADS), 3, SIDE, SIDE)

JOBS = {
    "many": (lambda: model(images), len(images)),
    "one": (lambda: model(images[:1]), 1),
    "timm, a batch": (lambda: plain(pixels), len(pixels)),
    "timm, an image a thread": (lambda: list(parallel_map(plain, pixels.split(1))), len(pixels)),
    "timm, one": (lambda: plain(pixels[:1]), 1),
}
best = dict.fromkeys(JOBS, float("inf"))
for _ in range(ROUNDS):
    for name, (job, count) in JOBS.items():
        started = CLOCK()
        job()
        best[name] = min(best[name], 1000 * (CLOCK() - started) / count)

print_row("backbone", "salnet, ms an image", "timm in float32, ms", "times as fast")
peer_time = min(best[name] for name in JOBS if name.startswith("timm"))
print_row("images to scores", best["many"], peer_time, peer_time / best["many"])
print_row("one image at a time", best["one"], best["timm, one"], best["timm, one"] / best["one"])

subset = images[:: 2 * THREADS]
with torch.no_grad():
    fast = model.forward_features(subset)
    exact = encode_differentiably(model.extractor, subset)
    scores, expected = model.forward_head(fast), model.forward_head(exact)
cosines = torch.cosine_similarity(fast["map"].features.double(), exact["map"].features.double(), 2)
print(
    f"\nIn {model.extractor.get_precision_key()}, against float32 on {len(subset)} images: "
    f"cells' cosine {cosines.mean():.6f} on average and {cosines.min():.6f} at least, "
    f"scores within {(scores - expected).abs().max():.4f}, "
    f"{(scores.argmax(1) != expected.argmax(1)).sum()} predictions changed."
)
