# These files name kinds and hold presets. Defaults live in the settings classes, whose docstrings
# explain each key; `salnet train --show` prints them.
defaults:
  - _self_
  - features: sift # a dataset, model or experiment may override this, in that order
  - dataset: demo
  - model: saliency
  - optional tuned: ${dataset}_${features}_${model} # what one data set changes
  - experiment: null

trainer: # arguments of Lightning's Trainer
  accelerator: auto
  devices: 1
  num_nodes: 1
  logger: null # csv, tensorboard, or {_target_: CLASS, ...}
