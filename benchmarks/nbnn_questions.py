"""What each part of NBNN adds, on Scene-15, which no default of NBNN was chosen on.

30 images a class train and 60 test. Other arguments replace these, for another data set.
"""

from common import print_row, run_training

import sys

DATA = ["dataset=scene15", "dataset.train_per_class=30", "dataset.test_per_class=60"]
ALONE = ["model.fixations.edges=0", "model.fixations.colour=0"]
CHANGES = {
    "the defaults": [],
    "ICA alone": ALONE,
    "SIFT in place of ICA, alone": ["features=sift", "model.search.temperature=0.12"],
    "ICA alone, on plain RGB": [*ALONE, "features.lms=false"],
    "1 / P(f) sampling": ["model.fixations.sampling=inverse"],
    "interest points": ["model.fixations.sampling=corners"],
    "uniform sampling": ["model.fixations.sampling=uniform"],
    "three scales": ["model.fixations.scales=[0.8,1,1.25]"],
    "alpha = 0": ["model.search.alpha=0"],
    "alpha = 0.5": ["model.search.alpha=0.5"],
    "alpha = 8": ["model.search.alpha=8"],
    "D summed, in place of votes": ["model.search.temperature=null"],
    "no learned projection": ["model.search.dimensions=null"],
    "no hub handicaps": ["model.search.hubs=false"],
}

print_row("change", "accuracy")
for name, change in CHANGES.items():
    results = run_training(*(sys.argv[1:] or DATA), "model=nbnn", "model.baseline=false", *change)
    print_row(name, 100 * results["accuracy"])
