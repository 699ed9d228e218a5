"""The `model.*` settings of the anomaly model."""

from typing import Annotated

from msgspec import Meta

from salnet.methods.base import MethodSettings
from salnet.utils.settings import Count, PositiveOrInfinite


class AnomalySettings(MethodSettings, frozen=True, tag="anomaly"):
    """Anomaly detection from one or more images of the normal class.

    Args:
        bank: the maximum number of cells in the memory bank.
        dimensions: of the random projection in which distances are measured.
        lam: the larger, the more cells contribute to a score. Infinity takes their mean.
        outlier_fraction: about the largest fraction of the images that training may exclude as
            defective. 0 learns from them all.

    Example:
        >>> good = salnet.fit(images[::2], features=small_sift, model=AnomalySettings(bank=64))
        >>> good.classes, good.predict(images[:2])
        (['good', 'anomaly'], ['good', 'anomaly'])
    """

    bank: Count = 4096
    dimensions: Count = 384
    lam: PositiveOrInfinite = 0.2
    outlier_fraction: Annotated[float, Meta(ge=0, le=0.2)] = 0.08
