# @package _global_
defaults:
  - override /features: backbone

dataset:
  name: table
