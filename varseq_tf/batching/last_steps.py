"""For a prompt, of which only the last step is scored: calls on single steps wait, and then get just that."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from varseq_tf.batching import sizes, values
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.rules import slicing
from varseq_tf.batching.values import Dim, Value

Compute = Callable[..., list[Value]]
# The axes, with None for the steps, and the type of each output of the calls that can wait.
Waiting = dict[Hashable, list[tuple[list[Dim | None], tf.DType]]]


class _Recipe(NamedTuple):
    key: Hashable
    compute: Compute
    inputs: list[Value]
    outputs: list[Value]


class LastSteps:
    def __init__(self, waiting: Waiting) -> None:
        self._waiting, self._recipes = waiting, dict[Value, _Recipe]()
        self._lasts: dict[Value, Value] = {}

    def run(self, key: Hashable, compute: Compute, inputs: list[Value], moves: bool = False) -> list[Value]:
        """`compute` treats each step by itself, unless it keeps a state or gives other steps.

        With `moves`, other steps are just the same ones in another form.
        """
        lengths = {tuple(value.lengths) for value in inputs if value.is_chunk}
        if len(lengths) != 1 or len(steps := lengths.pop()) != 1 or not (stream := steps[0].rows.stream):
            return compute(*inputs)
        if key in self._waiting:
            whole, outputs = functools.cache(lambda: compute(*inputs)), []
            for place, (shape, dtype) in enumerate(self._waiting[key]):
                dims = [steps[0] if dim is None else dim for dim in shape]
                data = functools.partial(lambda place: whole()[place].data, place)
                outputs.append(Value(steps[0].rows, dims, dtype, data))
        else:
            states, outputs = len(stream.after), compute(*inputs)
            is_plain = not any(value.cases or value.ramp or value in inputs for value in outputs)
            is_plain &= moves or all(tuple(value.lengths) == steps for value in outputs)
            if len(stream.after) > states or not is_plain:
                return outputs
        self._recipes.update(dict.fromkeys(outputs, _Recipe(key, compute, inputs, outputs)))
        return outputs

    def can_wait(self, outputs: Sequence[Value]) -> Waiting:
        """After a rehearsal that gave these outputs."""
        waiting: Waiting = {}
        pending = list(outputs)
        while pending:
            if (recipe := self._recipes.get(pending.pop())) and recipe.key not in waiting:
                waiting[recipe.key] = [
                    ([None if isinstance(dim, Length) else dim for dim in value.dims], value.dtype)
                    for value in recipe.outputs
                ]
                pending += recipe.inputs
        return waiting

    def last(self, value: Value) -> Value:
        if value in self._lasts:
            return self._lasts[value]
        if sizes.is_symbolic(value):
            return sizes.with_lengths(value, _cut, value.rows)
        if not value.is_chunk or len(value.lengths) > 1:
            return value
        (length,), new = value.lengths, _cut(value.lengths[0])
        if recipe := self._recipes.get(value):
            outputs = recipe.compute(*map(self.last, recipe.inputs))
            self._lasts.update(zip(recipe.outputs, outputs, strict=True))
        elif value.constant is not None:
            dims = values.with_lengths(value.dims, [new])
            self._lasts[value] = values.filled(value.rows, dims, value.constant, value.dtype)
        else:
            times = new.at_steps(length.lengths) - 1
            self._lasts[value] = slicing.at_times(value, value.dims.index(length), new, times)
        return self._lasts[value]


def _cut(length: Length) -> Length:
    return length.derive("last", lambda numbers: tf.minimum(numbers, 1)) if length.is_chunk else length
