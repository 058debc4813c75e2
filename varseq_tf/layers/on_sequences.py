"""Layers that get a whole batch with its lengths: ours, those that declare it, and Keras's twins."""

import dataclasses
import itertools
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from varseq_tf._compat import keras_hooks, keras_names
from varseq_tf.batching import (
    aligning,
    attributes,
    calling,
    interpreter,
    padding_marks,
    tracing,
    values,
    whole_calls,
)
from varseq_tf.batching.calling import Call
from varseq_tf.batching.carrying import Stream
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import NoRule, need
from varseq_tf.batching.rules import slicing
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import grid, segments, sequences
from varseq_tf.flat.aliases import Batch, Nested, Shape
from varseq_tf.layers import final_state, known, statistics, time_distributed, twins
from varseq_tf.layers.attention import Attention, Projecting
from varseq_tf.layers.base import Before, SequenceLayer
from varseq_tf.layers.padding import ToPadded, ToRagged
from varseq_tf.layers.per_sequence import PerSequence
from varseq_tf.layers.recurrent import keras_cells
from varseq_tf.layers.recurrent.layer import Recurring
from varseq_tf.layers.sliding import Windowed
from varseq_tf.layers.transcription import CtcDecode

_ATTENTION = Attention, layers.MultiHeadAttention, layers.GroupQueryAttention, layers.Attention
_Named = dict[str, Any]


def attends(layer: keras.Operation) -> bool:
    return isinstance(layer, _ATTENTION)


def output_specs(layer: keras.Layer, args: Any, kwargs: Any) -> Nested:
    if type(layer) is layers.TimeDistributed:
        inner = layer.layer.compute_output_spec(time_distributed.step_spec(args[0]))
        lead = args[0].shape[:2]
        return keras.tree.map_structure(lambda x: keras.KerasTensor((*lead, *x.shape[1:]), x.dtype), inner)
    specs = tracing.attempt(lambda: layer.compute_output_spec(*args, **kwargs))
    if not isinstance(specs, Exception):
        return specs
    if not known.is_declared(layer) or isinstance(layer, SequenceLayer):
        raise specs
    symbols = [leaf for leaf in keras.tree.flatten((args, kwargs)) if isinstance(leaf, keras.KerasTensor)]

    def on_ragged(tensors: list[Batch]) -> Nested:
        found = dict(zip(map(id, symbols), tensors, strict=True))
        given = keras.tree.map_structure(lambda leaf: found.get(id(leaf), leaf), (args, kwargs))
        return layer.call(*given[0], **given[1])

    inputs = [tracing.Spec(x.shape, x.dtype, x.shape[1:2] == (None,)) for x in symbols]
    if isinstance(trial := tracing.run(on_ragged, inputs, layer), Exception):
        raise trial
    return trial.outputs


def run(call: Call) -> Nested:
    layer, given = call.operation, call.values
    named = call.named() | {"training": call.training}
    if isinstance(layer, layers.TextVectorization):
        return _vectorized(call)
    if known.is_declared(layer):
        return _declared(call, named)
    has_steps = any(value.lengths for value in given)
    if type(layer) is layers.TimeDistributed and (has_steps or known.holds_masker(layer)):
        return _time_distributed(call, named)
    if not has_steps:
        return as_keras(call)
    try:
        if getattr(layer, "data_format", None) == "channels_first":
            return _with_channels_first(call, named)
        return _as_twin(call, named)
    except NoRule:
        need(known.has_stock_loop(layer) and all(map(values.is_batch, given)))
        need(not any(map(attributes.has_users_code, _cells(layer))))
        reason = "this kind of recurrence cannot be batched"
        return whole_calls.by_groups(call, interpreter.bound(call), reason)


def _cells(layer: keras.Layer) -> list[keras.Layer]:
    return [inner.cell for inner in keras_names.all_layers(layer) if isinstance(inner, layers.RNN)]


def _followed(call: Call, outputs: Nested) -> Nested:
    results = call.results(outputs)
    call.run.follow(call.values, values.leaves(results))
    return results


def as_keras(call: Call) -> Nested:
    """For input that has no steps."""
    need(all(value.is_dense for value in call.values))
    args, kwargs = keras.tree.map_structure(values.to_batch, (call.args, call.kwargs))
    layer, training = call.operation, call.training
    if isinstance(layer, layers.BatchNormalization) and statistics.needs_care(layer, training):
        outputs = statistics.call(layer, lambda x: calling.invoke(call, x, **kwargs), args[0], training)
    else:
        outputs = calling.invoke(call, *args, **kwargs)
    if all(value.shared for value in call.values):
        return keras.tree.map_structure(lambda x: values.shared(call.run.rows, x), outputs)
    if call.is_inner:  # The trace has the mask as a tensor.
        outputs = keras.tree.map_structure(lambda x: keras_names.with_mask(x, None), outputs)
        call.shapes = []  # A size that the trace did not know holds no steps.
    return _followed(call, outputs)


