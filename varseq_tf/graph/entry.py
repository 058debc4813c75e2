"""Hands the reader what a model declares, and brings a model's inputs to the form that it runs on."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import components, reader
from varseq_tf.graph import calls, plans
from varseq_tf.ops import hard_rows, host
from varseq_tf.ops.aliases import Batch, Nested


def require_model(model: object) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"Expected a Keras model, got a {type(model).__name__}. Wrap a layer in vs.Sequential."
        )


def declared(model: keras.Model) -> Nested:
    """A `reader.Declared` for each input, in their structure. None for a model that has no graph."""
    plan = plans.plan_of(model)
    return plan and plan.structure


@host.for_data
def inputs(model: keras.Model, x: Any, rows: int | None = None) -> Nested:
    if (known := declared(model)) is not None:
        return reader.inputs(x, "x", known)
    built = keras_names.built_shape(model)  # A subclassed model shows its inputs by its first call.
    takes_several = isinstance(built, list | tuple) and all(isinstance(own, list | tuple) for own in built)
    is_several = takes_several and isinstance(x, list) and len(x) == len(built)
    return reader.read(tuple(x) if is_several else x, "x", rows=rows, floats=_floats(model))


@host.for_data
def examples(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> tuple[Any, Any, Any]:
    """The three parts as tensors. Those that had a mask are ragged."""
    plan, loss = plans.plan_of(model), getattr(model, "loss", None)
    shapes = (
        [own.shape for own in plan.outputs]
        if plan
        else [None] * (len(loss) if isinstance(loss, list | tuple) else 1)
    )
    is_several = isinstance(y, tuple | dict) or (isinstance(y, list) and 1 < len(y) <= len(shapes))
    x = inputs(
        model,
        x,
        reader.row_count(next(iter(y.values() if isinstance(y, dict) else y), None) if is_several else y),
    )
    options: dict[str, Any] = {
        "rows": next(
            (own.shape[0] for own in tf.nest.flatten(x) if own is not None and own.shape.rank), None
        ),
        "floats": _floats(model),
    }
    y, sample_weight = (
        reader.labels(*own, shapes, **options) for own in ((y, "y"), (sample_weight, "sample_weight"))
    )
    data: tuple[Any, Any, Any] = components.without_padding((x, y, sample_weight))
    return data


def _floats(model: keras.Model) -> str | None:
    """Keras casts the floats of all data to its default type. That would round what a float64 model gets."""
    return None if model.compute_dtype == "float64" != keras.config.floatx() else str(keras.config.floatx())


def standardized(
    graph: keras.Function, plan: plans.Plan, inputs: Nested, mask: Nested, routed: bool
) -> list[Batch]:
    """The flat inputs in their declared types, with their masks."""
    given = keras_names.match_inputs(graph, inputs)
    masks = [keras_names.get_mask(value) for value in given]
    for index, own in enumerate(keras_names.match_inputs(graph, mask) if mask is not None else []):
        masks[index] = masks[index] if own is None else own
    if len(given) == len(plan.inputs):
        exact = dict(zip(map(id, given), map(reader.cast, given, plan.declared), strict=True))
        inputs = keras.tree.map_structure(lambda value: exact.get(id(value), value), inputs)
    values = keras_names.standardize_inputs(graph, inputs)
    for raw, value, own, known in zip(given, values, masks, plan.declared, strict=False):
        if routed and own is None:
            reader.warn_if_padded(raw if isinstance(raw, tf.SparseTensor) else value, known)
    return [
        value if own is None or own is keras_names.get_mask(value) else calls.narrowed(value, own)
        for value, own in zip(values, masks, strict=False)
    ]


def made_up(
    model: keras.Model, specs: Sequence[Any], lengths: Sequence[int], *level: Any, zeros: bool = True
) -> list[Batch]:
    """`hard_rows.draw` for each input, with the ids that the model's tables have."""

    def size(layers: Sequence[keras.Layer]) -> int:
        return min((own.input_dim for own in layers if isinstance(own, keras.layers.Embedding)), default=0)

    plan, least = plans.plan_of(model), size(keras_names.all_layers(model)) or 2
    readers = [own.id_readers for own in plan.declared] if plan else [()] * len(specs)
    return [
        hard_rows.draw(spec, lengths, *level, ids=size(own) or least, takes_ids=bool(own), zeros=zeros)
        for spec, own in zip(specs, readers, strict=False)
    ]
