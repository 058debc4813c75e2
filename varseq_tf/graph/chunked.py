"""Runs a model on one chunk of its sequences, with the layers' states passed in and out."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf.batching import calling, tracing, values
from varseq_tf.batching.calling import Visit
from varseq_tf.batching.carrying import States, Stream
from varseq_tf.batching.interpreter import Run
from varseq_tf.batching.last_steps import LastSteps, Waiting
from varseq_tf.batching.refusing import CannotStream
from varseq_tf.batching.values import Value
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import running, sites, subclassed
from varseq_tf.layers import known

__all__ = ["CannotStream", "States", "Stepper", "stepper", "stepper_for"]


@dataclasses.dataclass
class Stepper:
    training: bool
    sequences: frozenset[int]  # the flat inputs that have steps
    cuts_input: list[bool]  # which of the flat inputs come in chunks
    cuts_output: list[bool] = dataclasses.field(default_factory=list)
    moves_output: list[bool] = dataclasses.field(default_factory=list)  # whether its steps leave their places
    specs: dict[int, list[tf.TensorSpec]] = dataclasses.field(default_factory=dict)  # of the states
    waiting: Waiting = dataclasses.field(default_factory=dict)

    def __call__(
        self,
        model: keras.Model,
        inputs: Nested,
        states: States | None,
        visit: Visit | None = None,
        *,
        attend: Callable[..., Nested] | None = None,
        last_only: bool = False,
    ) -> tuple[Nested, States]:
        """The outputs of one chunk, and the states for the next. `states` is None for the first.

        With `last_only`, an output has only each row's last step, and the others are not computed.
        """
        outputs, run = self.values(model, inputs, states, visit, attend, last_only)
        with _streaming(self.training):
            outputs = keras.tree.map_structure(run.last_steps.last, outputs) if run.last_steps else outputs
            return keras.tree.map_structure(values.to_batch, outputs), cast(Stream, run.rows.stream).after

    def values(
        self,
        model: keras.Model,
        inputs: Nested,
        states: States | None,
        visit: Any = None,
        attend: Any = None,
        last_only: bool = False,
    ) -> tuple[Nested, Run]:
        stream = Stream(frozenset(place for place, flag in enumerate(self.cuts_input) if flag), states)
        stream.attend, stream.sequences = attend, self.sequences
        with _streaming(self.training):
            run = Run(known.KNOWN, visit, stream)
            run.last_steps = LastSteps(self.waiting) if last_only else None
            return running.values_of(model, (inputs,), {}, self.training, visit, run), run

    def keyed(self, flat: Sequence[tf.Tensor]) -> States:
        """The states of each call, from all of them in running order."""
        if len(flat) != (expected := sum(map(len, self.specs.values()))):
            raise ValueError(
                f"Expected the {expected} states that the last step returned, got {len(flat)}. "
                "Pass None to start."
            )
        remaining = iter(flat)
        return {
            number: [_fitted(next(remaining), spec) for spec in specs] for number, specs in self.specs.items()
        }


def _fitted(state: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """As nested lists, a state with no numbers has lost the axes after its empty one."""
    if (rank := state.shape.rank) is None or rank == spec.shape.rank:
        return state
    if rank > spec.shape.rank or (not rank or state.shape[-1] not in (0, None)):
        raise ValueError(
            f"Expected a state with {spec.shape.rank} axes, got one of shape {state.shape}. Pass the states "
            "as the last step returned them, in their order."
        )
    return tf.reshape(state, [*tf.unstack(tf.shape(state)), *(size or 0 for size in spec.shape[rank:])])


def _streaming(training: bool) -> AbstractContextManager[None]:
    return targets.using(
        dataclasses.replace(targets.current(), keeps_state=False, streaming=True, learning=training)
    )


def stepper_for(model: keras.Model, inputs: Nested, training: bool = False) -> Stepper:
    if not subclassed.is_subclassed(model):
        return stepper(model, None, training)
    is_dense = not any(map(sequences.has_lengths, keras.tree.flatten(inputs)))

    def spec(tensor: Batch, *, has_steps: bool) -> tf.TypeSpec:
        shape = [None, *tensor.shape[1:]][: tensor.shape.rank]
        if not (sequences.has_lengths(tensor) or (has_steps and sites.may_have_steps(tensor))):
            return tf.TensorSpec(shape, tensor.dtype)
        return tf.RaggedTensorSpec(
            [None, None, *shape[2:]], tensor.dtype, sequences.ragged_rank([None, None, *shape[2:]])
        )

    def attempt(has_steps: bool) -> Stepper | Exception:
        specs = keras.tree.map_structure(functools.partial(spec, has_steps=has_steps), inputs)
        return tracing.attempt(stepper, model, specs, training)

    # It declares no inputs. A dense one beside a ragged one may be a chunk, as a decoder's tokens are.
    if isinstance(found := attempt(is_dense), Exception) or not any(found.cuts_output):
        other = attempt(True)
        if isinstance(found, Exception) or (isinstance(other, Stepper) and any(other.cuts_output)):
            found = other
    if isinstance(found, Exception):
        raise found
    return found


def stepper(model: keras.Model, specs: Nested = None, training: bool = False) -> Stepper:
    """Raises CannotStream unless each call is known to give, chunk by chunk, what it gives whole.

    A subclassed model needs the `specs` of its inputs, in which the sequences are ragged.
    """
    if not running.has_calls(model):
        raise CannotStream(
            "Only a vs.Model, or a functional or built Sequential model, can run chunk by chunk. Subclass "
            "vs.Model, or begin a vs.Sequential with a keras.Input."
        )
    specs = specs if subclassed.is_subclassed(model) else running.input_specs(model)
    key = "stepper", repr(specs), training
    found = calling.memory_of(model).get(
        key, [model], lambda: tracing.attempt(_rehearsed, model, specs, training), in_graphs=True
    )
    if isinstance(found, Exception):
        raise (
            found
            if isinstance(found, CannotStream)
            else CannotStream(f"Model '{model.name}' fails on a chunk: {found}")
        ) from found.__cause__
    return cast(Stepper, found)


def _rehearsed(model: keras.Model, specs: Nested, training: bool) -> Stepper:
    flat = keras.tree.flatten(specs)
    has_steps = frozenset(place for place, spec in enumerate(flat) if isinstance(spec, tf.RaggedTensorSpec))

    def rehearse(new: Stepper) -> tuple[list[Value], Run]:
        def finished(args: Any, _: object) -> tuple[list[Value], Run]:
            outputs, run = new.values(model, args[0], None, last_only=True)
            with _streaming(training):
                keras.tree.map_structure(values.to_batch, outputs)  # A table is refused only when it is made.
            return values.leaves(outputs), run

        if isinstance(found := running.rehearse(model, ((specs,), {}), finished), Exception):
            raise found
        return cast(tuple[list[Value], Run], found)

    chunked = has_steps
    if (
        len(has_steps) > 1
    ):  # An input comes whole if it is only an initial state, a memory or a repeated vector.
        outputs, _ = rehearse(Stepper(training, has_steps, []))
        origins = (value.lengths[0].origins if value.lengths else value.origins for value in outputs)
        chunked &= frozenset[int]().union(*origins)
    if not chunked:
        raise CannotStream("The model has no input of any length. Declare one as keras.Input((None, ...)).")
    new = Stepper(training, has_steps, [place in chunked for place in range(len(flat))])
    outputs, run = rehearse(new)
    new.waiting = cast(LastSteps, run.last_steps).can_wait(outputs)
    new.cuts_output = [value.is_chunk for value in outputs]
    new.moves_output = [any(length.moved for length in value.lengths) for value in outputs]
    new.specs = {
        number: [tf.TensorSpec(state.shape, state.dtype) for state in states]
        for number, states in cast(Stream, run.rows.stream).after.items()
    }
    return new
