# @package _global_
defaults:
  - override /features: ica

model:
  kind: nbnn
