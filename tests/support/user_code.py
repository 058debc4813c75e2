"""Blocks as people write them: for one dense sequence of 4 features, with no thought of lengths."""

import keras
import tensorflow as tf
from keras import layers as K
from keras import ops

register = keras.saving.register_keras_serializable("tests")


@register
class Transformer(keras.Layer):
    def __init__(self, causal=False, **kwargs):
        super().__init__(**kwargs)
        self.causal, self.attend = causal, K.MultiHeadAttention(2, 2)
        self.widen = keras.Sequential([K.Dense(6, "gelu"), K.Lambda(ops.tanh), K.Dense(4)])
        self.norms, self.drop = [K.LayerNormalization(epsilon=0.1) for _ in range(2)], K.Dropout(0.0)

    def call(self, x, training=False, mask=None):
        allowed = None if mask is None else ops.cast(mask[:, None, :], "int32")
        attended = self.attend(x, x, attention_mask=allowed, use_causal_mask=self.causal)
        x = self.norms[0](x + self.drop(attended, training=training))
        return self.norms[1](x + self.widen(x))


@register
class ConvBiLstm(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv, self.norm = K.Conv1D(3, 3, padding="same"), K.BatchNormalization(momentum=0.5)
        self.rnn = K.Bidirectional(K.LSTM(2, return_sequences=True))

    def call(self, x):
        return self.rnn(ops.relu(self.norm(self.conv(x))))


@register
class GatedConv(keras.Layer):
    def build(self, shape):
        self.conv = K.Conv1D(8, 2, padding="causal", dilation_rate=2)
        self.conv.build(shape)

    def call(self, x):
        values, gates = ops.split(self.conv(x), 2, axis=-1)
        return K.Add()([x, ops.tanh(values) * ops.sigmoid(gates)])


class SqueezeExcite(keras.Layer):
    def __init__(self):
        super().__init__()
        self.pool, self.down, self.up = K.GlobalAveragePooling1D(), K.Dense(2, "tanh"), K.Dense(4, "sigmoid")

    def call(self, x, mask=None):
        return x * ops.expand_dims(self.up(self.down(self.pool(x, mask=mask))), 1)


class SqueezeExciteByReshape(SqueezeExcite):
    def call(self, x):
        gates = K.Reshape((1, x.shape[-1]))(self.up(self.down(ops.max(x, axis=1))))
        return K.Multiply()([x, gates])


@register
class AttentionPooling(keras.Layer):
    def build(self, shape):
        self.kernel, self.bias, self.query = (self.add_weight(shape=s) for s in ((4, 3), (3,), (3, 1)))

    def call(self, x):
        scores = ops.matmul(ops.tanh(ops.dot(x, self.kernel) + self.bias), self.query)
        return ops.sum(x * ops.softmax(scores, axis=1), axis=1)


class PoolingByEinsum(AttentionPooling):
    def call(self, x):
        scores = ops.squeeze(ops.tensordot(ops.tanh(x @ self.kernel), self.query, 1), -1)
        return ops.einsum("bt,btf->bf", ops.softmax(scores), x)


class PoolingByExp(AttentionPooling):
    def call(self, x, mask=None):
        weights = ops.exp(ops.sum(ops.tanh(x @ self.kernel) * self.bias, -1))
        if mask is not None:
            weights *= ops.cast(mask, weights.dtype)
        weights /= ops.sum(weights, axis=1, keepdims=True) + 1e-7
        return ops.sum(x * weights[..., None], axis=1)


class PoolingByTranspose(AttentionPooling):
    def call(self, x):
        weights = ops.softmax(x @ self.kernel, axis=1)
        heads = ops.matmul(ops.transpose(weights, (0, 2, 1)), x) + ops.swapaxes(weights, -1, 1) @ (x * x)
        first = weights[:, :, 0][:, None, :] @ x + ops.expand_dims(weights[:, :, 1], 1) @ x
        return ops.mean(heads, axis=1) + first[:, 0]


class InstanceNorm(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="zeros")

    def call(self, x):
        mean = ops.mean(x, axis=1, keepdims=True)
        return (x - mean) / ops.sqrt(ops.var(x, axis=1, keepdims=True) + 0.1) * (1 + self.scale)


class NormalizedWeight(keras.Layer):
    """What it multiplies by is worked out from its weights in each call."""

    def build(self, shape):
        self.direction, self.length = self.add_weight(shape=(4, 4)), self.add_weight(shape=(4,))

    def call(self, x):
        kernel = self.direction / ops.norm(self.direction, axis=0) * tf.exp(self.length)
        return ops.cumsum(x @ kernel, axis=1)


class Tied(keras.Layer):
    def build(self, shape):
        self.dense, self.rnn = K.Dense(4), K.GRU(4, return_sequences=True)
        self.dense.build(shape), self.rnn.build(shape)

    def call(self, x):
        h = self.rnn(self.dense(self.rnn(self.dense(x))))
        return ops.matmul(h, ops.transpose(self.dense.kernel))


class Seq2Seq(keras.Layer):
    def __init__(self):
        super().__init__()
        self.encoder = K.LSTM(4, return_sequences=True, return_state=True)
        self.decoder, self.attend = K.LSTM(4, return_sequences=True), K.Attention()

    def call(self, x):
        memory, *states = self.encoder(ops.flip(x, 1))
        h = self.decoder(x, initial_state=states)
        return h + self.attend([h, memory[:, ::2]])


class Bahdanau(keras.Layer):
    """Two inputs and two outputs."""

    def __init__(self):
        super().__init__()
        self.of_query, self.of_values, self.score = K.Dense(3), K.Dense(3), K.Dense(1)

    def call(self, query, values):
        hidden = ops.tanh(self.of_query(ops.expand_dims(query, 1)) + self.of_values(values))
        weights = ops.softmax(self.score(hidden), axis=1)
        return {"context": ops.sum(weights * values, axis=1), "weights": weights}


class Nested(keras.Layer):
    def __init__(self):
        super().__init__()
        self.blocks, self.attend = keras.Sequential([GatedConv(), SqueezeExcite()]), Bahdanau()

    def call(self, x):
        h = self.blocks(x)
        found = self.attend(h[:, -1], values=h)
        return h * found["weights"] + found["context"][:, None, :]


class Experts(keras.Layer):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = K.Dense(3), [K.Dense(4) for _ in range(3)]

    def call(self, x):
        shares = ops.softmax(self.gate(x)) + ops.one_hot(ops.argmax(x[..., :3], -1), 3)
        return ops.einsum("bte,btef->btf", shares, ops.stack([own(x) for own in self.experts], axis=2))


class Shifted(keras.Layer):
    def call(self, x):
        before = ops.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1]
        return ops.concatenate([x[..., :2], (x - before)[..., 2:]], axis=-1)


