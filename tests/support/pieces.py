"""Pieces of random graphs. Each takes [rows, steps, 4], symbolic or dense, and knows nothing of lengths."""

import keras
import numpy as np
from keras import layers as K
from keras import ops

import varseq_tf as vs

L = vs.layers


def using(function, *makers):
    """A piece with layers of its own, which are made afresh for each graph."""

    def make():
        layers = [maker() for maker in makers]

        def piece(h):
            return function(h, *layers)

        piece.layers = layers
        return piece

    return make


def layers_of(piece):
    return [piece] if isinstance(piece, keras.Layer) else piece.layers


def one(maker):
    return using(lambda h, layer: layer(h), maker)


def dense():
    return K.Dense(4, "tanh")


def normalization(source):
    """Built at once: inside a block, Keras would build it in a graph that it throws away."""
    layer = source.Normalization(mean=[1.0, 2, 3, 4], variance=[4.0, 3, 2, 1])
    layer.build((None, None, 4))
    return layer


def attention():
    return K.MultiHeadAttention(2, 3)


class Block(keras.Layer):
    """A user's Transformer block, written with no thought of padding."""

    def build(self, shape):
        self.attend, self.norm = attention(), K.LayerNormalization()
        self.attend.build(shape, shape)
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x + self.attend(x, x))


class FirstToken(keras.Layer):
    def build(self, shape):
        self.token = self.add_weight(shape=(1, 1, 4))

    def call(self, x):
        return ops.concatenate([ops.tile(self.token, [ops.shape(x)[0], 1, 1]), x], axis=1)


def nested_model():
    inputs = keras.Input((None, 4))
    return keras.Model(inputs, inputs + K.Conv1D(4, 3, padding="same")(dense()(inputs)))


def by_hand(h, project):
    scores = ops.softmax(ops.matmul(project(h), ops.transpose(h, (0, 2, 1))) / 2)
    return ops.matmul(scores, h)


def with_scores(h, attend):
    _, scores = attend(h, h, return_attention_scores=True)
    return ops.matmul(ops.mean(scores, axis=1), h)


def with_state(h, encoder, decoder):
    return decoder(h, initial_state=encoder(h))


