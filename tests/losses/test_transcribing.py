"""Lists of the best paths, alignments and skipped rows, against a count of every path."""

import collections
import itertools

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
from helpers import FAILURES, all_close, batch, close, draw, python, randomize, scatter

import varseq_tf as vs
from varseq_tf._compat import keras_names

SCORES = draw([4, 0, 1, 5, 2], 3)
X = vs.ragged(SCORES)


def paths(scores, blank):
    """Each path, its labels and its log-probability."""
    chances = scores - np.log(np.exp(scores.astype(float)).sum(1, keepdims=True))
    for path in itertools.product(range(3), repeat=len(scores)):
        labels = tuple(own for own, _ in itertools.groupby(path) if own != blank % 3)
        yield path, labels, sum(chances[step, own] for step, own in enumerate(path))


def in_each_form(function):
    """Its results on ragged scores, on masked ones, and in a graph."""
    padded, mask = scatter(SCORES, 3, "holes")
    spec = tf.RaggedTensorSpec([None, None, 3], ragged_rank=1)
    return (
        function(X),
        function(keras_names.with_mask(padded, mask)),
        tf.function(function, input_signature=[spec])(X),
    )


@pytest.mark.parametrize("blank", [0, 1, -1])
def test_top_paths(blank):
    for labels, totals in in_each_form(lambda x: vs.ctc_decode(x, beam_width=64, top_paths=7, blank=blank)):
        assert labels.dtype == tf.int32 and labels.ragged_rank == 2
        for scores, found, chances in zip(SCORES, labels.to_list(), totals, strict=True):
            counted = collections.Counter()
            for _, own, chance in paths(scores, blank):
                counted[own] += np.exp(chance)
            assert found == [list(own) for own, _ in counted.most_common(7)]
            close(chances, [np.log(own) for _, own in counted.most_common(7)])


def plain_beam_search(scores, width):
    """The textbook search, which tries every class after every prefix."""
    beams = {(): (1.0, 0.0)}
    for chances in np.exp(scores) / np.exp(scores).sum(1, keepdims=True):
        grown = collections.defaultdict(lambda: np.zeros(2))
        for prefix, (on_blank, on_label) in beams.items():
            grown[prefix] += (
                (on_blank + on_label) * chances[0],
                on_label * chances[prefix[-1] if prefix else 0],
            )
            for label in range(1, len(chances)):
                before = on_blank + (0 if prefix[-1:] == (label,) else on_label)
                grown[(*prefix, label)][1] += before * chances[label]
        beams = dict(sorted(grown.items(), key=lambda item: -item[1].sum())[:width])
    return {prefix: np.log(sum(parts)) for prefix, parts in beams.items() if sum(parts)}


@pytest.mark.parametrize(("classes", "width"), [(2, 3), (3, 2), (3, 5), (40, 2), (12, 9)])
def test_a_narrow_beam_keeps_what_the_plain_search_keeps(classes, width):
    rows = [row.astype(float) for row in draw([60, 0, 3, 25, *[12] * 20], classes)]
    for row in rows[::2]:
        row[row < np.minimum(-0.3, row.max(1, keepdims=True))] = -np.inf
    labels, totals = vs.ctc_decode(vs.ragged(rows, dtype="float64"), beam_width=width, top_paths=width)
    for row, found, chances in zip(rows, labels.to_list(), totals.to_list(), strict=True):
        expected = plain_beam_search(row, width)
        assert found == list(map(list, expected))
        close(chances, list(expected.values()), 1e-9)


def test_minus_infinity_anywhere():
    """Every pattern of impossible classes in three steps, and some in five."""
    possible = [own for own in itertools.product([0, -np.inf], repeat=3) if 0 in own]
    patterns = [*itertools.product(possible, repeat=3), *itertools.combinations(possible, 5)]
    rows = [own + np.float32(row) for own, row in zip(draw(map(len, patterns), 3), patterns, strict=True)]
    labels, totals = vs.ctc_decode(rows, beam_width=64, top_paths=64)
    best, best_path, of_one_label = [], [], []
    for row, found, chances in zip(rows, labels.to_list(), totals.to_list(), strict=True):
        counted, every = collections.Counter(), list(paths(row, 0))
        for _, own, chance in every:
            counted[own] += np.exp(chance)
        assert found == [list(own) for own, _ in (+counted).most_common()]
        close(np.exp(chances), [chance for _, chance in (+counted).most_common()])
        best.append(found[0])
        best_path.append(max(chance for _, own, chance in every if list(own) == found[0]))
        of_one_label.append(counted[(1,)])
    close(vs.ctc_align(rows, best)[1], best_path)
    x = vs.ragged(rows)
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        losses = vs.losses.CTC(reduction=None)([[1]] * len(rows), x)
    close(np.exp(-losses), of_one_label)
    assert np.array_equal(np.isinf(losses), np.equal(of_one_label, 0))
    assert np.isfinite(tape.gradient(losses, x.values)).all()


