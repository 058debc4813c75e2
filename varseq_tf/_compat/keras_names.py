"""The private names of Keras's layers and graphs. Each has a test in `tests/test_compat.py`."""

import contextlib
import functools
import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import keras
import tensorflow as tf
from keras.src.backend.common import AutocastScope, global_state, stateless_scope, symbolic_scope
from keras.src.layers import layer as layer_module
from keras.src.models import functional
from keras.src.models.functional import Functional as Functional
from keras.src.utils import python_utils

if TYPE_CHECKING:
    from keras.src.ops.node import Node

_Function = TypeVar("_Function", bound=Callable[..., None])

# Keras 3.15 overrides a `training` that is written into the graph; 3.16 keeps it.
MODEL_OVERRIDES_TRAINING = hasattr(functional, "operation_fn")


def like_functional(init: _Function) -> _Function:
    """Keras saves and loads a graph only for a class whose `__init__` looks exactly like its own."""
    init.__signature__ = inspect.signature(Functional.__init__, follow_wrapped=False)  # type: ignore[attr-defined]
    return init


def get_mask(tensor: object) -> tf.Tensor | tf.RaggedTensor | None:
    return getattr(tensor, "_keras_mask", None)


def with_mask(
    tensor: tf.Tensor | tf.RaggedTensor, mask: tf.Tensor | tf.RaggedTensor | None
) -> tf.Tensor | tf.RaggedTensor:
    if mask is not None or hasattr(tensor, "_keras_mask"):
        tensor._keras_mask = mask
    return tensor


def gate_and_dropout(attention: keras.layers.MultiHeadAttention) -> tuple[keras.Layer | None, keras.Layer]:
    return getattr(attention, "_gate_dense", None), attention._dropout_layer


def mark_lower_as_better(metric: keras.Metric) -> None:
    """Tells EarlyStopping and ModelCheckpoint which way is better, so that the user need not."""
    metric._direction = "down"


def has_logits(tensor: object) -> bool:
    """Whether the tensor came straight from a softmax or sigmoid."""
    return hasattr(tensor, "_keras_logits")


def map_with_logits(function: Callable[[tf.Tensor], tf.Tensor], tensor: tf.Tensor) -> tf.Tensor:
    """Rearranges a softmax or sigmoid, and with it the logits that a cross-entropy looks for on it."""
    result = function(tensor)
    if hasattr(tensor, "_keras_logits"):
        result._keras_logits = function(tensor._keras_logits)
    return result


def mark_as_default(method: Callable[..., object]) -> None:
    python_utils.default(method)


def is_inferring_shapes() -> bool:
    """Whether a `call` is being traced on placeholders, only to learn shapes or to build layers."""
    return bool(symbolic_scope.in_symbolic_scope())


def is_exporting_onnx() -> bool:
    """Whether Keras's own ONNX export is tracing the call. It sets no flag, so only the stack tells."""
    frames = () if tf.executing_eagerly() else traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") == "keras.src.export.onnx" for frame, _ in frames)


def inferring_shapes() -> AbstractContextManager[object]:
    return symbolic_scope.SymbolicScope()


@contextlib.contextmanager
def own_call_context() -> Iterator[None]:
    """Calls made inside neither clear a layer's losses nor pass their `training` on to later calls."""
    outer = global_state.get_global_attribute("current_call_ctx")
    global_state.set_global_attribute("current_call_ctx", layer_module.CallContext(entry_layer=None))
    try:
        yield
    finally:
        global_state.set_global_attribute("current_call_ctx", outer)


@contextlib.contextmanager
def as_one_call(model: keras.Model) -> Iterator[None]:
    """Layers that are called inside add to the model's losses, as they do in a call of the model."""
    model._get_call_context()
    try:
        yield
    finally:
        model._maybe_reset_call_context()


@contextlib.contextmanager
def activity_loss_over(
    operation: keras.Operation, rows: tf.Tensor, divided_by: tf.Tensor | int
) -> Iterator[None]:
    """Keras divides an activity loss by the size of the first axis. This divides it by `rows` instead."""
    if getattr(operation, "activity_regularizer", None) is None:
        yield
        return
    scope = stateless_scope.get_stateless_scope()
    losses = operation._losses if scope is None else scope.losses
    known = len(losses)
    yield
    for index, loss in enumerate(losses[known:], known):
        losses[index] = tf.math.divide_no_nan(
            loss * tf.cast(divided_by, loss.dtype), tf.cast(rows, loss.dtype)
        )
        operation._loss_ids.add(id(losses[index]))


