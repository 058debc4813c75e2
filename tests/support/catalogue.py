"""One model for each public layer. A layer that is missing here fails the conformance suite."""

import keras

import varseq_tf as vs

L = vs.layers


@keras.saving.register_keras_serializable("catalogue")
class Gate(L.SequenceLayer):
    """A user's own layer."""

    streams = True

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], shape[-1]))

    def call_flat(self, values, row_splits):
        return values * keras.ops.sigmoid(keras.ops.matmul(values, self.kernel))


@keras.saving.register_keras_serializable("catalogue")
class Joining(keras.Layer):
    """A user's cell of several inputs, with a learnt initial state."""

    state_size = output_size = 2

    def build(self, shapes):
        self.kernel = self.add_weight(shape=(sum(own[-1] for own in shapes) + 2, 2))
        self.start = self.add_weight(shape=(1, 2))

    def get_initial_state(self, batch_size=None):
        return [keras.ops.tile(self.start, [batch_size, 1])]

    def call(self, inputs, states):
        hidden = keras.ops.tanh(keras.ops.concatenate([*inputs, *states], -1) @ self.kernel)
        return hidden, [hidden]


def block(function):
    """For a layer that has several inputs."""
    x = keras.Input((None, 3), ragged=True)
    return [vs.Model(x, function(x))]


LAYERS = {
    "LSTM": lambda: [L.LSTM(4, return_sequences=True, weight_dropout=0.1, recompute=True)],
    "GRU": lambda: [L.GRU(4, go_backwards=True)],
    "SimpleRNN": lambda: [L.SimpleRNN(4, return_sequences=True, activity_regularizer="l2")],
    "RNN": lambda: [L.RNN([keras.layers.GRUCell(3), keras.layers.LSTMCell(2)])],
    "LayerNormLSTMCell": lambda: [L.RNN(L.LayerNormLSTMCell(4, epsilon=0.1), return_sequences=True)],
    "MinGRUCell": lambda: [L.RNN(L.MinGRUCell(2))],
    "LRUCell": lambda: [L.RNN(L.LRUCell(2, min_radius=0.5))],
    "Mamba": lambda: [L.Mamba(2, 2)],
    "Bidirectional": lambda: [L.Bidirectional(L.GRU(3, return_sequences=True), merge_mode="sum")],
    "FinalState": lambda: [
        L.Bidirectional(L.LSTM(2, return_sequences=True)),
        L.FinalState(bidirectional=True),
    ],
    "TimeDistributed": lambda: [
        L.TimeDistributed(keras.Sequential([keras.layers.Dense(4), keras.layers.Dense(2)]))
    ],
    "Conv1D": lambda: [L.Conv1D(4, 3, strides=2, padding="same", activation="tanh")],
    "DepthwiseConv1D": lambda: [L.DepthwiseConv1D(3, padding="same", depth_multiplier=2, dilation_rate=2)],
    "SeparableConv1D": lambda: [L.SeparableConv1D(4, 2, strides=2, depth_multiplier=2, activation="tanh")],
    "MaxPooling1D": lambda: [L.MaxPooling1D(3, 2, "same")],
    "AveragePooling1D": lambda: [L.AveragePooling1D(2)],
    "SpatialDropout1D": lambda: [L.SpatialDropout1D(0.5)],
    "Normalization": lambda: [L.Normalization(mean=[1.0, 2, 3], variance=[3.0, 2, 1])],
    "PositionEmbedding": lambda: [L.PositionEmbedding(12), L.PositionEmbedding()],
    "RepeatLike": lambda: block(lambda x: L.RepeatLike()([L.GlobalPooling1D("mean")(x), x])),
    "MultiHeadAttention": lambda: block(lambda x: L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)),
    "AdditiveAttention": lambda: block(lambda x: L.AdditiveAttention()([x, L.MaxPooling1D(2)(x)])),
    "GlobalPooling1D": lambda: [L.GlobalPooling1D("max")],
    "AttentionPooling1D": lambda: [L.AttentionPooling1D(4)],
    "CRF": lambda: [L.CRF(3)],
    "PerSequence": lambda: [L.PerSequence(keras.layers.Conv1DTranspose(2, 3, 2, "same"))],
    "SequenceLayer": lambda: [Gate()],
    "ToPadded": lambda: [L.ToPadded(), keras.layers.Dense(2), L.ToRagged()],
    "ToRagged": lambda: [L.ToRagged()],
}


def model(name):
    return vs.Sequential([keras.Input((None, 3), ragged=True), *LAYERS[name]()])


# Those whose export has a `stream`.
STREAMING = {"LSTM", "SimpleRNN", "RNN", "TimeDistributed", "SequenceLayer", "ToPadded", "ToRagged"}
STREAMING |= {"SpatialDropout1D", "Normalization", "PositionEmbedding", "MultiHeadAttention"}
STREAMING |= {"LayerNormLSTMCell", "MinGRUCell", "LRUCell", "Mamba", "SeparableConv1D", "AveragePooling1D"}

# Calls on a sequence, a second sequence with its own lengths, and a vector of 4 for each row.
SEVERAL_INPUTS = {
    "LSTM": lambda a, b, v: L.LSTM(4)(a, initial_state=[v, L.GRU(4)(b)]),
    "Bidirectional": lambda a, b, v: L.Bidirectional(L.GRU(4, return_sequences=True))(
        a, initial_state=[v, L.GRU(4)(b)]
    ),
    "GRU": lambda a, b, v: L.GRU(4)(a, initial_state=v * L.GRU(4, go_backwards=True)(b, reset=b[..., 0] > 0)),
    "RNN": lambda a, b, v: L.RNN(Joining(), return_sequences=True)(
        (a, v * L.GRU(4)(b)), reset=a[..., 0] > 0.3
    ),
    "MultiHeadAttention": lambda a, b, v: L.MultiHeadAttention(2, 2)(a, L.RepeatLike()([v, b]), b),
    "AdditiveAttention": lambda a, b, v: L.AdditiveAttention()([a, L.RepeatLike()([v, b]), b]),
    "RepeatLike": lambda a, b, v: L.RepeatLike()([v * L.GRU(4)(b), a]),
    "PerSequence": lambda a, b, v: L.PerSequence(keras.layers.MultiHeadAttention(2, 2))(
        [a, keras.layers.Dense(4)(b) * v[:, None]]
    ),
}
