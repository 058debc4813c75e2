"""A subclassed vs.Model runs as its flat form would."""

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
import user_code as U
from helpers import all_close, close, draw, draw_ids, randomize
from keras import layers as K
from keras import ops
from one_by_one import slow_calls

import varseq_tf as vs

pytestmark = pytest.mark.filterwarnings("ignore:.*(mask attached|does not have a `build)")
LENGTHS = [5, 2, 3, 5]
ROWS, IDS = draw(LENGTHS, 4), [own + 1 for own in draw_ids(LENGTHS, 8)]
X = vs.ragged(ROWS)


@U.register
class Classifier(vs.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.project, self.block, self.head = K.Dense(4), U.ConvBiLstm(), K.Dense(2)

    def call(self, x, training=False):
        return self.head(ops.mean(self.block(self.project(x)), axis=1))

    def flat(self):
        inputs = keras.Input((None, 4), ragged=True)
        layers = [K.Dense(4), vs.layers.Conv1D(3, 3, padding="same"), K.BatchNormalization(momentum=0.5)]
        layers += [K.ReLU(), vs.layers.Bidirectional(vs.layers.LSTM(2, return_sequences=True))]
        model = vs.Sequential([inputs, *layers, vs.layers.GlobalPooling1D("mean"), K.Dense(2)])
        model.set_weights(self.get_weights())
        return model


class Language(vs.Model):
    def __init__(self, mask_zero=False):
        super().__init__()
        self.embed, self.conv = K.Embedding(9, 4, mask_zero=mask_zero), U.GatedConv()
        self.rnn = K.GRU(4, return_sequences=True)

    def call(self, ids):
        return self.rnn(self.conv(self.embed(ids))) @ ops.transpose(self.embed.embeddings)


def built(model, rows):
    model(vs.ragged(rows))
    return randomize(model)


def alone(model, rows):
    return [model.call(tf.constant(row[None]))[0] for row in rows]


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_it_trains_as_its_flat_form_does(replicas, strategy):
    with (strategy if replicas > 1 else tf.distribute.get_strategy()).scope():
        model = built(Classifier(), ROWS)
        flat = model.flat()
        for own in (model, flat):
            own.compile(keras.optimizers.SGD(0.5), "mse")
    logs = [own.fit(ROWS, np.eye(4, 2), epochs=2, shuffle=False, verbose=0).history for own in (model, flat)]
    all_close(*logs)
    all_close(model.get_weights(), flat.get_weights())
    close(model(X), alone(model, ROWS))


def test_fit_builds_it_and_a_file_keeps_it(tmp_path):
    model = Classifier()
    model.compile("sgd", "mse")
    model.fit(ROWS, np.eye(4, 2), verbose=0)
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(X), alone(model, ROWS))


@pytest.mark.parametrize("mask_zero", [False, True])
def test_token_ids_tied_weights_and_an_output_for_each_step(mask_zero):
    model = built(Language(mask_zero), IDS)
    expected = vs.ragged(alone(model, IDS))
    close(model.predict(IDS, batch_size=3, verbose=0), expected)
    if mask_zero:
        close(vs.ragged(model(keras.utils.pad_sequences(IDS))), expected)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(np.concatenate(IDS), expected.values)
    close(model.fit(IDS, IDS, verbose=0).history["loss"], [np.mean(losses)])
    assert model.predict([IDS[0][:0]], verbose=0).to_list() == [[]]


def test_several_inputs_and_outputs():
    class Matcher(vs.Model):
        def __init__(self):
            super().__init__()
            self.attend, self.read = K.MultiHeadAttention(2, 2), K.GRU(4)

        def call(self, inputs, scale=1.0):
            steps = self.attend(inputs["a"], inputs["b"]) * inputs["static"][:, None]
            return {"steps": steps * scale, "whole": self.read(steps, initial_state=inputs["static"])}

    model, x = Matcher(), {"a": ROWS, "b": draw([1, 4, 2, 2], 4), "static": draw([4], 4)[0]}
    got = model.predict(x, batch_size=3, verbose=0)
    for row in range(4):
        expected = model.call({name: tf.constant(own[row][None]) for name, own in x.items()})
        all_close([own[row] for own in got.values()], [own[0] for own in expected.values()])
    scaled = model({"a": X, "b": vs.ragged(x["b"]), "static": x["static"]}, scale=2.0)
    close(scaled["steps"], 2 * got["steps"])


def test_explain_layer_outputs_and_check_invariance_see_inside():
    model = built(Classifier(name="whole"), ROWS)
    assert "whole (Classifier): once" in vs.explain(model) and not slow_calls(model)
    outputs = vs.layer_outputs(model, ROWS)
    close(outputs[model.project.name].values, model.project(X.values))
    close(outputs[model.head.name], model(X))
    vs.testing.check_invariance(model, ROWS)


