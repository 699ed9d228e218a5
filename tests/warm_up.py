"""Imported by the fork server, so that its processes repeat no import and load no kernel."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork
gc.disable()  # a collection in a forked process would copy every page

from helpers import fit_small  # noqa: E402

import salnet.cli.train  # noqa: E402, F401

fit_small(cache=False)
gc.freeze()
gc.enable()
