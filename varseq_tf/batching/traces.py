"""Traces code once on real tensors `[None, None, ...]`, and records in order all that it does."""

import dataclasses
import dis
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from varseq_tf._compat import keras_hooks, keras_names, private, tensorflow_names
from varseq_tf.batching import activations, attributes, dilations, reading_sizes, stand_ins, tracing
from varseq_tf.batching.copying import Node
from varseq_tf.flat import segments
from varseq_tf.flat.aliases import Function, Nested

if TYPE_CHECKING:
    from varseq_tf.batching.calling import Known

# What is tried in turn when a user's layer fails on a plain row.
_COMPILED, _WITH_MASK, _RAGGED = 1, 2, 3


@dataclasses.dataclass(eq=False)
class Inner:
    """The call of a layer. A known one is not traced, and has no `steps`."""

    layer: keras.Layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool | None
    steps: "list[Step] | None" = None
    outputs: Nested = None
    mask: tf.Tensor | None = None  # the one that a layer such as Masking makes

    @property
    def reads(self) -> list[tf.Tensor]:
        return tensors((self.args, self.kwargs))


class Read(NamedTuple):
    variable: keras.Variable
    tensor: tf.Tensor


class Update(NamedTuple):
    variable: keras.Variable
    tensor: tf.Tensor


class Loss(NamedTuple):
    tensor: tf.Tensor


Step: TypeAlias = Node | Inner | Read | Update | Loss


class NeedsSizes(Exception):
    """The code has no one trace for all lengths."""


def tensors(structure: Nested) -> list[tf.Tensor]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, tf.Tensor)]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from walk(step.steps or ()) if isinstance(step, Inner) else ()


