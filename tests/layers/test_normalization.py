"""vs.layers.Normalization on constant features, and on one vector for each row."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from helpers import all_close, close, draw

import varseq_tf as vs
from varseq_tf.layers import Normalization

SIGNS = np.array([1.0, -1, 1, -1])


@pytest.mark.parametrize(
    "seen", [0 * SIGNS, 0 * SIGNS + 0.1, 37 + 4e-6 * SIGNS, 1 + 1e-7 * SIGNS, 1e-16 * SIGNS]
)
def test_a_constant_feature_is_only_shifted(seen):
    new = vs.ragged([[[seen[0] + 2]], np.zeros((0, 1))])
    layer, inverse = Normalization(), Normalization(invert=True)
    layer.adapt([seen[:, None]])
    inverse.adapt([seen[:, None]])
    close(layer(new).values, [[2]])
    close(inverse(layer(new)), new)
    close(Normalization(mean=seen.mean(), variance=seen.var())(new).values, [[2]])


@pytest.mark.parametrize("seen", [1e-6 * SIGNS, 1e-8 * SIGNS, 1e6 + SIGNS, 2.0**30 + 128 * SIGNS])
def test_a_small_spread_is_scaled_as_in_keras(seen):
    ours, theirs = Normalization(), keras.layers.Normalization()
    ours.adapt([seen[:, None]])
    theirs.adapt(seen[None, :, None])
    close(ours(vs.ragged([seen[:, None]])).values, theirs(seen[None, :, None])[0])


@pytest.mark.parametrize("form", [np.asarray, lambda x: tf.data.Dataset.from_tensor_slices(x).batch(2)])
def test_one_vector_for_each_row(form):
    (vectors,) = draw([5], 3)
    ours, theirs = Normalization(), keras.layers.Normalization()
    ours.adapt(form(vectors))
    theirs.adapt(vectors)
    all_close(ours.get_weights(), theirs.get_weights())
    close(ours(vectors), theirs(vectors))
    assert ours(vectors[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Normalization().adapt([[1.0, 2.0], [3.0, 4.0]]), "axis=None"),
        (lambda: Normalization()(tf.ones((2, 2)), mask=tf.eye(2, dtype=bool)), "axis=None"),
        (lambda: Normalization().adapt(np.array([[1.0], [np.nan]])), "NaN"),
        (lambda: Normalization().adapt(np.array([[1e30], [-1e30]])), "variance that fits float32"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.slow
def test_constant_columns_in_a_model_that_is_saved_streamed_and_exported(tmp_path):
    steps, static = keras.Input((None, 2), ragged=True, name="steps"), keras.Input((2,), name="static")
    seen, scales = np.array([[1.0, 0], [1, 4]]), [Normalization(), Normalization()]
    scales[0].adapt([seen])
    scales[1].adapt(seen)
    joined = [scales[0](steps), vs.layers.RepeatLike()([scales[1](static), steps])]
    model = vs.Model([steps, static], keras.layers.Concatenate()(joined))
    x, expected = [vs.ragged([[[0.0, 6]]]), np.array([[3, 0]], "float32")], [[-1, 2, 2, -1]]
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras").predict(x, verbose=0).values, expected)
    close(vs.step(model, x)[0].values, expected)

    request = {"steps_sequences": x[0].to_tensor().numpy(), "steps_lengths": [1], "static_inputs": x[1]}
    vs.export(model, tmp_path / "model.onnx", format="onnx")
    close(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["outputs"], request)[0][0], expected)
