"""Chooses the route of one call that is not opened. What is not known to be safe runs on each row alone."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import layers

from varseq_tf._compat import keras_names
from varseq_tf.batching import evidence, recipes, tracing
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.flat.by_length import Recipe
from varseq_tf.graph import (
    calls,
    disagreements,
    flat_traces,
    inner_masks,
    over_steps,
    products,
    proofs,
    routes,
    stepwise_calls,
)
from varseq_tf.graph.calls import Call, Form, Forms
from varseq_tf.layers import twins
from varseq_tf.layers.base import SequenceLayer
from varseq_tf.layers.recurrent import keras_cells

_REDUCTIONS = ("Mean", "Sum", "Max", "Amax")  # TensorFlow has these for nested ragged tensors.
_RECURRENT = (layers.RNN, layers.Bidirectional)
_TRUSTED = "it is trusted to keep the rows of ragged input apart"
_IGNORES_PADDING = "it is trusted to ignore padding"
_TAKES_MASK = "it takes a mask, and is trusted to honour it"
_REMEDY = (
    "Write it with keras.ops and Keras layers, without reading the number of rows or steps. Or, if it keeps "
    "the rows of a RaggedTensor apart, set `takes_ragged = True` in its class."
)


class Context(NamedTuple):
    """What the rest of the graph says about a call."""

    for_masks: bool = False  # Its inputs are not declared ragged.
    moved: bool = False  # Steps of its inputs may have left their places.
    nested: bool = False  # An input holds sequences of sequences.
    closed: str = ""  # Why it is not opened, if it is a user's layer.


class NoRoute(ValueError):
    pass


def choose(call: Call, forms: Forms, context: Context, training: bool | None) -> routes.Route:
    """Raises NoRoute if not even each row alone can serve."""
    depth = max(form.depth for form in forms if form)
    if _runs_as_twin(call, forms, training):
        return routes.Twin(call, "one of our layers does the same, on its weights")
    if on_steps := over_steps.function_for(call, forms):
        return routes.Flat(
            call, "it works along the steps", lambda given: on_steps(sequences.from_input(given[0]))
        )
    roles = stepwise_calls.roles(call, forms)
    layout = roles and stepwise_calls.layout(call, roles, depth, training)
    if roles and layout and not stepwise_calls.takes_unequal_lengths(call, forms, training, context.moved):
        return routes.Steps(call, "it treats each step by itself", roles, layout, depth, context.moved)
    if product := products.function_for(call, forms, context.moved):
        return routes.Flat(call, "it is a product at each step", product)
    return _slow_route(call, forms, context, training)


def choose_for_users(call: Call, forms: Forms, context: Context, training: bool | None) -> routes.Route:
    """For a user's layer or subclassed model that is not opened."""
    ragged = _is_ragged(forms)
    if isinstance(call, calls.ModelCall):
        if not ragged:
            return _for_padded_model(call, forms, context, training)
        if isinstance(call.dense_trial(forms, training), Exception):
            return routes.Own(call, f"{_TRUSTED}: {context.closed}")
        found = disagreements.of_batch(call, forms, ragged=True) if works(call, forms, training) else "fails"
        if found != "fails":
            warning = (
                f"{call.title} gets ragged input, and on trial rows it did not give each the result that it "
                f"gives alone. It is not opened, since {context.closed}. Move that part into a layer of its "
                "own. If it is meant to be so, set `takes_ragged = True` in its class."
            )
            return routes.Own(call, f"{_TRUSTED}: {context.closed}", warning=found and warning)
    elif isinstance(dense := call.trial(call.specs(forms), training), Exception):
        # It was written for ragged input, or needs its mask or its number of steps.
        if route := as_it_asks(call, forms, context, training):
            return route
    elif (dense.keeps_tensor or dense.adds_loss or dense.changes_state or context.nested) and (
        route := as_it_asks(call, forms, context, training)
    ):
        warning = (
            f"{call.title} gets ragged input, and is trusted to keep the rows apart: {context.closed}. Run "
            "vs.testing.check_invariance, and then set `takes_ragged = True` in its class."
        )
        trusted = type(route)(call, f"{_TRUSTED}: {context.closed}", warning=warning)
        return route if isinstance(route, routes.OwnPadded) else trusted
    return _exact(call, forms, context, training)


def _exact(call: Call, forms: Forms, context: Context, training: bool | None) -> routes.Route:
    route = choose(call, forms, context, training)
    if type(route) is routes.Lengths and not route.recipe.needs_sizes:
        return _flattened(route, forms, context, training) or route
    return route


