"""Opens a user's layer: runs its `call` on symbolic tensors, which gives the calls that it makes.

A layer is opened anew for each trace and each eager call, since its code may read any Python variable.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import attributes, evidence, tracing
from varseq_tf.batching.tracing import Spec
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph.calls import Call


class Closed(Exception):
    """The layer cannot be opened. The message says why, in a sentence that starts with "it"."""


class Graph(NamedTuple):
    inputs: list[keras.KerasTensor]  # those of the call, and then one for each of the `tensors`
    calls: list[Call]
    outputs: Nested
    tensors: list[tf.Tensor]  # real ones that the calls take, such as `2 * self.weight`
    fingerprint: tuple[object, ...]  # equal for two graphs that make the same calls
    computes: bool = True  # whether the `call` did any work itself, besides making these calls

    def replay(self, values: Sequence[Batch]) -> list[Batch]:
        """Makes the calls just as the layer's own `call` would."""
        given = dict(zip(map(id, self.inputs), [*values, *self.tensors], strict=True))
        for call in self.calls:
            outputs = call([given[id(tensor)] for tensor in call.inputs], None)
            given.update(zip(map(id, call.outputs), keras.tree.flatten(outputs), strict=True))
        return [given.get(id(tensor)) for tensor in keras.tree.flatten(self.outputs)]


class _Source(keras.Operation):
    """Stands before the symbolic inputs, so that Keras records their readers with it."""

    def compute_output_spec(self, *, specs: list[Any]) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(own.shape, own.dtype, name="opened") for own in specs]


def wraps_its_call(layer: keras.Layer) -> bool:
    """Whether it has a `__call__` of a user's, which an opening would skip."""
    owners = (own for own in type(layer).__mro__ if "__call__" in vars(own))
    return attributes.is_users_class(next(owners))


def look(call: Call, specs: Sequence[Spec], training: bool | None) -> Graph | Closed:
    """Opens the layer with no effect on anything. The `tensors` are of use only if it `computes` nothing."""
    with (
        attributes.restored(call.operation) as left,
        tensorflow_names.scratch_graph() as scratch,
        tracing.Effects(),
    ):
        graph = tracing.attempt(_open, call, specs, training)
    if isinstance(graph, Exception):
        return graph if isinstance(graph, Closed) else Closed(_reason(graph))
    if any(isinstance(own, keras.KerasTensor) for own in keras.tree.flatten(left)):
        return Closed("it keeps a tensor on an attribute")
    return graph._replace(computes=bool(left or scratch.get_operations()))


def for_real(call: Call, specs: Sequence[Spec], training: bool | None) -> Graph:
    """Opens a layer that is known to open. What it assigns, and the losses that it adds, take effect."""
    with tracing.Effects() as effects:
        graph = _open(call, specs, training)
    for variable, value in effects.updates:
        variable.assign(value)
    for loss in effects.losses:
        call.operation.add_loss(loss)
    return graph


@contextlib.contextmanager
def as_if_called(layer: keras.Layer, training: bool | None) -> Iterator[None]:
    """The scopes that Keras puts round a `call`."""
    with keras_names.own_call_context(training), keras_names.autocast(layer):
        yield


def _open(call: Call, specs: Sequence[Spec], training: bool | None) -> Graph:
    layer, source = call.operation, _Source(name="opened")
    inputs = source.symbolic_call(specs=[_as_input(layer, spec) for spec in specs])
    args, kwargs = call.arguments(inputs)
    parameters = inspect.signature(layer.call).parameters
    kwargs.pop("training", None)
    if training is not None and "training" in parameters:
        kwargs["training"] = training
    if "mask" in parameters and kwargs.get("mask") is None and len(args) == 1:
        kwargs["mask"] = keras.tree.map_structure(lambda _: None, args[0])  # A row alone has no padding.
    # Ours would take the routes.
    is_chain = isinstance(layer, keras.Sequential) and not attributes.is_users_class(type(layer))
    try:
        with warnings.catch_warnings(action="ignore"), as_if_called(layer, training):
            outputs = (functools.partial(keras.Sequential.call, layer) if is_chain else layer.call)(
                *args, **kwargs
            )
    finally:
        made = keras_names.take_calls_after(source)
    return _graph(layer, inputs, _needed(made, outputs), outputs)


def _as_input(layer: keras.Layer, spec: Spec) -> Any:
    dtype = tf.as_dtype(spec.dtype)
    name = layer.input_dtype if layer.autocast and dtype.is_floating else dtype.name
    return keras.InputSpec(name, spec.shape)


def _needed(made: list[keras_names.Call], outputs: Nested) -> list[keras_names.Call]:
    """Without the operations that lead nowhere, as those on masks do. A layer may have effects, and stays."""
    wanted, needed = set(map(id, keras.tree.flatten(outputs))), []
    for call in reversed(made):
        if isinstance(call.operation, keras.Layer) or not wanted.isdisjoint(map(id, call.outputs)):
            wanted.update(map(id, call.inputs))
            needed.append(call)
    return needed[::-1]


def _graph(
    layer: keras.Layer, inputs: list[keras.KerasTensor], made: list[keras_names.Call], outputs: Nested
) -> Graph:
    """Real tensors become further inputs. So the graph holds nothing that lasts for one call only."""
    tensors: list[tf.Tensor] = []
    inputs, held = list(inputs), set(map(id, keras_names.all_layers(layer)))

    def symbol(leaf: object) -> object:
        if not isinstance(leaf, tf.Tensor):
            return leaf
        tensors.append(leaf)
        inputs.append(keras.KerasTensor(tuple(leaf.shape), leaf.dtype.name, name="opened"))
        return inputs[-1]

    calls = []
    for own in made:
        args, kwargs = keras.tree.map_structure(symbol, (own.args, own.kwargs))
        calls.append(Call(own.operation, args, kwargs, own.outputs, is_inner=True))
    outputs = keras.tree.map_structure(symbol, outputs)
    symbols = [*inputs, *(tensor for call in calls for tensor in call.outputs)]
    places = {id(tensor): index for index, tensor in enumerate(symbols)}
    if not all(own is None or id(own) in places for own in keras.tree.flatten(outputs)):
        raise Closed("it returns something that is no tensor, or that does not come from its inputs")

    def identity(operation: keras.Operation) -> object:
        # One of Keras's that is made inside `call`, as in `Add()([a, b])`, is a new object each time.
        is_passing = id(operation) not in held and keras_names.is_builtin(type(operation))
        return (
            evidence.settings(operation)
            if is_passing and not getattr(operation, "variables", ())
            else evidence.frozen(operation)
        )

    arguments = evidence.frozen(
        [[(call.args, call.kwargs) for call in calls], outputs], lambda t: places[id(t)]
    )
    fingerprint = (
        tuple(identity(call.operation) for call in calls),
        arguments,
        tuple((t.shape, t.dtype) for t in symbols),
    )
    return Graph(inputs, calls, outputs, tensors, fingerprint)


def _reason(error: Exception) -> str:
    text = str(error)
    if "KerasTensor cannot be used as input to a TensorFlow function" in text:
        return "it uses TensorFlow's operations, or keras.random, on its input"
    if "`add_loss()`" in text:
        return "it adds a loss"
    if "NoneType" in (said := tracing.summary(error)) or "None values" in said:
        return "it reads the number of its rows or steps"
    return f"its `call` does not run on symbolic tensors ({tracing.summary(error)})"
