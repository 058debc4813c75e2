"""vs.wrappers inside scikit-learn. The reference is the same model, trained by its own fit."""

import dataclasses
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import all_close, close, draw, python, randomize, slow
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.utils.estimator_checks import parametrize_with_checks

import varseq_tf as vs
from varseq_tf.wrappers import SKLearnClassifier, SKLearnRegressor

CODES = np.arange(12) % 3
X = [
    row + 3 * np.eye(3, dtype="float32")[code] for row, code in zip(draw(range(1, 13), 3), CODES, strict=True)
]
LABELS = np.array(["walk", "run", "sit"])[CODES]
FIT = {"epochs": 2, "shuffle": False, "verbose": 0}


def build(
    X, y, loss="categorical_crossentropy", activation="softmax", width=None, rate=1.0, kind=vs.Sequential
):
    head = keras.layers.Dense(width or y.shape[1], activation)
    model = randomize(kind([keras.Input((None, 3), ragged=True), vs.layers.GlobalPooling1D("mean"), head]))
    model.compile(keras.optimizers.SGD(rate), loss)
    return model


def trained(y, weights=None, **options):
    model = build(X, y, **options)
    model.fit(X, y, sample_weight=weights, **FIT)
    return model.predict(X, verbose=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"loss": "sparse_categorical_crossentropy"}),
        slow({"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "activation": None}),
        slow({"kind": keras.Sequential}),
    ],
)
def test_text_labels_and_probabilities(options):
    classifier = SKLearnClassifier(build, model_kwargs=options, fit_kwargs=FIT).fit(X, list(LABELS))
    expected = trained(pd.get_dummies(LABELS).to_numpy("float32"))
    close(classifier.predict_proba(X), expected)
    assert classifier.classes_.tolist() == ["run", "sit", "walk"]
    assert classifier.predict(X).tolist() == classifier.classes_[expected.argmax(1)].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("logits", [False, True])
def test_two_classes_with_one_output(logits):
    y, weights = np.where(CODES == 0, "yes", "no"), np.linspace(0.5, 2, 12)
    loss = keras.losses.BinaryCrossentropy(from_logits=logits)
    options = {"loss": loss, "activation": None if logits else "sigmoid", "width": 1}
    classifier = SKLearnClassifier(build, model_kwargs=options, fit_kwargs=FIT).fit(X, y, weights)
    expected = trained((y == "yes")[:, None] * 1.0, weights, loss="binary_crossentropy", activation="sigmoid")
    close(classifier.predict_proba(X), np.hstack([1 - expected, expected]))
    assert (classifier.predict(X) == "yes").tolist() == (expected[:, 0] > 0.5).tolist()
    assert roc_auc_score(y, classifier.decision_function(X)) == roc_auc_score(y, expected)


@pytest.mark.slow
def test_class_weights_and_validation_data_are_given_by_label():
    options = {"class_weight": {"walk": 3.0}, "validation_data": (X[:2], LABELS[:2])}
    classifier = SKLearnClassifier(build, fit_kwargs=FIT).fit(X, LABELS, **options)
    expected = trained(pd.get_dummies(LABELS).to_numpy("float32"), np.where(LABELS == "walk", 3.0, 1))
    close(classifier.predict_proba(X), expected)
    close(classifier.history_.history["val_loss"][-1], -np.log(expected[[0, 1], [2, 0]]).mean())
    assert set(classifier.fit_kwargs) == {"epochs", "shuffle", "verbose"}


