"""What a plain `keras.Model` can be given: ragged input, or padding and a mask."""

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import attributes, tracing
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Nested
from varseq_tf.graph import plans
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
        if not site.has_steps or not isinstance(layer, keras.Layer) or attributes.is_users(layer):
            continue
        keeps_mask = layer.supports_masking or isinstance(
            layer, keras.layers.RNN | keras.layers.Bidirectional
        )
        if not keeps_mask and _reads_across(layer) and not _takes_ragged(plan):
            raise ValueError(
                f"{site.call.title} takes no ragged input and drops masks, so this model reads padding as "
                "data. Make it with vs.Model or vs.Sequential, in which it cannot, and train that."
            )


def _reads_across(layer: keras.Layer) -> bool:
    """For one of Keras's that drops masks."""
    return any(
        kind.__name__.endswith(("1D", "2D", "3D", "Flatten", "Attention")) for kind in type(layer).__mro__
    )


def _takes_ragged(plan: Plan) -> bool:
    def works(site: plans.Site) -> bool:
        specs = [tracing.Spec(x.shape, x.dtype, plans.has_steps(x)) for x in site.call.inputs]
        # Masking traces on ragged input, and fails only when it is run.
        return not isinstance(site.operation, keras.layers.Masking) and not isinstance(
            tracing.run(lambda given: site.call(given, True), specs, site.operation), Exception
        )

    if plan.takes_ragged is None:
        sites = (site for site in plan.walk() if site.has_steps)
        plan.takes_ragged = all(isinstance(site.operation, SequenceLayer) or works(site) for site in sites)
    return plan.takes_ragged


def _pad_value(plan: Plan, declared: keras.KerasTensor, dtype: tf.DType) -> tf.Tensor | None:
    """The value that the model's own Masking layer, if it has one, looks for."""
    for layer in plan.first_readers(declared):
        if isinstance(layer, keras.layers.Masking):
            return tf.cast(layer.mask_value, dtype)
    return None
