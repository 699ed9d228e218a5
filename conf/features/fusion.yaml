# Leave a part out with features.parts.colour=null.
# Add one with +features@features.parts.backbone=backbone.
defaults:
  - colour@parts.colour
  - layout@parts.layout
  - fisher@parts.fisher
  - _self_

kind: fusion
