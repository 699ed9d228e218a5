"""The inspection table: labelled sets beside max pooling.

    python benchmarks/inspection.py SETS [aitex ksdd elpv busi photos]
    python benchmarks/inspection.py SETS [masks seeds wrong-labels unseen]

SETS holds NAME/{train,test}/<class>/ and NAME_masks/<class>/ for aitex, ksdd, ksdd2, busi and the
MVTec AD categories, and ELPV's repository as elpv/.
"photos" is Scene-15 and VOC 2007, from $SALNET_DATA. The first line's sets start from a cold cache.

"masks" is KolektorSDD2 and BUSI from image labels, "seeds" is AITEX with five seeds, "wrong-labels"
times KolektorSDD with five cracks labelled good, and "unseen" leaves out each kind of MVTec defect.
"""

from common import CPU, print_row, run_training

import argparse
import random
import shutil
import tempfile
import time
from itertools import chain, product
from pathlib import Path
from statistics import mean

from sklearn.metrics import average_precision_score, roc_auc_score

import salnet
from salnet.data.inputs import build_dataset
from salnet.data.validation import check_images
from salnet.features.cache import FeatureCache
from salnet.features.cells import collate_cells
from salnet.report.localization import localize, summarize_localization

BACKGROUNDS = {"aitex": "good", "ksdd": "good", "elpv": "good", "busi": "normal"}
LABELLED_PER_KIND = 5
FEATURES, FITTING = ("prepare features", "training features", "testing"), ("search", "training")


def format_percentages(figures, *keys):
    return [f"{100 * figures[key]:.1f}" if figures.get(key) is not None else "" for key in keys]


def copy_masks(name, scratch, training=0):
    """A folder with the test images' masks, and those of so many training images."""
    directory, masks = scratch / f"masks {training}", options.sets / f"{name}_masks"
    provided = {"train": [], "test": []}
    for image in sorted((options.sets / name).glob("*/*/*")):
        if (masks / (mask := Path(image.parent.name, f"{image.stem}.png"))).exists():
            provided[image.parts[-3]].append(mask)
    for mask in provided["test"] + random.Random(0).sample(provided["train"], training):
        (directory / mask).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(masks / mask, directory / mask)
    return f"dataset.masks={directory}"


def get_dataset_overrides(name, scratch, training_masks=0):
    if name == "elpv":
        table = next((options.sets / name).rglob("labels.csv"))
        columns = "dataset.columns.path=0", "dataset.columns.label=1", "dataset.label_threshold=0.5"
        return "dataset=table", f"dataset.root={table}", *columns
    root = options.sets / name
    return "dataset=folder", f"dataset.root={root}", copy_masks(name, scratch, training_masks)


def benchmark_labelled(name, scratch):
    """Prints the set's rows. Returns salnet's mAP, and max pooling's."""

    def run_variant(*overrides, masks=0):
        default = "features=backbone", f"dataset.background={BACKGROUNDS[name]}"
        return run_training(
            *get_dataset_overrides(name, scratch, masks),
            *default,
            *overrides,
            SALNET_CACHE=str(scratch),
        )

    def print_result(title, job, *costs):
        if rows := job.get("predictions"):
            job["right"] = mean(item["label"] == item["predicted"] for item in rows)
        defect = min(job["per_class"].items(), key=lambda item: item[0] == BACKGROUNDS[name])[1]
        job["ap"] = defect["ap"] if len(job["per_class"]) == 2 else None
        keys = "auroc", "map", "ap", "right", "accuracy", "pointing", "dice"
        print_row(
            name,
            title,
            get_cell_count(job),
            *format_percentages(job, *keys),
            *costs or ("", "", ""),
        )

    job = run_variant()
    features, fitting = (sum(job["seconds"][s] for s in item) for item in (FEATURES, FITTING))
    print_result("salnet", job, round(job["wall"]), fitting / features, job["memory"])
    if name == "aitex":
        print_result("with ten training masks", run_variant(masks=10))
    # The same cells, and the same search over C and the start. A cell's weight is 0 or G.
    same = [item for item in job["overrides"] if item.startswith("features.")]
    lam = f"model.lam={1e-3 / get_cell_count(job) ** 2}"
    alone = "model.level_weights={map:1}", "model.rarity=false", "model.refine=false"
    pooled = run_variant(*same or ["features.cells=576"], lam, *alone)
    print_result("max pooling", pooled | {"overrides": same})
    print_result("average pooling", job["baseline"] | {"overrides": same})
    return job["map"], pooled["map"]


def get_cell_count(job):
    provided = dict(item.split("=", 1) for item in job["overrides"])
    return int(provided.get("features.cells", 576))


def list_images(name, split, good_count=None):
    directories = sorted((options.sets / name / split).iterdir())
    counts = [good_count if directory.name == "good" else None for directory in directories]
    return [
        path for d, n in zip(directories, counts, strict=True) for path in sorted(d.iterdir())[:n]
    ]


def fit_images(paths, **arguments):
    return salnet.fit(paths, [path.parent.name for path in paths], device="cpu", **arguments)