def _vectorized(call: Call) -> Nested:
    """Keras pads the texts to the longest of the batch, with an id that no word has."""
    layer, (text,) = call.operation, call.values
    ids, config = calling.invoke(call, values.to_batch(text)), layer.get_config()
    is_padded = config["output_mode"] == "int" and config["output_sequence_length"] is None
    if is_padded and isinstance(ids, tf.Tensor):
        keras_names.with_mask(ids, ids != 0)
    if text.is_chunk:
        text.rows.refuse("it cuts up whole texts")
    for length in (output := _followed(call, ids)).lengths:
        length.moved = False
    return output


def _time_distributed(call: Call, named: _Named) -> Nested:
    layer, x = call.operation, values.as_steps(next(iter(named.values())))
    need(x.dims[:2] == (ROW, *x.lengths[:1]))
    steps = sequences.outer_steps(values.to_batch(x))
    outputs = time_distributed.on_each_step(layer.layer, steps.values, named["training"])
    has_mask = any(keras_names.get_mask(output) is not None for output in keras.tree.flatten(outputs))
    calling.tell(call, "once for the batch, on its real steps")
    outputs = keras.tree.map_structure(steps.restore, outputs)
    results = call.results(outputs, None if has_mask else x.lengths[0])
    call.run.follow([x], values.leaves(results))
    return results


def _masks(named: _Named) -> dict[str, str]:
    """The names of the masks over steps, each with that of its tensor."""
    pairs = {name: name.removesuffix("_mask") for name in named if name.endswith("_mask")}
    pairs |= {"mask": next(iter(named))} if "mask" in named else {}
    return {name: tensor for name, tensor in pairs.items() if tensor in named or tensor == "key"}


def _without_masks(named: _Named) -> tuple[_Named, bool]:
    """The arguments with their masks applied, and whether that may have hidden a step."""
    named, hides, done = dict(named), False, dict[tuple[Value, Value], Value]()

    def applied(value: Any, mask: Any) -> Any:
        if not isinstance(value, Value) or not isinstance(mask, Value):
            return value
        if (value, mask) not in done:
            done[value, mask] = padding_marks.masked(value, mask)
        return done[value, mask]

    for name, tensor in _masks(named).items():
        masks = keras.tree.flatten(named.pop(name))
        hides |= any(isinstance(mask, Value) and not mask.constant for mask in masks)
        if named.get(tensor := "value" if named.get(tensor) is None else tensor) is not None:
            leaves = keras.tree.flatten(named[tensor])
            found = list(map(applied, leaves, masks + [None] * len(leaves)))
            named[tensor] = keras.tree.pack_sequence_as(named[tensor], found)
    return named, hides


def _declared(call: Call, named: _Named) -> Nested:
    layer, first = call.operation, next(iter(named.values()))
    if not isinstance(layer, SequenceLayer):
        return _on_ragged(call)
    mask = named.get("attention_mask")
    is_by_hand = isinstance(mask, Value) and mask.batch is None and not mask.shared
    if is_by_hand and isinstance(layer, Projecting) and layer._step_regularizer is None:
        # The rules can tell what such a mask is.
        kwargs, function = call.kwargs | {"training": named["training"]}, keras_hooks.keras_call(layer)
        return call.run.traced(dataclasses.replace(call, function=function, is_inner=True, kwargs=kwargs))
    if isinstance(layer, final_state.FinalState) and isinstance(first, Value):
        layer.check_source(first.maker)
    text = f"once for the batch, since it is made for sequences{_cost(layer, named)}"
    calling.tell(call, text, runs_as=layer)
    extra = {name: value for name, value in call.kwargs.items() if name not in named and name != "mask"}
    return _on_batches(call, layer, _without_masks(named)[0] | extra)


def _cost(layer: SequenceLayer, named: _Named) -> str:
    reason = isinstance(layer, Attention) and layer._explain(bool(named.get("return_attention_scores")))
    return f". It uses TensorFlow's ops, with memory for queries x keys, because {reason}" if reason else ""