class Trace:
    def __init__(
        self, known: "Known", through: keras.Operation | None, ways: dict[int, int], answers: list[bool]
    ) -> None:
        """`through` is traced even if it is known."""
        self.steps: list[Step] = []
        self.inputs: list[tf.Tensor] = []
        self.outputs: Nested = None
        self.outside: dict[str, tf.Tensor] = {}  # what each captured tensor stands for, by its name
        self.variables: list[tf.Variable] = []  # those that are read without Keras's knowledge
        self.notes: list[tuple[dict[str, Any], str, Nested]] = []  # tensors that were left on attributes
        self.checks: list[tuple[tf.Tensor, bool, str]] = []  # a test of a size, its answer, the other's error
        self.reader = reading_sizes.Reader(answers)
        self.is_ragged = _RAGGED in ways.values()
        self.failed: keras.Layer | None = None  # the innermost layer of a user's that did
        self.has_raised = False  # It failed by its own choice.
        self.uses_real_variables = self._has_parts = False
        self.kept: set[int] = set()  # the tensors that are read other than by operations
        self._known, self._through, self._ways, self._open = known, through, ways, [self.steps]
        self.graph = tensorflow_names.capturing_graph(
            self.outside, self.variables, self._on_operation, opens_calls=True
        )
        self.graph.tracer, self.graph.reader = self, self.reader
        self._scope = _Scope(self)

    def _on_operation(self, op: tf.Operation) -> None:
        reading_sizes.watch(op)
        self._has_parts |= op.type in (*activations.GATES, dilations.LAST)
        if op.type != "Placeholder":
            self.add(Node(op))

    def _with_parts_joined(self, steps: list[Step], owner: Any, training: bool | None) -> None:
        """What TensorFlow makes from several operations becomes one."""
        activate = functools.partial(self._known.activate, owner, training)
        for place, step in enumerate(steps):
            if isinstance(step, Node):
                steps[place] = dilations.recognized(activations.recognized(step, activate))
            elif isinstance(step, Inner) and step.steps:
                self._with_parts_joined(step.steps, owner, step.training)

    def add(self, step: Step) -> None:
        self._open[-1].append(step)

    def record(
        self, function: Function, specs: Sequence[tf.TensorSpec], owner: Any, training: bool | None
    ) -> None:
        layers = keras_names.all_layers(owner)
        try:
            with (
                stand_ins.on(layers),
                keras_hooks.without_remat(layers) as recomputing,
                keras_names.no_warning_of_lost_mask(),
                attributes.restored(owner, self.notes),
                self._scope,
                keras_names.own_call_context(training),
                self.graph.as_default(),
            ):
                self.inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
                self.outputs = keras.tree.map_structure(_dense, function(list(self.inputs)))
        finally:
            self.graph.tracer = self.graph.reader = None
        if self._has_parts:
            self._with_parts_joined(self.steps, owner, training)
        if recomputing and training:
            warnings.warn(remat_warning(recomputing[0]), stacklevel=2)

    def aside(self, function: Callable[[], Any]) -> tuple[Any, list[Step]]:
        """Traces more, apart from the steps."""
        self._open.append([])
        try:
            with self.graph.as_default():
                return function(), self._open[-1]
        finally:
            self._open.pop()

    def call(self, layer: keras.Layer, usual: Callable[..., Nested], args: Any, kwargs: Any) -> Nested:
        """In place of the `call` of each layer."""
        inner = Inner(layer, args, kwargs, keras_names.inherited_training())
        if keras_names.takes(usual, "training"):  # Code that runs `layer.call` itself inherits nothing.
            inner.training = inspect.signature(usual).bind_partial(*args, **kwargs).arguments.get("training")
        is_through, self._through = layer is self._through, None if layer is self._through else self._through
        if not is_through and self._known.knows(layer):
            inner.args, inner.kwargs = keras.tree.map_structure(_dense, (args, kwargs))
            symbols = keras.tree.map_structure(_symbol, (inner.args, inner.kwargs))
            if not isinstance(specs := tracing.attempt(self._known.output_specs, layer, *symbols), Exception):
                outputs = self._left_out(inner, specs)
                is_ragged = any(isinstance(x, tf.RaggedTensor) for x in keras.tree.flatten((args, kwargs)))
                return keras.tree.map_structure(_ragged, outputs) if self.is_ragged and is_ragged else outputs
        self.add(inner)
        inner.steps = []
        self._open.append(inner.steps)
        try:
            if len(args) == 1 and (part := self._known.projection(layer)) and part.takes(args[0]):
                spec = tf.TensorSpec([*args[0].shape[: -part.inner], *part.shapes()[1]], args[0].dtype)
                found = self._left_out(Inner(part, args, {}, inner.training), spec)
                inner.outputs = found if layer.activation is None else layer.activation(found)
            else:
                inner.outputs = _call_in_way(self._ways.get(id(layer), 0), layer, usual, args, dict(kwargs))
        except Exception as error:
            if self.failed is None and attributes.is_users(layer):
                self.failed, self.has_raised = layer, _is_raised_by_user(error)
            raise
        finally:
            self._open.pop()
        return inner.outputs

    def loop(self, layer: keras.layers.RNN, usual: Callable[..., Nested], args: Any, kwargs: Any) -> Nested:
        """In place of the `inner_loop` of a recurrent layer whose `call` is a user's."""
        if (stock := self._known.stock_loop(layer)) is None:
            return usual(*args, **kwargs)
        named = dict(inspect.signature(usual).bind(*args, **kwargs).arguments)
        output, *states = self.call(stock, stock.call, (named.pop("sequences"),), named)
        return output, output, states

    def _left_out(self, inner: Inner, specs: Nested) -> Nested:
        inner.outputs = keras.tree.map_structure(
            lambda s: None if s is None else tf.compat.v1.placeholder(s.dtype, s.shape), specs
        )
        if makes_mask(inner.layer):
            inner.mask = tf.compat.v1.placeholder(tf.bool, inner.outputs.shape[:-1])
            keras_names.with_mask(inner.outputs, inner.mask)
        self.add(inner)
        self._scope.state_mapping.clear()  # The layer may change variables.
        return inner.outputs


