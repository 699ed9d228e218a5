"""One of anomalib's models on one good-only task. benchmarks/anomaly.py runs this.

It needs `pip install anomalib`, best in an environment of its own, and does not import salnet.
It drives anomalib's own network and preprocessing without Lightning or post-processing, which
would only add to its time. Times start from the files, once the backbone is loaded.

    python benchmarks/anomaly_peers.py TASK.json RESULT.pt
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import torch
import torch.nn.functional as F
from anomalib.data.utils import read_image
from anomalib.models import AnomalyDINO, Patchcore
from kornia.geometry.transform import rotate

BATCH_SIZE = 4


def iterate_batches(paths, transform, angles=(0,)):
    """Yield the images at `paths` in batches, once for each of `angles` in degrees."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for subset in batched(paths, BATCH_SIZE):
            images = pool.map(lambda path: transform(read_image(path, as_tensor=True)), subset)
            batch = torch.stack(list(images))
            for angle in angles:
                degrees = torch.tensor(float(angle))
                yield rotate(batch, degrees, padding_mode="reflection") if angle else batch


def run_task(
    model, size, ratio, train, test, map_side, masking=False, rotation=False, encoder=None
):
    """Return the `test` images' scores and maps, and the seconds of fitting and predicting."""
    if model == "PatchCore":
        module = Patchcore(visualizer=False)
    else:
        options = {"coreset_subsampling": ratio < 1, "sampling_ratio": ratio}
        module = AnomalyDINO(encoder_name=encoder, masking=masking, visualizer=False, **options)
    network, transform = module.model, module.configure_pre_processor((size, size)).transform
    start_time = time.perf_counter()
    network.train()
    for batch in iterate_batches(train, transform, range(0, 360, 45) if rotation else [0]):
        network(batch)
    if model == "PatchCore":
        network.subsample_embedding(ratio)
    else:
        network.fit()
    fit_time = time.perf_counter()
    network.eval()
    scores, maps = [], []
    for output in map(network, iterate_batches(test, transform)):
        scores.append(output.pred_score.flatten())
        maps.append(F.interpolate(output.anomaly_map, map_side, mode="bilinear")[:, 0])
    seconds = [fit_time - start_time, time.perf_counter() - fit_time]
    return torch.cat(scores), torch.cat(maps), seconds


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.save(run_task(**json.loads(Path(sys.argv[1]).read_text())), sys.argv[2])