def _on_ragged(call: Call) -> Nested:
    """For a layer that sets `takes_ragged`. Padded input loses its padding for it."""
    if any(value.is_chunk for value in call.values):
        call.run.rows.refuse("it takes whole ragged rows")
    first = next((value for value in call.values if value.lengths), None)

    def ragged(value: Any) -> Any:
        batch = values.to_batch(value)
        if not isinstance(value, Value) or not value.lengths:
            return batch
        return sequences.real_steps(batch) if sequences.has_lengths(batch) else sequences.to_ragged(batch)

    def refit(output: Any) -> Any:
        if first is None or not sequences.has_lengths(output):
            return output
        steps = sequences.outer_steps(first.batch)
        if steps.is_ragged or steps.mask is not None:
            return steps.refit(sequences.to_ragged(output))
        return sequences.to_tensor(output) if isinstance(output, tf.RaggedTensor) else output

    kwargs = {name: value for name, value in call.kwargs.items() if name != "mask" or not call.is_inner}
    args, kwargs = keras.tree.map_structure(ragged, (call.args, kwargs))
    calling.tell(call, "once for the batch, since it sets `takes_ragged`")
    return _followed(call, keras.tree.map_structure(refit, calling.invoke(call, *args, **kwargs)))


def _with_channels_first(call: Call, named: _Named) -> Value:
    name, x = next(iter(named.items()))
    need(len(x.dims) == 3)
    call.run.follow([x], [swapped := values.transposed(x, [0, 2, 1])])
    shapes: list[Shape] = [[shape[0], shape[2], shape[1]] for shape in call.shapes]
    output = _as_twin(dataclasses.replace(call, shapes=shapes), named | {name: swapped})
    call.run.follow([output], [output := values.transposed(output, [0, 2, 1])])
    return output


def _as_twin(call: Call, named: _Named) -> Nested:
    layer = call.operation
    need(twins.has_twin(layer) and all(map(values.is_batch, call.values)))
    steps = values.leaves([next(iter(named.values())), named.get("value"), named.get("key")])
    for x in steps:
        need(len(x.dims) == 3 and x.dims[0] in (ROW, 1) and isinstance(x.dims[2], int) and not x.shared)
    need(not isinstance(layer, layers.RNN | layers.Bidirectional) or len(steps) == 1)
    twin, mask = twins.of(layer), named.get("attention_mask")
    if isinstance(mask, Value) and mask.constant:
        named = named | {"attention_mask": None}
    elif isinstance(mask, Value):  # The columns of a dense mask are those of padded input.
        is_dense = isinstance(mask.batch, tf.Tensor) and not sequences.has_lengths(mask.batch)
        need(mask.shared or (is_dense and not call.is_inner))
    need(not (isinstance(twin, Projecting) and named.get("return_attention_scores")))
    bare, hides = _without_masks(named)
    # In a block, Keras's layers go on past a masked step, and later code may read it.
    keeps_masked = hides and call.is_inner
    need(not keeps_masked or (isinstance(twin, Recurring) and not getattr(layer, "go_backwards", False)))
    cast = {value: calling.as_input(layer, value) for value in values.leaves(bare)}
    bare = keras.tree.map_structure(lambda x: cast[x] if isinstance(x, Value) else x, bare)
    try:
        outputs = _on_batches(call, twin, bare)
    except (TypeError, AttributeError, IndexError):
        if all(map(keras_cells.describe, _cells(layer))):
            raise
        raise NoRule from None  # A user's cell may need more than our loop gives it.
    text = f"once for the batch, as vs.layers.{type(twin).__name__}{_cost(twin, named)}"
    calling.tell(call, text, runs_as=twin)
    if not keeps_masked:
        return outputs
    return keras.tree.map_structure(lambda x: _with_masked_steps(call, x, steps[0].lengths[0]), outputs)


def _with_masked_steps(call: Call, output: Value, length: Length) -> Value:
    """At a masked step a recurrent layer gives its last output again, or zeros."""
    if not output.lengths or output.lengths[0] is length:
        return output
    flags = aligning.onto(length, values.filled(output.rows, output.dims[:2], True, tf.bool))
    counts = segments.splits_of(tf.cast(flags.data, tf.int64))
    is_shown = counts[1:] > length.at_steps(tf.gather(counts, length.splits))
    if getattr(call.operation, "zero_output_for_mask", True):
        is_shown = flags.data
    elif length.is_chunk:
        output.rows.refuse("it repeats its last output at a masked step. Set `zero_output_for_mask=True`")
    data = segments.take(grid.with_filler(output.data, 0), tf.where(is_shown, counts[1:] - 1, counts[-1]))
    return output.like(data, [ROW, length, *output.dims[2:]])