class _Scope(keras.StatelessScope):
    """Variables go in and out as tensors, so that the trace serves any replica, graph or scope."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(collect_losses=True)
        self._trace, self._outer = trace, keras_names.stateless_scope()

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        if stand_ins.tracer() is not self._trace or self._trace.uses_real_variables:
            return self._outer and self._outer.get_current_value(variable)
        if id(variable) not in self.state_mapping:
            dtype = private.get(variable, "_dtype")  # Keras casts what this returns.
            self.state_mapping[id(variable)] = tf.compat.v1.placeholder(dtype, variable.shape)
            self._trace.add(Read(variable, self.state_mapping[id(variable)]))
        return self.state_mapping[id(variable)]

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        if stand_ins.tracer() is self._trace and not self._trace.uses_real_variables:
            super().add_update(update)
            self._trace.add(Update(*update))
        else:  # in the body of a loop, or while a layer is built
            keras_names.assign_now(*update)

    def add_loss(self, loss: tf.Tensor) -> None:
        super().add_loss(loss)
        self._trace.add(Loss(loss))


def makes_mask(layer: keras.Operation) -> bool:
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False) is True


def remat_warning(layer: keras.Layer) -> str:
    return (
        f"Layer '{layer.name}' was made in a keras.RematScope, but is not recomputed on rows of different "
        "lengths, so that saves no memory. Our recurrent layers have `recompute=True`."
    )


def _symbol(leaf: object) -> object:
    return keras.KerasTensor(leaf.shape.as_list(), leaf.dtype.name) if isinstance(leaf, tf.Tensor) else leaf


def _dense(leaf: object) -> object:
    return leaf.to_tensor() if isinstance(leaf, tf.RaggedTensor) else leaf


def _has_steps(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.shape.rank is not None and leaf.shape[1:2].as_list() == [None]


def _ragged(leaf: Any) -> object:
    if not _has_steps(leaf):
        return leaf
    lengths = tf.fill(tf.shape(leaf)[:1], tf.shape(leaf, tf.int64)[1])
    return segments.by_lengths(tf.reshape(leaf, [-1, *leaf.shape[2:]]), lengths)


def _call_in_way(
    way: int, layer: keras.Layer, usual: Callable[..., Nested], args: Any, kwargs: Any
) -> Nested:
    if not way and (plain := getattr(usual, "python_function", None)):  # so that its layers are seen
        return plain(*args, **kwargs)
    if way == _RAGGED:
        args, kwargs = keras.tree.map_structure(_ragged, (args, kwargs))
        return keras.tree.map_structure(_dense, usual(*args, **kwargs))
    if way == _WITH_MASK:
        for tensor in filter(_has_steps, tensors((args, kwargs))):
            if keras_names.get_mask(tensor) is None:
                keras_names.with_mask(tensor, tf.ones(tf.shape(tensor)[:2], tf.bool))
        named = inspect.signature(usual).bind_partial(*args, **kwargs).arguments
        for name in (name for name in kwargs if name.rpartition("_")[2] == "mask"):
            if all(mask is None for mask in keras.tree.flatten(kwargs[name])):
                masked = named.get(name.removesuffix("_mask") if name != "mask" else next(iter(named)))
                kwargs[name] = keras.tree.map_structure(keras_names.get_mask, masked)
    return usual(*args, **kwargs)


def _is_raised_by_user(error: Exception) -> bool:
    """Whether it comes from a `raise` or an `assert` in a user's code, and not from a failed operation."""
    last, frames = error.__traceback__, []
    while last:
        frames += [] if reading_sizes.is_library(last.tb_frame.f_globals.get("__name__", "")) else [last]
        last = last.tb_next
    if not frames:
        return False
    # Putting a size into the message may fail first, so this looks for how the statement ends.
    code, offset = frames[-1].tb_frame.f_code, frames[-1].tb_lasti
    rest = (x.opname for x in dis.get_instructions(code) if x.offset >= offset)
    ends = ("RAISE", "STORE", "RETURN", "POP", "JUMP", "FOR", "YIELD")
    return next((name for name in rest if name.startswith(ends)), "") == "RAISE_VARARGS"


def make(
    function: Function,
    specs: Sequence[tf.TensorSpec],
    owner: Any,
    known: "Known",
    training: bool | None,
    through: keras.Operation | None = None,
    real_variables: bool = False,
) -> Trace:
    """`function` calls `owner`. Raises NeedsSizes, or else the code's own error."""
    ways: dict[int, int] = {}
    answers: list[bool] = []
    errors: dict[int, Exception] = {}  # what the other answer to a test of a size leads to

    def attempt(answers: list[bool]) -> tuple[Trace, Exception | None]:
        trace = Trace(known, through, ways, answers)
        trace.uses_real_variables = real_variables
        try:
            trace.record(function, specs, owner, training)
        except private.Unsupported:
            raise
        except Exception as error:  # A user's code may raise anything.
            return trace, error
        return trace, None

    first: Exception | None = None
    while True:
        layers = len(keras_names.all_layers(owner))
        trace, error = attempt(answers)
        last = len(trace.reader.tests) - 1
        if len(keras_names.all_layers(owner)) > layers:
            trace, error = attempt(answers)  # The layers that were built just now had no stand-ins.
        if error is None:
            break
        if trace.has_raised and last >= 0 and last not in errors:
            errors[last], answers = error, [*trace.reader.answers[:last], not trace.reader.answers[last]]
            continue
        first = first or (NeedsSizes(error) if trace.reader.has_read else error)
        if (layer := trace.failed) is None:
            raise first
        way = ways.get(id(layer), 0 if hasattr(layer.call, "python_function") else _COMPILED) + 1
        if way > (_WITH_MASK if isinstance(first, NeedsSizes) else _RAGGED):
            raise first
        ways[id(layer)], first = way, None if way == _COMPILED else first
    for index, (test, answer) in enumerate(zip(trace.reader.tests, trace.reader.answers, strict=False)):
        if index not in errors:
            other, error = attempt([*trace.reader.answers[:index], not answer])
            if not (error and other.has_raised and len(other.reader.tests) == index + 1):
                raise NeedsSizes
            errors[index] = error
        trace.checks.append((test, answer, tracing.summary(errors[index])))
    return trace
