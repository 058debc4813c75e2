"""Chooses the route of one call. Whatever is not known to be safe takes the lengths route."""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import layers

from varseq_tf._compat import keras_names
from varseq_tf.graph import ragged_trials, routes, stepwise_calls
from varseq_tf.graph.calls import Call, Form
from varseq_tf.layers.base import SequenceLayer
from varseq_tf.ops import recipes, tracing
from varseq_tf.ops.tracing import Spec

_RECURRENT = (layers.LSTM, layers.GRU, layers.SimpleRNN)
_FASTER = {
    **{name: name for name in ("LSTM", "GRU", "SimpleRNN", "RNN", "Bidirectional", "SpatialDropout1D")},
    **{name: name for name in ("MultiHeadAttention", "AdditiveAttention", "Conv1D", "DepthwiseConv1D")},
    **{name: name for name in ("SeparableConv1D", "MaxPooling1D", "AveragePooling1D")},
    "GlobalAveragePooling1D": 'GlobalPooling1D("mean")',
    "GlobalMaxPooling1D": 'GlobalPooling1D("max")',
}
_REDUCTIONS = {"Mean": "mean", "Sum": "sum", "Max": "max", "Amax": "max"}
Forms = Sequence[Form | None]


class Context(NamedTuple):
    """What the rest of the graph says about a call."""

    for_masks: bool = False  # Its inputs are not declared ragged.
    moved: bool = False  # Steps of its inputs may have left their places.
    nested: bool = False  # An input holds sequences of sequences.
    uses_second_output: bool = True


class NoRoute(ValueError):
    pass


def is_users(operation: keras.Operation) -> bool:
    """Whether the layer runs code that is neither Keras's nor ours."""
    is_ours = isinstance(operation, SequenceLayer)
    return isinstance(operation, layers.Lambda) or not (
        is_ours or keras_names.is_builtin(type(operation).call)
    )


def takes_mask(operation: keras.Operation) -> bool:
    function = operation.function if isinstance(operation, layers.Lambda) else operation.call
    arguments = inspect.getfullargspec(function)
    names = [*arguments.args, *arguments.kwonlyargs]
    return any(name == "mask" or name.removesuffix("_mask") in set(names) - {name} for name in names)


def own_route(call: Call, forms: Forms, context: Context, training: bool | None) -> routes.Route | None:
    """The route of a layer that looks after lengths itself, or None."""
    layer = call.operation
    if isinstance(layer, SequenceLayer):
        return routes.Own(call, "it is made for sequences")
    if not is_users(layer):
        return None
    ragged, masks = any(form and form.ragged for form in forms), takes_mask(layer)
    if masks and context.for_masks and (not ragged or works(call, forms, training, ragged=False)):
        return routes.OwnPadded(call, "it takes a mask")
    # A Lambda is taken to be written for one dense row, unless it works only on ragged input.
    is_formula = isinstance(layer, layers.Lambda) and not (masks or context.nested)
    prefers_dense = ragged and is_formula and works(call, forms, training, ragged=False)
    if ragged and not prefers_dense and takes_ragged(call, forms, training):
        return routes.Own(call, "it takes ragged input")
    if masks:
        return routes.OwnPadded(call, "it takes a mask")
    holds_ours = any(isinstance(own, SequenceLayer) for own in keras_names.all_layers(layer))
    if holds_ours and not ragged and takes_ragged(call, forms, training):
        return routes.OwnRagged(call, "it takes ragged input")
    return None


def other_route(call: Call, forms: Forms, context: Context, training: bool | None) -> routes.Route:
    """Raises NoRoute if even the lengths route cannot serve."""
    layer, depth = call.operation, max(form.depth for form in forms if form)
    roles = stepwise_calls.roles(call, forms)
    if roles and (layout := stepwise_calls.layout(call, roles, depth, training)):
        return routes.Steps(call, "it treats each step by itself", roles, layout, depth, context.moved)
    if context.for_masks and depth == 1 and _honours_masks(call, context):
        return routes.Masked(call, "it honours a mask")
    ragged = any(form and form.ragged for form in forms)
    if context.nested and (ragged or not takes_mask(layer)):
        reduces = type(layer).__name__ in _REDUCTIONS and layer.axis is not None
        if ragged and reduces and 0 not in keras.tree.flatten(layer.axis):
            return routes.Own(call, "it takes ragged input")
        raise NoRoute(
            f"{call.title} gets sequences of sequences, which it cannot take. Wrap it in "
            "vs.layers.TimeDistributed, which gives it the inner sequences."
        )
    try:
        return _by_length(call, forms, training)
    except recipes.Unfit as problem:
        if is_users(layer) and not ragged and layer.supports_masking:
            return routes.Own(call, "it says that it supports masks")
        if (
            ragged
            and isinstance(layer, layers.TextVectorization)
            and works(call, forms, training, ragged=True)
        ):
            return routes.Own(call, "it takes ragged input")
        remedy = f"Use {faster}." if (faster := faster_layer(call)) else recipes.REMEDY
        raise NoRoute(
            f"{call.title} cannot give each sequence the result that it would give alone. "
            f"It {problem} {remedy}"
        ) from problem


