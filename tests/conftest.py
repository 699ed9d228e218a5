import pytest
import torch
from helpers import QUICK, make_class_directories, make_part, run_training
from hypothesis import settings

import salnet

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    return make_class_directories(
        tmp_path_factory.mktemp("stripes"), {"flat": 13, "slant": 12, "tall": 12}
    )


@pytest.fixture(scope="session")
def sift_run(stripes, tmp_path_factory):
    return run_training(stripes, tmp_path_factory.mktemp("sift"), *QUICK)


@pytest.fixture(scope="session")
def sift_model(sift_run):
    return salnet.load(sift_run / "model.safetensors")


@pytest.fixture(scope="session")
def inspection_file(tmp_path_factory):
    """A model of `make_part`, with the classes dent and good."""
    images = [make_part(seed, seed < 12) for seed in range(48)]
    features = {"kind": "sift", "words": 16, "bin_sizes": [3], "levels": [4]}
    method = salnet.SaliencySettings(shared_weights=True, constraint="simplex", C=0.1, lam=1e-4)
    labels = ["dent"] * 12 + ["good"] * 36
    model = salnet.fit(images, labels, features, method, "none", background="good", device="cpu")
    salnet.save(model, path := tmp_path_factory.mktemp("inspection") / "model.safetensors")
    return path


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """A folder with random weights for timm's test_vit."""
    import timm
    from safetensors.torch import save_file

    directory = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), directory / "model.safetensors")
    return directory


@pytest.fixture(scope="session")
def tiny_backbone(tiny_weights):
    return [
        "features=backbone",
        "features.name=test_vit",
        "features.size=96",
        f"features.weights={tiny_weights}",
    ]