def test_it_can_be_a_layer_of_another_model():
    inner = Classifier()
    model = randomize(vs.Sequential([keras.Input((None, 4), ragged=True), inner]))
    close(model(X), alone(inner, ROWS))


class Lengths(vs.Model):
    def __init__(self):
        super().__init__()
        self.rnn = vs.layers.GRU(2)

    def call(self, x):
        return self.rnn(x) * tf.cast(x.row_lengths(), tf.float32)[:, None]


class Either(Lengths):
    def call(self, x):
        return self.rnn(x * 2 if isinstance(x, tf.RaggedTensor) else x)


class Keeps(Lengths):
    def call(self, x):
        self.code = self.rnn(x)
        return self.code


@pytest.mark.filterwarnings("ignore:.*needs ragged input")
@pytest.mark.parametrize("kind", [Lengths, Either, Keeps])
def test_one_gets_a_ragged_row_only_if_it_fails_on_a_dense_one(kind):
    model = built(kind(), ROWS)
    close(model.predict(ROWS, verbose=0), model.call(X) if kind is Lengths else alone(model, ROWS))
    assert bool(slow_calls(model)) == (kind is Lengths)


def test_one_of_tensorflows_operations():
    class WithTensorFlow(Classifier):
        def call(self, x):
            return tf.reduce_sum(tf.nn.softmax(self.project(x), 1) * x, 1)

    model = built(WithTensorFlow(), ROWS)
    close(model.predict(ROWS, verbose=0), alone(model, ROWS))


def test_one_that_would_mix_the_steps_of_its_rows():
    class Centred(vs.Model):
        def call(self, x):
            return x - tf.reduce_mean(x)

    all_close(list(Centred()(X)), [row - row.mean() for row in ROWS])


def test_what_it_does_to_its_rows_vectors_is_as_in_keras():
    class Contrastive(vs.Model):
        def call(self, x):
            vectors = tf.math.l2_normalize(ops.mean(x, 1), 1)
            scores = vectors @ tf.transpose(vectors)
            return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(x)[0]), scores)

    close(Contrastive()(X), Contrastive().call(np.stack([row.mean(0, keepdims=True) for row in ROWS])))


def test_it_adds_a_loss_of_its_rows_vectors():
    class Penalised(vs.Model):
        def __init__(self):
            super().__init__()
            self.rnn = K.GRU(2)

        def call(self, x):
            code = self.rnn(x)
            self.add_loss(ops.mean(code**2))
            return code

    model = built(Penalised(), ROWS)
    codes = np.array(alone(model, ROWS))
    model.compile("sgd", "mse")
    close(model.fit(ROWS, codes, verbose=0).history["loss"], [np.mean(codes**2)])
    assert np.mean(model(X) ** 2) < np.mean(codes**2) and len(model.losses) == 1


def test_a_decoder_steps_on_dense_tokens_beside_a_ragged_source():
    class Translator(Language):
        def call(self, pair):
            source, tokens = map(self.embed, pair)
            return self.rnn(tokens, initial_state=ops.mean(source, 1))

    model, tokens = Translator(mask_zero=True), np.array([[1, 2]] * 4)
    whole = model([vs.ragged(IDS), vs.ragged(tokens)])
    _, states = vs.step(model, [vs.ragged(IDS), tokens[:, :1]])
    close(vs.ragged(vs.step(model, [vs.ragged(IDS), tokens[:, 1:]], states)[0]), whole[:, 1:])


def test_takes_ragged():
    class Told(Lengths):
        takes_ragged = True

        def call(self, x):
            seen.append(type(x))
            return self.rnn(x)

    seen = []
    Told().predict(ROWS, verbose=0)
    assert seen[-1] is tf.RaggedTensor and keras.KerasTensor not in seen


def test_it_streams():
    model, states, pieces = built(Language(), IDS), None, []
    for chunk in vs.data.chunks(vs.ragged(IDS), steps=2):
        output, states = vs.step(model, chunk, states)
        pieces.append(output)
    all_close(list(tf.concat(pieces, 1)), alone(model, IDS))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "onnx", "litert"])
def test_it_exports(target, tmp_path):
    model = built(Classifier(), ROWS)
    close(np.array(runtimes.export(model, tmp_path / "whole", target)(X)), alone(model, ROWS), 1e-4)
    model = built(Language(), IDS)
    served = runtimes.export(model, tmp_path / "stream", target, stream=True)
    all_close(list(served(vs.ragged(IDS), chunk=2)), alone(model, IDS), 1e-4)