@pytest.mark.slow
def test_a_grid_search_over_groups():
    grid = {"model_kwargs": [{"rate": 0.0}, {"rate": 1.0}]}
    classifier = SKLearnClassifier(build, fit_kwargs=FIT)
    search = GridSearchCV(classifier, grid, scoring="neg_log_loss", cv=GroupKFold(2), error_score="raise")
    search.fit(X, LABELS, groups=np.arange(12) // 3)
    assert search.best_params_ == {"model_kwargs": {"rate": 1.0}}
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    close(best.predict_proba(X), trained(pd.get_dummies(LABELS).to_numpy("float32")))


@pytest.mark.slow
def test_each_fold_trains_its_own_copy_of_a_given_model():
    y = np.where(CODES == 0, "yes", "no")
    model = build(X, np.eye(2))
    before = model.get_weights()
    scores = [
        cross_val_score(SKLearnClassifier(own, fit_kwargs=FIT), pd.Series(X), y, cv=2, scoring="roc_auc")
        for own in (model, build)
    ]
    all_close(model.get_weights(), before)
    assert scores[0].tolist() == scores[1].tolist() == [1, 1]


def layered(frozen=False):
    layers = [keras.layers.Dense(3, trainable=not frozen), keras.layers.BatchNormalization()]
    head = keras.layers.Dense(1, kernel_initializer="ones")
    model = vs.Sequential(
        [keras.Input((None, 3), ragged=True), vs.layers.GlobalPooling1D("mean"), *layers, head]
    )
    model.compile("adam", "mse")
    return randomize(model, scale=0.1)


def start_of(estimator):
    """The model with which its fit begins."""
    return estimator.fit(X, CODES, epochs=0, verbose=0).model_


@pytest.mark.slow
def test_a_clone_forgets_what_a_given_model_has_learnt(tmp_path):
    model = layered()
    model.layers[2].moving_variance.assign(np.ones(3))
    model.fit(X, CODES, **FIT)
    model.save(tmp_path / "model.keras")
    before, reloaded = model.get_weights(), layered()
    reloaded.set_weights(before)
    for estimator in (
        clone(SKLearnRegressor(model)),
        clone(SKLearnRegressor(reloaded, warm_start=True)),
        pickle.loads(
            pickle.dumps(clone(SKLearnRegressor(keras.saving.load_model(tmp_path / "model.keras"))))
        ),
        clone(SKLearnRegressor(build)).set_params(model=model),  # as a search over models does
    ):
        start = start_of(estimator)
        assert not np.allclose(start.get_weights()[0], before[0], atol=0.01)
        all_close(
            start.get_weights()[1:],
            [np.full_like(w, v) for w, v in zip(before[1:], [0, 1, 0, 0, 1, 1, 0], strict=True)],
        )
        assert not any(
            np.any(variable) for variable in start.optimizer.variables if "rate" not in variable.name
        )
    all_close(model.get_weights(), before)
    all_close(start_of(SKLearnRegressor(model)).get_weights(), before)


@pytest.mark.slow
def test_frozen_weights_stay_unless_the_model_has_been_fitted(tmp_path):
    model = layered(frozen=True)
    all_close(start_of(clone(SKLearnRegressor(model))).get_weights()[:2], model.get_weights()[:2])
    model.fit(X, CODES, **FIT)
    model.save(tmp_path / "model.keras")
    model.compile("sgd", "mse")
    for fitted in (model, keras.saving.load_model(tmp_path / "model.keras")):
        with pytest.raises(ValueError, match=r"frozen or adapted weights.*Pass a function"):
            cross_val_score(SKLearnRegressor(fitted), X, CODES, cv=2)


def test_folds_do_not_share_a_layer_that_trains():
    shared = keras.layers.Dense(1)

    def around_it(X, y):
        model = vs.Sequential(
            [keras.Input((None, 3), ragged=True), vs.layers.GlobalPooling1D("mean"), shared]
        )
        model.compile("sgd", "mse")
        return model

    with pytest.raises(ValueError, match="new model each time"):
        cross_val_score(SKLearnRegressor(around_it, fit_kwargs=FIT), X, CODES, cv=2, error_score="raise")


@pytest.mark.parametrize("y", [CODES / 2, slow(np.eye(3)[CODES]), slow(CODES[:, None] / 2)])
def test_the_regressor_predicts_in_the_shape_of_its_targets(y):
    options = {"loss": "mse", "activation": None, "rate": 0.1}
    regressor = SKLearnRegressor(build, True, options, FIT | {"epochs": 1})
    regressor = clone(regressor).fit(X, y).fit(X, y)
    close(regressor.predict(X), trained(y.reshape(12, -1), **options).reshape(y.shape))


@pytest.mark.slow
def test_several_inputs_come_as_one_dict_for_each_row():
    class Sum(vs.Model):
        def call(self, x):
            return self.dense(vs.layers.GlobalPooling1D("mean")(x["signal"])) + x["age"][:, None]

    def subclassed(X, y):
        model = Sum()
        model.dense = keras.layers.Dense(1, kernel_initializer="zeros")
        model.compile("sgd", "mse")
        return model

    rows = [{"signal": row, "age": float(age)} for age, row in enumerate(X)]
    scores = cross_val_score(SKLearnRegressor(subclassed, fit_kwargs=FIT), rows, np.arange(12), cv=2)
    close(scores, [1, 1])


def per_step(X, y):
    model = vs.Sequential([keras.Input((None, 3), ragged=True), keras.layers.Dense(3)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (SKLearnClassifier(build), ["a"] * 12, "two classes"),
        (SKLearnClassifier(build), [row[:, 0] for row in X], "one for each step.*vs.data.take"),
        (SKLearnClassifier(build), LABELS[:5], "each of the 12 sequences"),
        (SKLearnClassifier(build, model_kwargs={"width": 4}), LABELS, "each of the 3 classes.*gives 4"),
        (SKLearnClassifier(build, fit_kwargs={"class_weight": {0: 2}}), LABELS, "labels among.*got 0"),
        (SKLearnClassifier(per_step), LABELS, "FinalState"),
        (SKLearnClassifier(lambda X, y: None), LABELS, "compiled"),
        (SKLearnRegressor(build, model_kwargs={"width": 2}), CODES, "gives 2"),
        (SKLearnRegressor(build), CODES * np.nan, "NaN"),
    ],
)
def test_mistakes(estimator, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


@pytest.mark.slow
def test_the_package_needs_none_of_the_table_libraries():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['sklearn', 'pandas', 'pyarrow', 'polars']));"
        "import varseq_tf as vs; print(vs.data.take(vs.ragged([[1], [2, 3]]), [1]));"
        "vs.wrappers.SKLearnClassifier(None)"
    )
    done = python("-c", script, check=False)
    assert "[[2, 3]]" in done.stdout and "pip install scikit-learn" in done.stderr


