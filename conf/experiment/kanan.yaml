# @package _global_
# Kanan and Cottrell's recipe, read literally.
defaults:
  - override /model: nbnn

features:
  filter_size: 24
  stride: 1
  blur: true
  pad: false
  normalise: maximum
model:
  fixations:
    edges: 0
    colour: 0
    side: null
    window: 0.486 # 51 of the map's 105 positions
    components: 500
  search:
    shortlist: 1000000 # every class: the exact result, several times faster than method=exact
    matches: 1
    alpha: 0.5
    dimensions: null
    log: true
    temperature: null
    hubs: false
    balance: false
