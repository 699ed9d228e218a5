"""salnet as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from salnet.data.dataset import Sample
from salnet.data.images.loading import Source
from salnet.data.inputs import parse_labels, read_images
from salnet.data.validation import add_fingerprints
from salnet.features.cache import FeatureCache
from salnet.training.pipeline import CacheLocation, fit, open_cache_directory
from salnet.utils.errors import SalnetError
from salnet.utils.runtime import Runtime
from salnet.utils.settings import SettingsLike, to_config

_MIN_CACHED_IMAGES = 8  # the cache key, a digest of the weights, costs as much as encoding one


class ImageClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`salnet.fit` under scikit-learn's contract. `X` is whatever that takes as `images`.

    Settings can be searched as `model__C` or `features__words`. Fits share cached features
    wherever those did not learn from the training images, or learned from the same ones.

    Args:
        features, model, seed, device, cache, background, roi: as for `salnet.fit`.

    Attributes:
        classes_: the K labels, in the order of the scores. A one-class model calls everything
            else "anomaly", unless `y` has exactly one other label.
        model_: the fitted `Classifier`, for `explain` and `salnet.save`.

    Example:
        >>> from sklearn.model_selection import cross_val_score
        >>> cross_val_score(ImageClassifier(features=small_sift), images, labels, cv=2)
        array([1., 1.])
    """

    def __init__(
        self,
        features: SettingsLike = "backbone",
        model: SettingsLike | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        cache: CacheLocation = True,
        background: object = None,
        roi: Source | None = None,
    ) -> None:
        self.features, self.model, self.seed, self.roi = features, model, seed, roi
        self.device, self.cache, self.background = device, cache, background

    def set_params(self, **params: object) -> Self:
        """Set parameters, including nested ones such as `model__C`, and return the estimator."""
        super().set_params(**{name: value for name, value in params.items() if "__" not in name})
        for name in (name for name in params if "__" in name):
            argument, *path, key = name.split("__")
            if argument not in ("features", "model"):
                raise SalnetError(f"{name}: only features and model have nested parameters.")
            section = config = to_config(getattr(self, argument) or "saliency", argument)
            for parent in path:
                section = section.setdefault(parent, {})
            section[key] = params[name]
            setattr(self, argument, config)
        return self

    def fit(self, X: object, y: object = None, groups: Any = None) -> Self:
        """Train on N images.

        Args:
            X: the images.
            y: N labels, N lists of labels, or a 0/1 table [N, K]. None labels all "good".
            groups: N names of parts or patients.

        Returns:
            The estimator.
        """
        self.model_ = model = fit(X, y, groups=groups, **self.get_params(deep=False))
        classes: Any
        _, classes, is_table = (None, model.classes, False) if y is None else parse_labels(y)
        self._columns = list(range(len(model.classes)))
        self._returns_table = model.decision.multilabel
        if not model.head.is_one_class:
            self._returns_table |= is_table
        elif len(classes) != 2:
            normal_class = next(label for label in classes if str(label) == model.classes[0])
            classes = np.array([normal_class, model.classes[1]], object)
        elif str(classes[0]) != model.classes[0]:
            self._columns.reverse()
        self.classes_ = np.array(classes)
        return self

    def decision_function(self, X: object) -> NDArray[np.float32]:
        """Return the scores [N, K] of images `X` or, for two classes, the second's margin [N]."""
        scores = self._compute_scores(X).numpy()
        is_binary = scores.shape[1] == 2 and not self._returns_table
        return scores[:, 1] - scores[:, 0] if is_binary else scores

    def predict(self, X: object) -> NDArray[Any]:
        """Return the labels [N] of images `X` or, if `y` was a table, a 0/1 table [N, K]."""
        check_is_fitted(self)
        if self.model_.decision.multilabel:
            return (self.predict_proba(X) > 0.5).astype(int)
        indices = self._compute_scores(X).argmax(1).numpy()
        labels = np.eye(len(self.classes_), dtype=int) if self._returns_table else self.classes_
        return np.asarray(labels[indices])

    def predict_proba(self, X: object) -> NDArray[np.float64]:
        """Return the probabilities [N, K] of images `X`. An uncalibrated model's only rank."""
        scores = self._compute_scores(X).double()
        return self.model_.decision.compute_probabilities(scores).numpy()

    @torch.no_grad()
    def _compute_scores(self, X: object) -> torch.Tensor:
        check_is_fitted(self)
        model, images = self.model_, read_images(X)[0]
        if not self.cache or model.extractor.learns_from_images or len(images) < _MIN_CACHED_IMAGES:
            return model.forward(images).cpu()[:, self._columns]
        with open_cache_directory(self.cache) as directory:  # other folds trained on these images
            cache = FeatureCache(model.extractor, Runtime(model.device, directory))
            samples = add_fingerprints([Sample.from_source(image) for image in images])
            cells = cache.get_cells(samples, "", keep=False)
            return model.score_images(cells).cpu()[:, self._columns]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        tags.classifier_tags.multi_label = True
        return tags