def _for_padded_model(call: Call, forms: Forms, context: Context, training: bool | None) -> routes.Route:
    if not (disagreements.of_padding(call, forms) or inner_masks.needed(call, forms)):
        return routes.Own(call, f"{_IGNORES_PADDING}: {context.closed}")
    with contextlib.suppress(NoRoute):
        # A model may mix rows on purpose.
        if type(route := _exact(call, forms, context, training)) is not routes.Alone:
            return route
    return reading_padding(call, context.closed)


def reading_padding(call: Call, closed: str) -> routes.Route:
    """The call as Keras makes it, where that is seen to be wrong and no other route will do."""
    warning = (
        f"{call.title} reads padding: on trial rows, its result changed with their padding. It is not "
        f"opened, since {closed}. Move that part into a layer of its own."
    )
    return routes.Own(call, f"it has no exact one, and so reads padding: {closed}", warning=warning)


def _flattened(
    slow: routes.Lengths, forms: Forms, context: Context, training: bool | None
) -> routes.Flat | None:
    layer = slow.call.operation
    function, (spec, *others) = _on_rows(slow.call, forms, training)
    if (
        len(forms) > 1
        or others
        or None in spec.shape[2:]
        or not (script := flat_traces.script(function, spec, layer))
    ):
        return None

    def run(values: list[Batch]) -> Nested:
        outputs = flat_traces.run(
            function, script, layer, values[0], runs_empty_rows=not slow.recipe.shortest
        )
        return slow.run(values, training) if outputs is None else outputs

    return routes.Flat(slow.call, f"its operations have a flat form. It is not opened: {context.closed}", run)


def as_it_asks(call: Call, forms: Forms, context: Context, training: bool | None) -> routes.Route | None:
    """The route that gives a user's layer ragged input or a mask, if it runs on either."""
    layer, ragged, masks = call.operation, _is_ragged(forms), calls.takes_mask(call.operation)
    if masks and context.for_masks and (not ragged or works(call, forms, training, ragged=False)):
        return routes.OwnPadded(call, _TAKES_MASK)
    inner = keras_names.all_layers(layer)
    may_be_ragged = ragged or (not masks and any(isinstance(own, SequenceLayer) for own in inner))
    if (
        may_be_ragged
        and works(call, forms, training)
        and not disagreements.of_batch(call, forms, ragged=True)
    ):
        return (routes.Own if ragged else routes.OwnRagged)(call, "it takes ragged input")
    return routes.OwnPadded(call, _TAKES_MASK) if masks else None


def works(call: Call, forms: Forms, training: bool | None, *, ragged: bool = True) -> bool:
    """Whether the call traces on ragged sequences, or else on padded ones with masks."""
    specs = call.specs(forms, ragged=ragged)
    if not ragged:
        specs = [
            s._replace(mask_rank=s.mask_rank or 2) if f else s for s, f in zip(specs, forms, strict=True)
        ]
    return not isinstance(call.trial(specs, training), Exception)


def _is_ragged(forms: Forms) -> bool:
    return any(form and form.ragged for form in forms)


def _runs_as_twin(call: Call, forms: Forms, training: bool | None) -> bool:
    layer = call.operation
    if not twins.has_twin(layer):
        return False
    named = call.named_arguments()
    given = dict(zip(map(id, call.inputs), forms, strict=True))
    steps = keras.tree.flatten([call.first_argument, *(named.get(name) for name in ("value", "key"))])
    steps = [own for own in steps if own is not None]
    if not all(id(own) in given and len(own.shape) == 3 and own.shape[2] for own in steps):
        return False
    # The columns of a table that has lengths are real steps, and those of padded input are not.
    table = given.get(id(named.get("attention_mask")))
    if table and table.ragged and not all(form is None or form.ragged for form in forms):
        return False
    if len({own.shape[0] for own in steps}) > 1 or (len(steps) > 1 and isinstance(layer, _RECURRENT)):
        return False
    if hasattr(layer, "kernel_size"):
        return stepwise_calls.activates_each_step(
            layer, (None, None, layer.compute_output_shape(steps[0].shape)[2])
        )
    cells = [own.cell for own in keras_names.all_layers(layer) if isinstance(own, layers.RNN)]
    if all(map(keras_cells.describe, cells)):
        return True
    route = routes.Twin(call, "")  # A cell of a user's own may need more than our loop gives it.
    trial = tracing.run(lambda values: route.run(values, training), call.specs(forms, ragged=True), layer)
    return not isinstance(trial, Exception)


