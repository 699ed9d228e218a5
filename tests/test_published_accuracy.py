"""The accuracies in docs/results.md, on real data: `pytest -m slow`.

Each case skips unless its data set is under SALNET_DATA. A floor is the published figure less the
spread over seeds.
"""

import pytest
from helpers import read_metrics

from salnet.cli import main

pytestmark = pytest.mark.slow

INSPECTION = "dataset=folder dataset.root={root}"
CASES = {
    "scene15-sift": ("scene15", "dataset=scene15", {"map": 0.89, "accuracy": 0.855}),
    "scene15-backbone": ("scene15", "dataset=scene15 features=backbone", {"map": 0.985}),
    "voc2007": ("voc2007", "dataset=voc2007 features=backbone", {"map": 0.962, "pointing": 0.96}),
    "caltech101-fusion": ("caltech101", "dataset=caltech101 features=fusion", {"accuracy": 0.83}),
    "caltech101-nbnn": (
        "caltech101",
        "dataset=caltech101 model=nbnn model.baseline=false",
        {"accuracy": 0.79},
    ),
    "flowers102-nbnn": (
        "flowers102",
        "dataset=flowers102 model=nbnn model.baseline=false",
        {"accuracy": 0.79},
    ),
    "flowers102-fusion": ("flowers102", "dataset=flowers102 features=fusion", {"accuracy": 0.905}),
    "flowers102-backbone": (
        "flowers102",
        "dataset=flowers102 features=backbone",
        {"accuracy": 0.99},
    ),
    "ksdd": ("ksdd", INSPECTION, {"auroc": 0.995, "map": 0.99}),
    "ksdd-anomaly": ("ksdd", INSPECTION + " model=anomaly", {"auroc": 0.96}),
    "bottle": ("bottle", INSPECTION, {"auroc": 0.995}),
    "aitex": ("aitex", INSPECTION, {"auroc": 0.895}),
    "busi": ("busi", INSPECTION, {"auroc": 0.95, "map": 0.87}),
    "elpv": (
        "elpv",
        "dataset=table dataset.root={root}/labels.csv dataset.columns.path=0 "
        "dataset.columns.label=1 dataset.label_threshold=0.5",
        {"auroc": 0.935},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_train_reaches_published_accuracy(case, real_data, tmp_path, monkeypatch):
    name, overrides, floors = CASES[case]
    if not (real_data / name).is_dir():
        pytest.skip(f"SALNET_DATA has no {name}")
    monkeypatch.setenv("SALNET_DATA", str(real_data))
    arguments = [override.format(root=real_data / name) for override in overrides.split()]
    assert main(["train", *arguments, f"output={tmp_path}/run"]) == 0
    metrics = read_metrics(tmp_path / "run")
    assert {key: metrics[key] for key, floor in floors.items() if metrics[key] < floor} == {}
