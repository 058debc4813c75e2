"""The ways in which a call on sequences is made, so that each row gets what it would get alone."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import evidence, static_sizes
from varseq_tf.batching.tracing import Function
from varseq_tf.flat import by_length, segments, sequences, stepwise
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.flat.stepwise import Role
from varseq_tf.graph import calls, stepwise_calls
from varseq_tf.graph.calls import Call
from varseq_tf.graph.stepwise_calls import Layout
from varseq_tf.layers import attention, fused, statistics, twins


@dataclasses.dataclass(frozen=True)
class Route:
    name: ClassVar[str]
    is_slow: ClassVar[bool] = False  # whether it is a loop over the rows
    call: Call
    reason: str
    warning: str | None = dataclasses.field(default=None, kw_only=True)  # to give once

    def run(self, values: list[Batch], training: bool | None) -> Nested:
        return self.call(values, training)


class Own(Route):
    """The layer gets its input as it is, and looks after the lengths itself."""

    name = "own"


class OwnRagged(Own):
    """For a user's layer that takes ragged input. Masked input loses its padding for it."""

    def run(self, values: list[Batch], training: bool | None) -> Nested:
        first = sequences.from_input(next(filter(sequences.has_lengths, values)))
        if first.is_ragged and all(keras_names.get_mask(value) is None for value in values):
            return self.call(values, training)

        def refit(output: Batch) -> Batch:
            return first.refit(sequences.to_ragged(output)) if sequences.has_lengths(output) else output

        return keras.tree.map_structure(refit, self.call(list(map(sequences.real_steps, values)), training))


class OwnPadded(Own):
    """For a user's layer that takes a mask. Ragged input is padded for it."""

    def run(self, values: list[Batch], training: bool | None) -> Nested:
        source = next(filter(sequences.has_lengths, values))
        padded = [_padded(value) if isinstance(value, tf.RaggedTensor) else value for value in values]
        mask = keras_names.get_mask(next(filter(sequences.has_lengths, padded)))
        assert mask is not None
        outputs = self.call(padded, training)

        def finish(output: Batch) -> Batch:
            if not isinstance(output, tf.Tensor) or mask.shape.rank != 2:
                return output
            if not sequences.has_lengths(output) and self._has_steps(output, outputs):
                shape = tf.shape(output)[:2]
                kept = tf.cond(shape[1] == tf.shape(mask)[1], lambda: mask, lambda: tf.ones(shape, tf.bool))
                output = keras_names.with_mask(
                    tf.identity(output), segments.with_shape(kept, output.shape[:2])
                )
            if isinstance(source, tf.RaggedTensor) and sequences.has_lengths(output):
                return sequences.from_input(source).refit(sequences.to_ragged(output))
            return output

        return keras.tree.map_structure(finish, outputs)

    def _has_steps(self, output: tf.Tensor, outputs: Nested) -> bool:
        """Keras drops the mask of a layer that does not say what becomes of it."""
        pairs = zip(keras.tree.flatten(outputs), self.call.outputs, strict=False)
        declared = next((symbol.shape for own, symbol in pairs if own is output), ())
        return declared[1:2] == (None,) and not self.call.operation.supports_masking


class FixedWidth(Route):
    """The call as Keras makes it: the model needs rows of one length, so padding is part of the row."""

    name = "no"


class Twin(Route):
    """One of Keras's layers, run by the code of ours."""

    name = "twin"

    def run(self, values: list[Batch], training: bool | None) -> Nested:
        layer = self.call.operation
        twin, values = twins.of(layer), [calls.as_input(layer, value) for value in values]
        arguments = self.call.named_arguments(values)
        if isinstance(twin, attention.Projecting):
            given = [name for name in ("query", "value", "key") if arguments.get(name) is not None]
            arguments |= {f"{name}_mask": keras_names.get_mask(arguments[name]) for name in given}
        elif isinstance(twin, attention.Attention):
            arguments["mask"] = list(map(keras_names.get_mask, arguments["inputs"]))
        with keras_names.autocast(layer):
            return twin.call(**arguments | {"training": training})


@dataclasses.dataclass(frozen=True)
class Flat(Route):
    """An operation along the steps, for which we have a function on the flat values."""

    name = "flat"
    function: Function

    def run(self, values: list[Batch], training: bool | None) -> Nested:
        return self.function(values)


