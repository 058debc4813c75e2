"""The one walk over a model's graph. Running, streaming, exporting and inspecting all read its result."""

import contextlib
import contextvars
import warnings
import weakref
from collections.abc import Iterator, Sequence

import keras

from varseq_tf._compat import keras_names
from varseq_tf.graph import calls, route_choice, routes
from varseq_tf.graph.calls import Call, Form
from varseq_tf.graph.sites import Known, Site
from varseq_tf.ops import sequences


class Plan:
    """The calls of a functional model in running order, and which of its tensors are sequences."""

    def __init__(self, graph: keras.Function, inputs: Sequence[Known | None], *, tolerant: bool) -> None:
        self.inputs: list[keras.KerasTensor] = list(graph.inputs)
        self.outputs: list[keras.KerasTensor] = list(graph.outputs)
        self.input_facts = list(inputs)
        self.takes_ragged: bool | None = None  # whether it runs on ragged input with no routes; set lazily
        self.sites = [
            Site(Call(c.operation, c.args, c.kwargs, c.outputs), tolerant=tolerant)
            for c in keras_names.calls(graph)
        ]
        self.makers = {id(tensor): site for site in self.sites for tensor in site.call.outputs}
        for site in self.sites:
            for tensor in site.call.inputs:
                if maker := self.makers.get(id(tensor)):
                    maker.readers.append(site)
                    maker.uses_second_output |= tensor is not maker.call.outputs[0]
        facts = dict(zip(map(id, self.inputs), inputs, strict=False))
        for site in self.sites:
            site.learn([facts.get(id(tensor)) for tensor in site.call.inputs], Plan)
            facts |= dict(zip(map(id, site.call.outputs), site.output_facts(), strict=False))
        self.output_facts = [facts.get(id(tensor)) for tensor in self.outputs]
        self.takes_ids = [any(site.takes_ids() for site in self.readers(tensor)) for tensor in self.inputs]

    def readers(self, tensor: keras.KerasTensor) -> list[Site]:
        return [site for site in self.sites if site.call.inputs and site.call.inputs[0] is tensor]

    def walk(self) -> Iterator[Site]:
        """Every call in running order, with those of nested models in place of the models."""
        for site in self.sites:
            yield from site.walk()

    def sources(self, tensor: keras.KerasTensor) -> list[Site]:
        """The calls from which a tensor comes, those inside nested models included."""
        found, wanted = [], {id(tensor)}
        for site in reversed(self.sites):
            indices = [index for index, output in enumerate(site.call.outputs) if id(output) in wanted]
            if indices:
                wanted.update(map(id, site.call.inputs))
                inner = site.inner
                found += (
                    [own for i in indices for own in inner.sources(inner.outputs[i])] if inner else [site]
                )
        return found

    def check(self) -> None:
        """Raises at a call that no route can serve, and warns of those that we have faster layers for."""
        for site in self.walk():
            if any(own and own.certain for own in site.known) and (route := site.expected_route()):
                warn_if_slow(route)


def warn_if_slow(route: routes.Route) -> None:
    layer = route.call.operation
    if not isinstance(route, routes.Lengths | routes.Masked) or layer in _warned:
        return
    _warned.add(layer)
    if faster := route_choice.faster_layer(route.call):
        how = "once for each length in a batch" if isinstance(route, routes.Lengths) else "on padding"
        warnings.warn(
            f"{route.call.title} is exact but slow: it runs {how}. {faster} is faster.", stacklevel=2
        )


_warned: weakref.WeakSet[keras.Operation] = weakref.WeakSet()
_plans: weakref.WeakKeyDictionary[keras.Function, Plan] = weakref.WeakKeyDictionary()
_loading = contextvars.ContextVar("loading", default=False)


def plan_of(model: keras.Layer) -> Plan | None:
    """None for a model that has no graph: one that is subclassed, or not yet built."""
    graph = keras_names.graph_of(model)
    if graph is not None and graph not in _plans:
        _plans[graph] = Plan(graph, list(map(declared, graph.inputs)), tolerant=_loading.get())
    return None if graph is None else _plans[graph]


def declared(tensor: keras.KerasTensor) -> Known | None:
    if not calls.is_sequence(tensor):
        return None
    depth = sequences.ragged_rank(tensor.shape) if tensor.ragged else 1
    return Known(Form(bool(tensor.ragged), depth), bool(tensor.ragged), nested=depth > 1)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """A saved model must open even if it holds a call that no route can serve."""
    token = _loading.set(True)
    try:
        yield
    finally:
        _loading.reset(token)
