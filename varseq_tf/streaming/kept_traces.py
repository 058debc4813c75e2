"""Runs an eager call as a graph, which is kept for as long as the model's Python attributes stay the same."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import tracing
from varseq_tf.batching.watching import Watch
from varseq_tf.flat import segments
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.models.programs import Program

# A trace takes as long as about this many eager calls. So a model that keeps changing is not traced.
_MOST_PATIENCE = 64
_MOST_TRACES = 16
_FOR_CHANGES = "Keep what changes in a keras.Variable, or pass it as an input."


class _Layout(NamedTuple):
    """How flat tensors make up a structure of ragged, masked and plain ones."""

    structure: Nested
    # For each leaf and then its mask: the ragged rank, or None for what is not there.
    depths: tuple[int | None, ...]


class _Trace(NamedTuple):
    shapes: list[tuple[int | None, ...]]
    run: Callable[[list[tf.Tensor]], Nested] | None  # None if the call must stay eager


def may_trace(model: keras.Model, arguments: Nested) -> bool:
    """Whether a graph would do all that the eager call does."""
    if (
        not tf.executing_eagerly()
        or tf.config.functions_run_eagerly()
        or getattr(model, "run_eagerly", False)
    ):
        return False
    is_scoped = tf.distribute.has_strategy() or keras_names.stateless_scope() or tensorflow_names.has_tape()
    is_plain = all(map(_is_plain, keras.tree.flatten(arguments)))
    return model.built and is_plain and not is_scoped and targets.current() is targets.IN_PROCESS


def of(model: keras.Model) -> "Traces":
    if "_varseq_traces" not in vars(model):
        vars(model).setdefault("_varseq_traces", Traces())  # untracked: it is no state to save
    return cast(Traces, vars(model)["_varseq_traces"])


class Traces:
    def __init__(self) -> None:
        self._watch: Watch | None = None
        self._known: dict[Hashable, _Trace] = {}
        self._patience = self._waiting = 0
        self._warned: set[str] = set()
        self._lock = threading.RLock()  # Threads that need the same trace wait for the first to make it.

    def bound(
        self, model: keras.Model, name: Hashable, function: Callable[..., Nested], *arguments: Nested
    ) -> Callable[[], Nested]:
        """Gives `function(*arguments)`, always as a graph. Functions of one name must do the same."""
        layout, tensors = _taken_apart(arguments)
        with self._lock:
            self._warn(model, "is traced again at each call", self._look_at(model))
            key, trace = self._trace(name, function, layout, tensors)
            self._keep(key, trace)
        assert trace.run is not None
        return functools.partial(trace.run, tensors)

    def attempt(
        self, model: keras.Model, name: Hashable, function: Callable[..., Nested], *arguments: Nested
    ) -> Nested:
        """As a graph, but eagerly where that is quicker or the graph fails. So errors are the eager ones."""
        layout, tensors = _taken_apart(arguments)
        outcome = run = None
        with self._lock:
            if (reason := self._look_at(model)) or self._waiting:
                self._warn(model, "runs eagerly", reason)
                self._waiting = max(self._waiting - 1, 0)
            elif isinstance(
                found := tracing.attempt(self._trace, name, function, layout, tensors), Exception
            ):
                outcome = found
            elif self._known.get(found[0]) is found[1] or found[1].run is None:
                run = found[1].run
            elif not isinstance(outcome := tracing.attempt(found[1].run, tensors), Exception):
                self._keep(*found)  # Only now, so that bad input cannot loosen the shapes of a good trace.
                return outcome
        if run is not None and not isinstance(outcome := tracing.attempt(run, tensors), Exception):
            return outcome
        results = function(*arguments)
        if isinstance(outcome, Exception):  # It was not the input that was at fault.
            reason = f"it fails in a graph ({tracing.summary(outcome)})"
            with self._lock:
                self._warn(model, "runs eagerly", reason, "Make its layers work inside a tf.function.")
                self._keep(_key(name, layout, tensors), _Trace([], None))
        return results

    def _look_at(self, model: keras.Model) -> str | None:
        """Drops the traces that are out of date. Returns why, if no trace of this model can last."""
        if self._watch is not None and self._watch.holds() and not self._watch.unknown:
            self._patience = max(self._patience - 1, 0)
            return None
        before, self._watch = self._watch, Watch(model)
        if self._watch.unknown:
            self._known = {}
            return f"its code reads something whose changes cannot be seen ({self._watch.unknown})"
        if before is not None and before.settings != self._watch.settings:
            self._known = {}
            self._waiting, self._patience = self._patience, min(2 * self._patience + 2, _MOST_PATIENCE)
            if self._waiting == _MOST_PATIENCE:
                return "the Python values that its code reads keep changing"
        return None

    def _warn(self, model: keras.Model, effect: str, reason: str | None, remedy: str = _FOR_CHANGES) -> None:
        if reason and effect not in self._warned:
            self._warned.add(effect)
            warnings.warn(
                f"Model '{model.name}' {effect}, which is exact but slow, because {reason}. {remedy}",
                stacklevel=5,
            )

    def _keep(self, key: Hashable, trace: _Trace) -> None:
        if key not in self._known and len(self._known) == _MOST_TRACES:
            self._known = {}
        self._known[key] = trace

    def _trace(
        self, name: Hashable, function: Callable[..., Nested], layout: _Layout, tensors: list[tf.Tensor]
    ) -> tuple[Hashable, _Trace]:
        """A size is left open if it is the first of its tensor, or has been seen to change."""
        key, shapes = (
            _key(name, layout, tensors),
            [(None, *own.shape[1:])[: own.shape.rank] for own in tensors],
        )
        if (known := self._known.get(key)) is not None:
            if known.run is None or known.shapes == shapes:
                return key, known
            pairs = zip(known.shapes, shapes, strict=True)
            shapes = [tuple(a if a == b else None for a, b in zip(*own, strict=True)) for own in pairs]
            if known.shapes == shapes:
                return key, known
        layouts: list[_Layout] = []

        def traced(*flat: tf.Tensor) -> list[tf.Tensor]:
            own, results = _taken_apart(function(*_put_together(layout, list(flat))))
            layouts.append(own)
            tensorflow_names.keep_all_as_function_calls()  # The executor of a small program has no Switch.
            return results

        program = Program(
            traced,
            [tf.TensorSpec(shape, own.dtype) for shape, own in zip(shapes, tensors, strict=True)],
            small=True,
        )
        return key, _Trace(shapes, lambda flat: _put_together(layouts[-1], list(program(flat))))


def _key(name: Hashable, layout: _Layout, tensors: list[tf.Tensor]) -> Hashable:
    return name, repr(layout.structure), layout.depths, tuple((own.dtype, own.shape.rank) for own in tensors)


def _is_plain(leaf: object) -> bool:
    while isinstance(leaf, tf.RaggedTensor) and leaf.uniform_row_length is None:
        leaf = leaf.values
    return leaf is None or isinstance(leaf, tf.Tensor)


def _taken_apart(structure: Nested) -> tuple[_Layout, list[tf.Tensor]]:
    depths: list[int | None] = []
    tensors: list[tf.Tensor] = []

    def take(leaf: Batch | None) -> int:
        for own in (leaf, keras_names.get_mask(leaf)):
            parts = [own.flat_values, *own.nested_row_splits] if isinstance(own, tf.RaggedTensor) else [own]
            depths.append(None if own is None else len(parts) - 1)
            tensors.extend([] if own is None else parts)
        return 0

    skeleton = keras.tree.map_structure(take, structure)
    return _Layout(skeleton, tuple(depths)), tensors


def _put_together(layout: _Layout, tensors: list[tf.Tensor]) -> Nested:
    remaining, depths = iter(tensors), iter(layout.depths)

    def one() -> Batch | None:
        if (depth := next(depths)) is None:
            return None
        values = next(remaining)
        for splits in reversed([next(remaining) for _ in range(depth)]):
            values = segments.by_splits(values, splits)
        return values

    return keras.tree.map_structure(lambda _: keras_names.with_mask(one(), one()), layout.structure)