class Statistics(keras.Layer):
    def call(self, x):
        found = [ops.mean(x, 1), ops.min(x, 1), ops.max(x, 1), x[:, 0], x[:, -1, :]]
        return ops.concatenate(found, -1)


class Positions(keras.Layer):
    def __init__(self):
        super().__init__()
        self.places = K.Embedding(70, 4)

    def call(self, x):
        return x + self.places(ops.arange(0, ops.shape(x)[1], 1))


class HeadsByHand(keras.Layer):
    def __init__(self):
        super().__init__()
        self.project = K.Dense(4)

    def call(self, x):
        rows = ops.shape(x)[0]
        heads = ops.transpose(ops.reshape(self.project(x), (rows, -1, 2, 2)), (0, 2, 1, 3))
        mixed = ops.softmax(heads @ ops.swapaxes(heads, -1, -2)) @ heads
        return ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (rows, -1, 4))


class TfPooling(AttentionPooling):
    def call(self, x):
        scores = tf.tensordot(tf.tanh(tf.tensordot(x, self.kernel, 1) + self.bias), self.query, 1)
        return tf.reduce_sum(x * tf.nn.softmax(scores, axis=1), axis=1)


class TfGate(AttentionPooling):
    def call(self, x):
        return x * tf.sigmoid(tf.matmul(tf.matmul(x, self.kernel), self.query))


class TfCentred(keras.Layer):
    """On a batch it would take the mean of all the rows."""

    def build(self, shape):
        self.share = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        return x - self.share * tf.reduce_mean(x, axis=[0, 1])


# No call in these takes a loop over the rows.
FAST = [Transformer, ConvBiLstm, GatedConv, SqueezeExcite, SqueezeExciteByReshape, InstanceNorm]
FAST += [NormalizedWeight, Tied, Seq2Seq, Nested, Experts, Shifted]
FAST_HEADS = [AttentionPooling, PoolingByEinsum, PoolingByExp, PoolingByTranspose, Statistics]
OTHERS = [TfCentred, Positions, HeadsByHand, TfPooling, TfGate]