def _slow_route(call: Call, forms: Forms, context: Context, training: bool | None) -> routes.Route:
    layer, ragged = call.operation, _is_ragged(forms)
    if context.nested and (ragged or not calls.takes_mask(layer)):
        reduces = type(layer).__name__ in _REDUCTIONS and layer.axis is not None
        if ragged and reduces and 0 not in keras.tree.flatten(layer.axis):
            return routes.Own(call, "it takes ragged input")
        raise NoRoute(
            f"{call.title} gets sequences of sequences, which it cannot take. Wrap it in "
            "vs.layers.TimeDistributed, which gives it the inner sequences."
        )
    reason, has_rows = why_rows_may_mix(call, forms, training), _has_rows(call, forms)
    try:
        recipe = recipe_for(call, forms, training, alone=bool(reason))
        if reason and (shape := proofs.loses_its_row(*_on_rows(call, forms, training), layer)):
            raise recipes.Unfit(
                f"does not keep the rows apart on its first axis: one row gives shape {shape}."
            )
    except recipes.Unfit as problem:
        if calls.is_users(layer) and not ragged and layer.supports_masking:
            return routes.Own(call, "it is trusted, since it says that it supports masks")
        if ragged and isinstance(layer, layers.TextVectorization) and works(call, forms, training):
            return routes.Own(call, "it takes ragged input")
        is_news = context.closed and not str(problem).startswith(context.closed.removeprefix("it "))
        closed = f" It is not opened, since {context.closed}." if is_news else ""
        raise NoRoute(
            f"{call.title} cannot give each sequence the result that it would give alone. "
            f"It {problem}{closed} {problem.remedy}"
        ) from problem
    closed = f", and is not opened, since {context.closed}" if context.closed else ""
    if not reason:
        return routes.Lengths(call, f"it may read across steps{closed}", recipe, has_rows)
    reason = f"it may mix rows ({reason}){closed}"
    remedy = _REMEDY if calls.is_users(layer) else "If it keeps rows apart, wrap it in vs.layers.PerSequence."
    warning = f"{call.title} is exact but slow: it runs on each row alone, because {reason}. {remedy}"
    return routes.Alone(call, reason, recipe, has_rows, warning=warning)


def recipe_for(call: Call, forms: Forms, training: bool | None, *, alone: bool = False) -> Recipe:
    declared = [] if fixed_width(call, forms) else [output.shape for output in call.outputs]
    function, specs = _on_rows(call, forms, training)
    is_users = evidence.has_users_code(call.operation)
    return recipes.make(function, specs, call.operation, declared, alone=alone, is_users=is_users)


def why_rows_may_mix(call: Call, forms: Forms, training: bool | None) -> str | None:
    """None if several rows of one length are known to give what each gives alone."""
    layer = call.operation
    # Their loops cannot be read, but a cell treats each row by itself.
    if isinstance(layer, _RECURRENT) and not calls.is_users(layer):
        return None
    return proofs.why_rows_may_mix(*_on_rows(call, forms, training), layer)


def _has_rows(call: Call, forms: Forms) -> list[bool]:
    rows = next((tensor.shape[0] for tensor, form in zip(call.inputs, forms, strict=True) if form), None)
    return [
        bool(form) or t.shape[:1] in ((rows,), (None,)) for t, form in zip(call.inputs, forms, strict=True)
    ]


def _on_rows(
    call: Call, forms: Forms, training: bool | None
) -> tuple[Callable[[list[tf.Tensor]], object], list[tracing.Spec]]:
    """The call as a function of the inputs that have rows, for trials, and the specs of those."""
    pairs = list(zip(call.specs(forms), _has_rows(call, forms), strict=True))

    def function(group: list[tf.Tensor]) -> object:
        remaining = iter(group)
        return call([next(remaining) if flag else spec.placeholder() for spec, flag in pairs], training)

    return function, [spec for spec, flag in pairs if flag]


def fixed_width(call: Call, forms: Forms) -> int | None:
    """The declared number of steps of the call's padded sequences, if they have one."""
    pairs = zip(call.inputs, forms, strict=True)
    return next((tensor.shape[1] for tensor, form in pairs if form and not form.ragged), None)


def needs_its_width(call: Call, width: int) -> bool:
    """Whether the call cannot take rows of another length, as when Flatten leads to Dense."""
    if isinstance(call.operation, SequenceLayer):
        return False
    forms = [Form(False) if tensor.shape[1:2] == (width,) else None for tensor in call.inputs]
    longer = call.trial(call.specs(forms, steps=width + 1), False)
    if isinstance(longer, Exception):
        return True
    for got, declared in zip(keras.tree.flatten(longer.outputs), call.outputs, strict=False):
        is_steps = len(declared.shape) > 2 or (declared.shape[1:] == (width,) and got.shape[1] == width + 1)
        start = 2 if is_steps else 1
        if not got.shape[start:].is_compatible_with(declared.shape[start:]):
            return True
    return False
