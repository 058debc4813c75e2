"""Makes one call of a model: as Keras does where no row has a length of its own, and otherwise batched."""

import dataclasses
import functools

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import aligning, attributes, dataflow, padding_marks, traces, tracing, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.values import Value
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.layers import known, statistics, time_distributed

# Each leaves out an input where it is masked.
_MASKED_MERGES = (keras.layers.Multiply, keras.layers.Maximum, keras.layers.Minimum)
_SINGULAR = ("Divide", "TrueDivide", "Sqrt", "Rsqrt", "Log", "Normalize", "Norm")


def says_lengths(value: Value) -> bool:
    """Whether Keras could not take it as it is."""
    return not value.is_dense if value.batch is None else sequences.has_lengths(value.batch)


def batched(call: Call) -> Call | None:
    """The call for the interpreter, or None if Keras's own will do."""
    layer, given, target = call.operation, call.values, targets.current()
    has_steps = any(value.lengths for value in given)
    if known.is_declared(layer) or isinstance(layer, keras.layers.TextVectorization):
        return call
    if any(map(says_lengths, given)) or (has_steps and (target.one_row or target.streaming)):
        if type(layer) is keras.layers.GlobalAveragePooling1D and isinstance(call.kwargs.get("mask"), Value):
            # Keras would divide 0 by 0 for a row that is all padding.
            real = padding_marks.masked(next(iter(call.named().values())), call.kwargs["mask"])
            return dataclasses.replace(call, args=(real,), kwargs={})
        is_unequal = len({length for value in given for length in value.lengths if length.is_masked}) > 1
        return _with_masks(call) if is_unequal and type(layer) in _MASKED_MERGES else call
    if not isinstance(layer, keras.Layer):  # After pooling, the rules keep an empty row finite.
        return call if type(layer).__name__ in _SINGULAR and call.run.rows.pooled and not has_steps else None
    if known.KNOWN.knows(layer):
        is_masker = has_steps if traces.makes_mask(layer) else known.holds_masker(layer)
        return call if is_masker or (statistics.needs_care(layer, call.training) and not has_steps) else None
    is_block = attributes.is_users(layer) or isinstance(layer, keras.Model)
    if not is_block or any(None in value.dims for value in given):
        return None
    if has_steps and any(type(x) is keras.layers.TimeDistributed for x in keras_names.all_layers(layer)):
        return call  # On an unknown number of steps, Keras's runs as many as there are rows.
    has_masker = known.holds_masker(layer)
    looks_inside = target.traces_all or statistics.needs_care(layer, call.training)
    # Padding may be found in ids, or by a `compute_mask`.
    has_ids = any(value.dtype.is_integer and len(value.dims) == 2 for value in given)
    if not (has_masker or looks_inside or has_ids or _has_own_mask(layer)):
        return None
    widened = call.replaced({v: values.as_steps(v) if may_have_steps(v.batch) else v for v in given})
    if has_masker:
        return widened
    trace = tracing.attempt(call.run.trace, widened)
    if isinstance(trace, Exception):
        return widened if isinstance(trace, traces.NeedsSizes) and _has_own_mask(layer) else None
    return widened if looks_inside or dataflow.padding_finders(trace) else None


def _has_own_mask(layer: keras.Layer) -> bool:
    blocks = filter(attributes.is_users, keras_names.all_layers(layer))
    return not all(isinstance(x, keras.Model) or keras_names.is_builtin(type(x).compute_mask) for x in blocks)


def may_make_mask(layer: keras.Layer) -> bool:
    return known.holds_masker(layer) or _has_own_mask(layer)


def may_have_steps(tensor: Batch | None) -> bool:
    """For dense input: ids [rows, steps], or features [rows, steps, ...]."""
    if tensor is None or tensor.dtype == tf.string:
        return False
    has_axis = tensor.shape.rank > (2 if tensor.dtype.is_floating else 1)
    return bool(has_axis or tensor.shape[1:2].as_list() == [None])


def all_real(value: Value) -> Value:
    """The mask of a sequence whose masked steps are gone."""
    return values.filled(value.rows, value.dims[: 1 + len(value.lengths)], True, tf.bool)


def _with_masks(call: Call) -> Call:
    def merge(inputs: list[tf.Tensor], masks: list[tf.Tensor], **_: object) -> tf.Tensor:
        masked = map(keras_names.with_mask, map(tf.identity, inputs), masks)
        return sequences.without_mask(call.operation(list(masked)))

    given = [*call.args[0], *map(all_real, call.args[0])]
    given = aligning.joined(given, [[1 if len(value.dims) > 1 else None for value in given]])
    count = len(call.args[0])
    return dataclasses.replace(call, args=(given[:count], given[count:]), function=merge)


def as_keras(call: Call) -> Nested:
    def proceed() -> Nested:
        args, kwargs = keras.tree.map_structure(values.to_batch, (call.args, call.kwargs))
        function = call.function or functools.partial(time_distributed.call, call.operation)
        with keras_names.own_call_context(call.training):
            outputs = function(*args, **kwargs)
        results, given = call.results(outputs), call.values
        for length in (length for value in values.leaves(results) for length in value.lengths):
            length.moved = any(old.moved for value in given for old in value.lengths)
        call.run.follow(given, values.leaves(results))
        return results

    call.is_whole = True
    return call.run.visited(call, proceed)


def without_ends(value: Value, mask: Batch) -> Value:
    """A dense input loses the padding that the mask shows at either end."""
    if not padding_marks.is_bare(value) or not isinstance(mask, tf.Tensor) or mask.shape.rank != 2:
        return value
    return padding_marks.with_mask(value, keras_names.with_mask(sequences.without_mask(value.batch), mask))
