# @package _global_
# Sharma, Jurie and Schmid's own recipe, and the columns of their Table 3.
defaults:
  - override /features: sift

features:
  levels: 4
  root_sift: false
  whiten: false
  mirror: false
model:
  C: 1
  loss: hinge
  bias: false
  balance: false
  shared_weights: false
  constraint: none
  solver:
    name: stochastic
    rounds: 3
    steps: 40
  compare:
    plain: { features: { overlap: false } }
    overlapping: {}
    baseline: { model: { C: null } }
