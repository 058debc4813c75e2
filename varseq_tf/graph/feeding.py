"""What a plain `keras.Model`, which has no routes, can be given: ragged input, or padding and a mask."""

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Nested
from varseq_tf.graph import calls, plans, route_choice, routes
from varseq_tf.graph.calls import Form
from varseq_tf.graph.plans import Plan
from varseq_tf.layers.base import SequenceLayer


def feed(model: keras.Model, x: Nested, *, extra_padding: int = 0) -> Nested:
    """`x` as it is, unless it is ragged and the model was written for masks: then padded, with its masks."""
    plan = plans.plan_of(model)
    if plan is None or isinstance(model, plans.Routed):
        return x
    given = keras_names.match_inputs(keras_names.graph_of(model), x)
    pairs = [
        (value, declared)
        for value, declared in zip(given, plan.inputs, strict=False)
        if isinstance(value, tf.RaggedTensor) and not declared.ragged
    ]
    if not pairs or _takes_ragged(plan):
        return x
    padded = {
        id(value): sequences.pad(
            value,
            segments.longest(value.row_lengths()) + extra_padding,
            _pad_value(plan, declared, value.dtype),
        )
        for value, declared in pairs
    }
    return keras.tree.map_structure(lambda value: padded.get(id(value), value), x)


def refuse_dropped_masks(model: keras.Model) -> None:
    """Raises if the model reads padding in Python, so that an exact export would be another model."""
    plan = plans.plan_of(model)
    if plan is None or isinstance(model, plans.Routed) or any(tensor.ragged for tensor in plan.inputs):
        return
    for site in plan.walk():
        layer = site.operation
        if not any(site.known) or not isinstance(layer, keras.Layer) or calls.is_users(layer):
            continue
        keeps_mask = layer.supports_masking or isinstance(
            layer, keras.layers.RNN | keras.layers.Bidirectional
        )
        reads_across = isinstance(site.expected_route(False), routes.Lengths | routes.Twin | routes.Flat)
        if reads_across and not keeps_mask and not _takes_ragged(plan):
            raise ValueError(
                f"{site.call.title} takes no ragged input and drops masks, so this model reads padding as "
                "data. Make it with vs.Model or vs.Sequential, in which it cannot, and train that."
            )


def _takes_ragged(plan: Plan) -> bool:
    if plan.takes_ragged is None:
        plan.takes_ragged = all(
            isinstance(site.operation, SequenceLayer)
            # Masking traces on ragged input, and fails only when it is run.
            or (
                not isinstance(site.operation, keras.layers.Masking)
                and route_choice.works(site.call, [form and Form(True) for form in site.forms], True)
            )
            for site in plan.walk()
            if any(site.known)
        )
    return plan.takes_ragged


def _pad_value(plan: Plan, declared: keras.KerasTensor, dtype: tf.DType) -> tf.Tensor | None:
    """The value that the model's own Masking layer, if it has one, looks for."""
    for layer in (own for site in plan.readers(declared) for own in site.maskers()):
        if isinstance(layer, keras.layers.Masking):
            return tf.cast(layer.mask_value, dtype)
    return None
