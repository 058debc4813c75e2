"""Runs one of Keras's own layers as our layer of the same name, on the weights that it has."""

from typing import cast

import keras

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
_TWINS: dict[type | None, type[SequenceLayer]] = {**PAIRS} | {
    keras.layers.Attention: attention.ProductAttention,
    keras.layers.GroupQueryAttention: attention.GroupedAttention,
}


def _kind(layer: keras.Operation) -> type | None:
    """Keras's class. A recurrent subclass counts if it has no `call` of its own."""
    if isinstance(layer, keras.layers.RNN) and not isinstance(layer, SequenceLayer):
        return next(kind for kind in type(layer).__mro__ if "call" in vars(kind))
    return type(layer)


def has_twin(layer: keras.Operation) -> bool:
    """Whether there is one that has all the layer's options."""
    if _kind(layer) not in _TWINS or keras_hooks.replaced(layer):
        return False
    if type(layer) is keras.layers.Bidirectional:
        return has_twin(layer.forward_layer) and has_twin(layer.backward_layer)
    if type(layer) is keras.layers.MultiHeadAttention:
        return layer.attention_axes is None or tuple(layer.attention_axes) in ((1,), (-2,))
    if hasattr(layer, "kernel_size") and not keras_names.is_builtin(layer.activation):
        return False  # It may work along the steps.
    return getattr(layer, "score_mode", "dot") == "dot"


def stock_loop(layer: keras.layers.RNN) -> keras.layers.RNN | None:
    """For a subclass with its own `call`: a view of it as Keras's class, which also returns its states."""
    if layer.stateful or isinstance(layer, SequenceLayer) or keras_hooks.overridden(layer):
        return None
    stock: object = object.__new__(next(filter(keras_names.is_builtin, type(layer).__mro__)))
    vars(stock).update(vars(layer), return_state=True, activity_regularizer=None)
    for name in ("call", "inner_loop"):
        vars(stock).pop(name, None)
    return stock if isinstance(stock, keras.layers.RNN) else None


def of(layer: keras.Layer) -> SequenceLayer:
    """A view that shares all the layer's attributes, and so its weights, states, seeds and losses.

    It is for one call: it would not see an attribute that is replaced later.
    """
    twin: SequenceLayer = object.__new__(_TWINS[_kind(layer)])
    own: dict[str, object] = twin.__dict__
    own.update(vars(layer), _input_spec=None, _built_on_ragged=False)
    own.update(_step_regularizer=None, activity_regularizer=None)  # Keras's `__call__` applies that.
    own.pop("call", None)
    if isinstance(layer, keras.layers.RNN):
        engine = "cudnn" if getattr(layer, "use_cudnn", None) is True else "auto"
        own.update(engine=engine, recompute=False, weight_dropout=0.0)
        if keras_hooks.overrides(layer, "get_initial_state"):
            own.update(get_initial_state=layer.get_initial_state)
    elif isinstance(layer, keras.layers.Bidirectional):
        own.update(forward_layer=of(layer.forward_layer), backward_layer=of(layer.backward_layer))
    elif isinstance(twin, attention.Projecting):
        own.update(_window=attention.checked_window(layer))
    elif hasattr(layer, "padding"):
        own.update(padding=layer.padding.lower(), data_format="channels_last")
        cast(Windowed, twin)._check_window()
    return twin
