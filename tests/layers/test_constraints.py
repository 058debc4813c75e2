"""A CRF's marginals and allowed transitions, against a count of every path."""

import itertools

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
from helpers import FAILURES, batch, close, draw, randomize, scatter

import varseq_tf as vs

# The tags are O, B and I. I comes only after B or I, and no row ends on B.
BIO = {
    "allowed_transitions": [[1, 1, 0], [0, 0, 1], [1, 1, 1]],
    "allowed_starts": [True, True, False],
    "allowed_ends": np.array([1, 0, 1], bool),
}
SCORES = [3 * own for own in draw([4, 0, 1, 3], 3)]
X, TAGS = vs.ragged(SCORES), [[1, 2, 2, 0], [], [0], [0, 1, 2]]


def chances(crf, scores, rules):
    transitions, start, end = crf.get_weights()
    moves, starts, ends = (
        np.array(rules.get(name, np.ones(own.shape))) for name, own in zip(BIO, crf.weights, strict=True)
    )
    found = {}
    for path in itertools.product(range(3), repeat=len(scores)):
        total = (
            start[path[0]]
            + scores[range(len(path)), path].sum()
            + transitions[path[:-1], path[1:]].sum()
            + end[path[-1]]
            if path
            else 0
        )
        found[path] = np.exp(total) * (
            starts[path[0]] * moves[path[:-1], path[1:]].prod() * ends[path[-1]] if path else 1
        )
    return {path: own / sum(found.values()) for path, own in found.items()}


@pytest.mark.parametrize("rules", [{}, BIO, {"allowed_ends": [0, 1, 0]}], ids=["free", "BIO", "ends"])
@pytest.mark.slow
def test_marginals_paths_and_likelihoods(rules):
    crf, (padded, mask) = randomize(vs.layers.CRF(3, **rules)), scatter(SCORES, 3, "holes")
    counted = [chances(crf, own, rules) for own in SCORES]
    expected = np.concatenate(
        [sum(chance * np.eye(3)[list(path)] for path, chance in own.items()) for own in counted]
    )
    for got in (
        crf.marginals(X).values,
        crf.marginals(padded, mask)[mask],
        tf.function(crf.marginals)(X).values,
    ):
        close(got, expected)
        np.testing.assert_array_equal(got == 0, expected == 0)
    assert crf.decode(X).to_list() == [list(max(own, key=own.get)) for own in counted]
    every = list(counted[0])
    found = crf.log_likelihood(vs.ragged([SCORES[0]] * len(every)), vs.ragged(list(map(list, every))))
    close(np.exp(found), list(counted[0].values()))
    np.testing.assert_array_equal(found == -np.inf, [own == 0 for own in counted[0].values()])
    assert crf.marginals(batch([], 3)).shape[0] == 0


def test_the_gradient_of_the_likelihood_is_the_tags_less_their_marginals():
    crf = randomize(vs.layers.CRF(3, **BIO))
    with tf.GradientTape() as tape:
        tape.watch(X.values)
        total = crf.log_likelihood(X, vs.ragged(TAGS))
    of_scores, of_transitions = tape.gradient(total, [X.values, crf.transitions])
    close(of_scores, np.eye(3)[np.concatenate(TAGS).astype(int)] - crf.marginals(X).values)
    np.testing.assert_array_equal(of_transitions != 0, BIO["allowed_transitions"])


def tagger(**rules):
    return randomize(vs.Sequential([keras.Input((None, 3), ragged=True), vs.layers.CRF(3, **rules)]))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.slow
def test_the_loss_names_a_row_whose_tags_are_forbidden(traced):
    model, loss = (
        tagger(**BIO),
        vs.losses.PerStep(keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)),
    )
    run = (tf.function if traced else lambda own: own)(lambda y: loss(y, model(X)))
    expected = -sum(
        np.log(chances(model.layers[0], own, BIO)[tuple(tags)])
        for own, tags in zip(SCORES, TAGS, strict=True)
    )
    close(run(vs.ragged(TAGS)), expected / 8)
    assert np.isfinite(run(vs.ragged([*TAGS[:3], [0, -1, 2]])))
    for last in ([0, 2, 0], [2, 0, 0], [0, 0, 1], [1, -1, 1]):
        with pytest.raises(FAILURES, match="tags of row 3 are forbidden"):
            run(vs.ragged([*TAGS[:3], last]))
    with pytest.raises(ValueError, match="tags of row 3 are forbidden"):
        vs.losses.PerStep("sparse_categorical_crossentropy")(vs.ragged([*TAGS[:3], [0, 2, 0]]), model(X))


def test_a_length_with_no_path_and_wrong_rules_are_explained():
    crf = vs.layers.CRF(3, allowed_starts=[1, 0, 0], allowed_ends=[0, 1, 0])
    for method in (crf.decode, crf.marginals):
        with pytest.raises(ValueError, match="no path for row 2, which has 1 steps"):
            method(X)
    for rules in (
        {"allowed_starts": [1, 1]},
        {"allowed_ends": [0, 0, 0]},
        {"allowed_transitions": np.full((3, 3), 0.5)},
    ):
        with pytest.raises(ValueError, match=next(iter(rules))):
            vs.layers.CRF(3, **rules)


def test_label_smoothing_is_refused_only_where_tags_are_forbidden():
    loss = vs.losses.PerStep(keras.losses.CategoricalCrossentropy(label_smoothing=0.1))
    labels = vs.ragged([np.eye(3)[own] for own in TAGS])
    assert 0 < loss(labels, vs.layers.CRF(3)(X)) < 100
    with pytest.raises(ValueError, match="forbids some tags, so `label_smoothing`"):
        loss(labels, vs.layers.CRF(3, **BIO)(X))


def test_the_perplexity_of_a_path_is_refused():
    model = vs.Sequential([keras.Input((None, 3), ragged=True), vs.layers.CRF(3)])
    model.compile(loss="sparse_categorical_crossentropy", metrics=[vs.metrics.Perplexity()], run_eagerly=True)
    with pytest.raises(ValueError, match="a CRF gives its best path"):
        model.evaluate(SCORES, TAGS, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "onnx", "litert"])
def test_the_rules_survive_saving_and_exports(target, tmp_path):
    model, x = tagger(**BIO), vs.ragged([9 * own for own in draw([30, 1, 12], 3)])
    model.save(tmp_path / "model.keras")
    served = runtimes.export(keras.saving.load_model(tmp_path / "model.keras"), tmp_path / "model", target)
    assert not np.array_equal(model(x).values, tagger()(x).values)
    close(np.concatenate(list(served(x))), model(x).values)
