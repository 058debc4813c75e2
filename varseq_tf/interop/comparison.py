"""Checks a converted model against its original, call by call, on unpadded rows."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import plans, running, samples, sites
from varseq_tf.graph.sites import Site
from varseq_tf.ops import targets
from varseq_tf.ops.aliases import Nested
from varseq_tf.ops.sequences import Batch

# Tried in turn, since a model may need long rows for its pooling, or short ones for its positions.
_LENGTHS = (32, 8, 512)


class Refusal(ValueError):
    def __init__(self, title: str, reason: str) -> None:
        super().__init__(f"{title} keeps the model from being converted: {reason}")


def check(original: keras.Model, converted: keras.Model, copies: dict[int, keras.Operation | None]) -> None:
    """`copies` has what each of the original's layers became, by its id."""
    graph = sites.required_graph(converted)
    pairs = zip(sites.required_graph(original).inputs, graph.inputs, strict=True)
    fixed = {old.shape[1] for old, new in pairs if new.ragged} - {None}
    with (
        warnings.catch_warnings(action="ignore"),
        keras.StatelessScope(),
        targets.using(targets.Target(keeps_state=False)),
    ):
        rows, expected = _first_that_runs(original, converted, [max(fixed)] if fixed else _LENGTHS)
        batch = [
            tf.RaggedTensor.from_row_lengths(tf.concat(own, 0), [len(row) for row in own])
            if tensor.ragged
            else tf.stack(own)
            for tensor, own in zip(graph.inputs, zip(*rows, strict=True), strict=True)
        ]
        got: dict[int, list[Nested]] = {}

        def visit(site: Site, _: list[Batch], proceed: Callable[[], Nested]) -> Nested:
            outputs = _guarded(site, proceed)
            got.setdefault(id(site.operation), []).append(outputs)
            return outputs

        running.run(converted, keras.tree.pack_sequence_as(graph.input, batch), training=False, visit=visit)
    for row, records in enumerate(expected):
        for site, outputs in records:
            # A shared layer's calls need not come in the same order.
            calls = got.get(id(copies.get(id(site.operation))), [])
            if calls and not any(_agree(own, row, outputs) for own in calls):
                raise Refusal(site.call.title, "in a batch it gives other numbers than on a row alone.")


def _first_that_runs(
    original: keras.Model, converted: keras.Model, lengths: Sequence[int]
) -> tuple[list[list[tf.Tensor]], list[list[tuple[Site, list[tf.Tensor]]]]]:
    refusals = []
    for length in lengths:
        rows = [_draw(converted, own) for own in (length, max(1, length * 3 // 4))]
        try:
            return rows, [list(_alone(original, [own[None] for own in row], [])) for row in rows]
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _draw(model: keras.Model, length: int) -> list[tf.Tensor]:
    """One row for each input."""
    inputs = sites.required_graph(model).inputs
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    return [batch[0] for batch in samples.draw(model, specs, [length])]


def _alone(
    model: keras.Model, inputs: list[tf.Tensor], results: list[tf.Tensor]
) -> Iterator[tuple[Site, list[tf.Tensor]]]:
    """Each call as Keras makes it, with no check of declared lengths. The outputs go into `results`."""
    plan = plans.plan_of(model)
    assert plan is not None
    tensors = dict(zip(map(id, plan.inputs), inputs, strict=True))
    for site in plan.sites:
        values, outputs = [tensors[id(tensor)] for tensor in site.call.inputs], list[tf.Tensor]()
        if site.inner is not None:
            given = keras_names.match_inputs(sites.required_graph(site.operation), site.call.first_argument)
            yield from _alone(site.operation, [tensors[id(tensor)] for tensor in given], outputs)
        else:
            outputs = keras.tree.flatten(_guarded(site, functools.partial(site.call, values, False)))
            yield site, outputs
        tensors |= dict(zip(map(id, site.call.outputs), outputs, strict=False))
    results += [tensors[id(tensor)] for tensor in plan.outputs]


def _guarded(site: Site, call: Callable[[], Nested]) -> Nested:
    try:
        return call()
    except Refusal:
        raise
    except Exception as error:  # Layers refuse input with errors of every type.
        raise Refusal(site.call.title, f"it fails on rows of different lengths. {error}") from error


def _agree(together: Nested, row: int, alone: list[tf.Tensor]) -> bool:
    for got, expected in zip(keras.tree.flatten(together), alone, strict=True):
        if not expected.shape.rank or expected.shape[0] != 1 or got.shape[0] == 1:
            continue  # It has no axis of rows, as with position vectors that all rows share.
        own = got[row]
        a, b = (
            np.asarray(own.to_tensor() if isinstance(own, tf.RaggedTensor) else own),
            np.asarray(expected[0]),
        )
        if a.shape != b.shape:
            return False
        if not expected.dtype.is_floating:
            if not np.array_equal(a, b):
                return False
            continue
        a, b = a.astype(float), b.astype(float)
        scale = max(1, np.abs(b[np.isfinite(b)]).max(initial=0))
        if not np.allclose(a, b, 0, scale * (1e-3 if expected.dtype.size >= 4 else 5e-2), equal_nan=True):
            return False
    return True
