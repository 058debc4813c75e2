"""One model for each public layer. A layer that is missing here fails the conformance suite."""

import keras

import varseq_tf as vs

L = vs.layers
LAYERS = {
    "LSTM": lambda: [L.LSTM(4, return_sequences=True, weight_dropout=0.1, recompute=True)],
    "GRU": lambda: [L.GRU(4, go_backwards=True)],
    "SimpleRNN": lambda: [L.SimpleRNN(4, return_sequences=True, activity_regularizer="l2")],
    "RNN": lambda: [L.RNN([keras.layers.GRUCell(3), keras.layers.LSTMCell(2)])],
    "Bidirectional": lambda: [L.Bidirectional(L.GRU(3, return_sequences=True), merge_mode="sum")],
    "FinalState": lambda: [
        L.Bidirectional(L.LSTM(2, return_sequences=True)),
        L.FinalState(bidirectional=True),
    ],
    "TimeDistributed": lambda: [
        L.TimeDistributed(keras.Sequential([keras.layers.Dense(4), keras.layers.Dense(2)]))
    ],
    "Conv1D": lambda: [L.Conv1D(4, 3, strides=2, padding="same", activation="tanh")],
    "GlobalPooling1D": lambda: [L.GlobalPooling1D("max")],
    "AttentionPooling1D": lambda: [L.AttentionPooling1D(4)],
    "CRF": lambda: [L.CRF(3)],
    "ToPadded": lambda: [L.ToPadded(), keras.layers.Dense(2), L.ToRagged()],
    "ToRagged": lambda: [L.ToRagged()],
}


def model(name):
    return vs.Sequential([keras.Input((None, 3), ragged=True), *LAYERS[name]()])