def test_probabilities_are_read_as_such_row_by_row():
    chances = [np.exp(row) / np.exp(row).sum(1, keepdims=True) for row in SCORES]
    labels, by_hand = [[1, 1], [], [2], [2, 1, 1], []], np.eye(3, dtype="float32")[[1, 0, 2]]
    for read in (
        lambda x: vs.ctc_decode(x, beam_width=8, top_paths=3),
        lambda x: vs.ctc_decode(x, top_paths=1),
        lambda x: vs.ctc_align(x, [*labels, [1]]),
    ):
        expected = read([*SCORES, by_hand + 5])
        all_close(read([*chances, by_hand]), expected)
        all_close(read([*chances[:3], *SCORES[3:], by_hand]), expected)
    x = keras.Input((None, 3), ragged=True)
    model = vs.Model(x, vs.ctc_decode(keras.layers.Softmax()(x), beam_width=8, top_paths=1))
    for scale in (1, 1e4):
        all_close(model(X * scale), vs.ctc_decode(X * scale, beam_width=8, top_paths=1))


def test_the_widest_beam_gives_all_the_sequences_of_short_rows():
    labels, totals = vs.ctc_decode([np.zeros((2, 3)), np.zeros((1, 3))], beam_width=2**16, top_paths=2**16)
    assert [sorted(row) for row in labels.to_list()] == [[[], [1], [1, 2], [2], [2, 1]], [[], [1], [2]]]
    close(tf.reduce_sum(tf.exp(totals), 1), [1, 1])


def test_one_path_and_no_rows():
    for width in (1, 3):
        labels, totals = vs.ctc_decode(X, beam_width=width, top_paths=1)
        assert labels.values.to_list() == vs.ctc_decode(X, beam_width=width).to_list()
        assert vs.ctc_decode(batch([], 3), beam_width=width, top_paths=width)[0].to_list() == []
        if width == 1:
            close(totals.values, [max(chance for *_, chance in paths(own, 0)) for own in SCORES])
    with pytest.raises(ValueError, match="wider beam"):
        vs.ctc_decode(X, top_paths=2)


@pytest.mark.parametrize("blank", [0, -1])
def test_alignment(blank):
    labels = [[(own + blank) % 3 for own in row] for row in ([1, 1], [], [2], [2, 1, 1], [])]
    for spans, totals in in_each_form(lambda x: vs.ctc_align(x, labels, blank=blank)):
        assert spans.dtype == tf.int32 and spans.shape[2] == 2
        for scores, wanted, found, total in zip(SCORES, labels, spans.to_list(), totals, strict=True):
            chance, path = max(
                (chance, path) for path, own, chance in paths(scores, blank) if list(own) == wanted
            )
            runs = [
                list(steps)
                for own, steps in itertools.groupby(range(len(path)), path.__getitem__)
                if own != blank % 3
            ]
            assert found == [[own[0], own[-1] + 1] for own in runs]
            close(total, chance)
    assert vs.ctc_align(batch([], 3), tf.zeros([0, 0], tf.int32))[0].to_list() == []


@pytest.mark.parametrize("traced", [False, True])
def test_labels_that_cannot_be_aligned_are_named(traced):
    align = tf.function(vs.ctc_align) if traced else vs.ctc_align
    scores = vs.ragged([np.zeros((2, 3)), [[0, 0, -np.inf]] * 2])
    for labels, message in (([[1], [1, 1]], "Row 1 is too short"), ([[2], [2]], "row 1 cannot be aligned")):
        with pytest.raises(FAILURES, match=message):
            align(scores, vs.ragged(labels))


