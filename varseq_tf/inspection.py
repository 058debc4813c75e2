"""Looks inside a model: every layer's output, and how each call is made."""

from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import entry, feeding, plans, route_choice, routes, running
from varseq_tf.graph.plans import Site
from varseq_tf.layers.recurrent.layer import Recurrent
from varseq_tf.ops.aliases import Nested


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
        model: A Sequential or functional model, ours or Keras's. A model inside it counts as one layer.
        x: One batch: tensors, or a list of arrays.
        layers: The layers to return, or their names; all by default. A layer that the model calls
            more than once gives a list.
        training: As in a call of the model.
    """
    x = feeding.feed(model, entry.inputs(model, x))
    if isinstance(model, keras.Sequential) and not model.built:
        model(x)
    graph, plan = keras_names.graph_of(model), plans.plan_of(model)
    if graph is None or plan is None:
        raise ValueError(
            f"Expected a Sequential or functional model, got a {type(model).__name__}, which has no graph of "
            "layers. Return the outputs that you want from its `call`."
        )
    names = [layer.name for layer in graph.layers if not isinstance(layer, keras.layers.InputLayer)]
    if isinstance(layers, str | keras.Layer):
        layers = [layers]
    wanted = names if layers is None else [getattr(layer, "name", layer) for layer in layers]
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"Expected `layers` from {names}, got {unknown}.")
    records: list[tuple[Site, Nested]] = []
    with keras_names.as_one_call(model):
        routed = isinstance(model, plans.Routed)
        running.run(model, x, training=training, routed=routed, visit=running.recorder(records))
    found: dict[str, list[Nested]] = {}
    for site, outputs in records:
        if site.operation.name in wanted and site in plan.sites:
            found.setdefault(site.operation.name, []).append(outputs)
    return {name: outputs[0] if len(outputs) == 1 else outputs for name, outputs in found.items()}


def explain(model: keras.Layer) -> str:
    """Says how a model runs: the route of each call on sequences, then the engine of each recurrent layer.

    >>> print(vs.explain(vs.layers.LSTM(8, engine="portable", name="encoder")))
    encoder (LSTM): portable engine, because it was asked for.
    >>> inputs = keras.Input((None, 3), ragged=True)
    >>> print(vs.explain(vs.Model(inputs, keras.layers.Dense(2, name="head")(inputs))))
    head (Dense): steps route, because it treats each step by itself.

    Only a functional or Sequential `vs.Model` has routes. They are given as for training.
    """
    if not isinstance(model, keras.Layer):
        raise ValueError(f"Expected a Keras model or layer, got {model!r}.")
    lines = [line for own in _routed_models(model) for line in _routes(own)]
    for layer in keras_names.all_layers(model):
        title = f"{layer.name} ({type(layer).__name__})"
        if isinstance(layer, Recurrent):
            try:
                choice = layer.choose_engine()
                lines.append(f"{title}: {choice.name} engine, because {choice.reason}.")
            except ValueError as error:
                lines.append(f"{title}: will fail. {error}")
        elif isinstance(layer, keras.layers.RNN):
            lines.append(f"{title}: Keras's own layer, which runs on none of our engines.")
    if isinstance(model, keras.Model) and not lines and not isinstance(model, plans.Routed):
        return f"{model.name} has no recurrent layers. Only a vs.Model with a graph has routes."
    return "\n".join(lines) or f"{model.name} has no recurrent layers."


def _routed_models(layer: keras.Layer) -> list[keras.Model]:
    """The outermost models that have routes."""
    if isinstance(layer, plans.Routed) and plans.graph_of(layer) is not None:
        return [layer]
    return [model for inner in keras_names.inner_layers(layer) for model in _routed_models(inner)]


def _routes(model: keras.Model) -> Iterator[str]:
    plan = plans.plan_of(model)
    for site in plan.walk() if plan else ():
        title = f"{site.operation.name} ({type(site.operation).__name__})"
        try:
            route = site.expected_route()
        except route_choice.NoRoute as error:
            yield f"{title}: will fail on rows of different lengths. {error}"
            continue
        if route is not None:
            is_slow = isinstance(route, routes.Lengths | routes.Masked)
            faster = (
                f" {name} is faster." if is_slow and (name := route_choice.faster_layer(route.call)) else ""
            )
            certain = site.marks_its_own_padding or any(own and own.certain for own in site.known)
            when = "" if certain else " when it gets lists, ragged input or a mask"
            yield f"{title}: {route.name} route{when}, because {route.reason}.{faster}"