@pytest.mark.parametrize(
    "column", [pd.Series, lambda rows: pd.Series([np.array([*row, None], object)[:-1] for row in rows])]
)
def test_the_function_gets_a_column_as_a_list_of_arrays(column):
    def check(X, y):
        all_close(X, rows)
        raise InterruptedError

    rows = X[1:]
    with pytest.raises(InterruptedError):
        SKLearnClassifier(check).fit(column(X).iloc[1:], LABELS[1:])


@pytest.mark.slow
def test_balanced_class_weights():
    def probabilities(weights):
        classifier = SKLearnClassifier(build, fit_kwargs=FIT | {"class_weight": weights})
        return classifier.fit(X[:4], LABELS[:4]).predict_proba(X)

    close(probabilities("balanced"), probabilities({"walk": 2 / 3, "run": 4 / 3, "sit": 4 / 3}))


def test_a_nested_parameter_is_told_how_to_search():
    with pytest.raises(ValueError, match=r"whole dicts.*'model_kwargs': \[{'units'"):
        SKLearnClassifier(build).set_params(model__units=3)


@dataclasses.dataclass(frozen=True)
class ForTables:
    """Zeros and one batch make it repeatable. Unlike a function's, its name is the same in every process."""

    loss: str
    activation: str | None = None

    def __call__(self, X, y):
        head = keras.layers.Dense(y.shape[1], self.activation, kernel_initializer="zeros")
        model = vs.Sequential([keras.Input((X.shape[1],)), head])
        model.compile(keras.optimizers.SGD(0.1, global_clipnorm=1), self.loss, run_eagerly=True)
        return model


QUICK = {"batch_size": 10_000, "shuffle": False, "verbose": 0}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Keras divides a loss by the rows, not by their weights",
}


@pytest.mark.slow
@parametrize_with_checks(
    [
        SKLearnClassifier(ForTables("categorical_crossentropy", "softmax"), fit_kwargs=QUICK),
        SKLearnRegressor(ForTables("mse"), fit_kwargs=QUICK),
    ],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_the_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_no_number_is_refused(bad):
    classifier, rows = SKLearnClassifier(build, fit_kwargs=FIT).fit(X, LABELS), [*X[1:], np.full((2, 3), bad)]
    for use in (
        classifier.predict,
        classifier.predict_proba,
        lambda rows: clone(classifier).fit(rows, LABELS),
    ):
        with pytest.raises(ValueError, match=r"NaN|infinity"):
            use(rows)
    classifier.model_.set_weights([own * np.nan for own in classifier.model_.get_weights()])
    with pytest.raises(ValueError, match="diverged"):
        classifier.predict(X)


@pytest.mark.slow
def test_sample_weights_are_routed_to_fit():
    options, weights = {"loss": "mse", "activation": None, "rate": 0.1}, np.arange(12.0)
    with sklearn.config_context(enable_metadata_routing=True):
        regressor = SKLearnRegressor(build, model_kwargs=options, fit_kwargs=FIT)
        regressor.set_score_request(sample_weight=False).set_fit_request(sample_weight=True)
        everything = [(np.arange(12), np.arange(12))]
        found = cross_validate(
            regressor, X, CODES, cv=everything, params={"sample_weight": weights}, return_estimator=True
        )
    close(found["estimator"][0].predict(X), trained(CODES[:, None], weights, **options)[:, 0])
