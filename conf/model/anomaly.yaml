# @package _global_
defaults:
  - override /features: backbone

model:
  kind: anomaly
