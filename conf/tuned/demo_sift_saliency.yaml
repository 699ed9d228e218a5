# @package _global_
# The demo's shapes are small and may be anywhere: small cells, and one w for all of them.
features:
  step: 2
  bin_sizes: [4, 6]
  words: 300
  levels: [4]
  overlap: false
model:
  shared_weights: true
  constraint: simplex