_LONG = """
import resource, numpy as np, varseq_tf as vs
labels = np.arange(3000) % 29 + 1
scores = 9 * np.eye(30, dtype="float32")[np.repeat(labels, 10)]
vs.ctc_align([scores[:20]], [labels[:2]])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
spans, _ = vs.ctc_align([scores, *[scores[:10]] * 30], [labels, *[labels[:1]] * 30])
assert spans[1:].to_list() == [[[0, 10]]] * 30
assert (spans[0].numpy() == 10 * np.arange(3000)[:, None] + [0, 10]).all()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


@pytest.mark.slow
def test_a_long_alignment_takes_a_byte_for_each_step_and_place():
    assert float(python("-c", _LONG).stdout) < 400  # MiB. The bytes are 172.


@pytest.mark.parametrize("traced", [False, True])
def test_rows_that_are_too_short_can_be_skipped(traced):
    labels, kept, weights = [[1, 1], [2], [1, 2], [2], [1]], [0, 3, 4], np.arange(1.0, 6.0)
    loss = vs.losses.CTC.from_config(vs.losses.CTC(too_short="skip").get_config())

    def run(loss, x, y, weights):
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            value = loss(y, x, weights)
        return value, x.with_values(tf.convert_to_tensor(tape.gradient(value, x.values)))

    value, gradient = (tf.function(run) if traced else run)(loss, X, vs.ragged(labels), weights)
    expected = run(vs.losses.CTC(), tf.gather(X, kept), tf.gather(vs.ragged(labels), kept), weights[kept])
    close(value, expected[0])
    close(tf.gather(gradient, kept), expected[1])
    assert not np.any(gradient[2]) and float(loss([[1, 2]], [SCORES[2]])) == 0


def transcriber(ragged=True, **options):
    x = keras.Input((None, 3), ragged=ragged)
    dense = keras.layers.Dense(3, use_bias=False, kernel_initializer="identity")
    return vs.Model(x, vs.ctc_decode(dense(x if ragged else keras.layers.Masking()(x)), **options))


@pytest.mark.parametrize("options", [{}, {"beam_width": 4, "top_paths": 2, "blank": -1}])
def test_a_model_can_end_in_decoding(options, tmp_path):
    expected = [own.to_list() for own in keras.tree.flatten(vs.ctc_decode(X, **options))]
    transcriber(**options).save(tmp_path / "model.keras")
    for model, x in (
        (keras.saving.load_model(tmp_path / "model.keras"), SCORES),
        (transcriber(False, **options), X.to_tensor()),
    ):
        assert [own.to_list() for own in keras.tree.flatten(model.predict(x, 2, verbose=0))] == expected


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "onnx", "litert"])
def test_greedy_decoding_is_exported_and_streams(target, tmp_path):
    rows = [*draw([30, 9], 3), np.eye(3, dtype="float32")[[0, 0, 0]]]
    served = runtimes.export(transcriber(), tmp_path / "model", target, stream=True)
    for row, expected in zip(rows, vs.ctc_decode(rows).to_list(), strict=True):
        heard, state = [], np.zeros((1, 1))
        for start in range(0, len(row), 2):
            lengths = {} if target == "litert" else {"lengths": [len(row[start : start + 2])]}
            reply = served.request(sequences=row[None, start : start + 2], state_0=state, **lengths)
            state, count = reply["state_0"], reply.get("output_lengths", [None])[0]
            heard += reply["outputs"][0, :count].tolist()
        assert heard == expected


@pytest.mark.slow
def test_a_beam_is_exported_in_a_saved_model_only(tmp_path):
    x = keras.Input((None, 3), ragged=True)
    labels, totals = vs.ctc_decode(keras.layers.Dense(3)(x), beam_width=4, top_paths=3)
    model = randomize(vs.Model(x, {"labels": labels, "totals": totals}))
    vs.export(model, tmp_path / "model")
    loaded = tf.saved_model.load(tmp_path / "model")
    assert loaded.serve(X)["labels"].to_list() == model(X)["labels"].to_list()
    with pytest.raises(ValueError, match=r"CtcDecode.* cannot be exported to ONNX"):
        vs.export(transcriber(beam_width=2), tmp_path / "model.onnx", format="onnx")
