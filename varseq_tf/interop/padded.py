"""Turns a Keras model that was written for padding into one for ragged input."""

import warnings

import keras

from varseq_tf import layers, models
from varseq_tf._compat import keras_names
from varseq_tf.flat.aliases import Nested
from varseq_tf.graph import plans
from varseq_tf.graph.calls import Call
from varseq_tf.interop import comparison
from varseq_tf.layers import twins

_POOLING = {keras.layers.GlobalAveragePooling1D: "mean", keras.layers.GlobalMaxPooling1D: "max"}
_ALONG_STEPS = ("RNN", "Bidirectional", "Masking", "TimeDistributed", "MultiHeadAttention", "Attention")


def from_keras(model: keras.Model) -> keras.Model:
    """Converts a model for padded input to a `vs.Model` for ragged input, with copies of the weights.

    >>> padded = keras.Sequential([keras.Input((20, 3)), keras.layers.Masking(name="mask")])
    >>> padded.add(keras.layers.LSTM(8, name="read"))
    >>> model = vs.from_keras(padded)
    mask: left out, since every step of ragged input is real.
    read: now vs.layers.LSTM.
    >>> model.predict([np.ones((5, 3)), np.ones((50, 3))], verbose=0).shape
    (2, 8)

    It prints each change. It runs both models on unpadded rows, and raises an error that names the layer if
    they differ. The result is not compiled.

    Args:
        model: Functional or Sequential, with a free or a fixed number of steps.
    """
    if hasattr(model, "state_dict") and not isinstance(model, keras.Model):
        raise ValueError("Expected a Keras model, got a PyTorch module. Use vs.from_torch.")
    if not isinstance(model, keras.Model) or plans.graph_of(model) is None:
        raise ValueError(
            f"Expected a functional or built Sequential model, got a {type(model).__name__} that has no "
            "graph. Give a Sequential model a keras.Input. Derive a subclassed one from vs.Model."
        )
    graph, converter = plans.required(model).graph, _Converter()
    has_steps = [_has_steps(graph, tensor) for tensor in graph.inputs]
    if not any(has_steps):
        names = [layer.name for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
        raise ValueError(
            f"Expected a model that works along the steps of an input, but none of the layers {names} does. "
            "One that needs a fixed length, as with Flatten before Dense, cannot take ragged input."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was passed an input with a mask")
        result = converter.model(model, has_steps)
    comparison.check(model, result, converter.copies)
    for change in converter.changes:
        print(change)
    return result


def _has_steps(graph: keras.Function, declared: keras.KerasTensor) -> bool:
    """A second axis of fixed size holds steps if it reaches a layer that works along them."""
    if len(declared.shape) < 2 or declared.shape[1] is None:
        return len(declared.shape) > 1
    carriers = {id(declared)}
    for call in keras_names.calls(graph):
        given = [tensor for tensor in call.inputs if id(tensor) in carriers]
        if not given:
            continue
        if (inner := plans.graph_of(call.operation)) is not None:
            pairs = zip(keras_names.match_inputs(inner, call.args[0]), inner.inputs, strict=False)
            if any(id(outer) in carriers and _has_steps(inner, own) for outer, own in pairs):
                return True
        elif any(len(tensor.shape) > 2 for tensor in given) and _works_along_steps(call.operation):
            return True
        if not isinstance(call.operation, keras.layers.RepeatVector | keras.layers.RNN):
            carriers |= {id(t) for t in call.outputs if len(t.shape) > 2 and t.shape[1] == declared.shape[1]}
    return False


def _works_along_steps(operation: keras.Operation) -> bool:
    names = [own.__name__ for own in type(operation).__mro__]
    return any(name in _ALONG_STEPS or name.endswith("1D") for name in names)


class _Converter:
    def __init__(self) -> None:
        self.copies: dict[int, keras.Operation | None] = {}  # by the original's id; None if it is left out
        self.changes: list[str] = []

    def model(self, model: keras.Model, has_steps: list[bool]) -> keras.Model:
        graph = plans.required(model).graph
        inputs = [
            keras.Input(
                (None, *t.shape[2:]) if flag else t.shape[1:], dtype=t.dtype, ragged=flag, name=t.name
            )
            for t, flag in zip(graph.inputs, has_steps, strict=True)
        ]
        tensors = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for call in _needed_calls(model):
            try:
                outputs = self._call(call, [tensors[id(tensor)] for tensor in call.inputs])
            except comparison.Refusal:
                raise
            except Exception as error:  # Layers refuse input with errors of every type.
                raise comparison.Refusal(call.title, f"it cannot take rows of any length. {error}") from error
            tensors |= dict(zip(map(id, call.outputs), keras.tree.flatten(outputs), strict=True))
        if isinstance(model, keras.Sequential):
            kept = [own for layer in model.layers if (own := self.copies[id(layer)]) is not None]
            return models.Sequential([*inputs, *kept], name=model.name)
        outputs = [tensors[id(tensor)] for tensor in graph.outputs]
        pack = keras.tree.pack_sequence_as
        return models.Model(pack(graph.input, inputs), pack(graph.output, outputs), name=model.name)

    def _call(self, call: Call, values: list[keras.KerasTensor]) -> Nested:
        original, is_new = call.operation, id(call.operation) not in self.copies
        args, kwargs = call.arguments(values)
        if is_new:
            self.copies[id(original)] = self._copy(call, Call(original, args, kwargs).first_argument)
        if (copy := self.copies[id(original)]) is None:
            return values[0]
        outputs = copy(*args, **kwargs)
        if is_new and copy is not original and plans.graph_of(original) is None:
            copy.set_weights(original.get_weights())
            if hasattr(copy, "finalize_state"):  # Normalization keeps copies of its weights.
                copy.finalize_state()
        return outputs

    def _copy(self, call: Call, first: Nested) -> keras.Operation | None:
        layer, kind = call.operation, type(call.operation)
        if (graph := plans.graph_of(layer)) is not None:
            return self.model(
                layer, [t.shape[1:2] == (None,) for t in keras_names.match_inputs(graph, first)]
            )
        if not isinstance(layer, keras.Layer):
            return layer
        on_steps = keras.tree.flatten(first)[0].shape[1:2] == (None,)
        if kind is keras.layers.Masking and on_steps:
            self.changes.append(f"{layer.name}: left out, since every step of ragged input is real.")
            return None
        if kind is keras.layers.Embedding and on_steps and layer.mask_zero:
            self.changes.append(f"{layer.name}: mask_zero is off, since every step of ragged input is real.")
            return kind.from_config({**layer.get_config(), "mask_zero": False})
        if on_steps and len(call.inputs[0].shape) == 3 and (ours := _name_of_ours(layer)):
            self.changes.append(f"{layer.name}: now vs.layers.{ours}.")
            return _ours(layer)
        return kind.from_config(layer.get_config()) if layer.weights else layer


def _name_of_ours(layer: keras.Layer) -> str | None:
    if type(layer) in _POOLING and layer.data_format == "channels_last" and not layer.keepdims:
        return f'GlobalPooling1D("{_POOLING[type(layer)]}")'
    is_ours = type(layer) in twins.PAIRS and getattr(layer, "data_format", None) != "channels_first"
    return type(layer).__name__ if is_ours and twins.has_twin(layer) else None


def _ours(layer: keras.Layer) -> keras.Layer:
    common = {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy}
    if type(layer) in _POOLING:
        return layers.GlobalPooling1D(_POOLING[type(layer)], **common)
    if type(layer) is keras.layers.Bidirectional:
        return layers.Bidirectional(
            layer.forward_layer, layer.merge_mode, None, layer.backward_layer, **common
        )
    return twins.PAIRS[type(layer)].from_config(layer.get_config())


def _needed_calls(model: keras.Model) -> list[Call]:
    """The calls without their masks over steps, and without those that only made such masks."""
    plan = plans.required(model)
    wanted, needed = set(map(id, plan.outputs)), []
    for site in reversed(plan.sites):
        if wanted & set(map(id, site.call.outputs)):
            wanted |= set(map(id, site.bare.inputs))
            needed.append(site.bare)
    if unused := [tensor.name for tensor in plan.inputs if id(tensor) not in wanted]:
        raise comparison.Refusal(
            f"Input '{unused[0]}'",
            "it is only a mask, which ragged input has no use for. Make the model without it.",
        )
    return needed[::-1]
