"""The feature map of a pretrained network."""

from salnet.features.backbone.extractor import Backbone
from salnet.features.backbone.settings import BackboneSettings

__all__ = ["Backbone", "BackboneSettings"]