def _on_batches(call: Call, layer: SequenceLayer, named: _Named) -> Nested:
    given, run, stream = list(dict.fromkeys(values.leaves(named))), call.run, call.run.rows.stream
    first = values.leaves(next(iter(named.values())))
    main = first[:1] if isinstance(layer, Attention) else [value for value in given if value.lengths] or given
    outputs = last = None
    if stream and any(value.is_chunk for value in given):
        run.follow(given, [])
        outputs, last = _streamed(stream, layer, named, main)
    if outputs is None:
        outputs = tracing.attempt(_called, call, layer, keras.tree.map_structure(values.to_batch, named))
    if isinstance(outputs, Exception):
        if not (stream and keras_names.is_inferring_shapes() and attributes.is_users_class(type(layer))):
            raise outputs
        # It may run only eagerly. A stream's rehearsal needs no more than its shape.
        dims = [*main[0].dims[:2], *call.shapes[0][2:]]
        outputs = values.to_batch(values.filled(run.rows, dims, 0, tf.as_dtype(layer.compute_dtype)))
    lengths = {value.lengths[0] for value in main if value.lengths}
    for first_length, other in itertools.permutations(lengths, 2):  # They are read step by step.
        first_length.origins |= other.origins
    like = next(iter(lengths)) if len(lengths) == 1 and _keeps_places(layer) else None
    found = values.leaves(results := call.results(outputs, like))
    run.follow(given, found, main)
    for value in found:
        value.maker = first[0].maker if isinstance(layer, ToPadded | ToRagged) else call.operation
        if isinstance(layer, ToPadded) and value.lengths and lengths:
            value.lengths[0].moved = next(iter(lengths)).moved
    for length in lengths if any(not value.lengths for value in found) else ():
        if not length.is_chunk:  # There it would cost a state.
            slicing.pool(length)
    if stream and found:
        stream.lasts[found[0]] = last
    return results


def _called(call: Call, layer: SequenceLayer, named: _Named) -> Nested:
    if layer is call.operation:
        (_, first), *others = named.items()
        rest = {name: value for name, value in others if name != "training" or value is not None}
        with keras_names.own_call_context(call.training):
            return keras.Layer.__call__(layer, first, **rest) if call.is_inner else layer(first, **rest)
    if isinstance(layer, Projecting):
        present = [name for name in ("query", "value", "key") if named.get(name) is not None]
        named = named | {f"{name}_mask": keras_names.get_mask(named[name]) for name in present}
    elif isinstance(layer, Attention):
        named = named | {"mask": list(map(keras_names.get_mask, named["inputs"]))}
    with keras_names.own_call_context(call.training), keras_names.autocast(layer):
        return layer.call(**named)


def _keeps_places(layer: SequenceLayer) -> bool:
    """Whether each output with steps is known to have just the real steps of the input."""
    is_ours = type(layer).call_flat is SequenceLayer.call_flat and not attributes.is_users(layer)
    if not is_ours or isinstance(layer, ToRagged | ToPadded | CtcDecode | PerSequence):
        return False
    return layer._keeps_lengths if isinstance(layer, Windowed) else not known.holds_masker(layer)


def _streamed(
    stream: Stream, layer: SequenceLayer, named: _Named, main: list[Value]
) -> tuple[Nested, tf.Tensor | None]:
    """The outputs, or None if the usual call gives them. Also each row's last output so far, if known."""
    if not all(value.is_chunk for value in main):
        stream.refuse("it joins the steps of a chunk to those of a whole row")
    if not layer._can_stream():
        advice = '. Its padding must be "causal" or "valid"' if isinstance(layer, Windowed) else ""
        stream.refuse(f"it looks ahead or pools whole rows, or does not set `streams`{advice}")
    batches = keras.tree.map_structure(values.to_batch, named)
    first, training = next(iter(batches.values())), bool(named["training"])
    is_stateless = type(layer)._stream is SequenceLayer._stream
    if isinstance(layer, Attention):
        query, *memory = values.leaves([named.get(name) for name in ("inputs", "query", "value", "key")])
        causal, masked = named.get("use_causal_mask"), named.get("attention_mask") is not None
        is_stateless = not (any(value.is_chunk for value in memory) or causal or masked or layer._window)
        is_causal = causal and all(value.is_chunk for value in memory)
        if not is_stateless and (masked or named.get("return_attention_scores") or not is_causal):
            wanted = "to a whole memory, or else causal, to its own steps and without scores"
            stream.refuse(f"attention must be {wanted}")
        if stream.attend and isinstance(layer, Projecting):
            return stream.attend(layer, batches, causal=not is_stateless), None
        first = query.batch if set(memory) == {query} else [query.batch, memory[0].batch, memory[-1].batch]
    if is_stateless:
        return None, None
    initial = None if (given := batches.get("initial_state")) is None else keras.tree.flatten(given)
    before = Before(stream.given(), stream.lasts.get(main[0]), training, initial, batches.get("reset"))
    chunk = layer._stream(first, before)
    stream.keep(chunk.states)
    return chunk.outputs, chunk.last
