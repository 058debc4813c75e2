"""Looks inside a model: every layer's output, and how each call is made."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing
from varseq_tf.flat.aliases import Nested
from varseq_tf.graph import chunked, entry, feeding, plans, route_choice, routes, running, subclassed
from varseq_tf.graph.chooser import Opened
from varseq_tf.graph.plans import Site
from varseq_tf.layers import twins
from varseq_tf.layers.attention import Attention
from varseq_tf.layers.recurrent.layer import Recurrent
from varseq_tf.serving import ports


@tf.autograph.experimental.do_not_convert
def layer_outputs(
    model: keras.Model,
    x: Nested,
    *,
    layers: Iterable[str | keras.Layer] | None = None,
    training: bool = False,
) -> dict[str, Nested]:
    """`{layer name: output}` in running order, from one differentiable forward pass.

    >>> model = vs.Sequential([
    ...     keras.Input((None, 3), ragged=True),
    ...     vs.layers.LSTM(8, return_sequences=True, name="low"),
    ...     vs.layers.LSTM(4, name="high"),
    ... ])
    >>> outputs = vs.layer_outputs(model, [np.ones((5, 3)), np.ones((2, 3))])
    >>> outputs["low"].shape, outputs["high"].shape
    (TensorShape([2, None, 8]), TensorShape([2, 4]))

    Args:
        model: A `vs.Model`, or a Sequential or functional model of Keras's.
        x: One batch: tensors, or a list of arrays.
        layers: The layers to return, or their names. By default all, with those inside opened layers, but
            a nested model counts as one. A layer that is called more than once gives a list. An inner layer
            whose name another has too is called `"block/name"`.
        training: As in a call of the model.
    """
    x = feeding.feed(model, entry.inputs(model, x))
    if isinstance(model, keras.Sequential) and not model.built:
        model(x)
    if not running.has_routes(model) and keras_names.graph_of(model) is None:
        raise ValueError(
            f"Expected a vs.Model, or a Sequential or functional model, got a {type(model).__name__}, which "
            "has no graph of layers. Subclass vs.Model, or return the outputs that you want from `call`."
        )
    records: list[tuple[Site, Nested]] = []
    with (
        keras_names.as_one_call(model),
        targets.using(dataclasses.replace(targets.current(), opens_all=True)),
    ):
        routed = isinstance(model, plans.Routed)
        running.run(model, x, training=training, routed=routed, visit=running.recorder(records))
    if subclassed.is_subclassed(model) and len(records) == 1:
        raise ValueError(
            f"Model '{model.name}' is not opened, so its layers' outputs cannot be seen. vs.explain says "
            "why. Return the outputs that you want from its `call`."
        )
    found = _named(
        [own for own in records if isinstance(own[0].operation, keras.Layer) and own[0].place.path]
    )
    if isinstance(layers, str | keras.Layer):
        layers = [layers]
    wanted = [name for name, own in found.items() if own.is_default] if layers is None else []
    for layer in layers or ():
        matches = [n for n, own in found.items() if layer in (n, own.path) or layer is own.layer]
        if not matches:
            raise ValueError(f"Expected `layers` from {list(found)}, got {getattr(layer, 'name', layer)!r}.")
        wanted += matches
    return {
        n: own.outputs[0] if len(own.outputs) == 1 else own.outputs for n, own in found.items() if n in wanted
    }


class _Found(NamedTuple):
    layer: keras.Layer
    path: str  # the names of the layers that hold it, and its own
    is_default: bool
    outputs: list[Nested]


def _named(records: list[tuple[Site, Nested]]) -> dict[str, _Found]:
    sites = {site.place.path: site for site, _ in records}
    found: dict[int, _Found] = {}
    for site, outputs in records:
        path = site.place.path
        chain = [sites[path[:end]] for end in range(1, len(path) + 1) if path[:end] in sites]
        is_default = len(chain) == 1 or any(own.call.is_inner for own in chain)
        new = _Found(site.operation, "/".join(own.operation.name for own in chain), is_default, [])
        old = found.setdefault(id(site.operation), new)
        if is_default and not old.is_default:
            old = found[id(site.operation)] = new
        if is_default == old.is_default:
            old.outputs.append(outputs)
    names = collections.Counter(own.layer.name for own in found.values())
    return {own.layer.name if names[own.layer.name] == 1 else own.path: own for own in found.values()}


def explain(model: keras.Layer) -> str:
    """Says how a model runs: the route of each call on sequences, then the engine of each recurrent layer.

    >>> print(vs.explain(vs.layers.LSTM(8, engine="portable", name="encoder")))
    encoder (LSTM): portable engine, because it was asked for.
    >>> inputs = keras.Input((None, 3), ragged=True)
    >>> print(vs.explain(vs.Model(inputs, keras.layers.Dense(2, name="head")(inputs))))
    head (Dense): steps route, because it treats each step by itself.

    Only a `vs.Model` has routes, and a subclassed one must have been called. They are given as for
    training. The calls inside an opened layer follow its own line.
    """
    if not isinstance(model, keras.Layer):
        raise ValueError(f"Expected a Keras model or layer, got {model!r}.")
    twinned: dict[int, keras.Layer] = {}
    lines = [line for own in _routed_models(model) for site in _sites(own) for line in _routes(site, twinned)]
    for layer in keras_names.all_layers(model):
        title, runs_as = f"{layer.name} ({type(layer).__name__})", twinned.get(id(layer), layer)
        if isinstance(runs_as, Recurrent):
            try:
                choice = runs_as.choose_engine()
                lines.append(f"{title}: {choice.name} engine, because {choice.reason}.")
            except ValueError as error:
                lines.append(f"{title}: will fail. {error}")
        elif isinstance(layer, keras.layers.RNN):
            lines.append(f"{title}: Keras's own layer, which runs on none of our engines.")
    if isinstance(model, keras.Model) and not lines and not isinstance(model, subclassed.Opens):
        return f"{model.name} has no recurrent layers. Only a vs.Model has routes."
    return "\n".join(lines) or f"{model.name} has no recurrent layers."


def _routed_models(layer: keras.Layer) -> list[keras.Model]:
    """The outermost models that have routes."""
    if isinstance(layer, subclassed.Opens) and running.has_routes(layer):
        return [layer]
    return [model for inner in keras_names.inner_layers(layer) for model in _routed_models(inner)]


def _sites(model: keras.Model) -> Iterable[Site]:
    if not subclassed.is_subclassed(model):
        return plans.required(model).walk()
    if site := subclassed.latest_site(model):
        return [site]
    if isinstance(specs := tracing.attempt(ports.input_specs, model, None), Exception):
        return []
    return subclassed.site_for(model, (keras.tree.map_structure(subclassed.example, specs),), {})[:1]


def _routes(site: Site, twinned: dict[int, keras.Layer]) -> Iterator[str]:
    """Adds to `twinned` what each of Keras's recurrent layers runs as."""
    layer = site.operation
    title = f"{layer.name} ({type(layer).__name__})"
    try:
        route = site.expected_route()
    except route_choice.NoRoute as error:
        when = "" if isinstance(tracing.attempt(site.expected_route, False), Exception) else " in training"
        yield f"{title}: will fail{when} on rows of different lengths. {error}"
        return
    if route is not None:
        certain = (
            site.marks_its_own_padding or site.holds_masker or any(own and own.certain for own in site.known)
        )
        when = "" if certain else " when it gets lists, ragged input or a mask"
        yield f"{title}: {route.name} route{when}, because {route.reason}."
    ours = chunked.as_ours(site) if isinstance(route, routes.Own | routes.Twin) else None
    if isinstance(ours, Attention) and (reason := ours._explain(site.bare.named_arguments())):
        yield f"{title}: TensorFlow's ops, with memory for queries x keys, because {reason}."
    if isinstance(route, Opened):
        yield from (line for inner in route.plan.walk() for line in _routes(inner, twinned))
    elif isinstance(route, routes.Twin):
        twinned |= {id(own): twins.of(own) for own in keras_names.all_layers(layer) if twins.has_twin(own)}