def evaluate_model(model, paths, mask_directory=None):
    """Returns the alarm's AUROC and AP and, given masks, the localization metrics."""
    masks = mask_directory and [mask_directory / p.parent.name / f"{p.stem}.png" for p in paths]
    masks = masks and [mask if mask.exists() else None for mask in masks]
    labels = [path.parent.name for path in paths]
    samples = check_images(build_dataset(paths, labels, None, masks, None), CPU)[0].train
    images, alarms, results = FeatureCache(model.extractor, CPU).get_cells(samples, ""), [], []
    for sample, image in zip(samples, images, strict=True):
        explanation = model.explain_cells(collate_cells([image], CPU.device), [sample.source])
        alarms.append(float(model.alarm(explanation.scores)))
        results += [localize(explanation, 0, sample, with_good=True)] if masks else []
    is_defective = [sample.path.parent.name != model.background for sample in samples]
    metrics = {"auroc": roc_auc_score(is_defective, alarms)}
    metrics["ap"] = average_precision_score(is_defective, alarms)
    return metrics | summarize_localization(results)


def print_mask_table():
    print_row("set", "second pass", "AUROC", "AP", "pixel AP", "AUPRO", "Dice")
    for name, refine in product(("ksdd2", "busi"), (None, False)):
        paths = list_images(name, "train", options.good_count)
        model = fit_images(paths, model=salnet.SaliencySettings(refine=refine))
        metrics = evaluate_model(model, list_images(name, "test"), options.sets / f"{name}_masks")
        figures = format_percentages(metrics, "auroc", "ap", "pixel_ap", "aupro", "dice")
        print_row(name, bool(model.head.hidden_layers), *figures)


def print_seed_table():
    print_row("AITEX, seed", "cells", "AUROC")
    for seed in range(5):
        model = fit_images(list_images("aitex", "train"), seed=seed)
        metrics = evaluate_model(model, list_images("aitex", "test"))
        print_row(seed, model.extractor.settings.cells, *format_percentages(metrics, "auroc"))


def print_wrong_label_table():
    print_row("KolektorSDD, wrong labels", "cells", "AUROC", "CPU seconds of training")
    paths = list_images("ksdd", "train")
    cracks = [path for path in paths if path.parent.name == "crack"]
    for count in (0, 5):
        wrong = random.Random(0).sample(cracks, count)
        labels, started = (
            ["good" if p in wrong else p.parent.name for p in paths],
            time.process_time(),
        )
        model = salnet.fit(paths, labels, device="cpu", cache=False)
        seconds, metrics = (
            time.process_time() - started,
            evaluate_model(model, list_images("ksdd", "test")),
        )
        print_row(
            count, model.extractor.settings.cells, *format_percentages(metrics, "auroc"), seconds
        )


def print_unseen_table():
    print_row("category", "unseen kind", "AUROC: good only", "with the other kinds", "gain")
    for name in options.categories:
        good = list_images(name, "train", options.good_count)
        kinds = {
            d.name: sorted(d.iterdir()) for d in sorted((options.sets / name / "test").iterdir())
        }
        good_test, good_only = kinds.pop("good"), fit_images(good)
        for unseen, defects in kinds.items():
            others = [paths[:LABELLED_PER_KIND] for kind, paths in kinds.items() if kind != unseen]
            model = fit_images([*good, *chain.from_iterable(others)])
            aurocs = [
                100 * evaluate_model(m, good_test + defects)["auroc"] for m in (good_only, model)
            ]
            gain = float(-model.head.novelty.slope[0] * model.head.novelty.baseline)
            print_row(name, unseen, *(f"{auroc:.1f}" for auroc in aurocs), gain)


TABLES = {
    "masks": print_mask_table,
    "seeds": print_seed_table,
    "wrong-labels": print_wrong_label_table,
    "unseen": print_unseen_table,
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("sets", type=lambda path: Path(path).resolve())
parser.add_argument("parts", nargs="*", default=[*BACKGROUNDS, "photos", *TABLES])
parser.add_argument("--good-count", type=int, help="good training images, for masks and unseen")
parser.add_argument("--categories", nargs="+", default=["screw", "cable", "capsule", "grid"])
options = parser.parse_intermixed_args()

if names := [name for name in BACKGROUNDS if name in options.parts]:
    figures = "AUROC", "mAP", "defect's AP", "right", "accuracy", "pointing", "Dice"
    print_row("set", "model", "cells", *figures, "seconds", "fitting / features", "peak GB")
    leads = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            saliency, max_pooling = benchmark_labelled(name, Path(scratch))
        leads.append(100 * (saliency - max_pooling))
    print(f"Mean lead over max pooling: {mean(leads):.1f} points of mAP\n")

if "photos" in options.parts:
    print_row("set", "mAP", "accuracy", "pointing")
    for name in ("scene15", "voc2007"):
        job = run_training(f"dataset={name}", "features=backbone")
        print_row(name, *format_percentages(job, "map", "accuracy", "pointing"))

for part, print_table in TABLES.items():
    if part in options.parts:
        print_table()