# These treat each step by itself.
STEPWISE = {
    "Dense": one(dense),
    "Dense, own activation": one(lambda: K.Dense(4, lambda x: x * ops.sigmoid(x))),
    "Dropout": one(lambda: K.Dropout(0.5)),
    "GaussianNoise": one(lambda: K.GaussianNoise(1.0)),
    "Activation": one(lambda: K.Activation("gelu")),
    "LeakyReLU": one(K.LeakyReLU),
    "PReLU": one(lambda: K.PReLU(shared_axes=[1])),
    "Softmax": one(K.Softmax),
    "LayerNormalization": one(lambda: K.LayerNormalization(axis=2)),
    "LayerNormalization, last axis": one(K.LayerNormalization),
    "RMSNormalization": one(K.RMSNormalization),
    "ones_like": using(lambda h: ops.where(ops.zeros_like(h, "bool"), h, ops.ones_like(h)) + h),
    "BatchNormalization": one(K.BatchNormalization),
    "UnitNormalization": one(K.UnitNormalization),
    "Normalization": one(lambda: normalization(K)),
    "Rescaling": one(lambda: K.Rescaling(0.5, 1)),
    "EinsumDense": one(lambda: K.EinsumDense("abc,cd->abd", (None, 4))),
    "Keras's TimeDistributed": one(lambda: K.TimeDistributed(dense())),
    "Reshape of features": using(
        lambda h, a, b: b(a(h)), lambda: K.Reshape((-1, 2, 2)), lambda: K.Reshape((-1, 4))
    ),
    "Lambda of a step": one(lambda: K.Lambda(lambda x: x * ops.sum(x, axis=-1, keepdims=True) / 4)),
    "+": using(lambda h, layer: h + layer(h), dense),
    "Multiply": using(lambda h, layer, merge: merge([h, layer(h)]), dense, K.Multiply),
    "Maximum": using(lambda h, layer, merge: merge([h, layer(h)]), dense, K.Maximum),
    "Concatenate": using(lambda h, merge, layer: layer(merge([h, h * h])), K.Concatenate, dense),
    "constants": using(lambda h: 1 - h * np.arange(4, dtype="float32") / 3),
    "where": using(lambda h: ops.where(h > 0, h, ops.sin(h))),
    "slices of features": using(lambda h: ops.concatenate([h[..., 2:], h[:, :, :2]], axis=-1)),
    "a gate": using(lambda h: h * ops.sigmoid(h[:, :, 0])[..., None]),
}
# These keep the lengths.
SAME = {
    "Conv1D": one(lambda: K.Conv1D(4, 3, padding="same")),
    "SeparableConv1D": one(lambda: K.SeparableConv1D(4, 2, padding="same")),
    "DepthwiseConv1D": one(lambda: K.DepthwiseConv1D(3, padding="same")),
    "AveragePooling1D": one(lambda: K.AveragePooling1D(3, 1, "same")),
    "GroupNormalization": one(lambda: K.GroupNormalization(2, epsilon=0.1)),
    "SpatialDropout1D": one(lambda: K.SpatialDropout1D(0.5)),
    "LSTM": one(lambda: K.LSTM(4, return_sequences=True)),
    "GRU, backwards": one(lambda: K.GRU(4, return_sequences=True, go_backwards=True)),
    "Bidirectional": one(lambda: K.Bidirectional(K.SimpleRNN(2, return_sequences=True))),
    "initial state": using(with_state, lambda: L.GRU(4), lambda: K.GRU(4, return_sequences=True)),
    "MultiHeadAttention": using(lambda h, attend, add: add([h, attend(h, h)]), attention, K.Add),
    "causal attention": using(lambda h, attend: attend(h, h, use_causal_mask=True) + h, attention),
    "cross attention": using(lambda h, attend: attend(h, h[:, ::2]), attention),
    "attention scores": using(with_scores, attention),
    "attention by hand": using(by_hand, dense),
    "Attention": using(lambda h, attend: attend([h, h]), K.Attention),
    "AdditiveAttention": using(lambda h, attend: attend([h, h]), K.AdditiveAttention),
    "Dot": using(lambda h, a, b: b([a([h, h]) / 9, h]), lambda: K.Dot(2), lambda: K.Dot((2, 1))),
    "Permute": using(lambda h, layer: layer(ops.cumsum(layer(h), axis=2)), lambda: K.Permute((2, 1))),
    "Reshape": one(lambda: K.Reshape((-1, 4))),
    "softmax over steps": one(lambda: K.Softmax(axis=1)),
    "activation over steps": one(lambda: K.Dense(4, lambda x: ops.softmax(x, axis=1))),
    "Lambda of a row": one(lambda: K.Lambda(lambda x: x - ops.mean(x, axis=1, keepdims=True) / 2)),
    "flip": using(lambda h: ops.flip(h, axis=1) + h / 2),
    "cumsum": using(lambda h: ops.cumsum(h, axis=1) / 3),
    "less the first step": using(lambda h: h - h[:, :1] / 2),
    "times the mean": using(lambda h: h * ops.mean(h, axis=1, keepdims=True)),
    "plus a row's vector": using(
        lambda h, pool, add: add([h, pool(h)]), lambda: L.GlobalPooling1D("max"), K.Add
    ),
    "a user's block": one(Block),
    "nested model": one(nested_model),
    "nested Sequential": one(lambda: keras.Sequential([dense(), K.Conv1D(4, 2, padding="causal")])),
    "our LSTM": one(lambda: L.LSTM(4, return_sequences=True)),
    "our Bidirectional": one(lambda: L.Bidirectional(L.GRU(2, return_sequences=True))),
    "our TimeDistributed": one(lambda: L.TimeDistributed(dense())),
    "our DepthwiseConv1D": one(lambda: L.DepthwiseConv1D(2, padding="same")),
    "our MultiHeadAttention": using(lambda h, attend: h + attend(h, h), lambda: L.MultiHeadAttention(2, 2)),
    "our AdditiveAttention": using(
        lambda h, attend: attend([h, h], use_causal_mask=True), L.AdditiveAttention
    ),
    "our SpatialDropout1D": one(lambda: L.SpatialDropout1D(0.5)),
    "our Normalization": one(lambda: normalization(L)),
    "our PositionEmbedding": one(L.PositionEmbedding),
    "our RepeatLike": using(lambda h, pool, repeat: h * repeat([pool(h), h]), lambda: L.GRU(4), L.RepeatLike),
    "our PerSequence": one(lambda: L.PerSequence(K.Conv1D(4, 3, padding="same"))),
}
# These change the lengths, but leave a row of two steps or more with at least one.
RESIZING = {
    "MaxPooling1D": one(lambda: K.MaxPooling1D(2)),
    "valid Conv1D": one(lambda: K.Conv1D(4, 2)),
    "Conv1DTranspose": one(lambda: K.Conv1DTranspose(4, 3, 2)),
    "UpSampling1D": one(K.UpSampling1D),
    "ZeroPadding1D": one(lambda: K.ZeroPadding1D((1, 2))),
    "Cropping1D": one(lambda: K.Cropping1D((1, 0))),
    "Reshape of steps": using(lambda h, shape, layer: layer(shape(h)), lambda: K.Reshape((-1, 2)), dense),
    "differences": using(lambda h: h[:, 1:] - h[:, :-1]),
    "joined in time": using(lambda h, join: join([h, h[:, ::2]]), lambda: K.Concatenate(axis=1)),
    "a first token": one(FirstToken),
    "our SeparableConv1D": one(lambda: L.SeparableConv1D(4, 3, strides=2, padding="same")),
    "our MaxPooling1D": one(lambda: L.MaxPooling1D(2, padding="same")),
    "our AveragePooling1D": one(lambda: L.AveragePooling1D(3, 2, "same")),
    "our Conv1D": one(lambda: L.Conv1D(4, 2, strides=2, padding="same")),
}
# These end a graph with one vector for each row.
HEADS = {
    "last step": using(lambda h: h[:, -1]),
    "GlobalAveragePooling1D": one(K.GlobalAveragePooling1D),
    "GlobalMaxPooling1D": one(K.GlobalMaxPooling1D),
    "sum": using(lambda h: ops.sum(h, axis=1)),
    "var": using(lambda h: ops.var(h, axis=1)),
    "last GRU state": one(lambda: K.GRU(3)),
    "Flatten": using(lambda h, flat: ops.max(flat(h), axis=1, keepdims=True), K.Flatten),
    "our FinalState": one(lambda: L.FinalState(bidirectional=False)),
    "our AttentionPooling1D": one(lambda: L.AttentionPooling1D(3)),
}
ALL = STEPWISE | SAME | RESIZING | HEADS