def _padded(ragged: tf.RaggedTensor) -> tf.Tensor:
    """At least one step wide, since Keras's layers fail on none."""
    mask, ragged = keras_names.get_mask(ragged), sequences.within_padding_limit(ragged)
    width = tf.maximum(segments.longest(ragged.row_lengths()), 1)
    padded = sequences.pad(ragged, width)
    return padded if mask is None else keras_names.with_mask(padded, sequences.to_tensor(mask, width))


@dataclasses.dataclass(frozen=True)
class Steps(Route):
    name = "steps"
    roles: Sequence[Role]
    layout: Layout
    depth: int
    moved: bool

    def run(self, values: list[Batch], training: bool | None) -> Nested:
        layer = self.call.operation
        rank = next(v.shape.rank for v, role in zip(values, self.roles, strict=True) if role is Role.STEPS)
        values = [
            _without_time_axis(value, rank) if role is Role.ROWS else value
            for value, role in zip(values, self.roles, strict=True)
        ]
        first = self.roles.index(Role.STEPS)

        def on_steps(flat: list[Batch]) -> Nested:
            def call(steps: Batch) -> Nested:
                return self._call([*flat[:first], steps, *flat[first + 1 :]], training)

            rows = sequences.row_count(values[first])
            count = tf.shape(flat[first], tf.int64)[0] if self.layout is Layout.FLAT else 1
            with keras_names.activity_loss_over(layer, rows, count):
                return statistics.call(layer, call, flat[first], training)

        return stepwise.run(on_steps, values, self.roles, name=layer.name, moved=self.moved)

    def _call(self, flat: list[tf.Tensor], training: bool | None) -> Nested:
        layer = self.call.operation
        if type(layer) is keras.layers.TimeDistributed:
            return layer.layer(flat[0], training=training)
        if (outputs := fused.call(layer, flat[0], training)) is not None:
            return outputs
        if self.layout is Layout.FLAT:
            return self.call(flat, training)
        is_merge = type(layer) in stepwise_calls.MERGES
        row = [
            tensor if role is Role.WHOLE else keras_names.rearranged(self._as_one_row, tensor, mask=is_merge)
            for tensor, role in zip(flat, self.roles, strict=True)
        ]

        def flattened(output: tf.Tensor) -> tf.Tensor:
            squeeze = functools.partial(tf.squeeze, axis=list(range(self.depth)))
            return keras_names.rearranged(
                squeeze, output, mask=not is_merge and sequences.marks_padding(output)
            )

        return keras.tree.map_structure(flattened, self.call(row, training))

    def _as_one_row(self, tensor: tf.Tensor) -> tf.Tensor:
        for _ in range(self.depth):
            tensor = tf.expand_dims(tensor, 0)  # The gradient of `tensor[None]` would copy it.
        return tensor


def _without_time_axis(vector: tf.Tensor, rank: int) -> tf.Tensor:
    return vector[:, 0] if vector.shape.rank == rank else vector[:, *[None] * (rank - 1 - vector.shape.rank)]


@dataclasses.dataclass(frozen=True)
class Lengths(Route):
    name = "lengths"
    is_slow = True
    recipe: by_length.Recipe
    has_rows: Sequence[bool]  # for each input; one that has none, such as a table, is passed whole

    def run(self, values: list[Batch], training: bool | None) -> Nested:
        function: Function = functools.partial(self.call, training=training)
        if evidence.has_users_code(layer := self.call.operation):
            specs = self.call.specs(list(map(calls.form_of, values)))
            inference = functools.partial(self.call, training=False)
            function = static_sizes.kept(function, specs, layer, self.recipe, inference)

        def on_group(group: list[Batch]) -> Nested:
            remaining = iter(group)
            pairs = zip(values, self.has_rows, strict=True)
            return function([next(remaining) if flag else value for value, flag in pairs])

        inputs = [value for value, flag in zip(values, self.has_rows, strict=True) if flag]
        widths = [output.shape[1] if len(output.shape) > 1 else None for output in self.call.outputs]
        return by_length.run(on_group, inputs, self.recipe, widths)


class Alone(Lengths):
    """Each row by itself. That is the rule itself, so it cannot be wrong."""

    name = "alone"
