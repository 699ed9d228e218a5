import json

import pytest
import torch
from helpers import fit_small, make_striped_image

import salnet
from salnet.cli import main


@pytest.mark.parametrize("method", ["anomaly", "nbnn"])
def test_add_records_images_for_evaluate(method, tmp_path):
    (directory := tmp_path / "images" / "flat").mkdir(parents=True)
    paths = [directory / f"{index}.png" for index in range(4)]
    images = [make_striped_image(0, 500 + index) for index in range(4)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    model = fit_small("sift", method)
    model.add([paths[0], images[2]], ["flat", "flat"])

    signatures = model.training_images.clone()
    with pytest.raises(salnet.SalnetError):
        model.add([paths[1], directory / "missing.png"], ["flat", "flat"])
    assert torch.equal(model.training_images, signatures)

    salnet.save(model, tmp_path / "model.safetensors")
    output = tmp_path / "metrics.json"
    assert main(["evaluate", str(tmp_path), str(directory.parent), "--json", str(output)]) == 0
    known_paths = json.loads(output.read_text())["copies_of_training_images"]
    assert known_paths == [str(paths[0]), str(paths[2])]
