"""Runs one of Keras's own layers as our layer of the same name, on the weights that it has."""

from collections.abc import Callable
from typing import cast

import keras
import tensorflow as tf

from varseq_tf._compat import keras_hooks, keras_names
from varseq_tf.layers import attention, convolution, local_pooling, rnn
from varseq_tf.layers.base import SequenceLayer
from varseq_tf.layers.bidirectional import Bidirectional
from varseq_tf.layers.dropout import SpatialDropout1D
from varseq_tf.layers.sliding import Windowed

# By exact type: a subclass may compute something else.
PAIRS: dict[type, type[SequenceLayer]] = {
    getattr(keras.layers, ours.__name__): ours
    for ours in (
        *(rnn.LSTM, rnn.GRU, rnn.SimpleRNN, rnn.RNN, Bidirectional, SpatialDropout1D),
        *(convolution.Conv1D, convolution.DepthwiseConv1D, convolution.SeparableConv1D),
        *(local_pooling.MaxPooling1D, local_pooling.AveragePooling1D),
        *(attention.MultiHeadAttention, attention.AdditiveAttention),
    )
}
_TWINS = PAIRS | {
    keras.layers.Attention: attention.ProductAttention,
    keras.layers.GroupQueryAttention: attention.GroupedAttention,
}


def has_twin(layer: keras.Operation) -> bool:
    """Whether there is one that has all the layer's options."""
    if type(layer) not in _TWINS or keras_hooks.replaced(layer):
        return False
    if type(layer) is keras.layers.Bidirectional:
        return has_twin(layer.forward_layer) and has_twin(layer.backward_layer)
    if type(layer) is keras.layers.MultiHeadAttention:
        return layer.attention_axes is None or tuple(layer.attention_axes) in ((1,), (-2,))
    return (
        getattr(layer, "data_format", "channels_last") == "channels_last"
        and getattr(layer, "score_mode", "dot") == "dot"
    )


def of(layer: keras.Layer) -> SequenceLayer:
    """A view that shares all the layer's attributes, and so its weights, states, seeds and losses.

    It is for one call: it would not see an attribute that is replaced later.
    """
    twin: SequenceLayer = object.__new__(_TWINS[type(layer)])
    own: dict[str, object] = twin.__dict__
    own.update(vars(layer), _input_spec=None, _built_on_ragged=False)
    own.update(_step_regularizer=layer.activity_regularizer, activity_regularizer=None)
    if isinstance(layer, keras.layers.RNN):
        engine = "cudnn" if getattr(layer, "use_cudnn", None) is True else "auto"
        own.update(engine=engine, recompute=False, weight_dropout=0.0)
    elif isinstance(layer, keras.layers.Bidirectional):
        own.update(forward_layer=of(layer.forward_layer), backward_layer=of(layer.backward_layer))
    elif isinstance(twin, attention.Projecting):
        own.update(_window=attention.checked_window(layer))
    elif hasattr(layer, "padding"):
        own.update(padding=layer.padding.lower())
        cast(Windowed, twin)._check_window()
        if hasattr(layer, "activation"):
            own.update(activation=_as_one_row(layer.activation))
    return twin


def _as_one_row(activation: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Keras gives an activation three axes."""
    if keras_names.is_builtin(activation):
        return activation
    return lambda values: tf.squeeze(activation(tf.expand_dims(values, 0)), 0)
