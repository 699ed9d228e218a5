"""ORL faces, one training image a person: NBNN against nearest neighbour on pixels.

Beside the photographs as they are, there are two trials under a generated lamp, up to 115 degrees
to the side, after training under a frontal one. The first relights the training photograph itself,
cropped to the face and shifted a little, as a set with one pose would. The second relights
the person's other photographs.
"""

from common import load_splits, print_row

import torch
from relighting import relight_faces

import salnet
from salnet.data.images.loading import load_image
from salnet.utils.files import get_data_directory

DATA = [
    "dataset=folder",
    f"dataset.root={get_data_directory() / 'orl'}",
    "dataset.train_per_class=1",
]
ICA_ALONE = {"fixations": {"edges": 0, "colour": 0}, "search": {"temperature": None}}
METHODS = {"NBNN": salnet.NBNNSettings(), "ICA alone": salnet.NBNNSettings(**ICA_ALONE)}
TRIALS = ["as they are", "one pose, hard light", "other poses, hard light"]


def load_tensors(samples):
    pixels = torch.stack([load_image(sample.path, 999).pixels for sample in samples])
    return pixels, torch.tensor([sample.labels[0] for sample in samples])


def light_randomly(photos, spread):
    sideways, upwards = spread * (2 * torch.rand(2, len(photos)) - 1)
    return relight_faces(photos, (115 * sideways).deg2rad(), (50 * upwards - 10 * spread).deg2rad())


def crop_randomly(photos):
    shifts = torch.randint(4, (len(photos), 2)).tolist()
    pairs = zip(photos, shifts, strict=True)
    return torch.stack([photo[:, 30 + y : 104 + y, 12 + x : 77 + x] for photo, (y, x) in pairs])


results = []
for seed in range(5):
    torch.manual_seed(seed)
    (split,) = load_splits(*DATA, f"seed={seed}")
    (train_items, labels), (test_items, truth) = load_tensors(split.train), load_tensors(split.test)
    for train, test, right in (
        (train_items, test_items, truth),
        (
            crop_randomly(light_randomly(train_items, 0)),
            crop_randomly(light_randomly(train_items.repeat(9, 1, 1, 1), 1)),
            labels.repeat(9),
        ),
        (light_randomly(train_items, 0), light_randomly(test_items, 1), truth),
    ):
        for settings in METHODS.values():
            model = salnet.fit(train, labels.tolist(), "ica", settings, seed=seed)
            results.append((torch.tensor([*map(int, model.predict(test))]) == right).float().mean())
        nearest = torch.cdist(test.flatten(1).float(), train.flatten(1).float()).argmin(1)
        results.append((labels[nearest] == right).float().mean())

spread, mean = torch.std_mean(100 * torch.tensor(results).view(5, len(TRIALS), -1), 0)
print_row("test images", *METHODS, "nearest neighbour on pixels")
for name, means, spreads in zip(TRIALS, mean, spread, strict=True):
    print_row(name, *(f"{m:.1f} ± {s:.1f}" for m, s in zip(means, spreads, strict=True)))