def _by_length(call: Call, forms: Forms, training: bool | None) -> routes.Route:
    rows = next(tensor.shape[0] for tensor, form in zip(call.inputs, forms, strict=True) if form)
    has_rows = [
        bool(form) or t.shape[:1] in ((rows,), (None,)) for t, form in zip(call.inputs, forms, strict=True)
    ]
    specs = [_spec(tensor, form, ragged=False) for tensor, form in zip(call.inputs, forms, strict=True)]

    def function(group: list[tf.Tensor]) -> object:
        remaining = iter(group)
        pairs = zip(specs, has_rows, strict=True)
        return call([next(remaining) if flag else spec.placeholder() for spec, flag in pairs], training)

    declared = [] if fixed_width(call, forms) else [output.shape for output in call.outputs]
    grouped = [spec for spec, flag in zip(specs, has_rows, strict=True) if flag]
    recipe = recipes.make(function, grouped, call.operation, declared)
    return routes.Lengths(call, "it may read across steps", recipe, has_rows)


def _spec(tensor: keras.KerasTensor, form: Form | None, *, ragged: bool, steps: int | None = None) -> Spec:
    if form is None:
        return Spec(tensor.shape, tensor.dtype)
    # Attention scores and the like may have fixed axes before the steps: [rows, heads, steps, steps].
    steps = tensor.shape[1] if form.ragged and form.depth > 1 else steps
    inner_mask = form.depth + 1 if form.depth > 1 and not form.ragged else 0
    return Spec((None, steps, *tensor.shape[2:]), tensor.dtype, ragged, inner_mask)


def trial(call: Call, forms: Forms, training: bool | None, *, ragged: bool) -> tracing.Trial | Exception:
    """The call on ragged sequences, or on padded ones with masks."""
    specs = [_spec(tensor, form, ragged=ragged) for tensor, form in zip(call.inputs, forms, strict=True)]
    if not ragged and takes_mask(call.operation):
        specs = [
            s._replace(mask_rank=s.mask_rank or 2) if f else s for s, f in zip(specs, forms, strict=True)
        ]
    return tracing.run(lambda values: call(values, training), specs, call.operation)


def works(call: Call, forms: Forms, training: bool | None, *, ragged: bool) -> bool:
    return not isinstance(trial(call, forms, training, ragged=ragged), Exception)


def takes_ragged(call: Call, forms: Forms, training: bool | None) -> bool:
    return works(call, forms, training, ragged=True) and not ragged_trials.is_accidental(call, forms)


def fixed_width(call: Call, forms: Forms) -> int | None:
    """The declared number of steps of the call's padded sequences, if they have one."""
    pairs = zip(call.inputs, forms, strict=True)
    return next((tensor.shape[1] for tensor, form in pairs if form and not form.ragged), None)


def needs_its_width(call: Call, width: int) -> bool:
    """Whether the call cannot take rows of another length, as when Flatten leads to Dense."""
    if isinstance(call.operation, SequenceLayer):
        return False
    forms = [Form(False) if tensor.shape[1:2] == (width,) else None for tensor in call.inputs]
    specs = [
        _spec(t, form, ragged=False, steps=width + 1) for t, form in zip(call.inputs, forms, strict=True)
    ]
    longer = tracing.run(lambda values: call(values, False), specs, call.operation)
    if isinstance(longer, Exception):
        return True
    for got, declared in zip(keras.tree.flatten(longer.outputs), call.outputs, strict=False):
        is_steps = len(declared.shape) > 2 or (declared.shape[1:] == (width,) and got.shape[1] == width + 1)
        start = 2 if is_steps else 1
        if not got.shape[start:].is_compatible_with(declared.shape[start:]):
            return True
    return False


def _honours_masks(call: Call, context: Context) -> bool:
    layer, kind = call.operation, type(call.operation)
    if kind not in (*_RECURRENT, layers.Bidirectional, layers.MultiHeadAttention):
        return False
    if any(own.activity_regularizer for own in keras_names.all_layers(layer)):
        return False  # A regularizer would see the padding.
    if kind is layers.MultiHeadAttention:
        named = call.named_arguments()
        counts_positions = layer.get_config().get("sliding_window") is not None or (
            named.get("use_causal_mask") and named["query"] is not named["value"]
        )
        return len(named["query"].shape) == 3 and not counts_positions and not context.uses_second_output
    first = layer.forward_layer if kind is layers.Bidirectional else layer
    directions = [first, layer.backward_layer] if kind is layers.Bidirectional else [layer]
    if first.return_sequences and first.go_backwards:
        return False  # The steps come back reversed, and the mask does not.
    return all(
        type(own) in _RECURRENT and (own.return_sequences or not own.zero_output_for_mask)
        for own in directions
    )


def faster_layer(call: Call) -> str | None:
    """Our layer for the same job, if there is one that gives the same numbers."""
    layer, name = call.operation, type(call.operation).__name__
    if not keras_names.is_builtin(type(layer)) or len(call.inputs[0].shape) != 3:
        return None
    if getattr(layer, "data_format", None) == "channels_first" or getattr(layer, "keepdims", False):
        return None
    found = _FASTER.get(name)
    if name in _REDUCTIONS and keras.tree.flatten(layer.axis) in ([1], [-2]):
        found = f'GlobalPooling1D("{_REDUCTIONS[name]}")'
    if name == "GetItem" and len(call.inputs) == 1:
        key = call.named_arguments().get("key")
        ends = {"first": (slice(None), 0), "last": (slice(None), -1)}
        if isinstance(key, tuple) and all(isinstance(part, int | slice) for part in key):
            whole = [mode for mode, end in ends.items() if key in (end, (*end, slice(None)))]
            found = f'GlobalPooling1D("{whole[0]}")' if whole else None
    return found and f"vs.layers.{found}"
