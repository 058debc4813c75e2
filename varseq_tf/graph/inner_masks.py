"""Finds the padding for code that is not opened, and that has its `Masking` or `mask_zero` layer inside."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching.tracing import Trial
from varseq_tf.flat.aliases import Batch
from varseq_tf.graph import calls, disagreements
from varseq_tf.graph.calls import Call, Form, Forms

Maskers = Sequence[keras.Layer | None]  # for each input, the layer that finds its padding


def trace(call: Call) -> Trial | Exception:
    return call.trial([own.sized(2, 7) for own in call.specs([None] * len(call.inputs))], False)


def needed(call: Call, forms: Forms) -> Maskers:
    """Empty unless the call is seen to read that padding. `forms` says which inputs may have steps."""
    if isinstance(trial := trace(call), Exception):
        return []
    layers = list(filter(calls.makes_mask, keras_names.all_layers(call.operation)))
    maskers = [next((own for own in layers if _masks(own, x)), None) for x in trial.inputs]
    steps = [Form(False) if masker else form for masker, form in zip(maskers, forms, strict=True)]
    fills = [_fill(own) for own in maskers]
    return maskers if any(maskers) and disagreements.of_padding(call, steps, fills) else []


def masked(maskers: Maskers, values: list[Batch]) -> list[Batch]:
    return [
        calls.narrowed(value, own.compute_mask(value)) if own else value
        for own, value in zip(maskers, values, strict=True)
    ]


def _fill(masker: keras.Layer | None) -> float:
    return getattr(masker, "mask_value", 0)


def _masks(layer: keras.Layer, tensor: tf.Tensor) -> bool:
    """Whether the trace compares the input, as it came, with the layer's padding."""
    if tensor.shape.rank != (3 if isinstance(layer, keras.layers.Masking) else 2):
        return False
    return any(
        _masks(layer, op.outputs[0])
        if op.type in ("Cast", "Identity")
        else op.type == "NotEqual" and _is_filled(op.inputs[1], _fill(layer))
        for op in tensor.consumers()
    )


def _is_filled(tensor: tf.Tensor, fill: float) -> bool:
    value = tensorflow_names.constant_value(tensor)
    return value is not None and bool((value == tensor.dtype.as_numpy_dtype(fill)).all())
