"""Checks that a model gives each sequence the result that it would give alone."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import hard_rows
from varseq_tf.batching.calling import Call
from varseq_tf.data import declarations
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import entry, feeding, plans, running, subclassed

__all__ = ["check_invariance"]

_EXTRA_PADDING = 10


class _Record(NamedTuple):
    """One call. A later layer may remove the masks from its tensors, so they are recorded separately."""

    title: str
    inputs: list[Batch]
    masks: list[Batch | None]  # of the inputs, before the call
    outputs: list[Batch]
    real: list[Batch]  # the outputs without their padding, where they said what that was
    took_mask: list[Batch]  # the inputs whose mask the call removed

    @property
    def name(self) -> str:
        return self.title.partition(" ")[2]


class _Run(NamedTuple):
    records: dict[object, _Record]  # in running order
    failure: tuple[str, Exception] | None


def check_invariance(model: keras.Model, x: Nested, *, tolerance: float | None = None) -> None:
    """Runs `x` as one batch and row by row, and raises an AssertionError that names the call at fault.

    >>> model = keras.Sequential([keras.Input((None, 3), ragged=True), vs.layers.LSTM(4)])
    >>> vs.testing.check_invariance(model, [np.ones((5, 3)), np.ones((2, 3))])

    It compares the inference outputs of every layer and operation, also of those inside other layers and
    subclassed models. A plain Keras model that cannot take ragged input gets the batch padded, a
    little past its longest row. A row is compared as far as the model can run it alone.

    Args:
        model: Any Keras model.
        x: Sequences of different lengths: a list of arrays, a RaggedTensor, or a padded array that has a
            mask or that the model masks. A tuple or dict of these for several inputs.
        tolerance: The error allowed, both as it is and as a share of an output's largest value. By default
            only a share: 1e-4, or 3e-2 in half precision.
    """
    entry.require_model(model)
    # Keras warns of each mask that a layer drops. Stateful layers start from zeros, and keep their state.
    with warnings.catch_warnings(action="ignore"), targets.using(targets.Target(keeps_state=False)):
        x = _as_ragged(model, entry.inputs(model, x))
        if isinstance(model, keras.Sequential) and not model.built:
            model.build(keras.tree.map_structure(lambda tensor: (None, *tensor.shape[1:]), x))
        rows = int(sequences.row_count(keras.tree.flatten(x)[0]))
        together = _run(model, feeding.feed(model, x, extra_padding=_EXTRA_PADDING))
        alone = [_alone(model, x, row) for row in range(rows)]
    for key, record in together.records.items():
        for row, run in enumerate(alone):
            expected = run.records.get(key)
            for got, wanted in zip(record.real, expected.real, strict=False) if expected else ():
                comparable = _has_rows(got, rows) and _has_rows(wanted, 1)
                if expected and comparable and (problem := _difference(got, row, wanted, tolerance)):
                    fault, remedy = _blame(together, record, expected, rows), _remedy(model)
                    raise AssertionError(
                        f"{fault}: row {row} {problem} between the batch and alone. {remedy}"
                    )
    # A check that compared nothing at the output must not pass.
    if failure := together.failure or (all(run.failure for run in alone) and alone[0].failure):
        where = "the batch" if together.failure else "every row alone"
        raise AssertionError(f"{failure[0]} fails on {where}: {failure[1]}") from failure[1]


def _as_ragged(model: keras.Model, x: Nested) -> Nested:
    """Padded inputs lose their padding, by their own mask or the one that the model makes of them."""
    plan = plans.plan_of(model)
    if plan is None:
        return keras.tree.map_structure(sequences.real_steps, x)

    def convert(tensor: Batch, declared: keras.KerasTensor) -> Batch:
        if not isinstance(tensor, tf.Tensor) or not declarations.is_sequence(declared):
            return tensor
        maskers = list(filter(plans.finds_padding, plan.first_readers(declared)))
        masks = [keras_names.get_mask(tensor), *(layer.compute_mask(tensor, None) for layer in maskers)]
        return sequences.outer_steps(tensor, next((m for m in masks if m is not None), None)).to_ragged()

    given = keras_names.match_inputs(plan.graph, x)
    return keras.tree.pack_sequence_as(plan.graph.input, list(map(convert, given, plan.inputs)))


def _alone(model: keras.Model, x: Nested, row: int) -> _Run:
    single = keras.tree.map_structure(
        lambda t: t if t is None else segments.take_rows(t, tf.constant([row], tf.int64)), x
    )
    fed = feeding.feed(model, single)
    # Most of Keras's layers cannot run an empty row at all.
    if any(isinstance(tensor, tf.Tensor) and tf.size(tensor) == 0 for tensor in keras.tree.flatten(fed)):
        return _Run({}, ("The model", ValueError("The row is empty.")))
    return _run(model, fed)


def _run(model: keras.Model, x: Nested) -> _Run:
    records: dict[object, _Record] = {}
    started: list[str] = []

    def watch(key: object, title: str, given: list[Batch], proceed: Callable[[], Nested]) -> Nested:
        masks = list(map(keras_names.get_mask, given))
        started.append(title)
        outputs = proceed()
        started.pop()
        flat = [own for own in keras.tree.flatten(running.batches(outputs)) if isinstance(own, Batch)]
        real = list(map(sequences.real_steps, flat))
        masked = [value for value, mask in zip(given, masks, strict=True) if mask is not None]
        took = [value for value in masked if keras_names.get_mask(value) is None]
        if flat:
            records[key] = _Record(title, given, masks, flat, real, took)
        return outputs

    def visit(call: Call, proceed: Callable[[], Nested]) -> Nested:
        if plans.graph_of(call.operation) is not None:
            return proceed()
        return watch(call.path, call.title.rpartition(" (")[0], running.batches(call.values), proceed)

    try:
        if running.has_calls(model):
            running.run(model, x, training=False, routed=isinstance(model, plans.Routed), visit=visit)
        else:
            watch(model, f"Model '{model.name}'", [], lambda: model(x, training=False))
    except Exception as error:  # Layers refuse input with errors of every type.
        if not started:
            raise
        return _Run(records, (started[-1], error))
    return _Run(records, None)


def _has_rows(tensor: Batch, rows: int) -> bool:
    return bool(tensor.shape.rank and sequences.row_count(tensor) == rows)


def _values(tensor: Batch, row: int) -> np.ndarray:
    value = tensor[row]
    return np.asarray(getattr(value, "flat_values", value))


def _difference(got: Batch, row: int, wanted: Batch, tolerance: float | None) -> str | None:
    a, b = _values(got, row), _values(wanted, 0)
    if a.ndim == b.ndim > 0 and not isinstance(got, tf.RaggedTensor):
        a = a[tuple(slice(size) for size in b.shape)]  # With no mask, the real steps come first.
    share = tolerance if tolerance is not None else 3e-2 if got.dtype.size < 4 else 1e-4
    return hard_rows.difference(a, b, share, share / 100 if tolerance is None else tolerance)


def _blame(run: _Run, record: _Record, alone: _Record, rows: int) -> str:
    """Names the call at fault. If an earlier call lost the mask, it is that one."""
    sources = list(_sources(run, record))[::-1]
    if mixer := next((own for own in sources if not _has_rows(own.outputs[0], rows)), None):
        return f"{mixer.title} mixes the rows, so {record.name} gets other input"
    pairs = zip(record.inputs, alone.inputs, strict=True)
    is_padded = any(isinstance(a, tf.Tensor) and a.shape[1:] != b.shape[1:] for a, b in pairs)
    for earlier in [*sources, record] if is_padded else ():
        bare = {id(own) for own, mask in zip(earlier.inputs, earlier.masks, strict=True) if mask is None}
        takers = [own.title for own in run.records.values() if bare & set(map(id, own.took_mask))]
        if takers:
            then = "" if earlier is record else f", {earlier.name} passes on none"
            return f"{takers[0]} takes the mask off its input{then}, so {record.name} reads padding as data"
        had_lengths = any(map(sequences.has_lengths, earlier.inputs)) or any(
            m is not None for m in earlier.masks
        )
        if had_lengths and earlier is not record:
            return f"{earlier.title} passes on no mask, so {record.name} reads padding as data"
    return f"{record.title} depends on the padding or on the other rows"


def _remedy(model: keras.Model) -> str:
    rows = "No layer may mix rows."
    if isinstance(model, subclassed.Batches):
        return f"{rows} One that takes ragged input or a mask must honour it."
    return f"{rows} In a vs.Model or vs.Sequential, none sees padding."


def _sources(run: _Run, record: _Record) -> Iterator[_Record]:
    """The calls that lead to this one through tensors that have lost their lengths, nearest first."""
    pending = [record]
    for earlier in reversed(run.records.values()):
        outputs = zip(earlier.outputs, earlier.real, strict=True)
        lost = [t for t, real in outputs if not isinstance(real, tf.RaggedTensor)]
        widths = {value.shape[1] for value in earlier.inputs if len(getattr(value, "shape", ())) > 1}
        # One vector for each row has no padding left to read.
        lost = [t for t in lost if t.shape.rank != 2 or t.shape[1] in widths]
        if any(t is value for t in lost for later in pending for value in later.inputs):
            pending.append(earlier)
            yield earlier
