"""Runs a model's plan: each call on sequences by its route."""

from collections.abc import Callable

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.flat import by_length, sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import calls, entry, inner_masks, opening, plans, routes, subclassed
from varseq_tf.graph.chooser import Opened
from varseq_tf.graph.plans import Plan, Site
from varseq_tf.layers import base, statistics

# Replaces one call. It gets the site, its inputs, and a function that makes the call as usual.
Visit = Callable[[Site, list[Batch], Callable[[], Nested]], Nested]


def run(
    model: keras.Model,
    inputs: Nested,
    *,
    training: bool | None,
    mask: Nested = None,
    routed: bool = True,
    visit: Visit | None = None,
    like: Nested = None,
) -> Nested:
    """The outputs of a model that `has_routes`. If not `routed`, it is run as Keras would run it."""
    if subclassed.is_subclassed(model):
        return call(model, *subclassed.site_for(model, (inputs,), {}, like=like), training, visit)
    return _Run(visit).model(model, plans.required(model), inputs, mask, training, routed)


def has_routes(model: keras.Model) -> bool:
    return plans.graph_of(model) is not None or subclassed.is_subclassed(model)


@tf.autograph.experimental.do_not_convert
def call(
    model: keras.Model, site: Site, values: list[Batch], training: bool | None, visit: Visit | None = None
) -> Nested:
    """The call of a subclassed model."""
    with keras_names.as_one_call(model):
        return _Run(visit).site(site, values, training, True)


def recorder(records: list[tuple[Site, Nested]]) -> Visit:
    """Appends each call, with its outputs. Until a call has returned, those are None."""

    def visit(site: Site, _: list[Batch], proceed: Callable[[], Nested]) -> Nested:
        place = len(records)
        records.append((site, None))
        records[place] = (site, outputs := proceed())
        return outputs

    return visit


class _Run:
    def __init__(self, visit: Visit | None) -> None:
        self._visit = visit

    def model(
        self,
        model: keras.Model,
        plan: Plan,
        inputs: Nested,
        mask: Nested,
        training: bool | None,
        routed: bool,
    ) -> Nested:
        values = entry.standardized(plan, inputs, mask, routed)
        if routed and targets.current().loses_lengths:
            for value, declared in zip(values, plan.inputs, strict=True):
                if declared.ragged and not sequences.has_lengths(value) and value.shape[0] != 1:
                    raise base.dense_export_error(model)
        outputs = keras.tree.pack_sequence_as(plan.graph.output, self._plan(plan, values, training, routed))
        return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

    def _plan(self, plan: Plan, values: list[Batch], training: bool | None, routed: bool) -> list[Batch]:
        tensors = dict(zip(map(id, plan.inputs), values, strict=True))
        for site in plan.sites:
            outputs = self.site(site, [tensors[id(tensor)] for tensor in site.call.inputs], training, routed)
            tensors.update(zip(map(id, site.call.outputs), keras.tree.flatten(outputs), strict=False))
        return [None if own is None else tensors[id(own)] for own in plan.outputs]

    def site(self, site: Site, values: list[Batch], training: bool | None, routed: bool) -> Nested:
        def proceed() -> Nested:
            return self._call(site, values, site.call.training(training), routed)

        return proceed() if self._visit is None else self._visit(site, values, proceed)

    def _call(self, site: Site, values: list[Batch], training: bool | None, routed: bool) -> Nested:
        layer, forms = site.operation, tuple(map(calls.form_of, values))
        if site.inner is not None and layer.activity_regularizer is None:
            args, kwargs = site.call.arguments(values)
            routed = isinstance(layer, plans.Routed) or (routed and not site.is_fixed(forms))
            inputs = args[0] if args else kwargs["inputs"]
            return self.model(layer, site.inner, inputs, kwargs.get("mask"), training, routed)
        if not routed:
            return site.call(values, training)
        if not any(forms) and site.marks_its_own_padding:
            values = [calls.narrowed(values[0], _without_ends(layer.compute_mask(values[0], None)))]
            forms = (calls.Form(False),)
        if not any(forms):
            return self._without_lengths(site, values, training)
        if site.wrapped is not None and sequences.depth(values[0]) > 1:
            return self._on_inner_sequences(site.wrapped, site, values, training)
        route = site.route(forms, training)
        if targets.is_real_call():
            site.warn_once(route)
        masks = [keras_names.get_mask(value) for value in values]
        outputs = self._route(
            route, bare_values(site, values) if route.call is site.bare else values, training
        )
        for value, mask in zip(values, masks, strict=True):
            if mask is not None:  # Attention takes the mask off its input, which others may still need.
                keras_names.with_mask(value, mask)
        return outputs

    def _without_lengths(self, site: Site, values: list[Batch], training: bool | None) -> Nested:
        """Mostly as in Keras. But a stream, or one row for LiteRT, needs our layers in place of Keras's."""
        layer, target = site.operation, targets.current()
        route = None
        if any(site.known) and (target.one_row or target.streaming or getattr(layer, "takes_ragged", False)):
            route = site.expected_route(training)
        elif site.holds_masker or (
            site.chooser.can_open and (target.opens_all or statistics.needs_care(layer, training))
        ):
            route = site.opened([None] * len(values), training)
            if site.holds_masker and (found := site.unpadded(training, route)):
                if targets.is_real_call():
                    site.warn_once(found[0])
                return self._route(found[0], inner_masks.masked(found[1], values), training)
        if isinstance(route, Opened | routes.Twin):
            return self._route(route, bare_values(site, values), training)
        if route is not None and getattr(layer, "takes_ragged", False):
            return _as_ragged(site, values, training)
        is_normalization = len(values) == 1 and isinstance(layer, keras.layers.BatchNormalization)
        if is_normalization and statistics.needs_care(layer, training):
            return statistics.call(layer, lambda x: site.call([x], training), values[0], training)
        return by_length.run_dense(lambda own: site.call(own, training), values, site.recipe)

    def _route(self, route: routes.Route, values: list[Batch], training: bool | None) -> Nested:
        if not isinstance(route, Opened):
            return route.run(values, training)
        call, graph = route.call, route.graph
        if graph.computes:
            graph = opening.for_real(call, call.specs(route.forms), training)
        layer, values = call.operation, [calls.as_input(call.operation, value) for value in values]
        with opening.as_if_called(layer, training):
            flat = self._plan(route.plan, values + graph.tensors, training, True)
        for output in flat if layer.activity_regularizer else ():
            real = sequences.real_steps(output)
            loss = layer.activity_regularizer(getattr(real, "flat_values", real))
            layer.add_loss(tf.math.divide_no_nan(loss, tf.cast(sequences.row_count(real), loss.dtype)))
        return keras.tree.pack_sequence_as(graph.outputs, flat)

    def _on_inner_sequences(
        self, wrapped: Site, site: Site, values: list[Batch], training: bool | None
    ) -> Nested:
        def inner(steps: Batch) -> Nested:
            return _Run(None).site(wrapped, [steps], training, True)

        return site.operation._apply(bare_values(site, values)[0], None, training=training, inner=inner)


