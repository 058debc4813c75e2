"""One call of a layer or operation on values, and what the interpreter needs from the layers."""

import contextlib
import contextvars
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import values
from varseq_tf.batching.values import Value
from varseq_tf.batching.watching import Watch
from varseq_tf.flat.aliases import Nested, Shape

if TYPE_CHECKING:
    from varseq_tf.batching.interpreter import Run

_MOST_KEPT = 16


class Memory:
    """What lasts from one run of a call to the next: its traces, and the warnings that were given."""

    def __init__(self) -> None:
        self.warned: set[object] = set()
        self.latest: Any = None  # trace
        self._kept: dict[Hashable, tuple[Watch, Any]] = {}

    def get(
        self, key: Hashable, roots: list[Any], make: Callable[[], Any], *, in_graphs: bool = False
    ) -> Any:
        """It is made again when a Python value that the code of the roots may read has changed.

        In a graph it is always made again, since Keras reads such values anew in each trace.
        """
        if not (tf.executing_eagerly() or in_graphs):
            return make()
        key, kept = (key, targets.current().exporting, targets.current().streaming), self._kept
        watch, found = kept.get(key, (None, None))
        if watch is None or watch.unknown or not watch.holds():
            before, watch = watch, Watch(*roots)
            if before is None or before.unknown or watch.unknown or before.settings != watch.settings:
                found = make()
            self._kept = (kept if len(kept) < _MOST_KEPT else {}) | {key: (watch, found)}
        return found


def memory_of(owner: object) -> Memory:
    return vars(owner).setdefault("_varseq_memory", Memory())  # untracked: it is no state to save


@dataclasses.dataclass
class Call:
    run: "Run"
    operation: keras.Operation
    args: tuple[Any, ...]  # with values in place of tensors, as in `kwargs`
    kwargs: dict[str, Any]
    training: bool | None
    path: tuple[int, ...]  # its place in the model
    memory: Memory
    shapes: list[Shape]  # of its outputs, as far as they are known beforehand
    is_inner: bool = False  # Another layer's code made it, and Keras's `__call__` has done its part.
    is_whole: bool = False  # It is one known layer, and not made of further calls.
    function: Callable[..., Nested] | None = None  # what to call in place of the operation

    @property
    def title(self) -> str:
        kinds = keras.Model, keras.Layer, keras.Loss, keras.Metric
        kind = next((kind.__name__ for kind in kinds if isinstance(self.operation, kind)), "Operation")
        detail = "" if kind in ("Loss", "Metric") else f" ({type(self.operation).__name__})"
        return f"{kind} '{self.operation.name}'{detail}"

    @property
    def values(self) -> list[Value]:
        return list(dict.fromkeys(values.leaves((self.args, self.kwargs))))

    def replaced(self, found: Mapping[Value, Any]) -> "Call":
        """With others in place of its values."""
        arguments = self.args, self.kwargs
        args, kwargs = keras.tree.map_structure(lambda x: found[x] if isinstance(x, Value) else x, arguments)
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def named(self) -> dict[str, Any]:
        signature = inspect.signature(self.operation.call)
        kwargs = {name: value for name, value in self.kwargs.items() if name in signature.parameters}
        return dict(signature.bind_partial(*self.args, **kwargs).arguments)

    def results(self, outputs: Nested, like: Any = None) -> Nested:
        """Values for what a layer returned. If the outputs with steps all have one length, `like` is that."""
        rows = self.run.rows
        shapes = iter(self.shapes if len(self.shapes) == len(keras.tree.flatten(outputs)) else ())

        def lift(output: Any) -> Value | None:
            return None if output is None else values.from_batch(rows, output, next(shapes, ()), like)

        return keras.tree.map_structure(lift, outputs)


# Goes round each call of a layer. It gets the call, and a function that makes it and returns values.
Visit = Callable[[Call, Callable[[], Nested]], Nested]


def as_input(layer: keras.Layer, value: Value) -> Value:
    """As Keras hands it to the layer: floats in the layer's type."""
    if not (layer.autocast and value.dtype and value.dtype.is_floating) or value.dtype == layer.input_dtype:
        return value
    new = value.like(lambda: tf.cast(value.data, layer.input_dtype), dtype=tf.as_dtype(layer.input_dtype))
    new.origins, new.is_late, new.scores = value.origins, value.is_late, value.scores
    return new


def invoke(call: Call, *args: Any, **kwargs: Any) -> Nested:
    """The call of a known layer, on other tensors."""
    layer = call.operation
    with keras_names.own_call_context(call.training), keras_names.autocast(layer):
        return layer.call(*args, **kwargs) if call.is_inner else layer(*args, **kwargs)


class Known(Protocol):
    """The layers that have a way of their own to run on a batch, and the engines."""

    def knows(self, layer: keras.Operation) -> bool: ...

    def stock_loop(self, layer: keras.layers.RNN) -> keras.layers.RNN | None: ...

    def projection(self, layer: keras.Operation) -> Any:
        """What stands for a dense layer without its activation, or None."""

    def activate(
        self, layer: keras.Operation, training: bool | None, name: str, values: tf.Tensor
    ) -> tf.Tensor: ...

    def output_specs(self, layer: keras.Layer, args: Any, kwargs: Any) -> Nested: ...

    def run(self, call: Call) -> Nested:
        """Raises NoRule if this call of the layer should be traced after all."""

    def multiply(self, steps: tf.Tensor, kernel: tf.Tensor, call: Call) -> tf.Tensor: ...

    def attend(
        self, tensors: list[tf.Tensor], splits: list[tf.Tensor], call: Call, **options: Any
    ) -> tf.Tensor: ...


class Report(NamedTuple):
    """How a call ran."""

    operation: keras.Operation
    text: str
    is_slow: bool = False
    runs_as: keras.Layer | None = None


_reports: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("reports", default=None)


@contextlib.contextmanager
def listening() -> Iterator[list[Report]]:
    """A scope and not an argument, because a layer such as TimeDistributed starts a run of its own."""
    reports: list[Report] = []
    token = _reports.set(reports)
    try:
        yield reports
    finally:
        _reports.reset(token)


def tell(call: Call, text: str, *, is_slow: bool = False, runs_as: keras.Layer | None = None) -> None:
    if (reports := _reports.get()) is not None:
        reports.append(Report(call.operation, text, is_slow, runs_as))


def tell_slow(call: Call, text: str, remedy: str) -> None:
    tell(call, text, is_slow=True)
    if _reports.get() is None and targets.is_real_call() and call.path not in call.memory.warned:
        call.memory.warned.add(call.path)
        warnings.warn(f"{call.title} is exact but slow: it runs {text}. {remedy}", stacklevel=2)
