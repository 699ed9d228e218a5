"""`ImageClassifier` in scikit-learn's own tools."""

import pickle

import numpy as np
import pytest
from helpers import get_small_config, make_stripe_dataset
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import salnet
from salnet.features.backbone import Backbone
from salnet.sklearn import ImageClassifier

IMAGES, LABELS = make_stripe_dataset(24)
TEST_IMAGES, TEST_LABELS = make_stripe_dataset(4, seed=1)


def make_estimator(**changes):
    defaults = {
        "features": get_small_config("sift"),
        "model": salnet.SVMSettings(C=1),
        "device": "cpu",
    }
    return ImageClassifier(**defaults | changes)


def test_fit_keeps_label_values():
    labels = np.array([10, 2] * 12)
    fitted = make_estimator().fit(IMAGES, labels)
    scores = salnet.fit(IMAGES, labels, **make_estimator().get_params(deep=False))(
        TEST_IMAGES
    ).numpy()
    assert fitted.classes_.tolist() == [2, 10]
    assert fitted.predict(TEST_IMAGES).tolist() == [10, 2, 10, 2]
    np.testing.assert_allclose(fitted.decision_function(TEST_IMAGES), scores[:, 1] - scores[:, 0])
    np.testing.assert_allclose(fitted.predict_proba(TEST_IMAGES).sum(1), 1)
    assert fitted.predict_proba(TEST_IMAGES).argmax(1).tolist() == [1, 0, 1, 0]


def test_pickle_and_clone():
    fitted = make_estimator(seed=4).fit(IMAGES, LABELS)
    unpickled, cloned = pickle.loads(pickle.dumps(fitted)), clone(fitted)
    assert np.array_equal(
        unpickled.decision_function(TEST_IMAGES), fitted.decision_function(TEST_IMAGES)
    )
    assert cloned.get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        cloned.predict(TEST_IMAGES)


def test_cross_validate_with_each_kind_of_scorer():
    expected = {"accuracy": 1, "roc_auc": 1, "neg_log_loss": 0}
    scores = cross_validate(make_estimator(), IMAGES, LABELS, cv=2, scoring=list(expected))
    for name, value in expected.items():
        assert scores[f"test_{name}"].tolist() == pytest.approx([value] * 2, abs=0.2)


def test_grid_search_with_nested_parameters():
    crop = FunctionTransformer(lambda batch: batch[:, 4:, 4:])
    grid = {"imageclassifier__features__words": np.array([8, 12]), "imageclassifier__model__C": [2]}
    search = GridSearchCV(make_pipeline(crop, make_estimator()), grid, cv=2, error_score="raise")
    search.fit(np.stack(IMAGES), LABELS)
    words = search.best_params_["imageclassifier__features__words"]
    assert len(search.best_estimator_[-1].model_.extractor.words) == words
    assert search.predict(np.stack(TEST_IMAGES)).tolist() == TEST_LABELS


def test_predict_with_label_table():
    table = np.array([[1, 0, 1], [0, 1, 0]] * 12)
    assert np.array_equal(make_estimator().fit(IMAGES, table).predict(TEST_IMAGES), table[:4])


def test_folds_share_cached_features(tiny_weights, tmp_path, monkeypatch):
    encoded, create_encoder = [], Backbone.create_encoder

    def create_recording_encoder(self):
        encoder = create_encoder(self)
        return lambda images: encoded.extend(images) or encoder(images)

    monkeypatch.setattr(Backbone, "create_encoder", create_recording_encoder)
    model = make_estimator(features=get_small_config("backbone", tiny_weights), cache=tmp_path)
    cross_val_predict(model, IMAGES, LABELS, cv=3)
    assert 24 <= len(encoded) <= 32  # the first fold's test images are kept only once trained on