def _as_ragged(site: Site, values: list[Batch], training: bool | None) -> Nested:
    """Dense sequences for a layer that sets `takes_ragged`. They come back dense."""

    def dense(output: Batch) -> Batch:
        return sequences.to_tensor(output) if isinstance(output, tf.RaggedTensor) else output

    ragged = [
        sequences.to_ragged(value) if fact else value for value, fact in zip(values, site.known, strict=True)
    ]
    return keras.tree.map_structure(dense, site.call(ragged, training))


def _without_ends(mask: tf.Tensor) -> tf.Tensor:
    """False on the padding at either end. A masked step inside a row is there when the row is alone, too."""
    real = tf.cast(mask, tf.int32)
    return (tf.cumsum(real, 1) > 0) & (tf.cumsum(real, 1, reverse=True) > 0)


def bare_values(site: Site, values: list[Batch]) -> list[Batch]:
    """The inputs of `site.bare`: a `mask=` argument is attached to its tensor instead."""
    if not site.masks:
        return values
    given = dict(zip(map(id, site.call.inputs), values, strict=True))
    for tensor, mask in site.masks:
        given[id(tensor)] = calls.narrowed(given[id(tensor)], given[id(mask)])
    return [given[id(tensor)] for tensor in site.bare.inputs]


def chain(layers: list[keras.Layer], inputs: Nested, *, training: bool | None, mask: Nested) -> Nested:
    """For a Sequential model of which Keras could make no graph."""
    if tf.is_tensor(inputs) and mask is not None:
        inputs = calls.narrowed(inputs, mask)
    for layer in layers:
        values = keras.tree.flatten(inputs)
        if not any(map(sequences.has_lengths, values)) or isinstance(layer, base.SequenceLayer):
            inputs = layer(inputs, training=training)
            continue
        symbols = [keras.KerasTensor(_any_batch(value), value.dtype) for value in values]
        argument = keras.tree.pack_sequence_as(inputs, symbols)
        keras_names.build(layer, argument)
        site = Site(calls.Call(layer, [argument], {}), plans.Place(set()))
        site.learn([form and plans.Known(form, True) for form in map(calls.form_of, values)])
        inputs = _Run(None).site(site, values, training, True)
    return inputs


def _any_batch(tensor: Batch) -> tuple[int | None, ...]:
    return (None, None, *tensor.shape[2:]) if sequences.has_lengths(tensor) else (None, *tensor.shape[1:])