@contextlib.contextmanager
def no_warning_of_lost_mask(layer: keras.Layer) -> Iterator[None]:
    names = "|".join(re.escape(own.name) for own in all_layers(layer))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"Layer '({names})' .* was passed an input with a mask")
        yield


def is_builtin(definition: object) -> bool:
    """Whether a class or function is Keras's own."""
    is_definition = inspect.isclass(definition) or inspect.isfunction(definition)
    return is_definition and definition.__module__.startswith("keras.src.")


def required_arguments(layer: keras.Layer) -> int:
    """How many arguments the layer's `call` cannot do without."""
    parameters = layer._call_signature.parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def autocast(layer: keras.Layer) -> AbstractContextManager[object]:
    """The scope in which `__call__` reads a layer's weights in its compute dtype."""
    return AutocastScope(layer.compute_dtype)


def device_of(variable: keras.Variable) -> str:
    """Its device, or "" if it has no value yet. Under mixed precision `variable.value` has no device."""
    return str(getattr(variable._value, "device", ""))


class XlaOnRequest:
    """For a model in which `jit_compile="auto"` means False, with or without a call of `compile`."""

    def _resolve_auto_jit_compile(self) -> bool:
        return False


def has_argument(method: Any, name: str) -> bool:
    return name in _parameters(method.__func__)


@functools.cache
def _parameters(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def takes(layer: object, argument: str) -> bool:
    """Whether the `call` of a layer has an argument `"training"` or `"mask"`."""
    return bool(getattr(layer, f"_call_has_{argument}_arg", False))


def inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._layers)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all that it holds, at any depth, in the order in which they were added."""
    found = [layer, *(own for inner in layer._layers for own in all_layers(inner))]
    return list({id(own): own for own in found}.values())


def built_shape(layer: keras.Layer) -> Any:
    """The shapes of the first argument that the layer was built with, or None."""
    return next(iter((layer._build_shapes_dict or {}).values()), None)


def set_dropout_masks(cell: keras.Layer, masks: Sequence[tf.Tensor | list[tf.Tensor] | None]) -> None:
    """Replaces the input and recurrent dropout masks that a built-in cell keeps between steps."""
    for name, mask in zip(("_dropout_mask", "_recurrent_dropout_mask"), masks, strict=True):
        object.__setattr__(cell, name, mask)


class Call(NamedTuple):
    """One call of a layer or operation in a model's graph, on symbolic tensors."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]


def _call(node: "Node") -> Call:
    arguments = node.arguments
    return Call(
        node.operation, arguments.args, arguments.kwargs, list(node.input_tensors), list(node.outputs)
    )


def producer(tensor: keras.KerasTensor) -> Call | None:
    operation, index, _ = getattr(tensor, "_keras_history", (None, 0, 0))
    return None if operation is None else _call(operation._inbound_nodes[index])


def calls_of(layer: keras.Layer) -> list[Call]:
    """Every call of the layer on symbolic tensors, in any model."""
    return [_call(node) for node in layer._inbound_nodes]


def graph_of(model: keras.Layer) -> keras.Model | None:
    """The functional model behind a functional or built Sequential model, or else None."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, keras.Function) else None


def calls(graph: keras.Function) -> Iterator[Call]:
    """The calls of a functional model in running order, without its input layers."""
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        yield from (_call(node) for node in graph._nodes_by_depth[depth] if not node.is_input)


def match_inputs(graph: keras.Function, inputs: Any) -> list[Any]:
    """What a functional model was given, flat and in the order of its inputs."""
    if isinstance(inputs, dict) and not isinstance(graph.input, dict):
        return [inputs.get(tensor.name) for tensor in graph.inputs]
    if isinstance(inputs, dict):
        inputs = {key: inputs.get(key) for key in graph.input}
    return list(keras.tree.flatten(inputs))


def standardize_inputs(graph: keras.Function, inputs: Any) -> list[Any]:
    """The flat inputs, checked and converted as a functional model does it."""
    return list(graph._standardize_inputs(inputs))


def build(
    layer: keras.Layer,
    argument: keras.KerasTensor | Sequence[keras.KerasTensor] | dict[str, keras.KerasTensor],
) -> None:
    """Builds a layer for symbolic input, even if Keras cannot work out the shape of its output."""
    layer._maybe_build(
        layer_module.CallSpec(layer._call_signature, layer._call_context_args, (argument,), {})
    )
