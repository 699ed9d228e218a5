"""`python train.py dataset=scene15`: the same as `salnet train`."""

import sys

from salnet.cli import run_process

if __name__ == "__main__":
    run_process(["train", *sys.argv[1:]])
