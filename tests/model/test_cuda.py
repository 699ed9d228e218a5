"""Each CUDA path against the CPU's. Run them all with `pytest -m cuda`."""

import numpy as np
import pytest
import torch
from helpers import fit_small, make_striped_image, read_metrics, run_training
from skimage import data
from test_models import RECIPES

import salnet
from salnet.features.dense.padded import PaddedBatch
from salnet.features.encoding import encode
from salnet.features.sift.codebook import assign_words

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("constraint", ["none", "simplex"])
def test_head_gradient_matches_cpu(constraint):
    head, cells = (
        salnet.SaliencyLatentSVM(64, 32, 5, 1e-3, True, constraint),
        torch.randn(8, 64, 32),
    )
    results = []
    for device in ("cpu", "cuda"):
        inputs = cells.to(device).requires_grad_()
        scores = head.to(device)(inputs)
        results.append([scores.cpu(), torch.autograd.grad(scores.sum(), inputs)[0].cpu()])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_compute_words_matches_cpu(sift_run):
    pixels, extractor = torch.from_numpy(data.camera())[None], salnet.load(sift_run).extractor
    expected = assign_words(extractor.sift.compute_descriptors(pixels), extractor.codebook)
    words = extractor.cuda().compute_words(
        PaddedBatch.from_images([pixels, pixels], torch.device("cuda"))
    )
    assert (words.cpu() == expected).float().mean() > 0.98


def test_encode_to_host_keeps_order(sift_run):
    extractor = salnet.load(sift_run, "cuda").extractor
    images = [make_striped_image(7 * index, index, (50 + index % 30, 80)) for index in range(200)]
    on_host = [image["3"].features.clone() for image in encode(extractor, images, to_host=True)]
    on_device = [image["3"].features for image in encode(extractor, images)]
    assert torch.equal(torch.stack(on_host), torch.stack(on_device).cpu())


@pytest.mark.parametrize("name", RECIPES)
def test_train_on_gpu_then_predict_on_either_device(name, stripes, tiny_backbone, tmp_path):
    recipe = (tiny_backbone if "backbone" in name else []) + RECIPES[name]
    run = run_training(stripes, tmp_path, *recipe, "trainer.accelerator=cuda")
    assert read_metrics(run)["accuracy"] > 0.75
    images = [make_striped_image(45 * index, index, (60 + 9 * index, 80)) for index in range(3)]
    model = salnet.load(run, "cuda")
    together = model(images)
    torch.testing.assert_close(torch.cat([model([i]) for i in images]), together, atol=0.02, rtol=0)
    assert torch.equal(salnet.load(run)(images).argmax(1), together.argmax(1).cpu())
    pixels = torch.from_numpy(np.array(images[0]))
    assert torch.equal(*(salnet.load(run)([image]) for image in (pixels, pixels.cuda())))
    assert model.explain(images).heatmap(1).is_cuda


@pytest.mark.parametrize(
    ("features", "method"), [("backbone", "anomaly"), ("ica", "saliency"), ("ica", "nbnn")]
)
def test_cuda_model_predicts_as_cpu(features, method, tiny_weights):
    model = fit_small(features, method, str(tiny_weights))
    images = [make_striped_image(90 * index, index, (48 + index, 64)) for index in range(70)]
    expected = model(images).argmax(1)
    assert (model.cuda()(images).argmax(1).cpu() == expected).float().mean() > 0.95
