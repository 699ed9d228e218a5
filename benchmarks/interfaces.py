"""Features and models through `salnet train`, `salnet predict`, Python, scikit-learn and ONNX.

Models train on 48 Caltech-101 images. They then predict VOC 2007 photographs: as they are, as
64-pixel squares, and enlarged to 12 megapixels. Each timing takes as many images as fit in
`--seconds`, up to 2,000.
"""

from common import measure_seconds, print_row, run_python

import argparse
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

import salnet
from salnet.data.datasets.registry import load_dataset
from salnet.data.settings import DatasetSettings
from salnet.sklearn import ImageClassifier
from salnet.utils.files import get_data_directory

MODELS = {  # features and model
    **{kind: (kind, "saliency") for kind in ("sift", "backbone", "fusion")},
    "anomaly": ("backbone", "anomaly"),
    "nbnn": ("ica", "nbnn"),
    # These run only when they are named. Fusion holds the first three.
    **{kind: (kind, "saliency") for kind in ("fisher", "layout", "colour", "ica")},
    "svm": ("sift", "svm"),
    **{f"nbnn-{kind}": (kind, "nbnn") for kind in ("sift", "backbone")},
}
MAX_IMAGES = 2000


def write_inputs(directory, images_per_class):
    samples = load_dataset(DatasetSettings("caltech101")).train
    for label in (5, 30, 55, 80):
        class_paths = [sample.path for sample in samples if sample.labels[0] == label]
        for part, paths in (("train", class_paths[:images_per_class]), ("test", class_paths[-1:])):
            (target := directory / "data" / part / str(label)).mkdir(parents=True)
            for path in paths:
                shutil.copy(path, target)
    photos = sorted((get_data_directory() / "voc2007").rglob("*.jpg"))[:MAX_IMAGES]
    inputs = {"mixed": photos}
    for name, size, count in (("small", (64, 64), 100), ("large", (4000, 3000), 4)):
        paths = [directory / f"{name}-{index}.jpg" for index in range(count)]
        for photo, path in zip(photos, paths, strict=False):
            Image.open(photo).resize(size).save(path, quality=90)
        inputs[name] = paths * (MAX_IMAGES // count)
    return inputs


def build_onnx_scorer(model, file):
    """A function of paths, or None if the model cannot be exported."""
    with suppress(salnet.SalnetError):
        size, options = salnet.export(model, file), onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options)

        def score(path):
            image = Image.open(path).convert("RGB").resize(size[::-1], reducing_gap=2)
            return session.run(None, {"images": np.array(image).transpose(2, 0, 1)[None]})

        return lambda paths: [*map(score, paths)]


def time_model(name, directory, inputs, max_seconds):
    """Its row of the commands' table. Those of the other table are printed."""
    (features, method), output = MODELS[name], directory / f"run-{name}"
    background = "5" if method == "anomaly" else None
    settings = [f"features={features}", f"model={method}", f"output={output}"]
    settings += [f"dataset.background='{background}'"] * bool(background)
    command = ["-m", "salnet", "train", "dataset=folder", f"dataset.root={directory / 'data'}"]
    train, _ = run_python(*command, *settings, SALNET_CACHE=str(directory / f"cache-{name}"))

    paths = sorted(directory.glob("data/train/*/*"))
    estimator = ImageClassifier(features, method, 0, "cpu", directory / f"own-{name}", background)
    fit = measure_seconds(lambda: estimator.fit(paths, [path.parent.name for path in paths]))
    model, mixed = estimator.model_, inputs["mixed"]

    def limit_paths(function, paths):
        return paths[: max(4, int(max_seconds * 2 / measure_seconds(lambda: function(paths[:2]))))]

    pipelines = {
        "Python": model,
        "scikit-learn": estimator.decision_function,
        "ONNX": build_onnx_scorer(model, directory / "model.onnx"),
    }
    for pipeline, function in pipelines.items():
        if function:
            latencies = [
                measure_seconds(lambda f=function, p=inputs[k]: f(p[:1]), 2)
                for k in ("mixed", "large")
            ]
            batches = [limit_paths(function, paths) for paths in inputs.values()]
            averages = [measure_seconds(lambda f=function, b=b: f(b)) / len(b) for b in batches]
            print_row(name, pipeline, *(1000 * elapsed for elapsed in latencies + averages))

    many = mixed[: 3 * len(limit_paths(model, mixed))]
    predict = ["-m", "salnet", "predict", output, "--csv", directory / "out.csv"]
    first, total = (run_python(*predict, *paths)[0] for paths in (many[:1], many))
    return name, train, fit, first, len(many), 1000 * (total - first) / (len(many) - 1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=[*MODELS][:5], help=", ".join(MODELS))
parser.add_argument("--seconds", type=float, default=1.5)
parser.add_argument("--images", type=int, default=12, help="to train on, in each of four classes")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    inputs = write_inputs(Path(scratch), arguments.images)
    print_row("ms an image", "through", "one", "one large", *(f"many, {name}" for name in inputs))
    rows = [time_model(name, Path(scratch), inputs, arguments.seconds) for name in arguments.models]
print()
print_row(
    "model", "train, s", "fit, s", "predict one, s", "predict many: images", "ms each, once begun"
)
for item in rows:
    print_row(*item)
