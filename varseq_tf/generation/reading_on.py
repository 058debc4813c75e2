"""Feeds a model tokens, and keeps whatever it need not compute again."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.carrying import States
from varseq_tf.engines.native import invoking
from varseq_tf.flat import checks, segments, sequences
from varseq_tf.flat.aliases import Batch, Nested, Shape
from varseq_tf.generation import scores
from varseq_tf.graph import chunked
from varseq_tf.layers.attention import Memory, Projecting


class State(NamedTuple):
    """What changes from token to token. All of it has the rows on its first axis."""

    layers: States
    attention: dict[int, Memory]  # of each causal self-attention


class Reader:
    """It must run in a graph, where it can see whether the output comes from a softmax."""

    def __init__(self, model: keras.Model, x: Nested) -> None:
        self._model, self._x, self._inputs = model, x, keras.tree.flatten(x)
        self._stepper = chunked.stepper_for(model, x)
        if sum(self._stepper.cuts_input) != 1 or len(self._stepper.cuts_output) != 1:
            raise ValueError(
                f"Expected a model with one input that comes token by token, and one output; got "
                f"{sum(self._stepper.cuts_input)} and {len(self._stepper.cuts_output)}. Make a vs.Model that "
                "has only the scores of the next token as its output."
            )
        self._place = self._stepper.cuts_input.index(True)
        self.prompts: tf.RaggedTensor = self._inputs[self._place]
        # Of the calls on the context alone: the outputs, and their shapes, with None for the rows.
        self._results: dict[tuple[int, ...], tuple[Nested, list[Shape]]] = {}
        self._memories: dict[int, Memory] = {}  # of each attention to the context
        self._packed: list[tf.Tensor] = []  # the weights of each call of the native engine that a token needs

    def repeat(self, rows: tf.Tensor) -> None:
        """Gives each candidate of a beam the context of its row."""

        def taken(tensor: Batch | None, has_rows: bool = True) -> Batch | None:
            if tensor is None or not has_rows:
                return tensor
            return keras_names.rearranged(lambda own: segments.take_rows(own, rows), tensor)

        self._inputs = list(map(taken, self._inputs))
        self._memories = {path: list(map(taken, own)) for path, own in self._memories.items()}
        for path, (outputs, shapes) in self._results.items():
            flat = list(map(taken, keras.tree.flatten(outputs), [shape[:1] == [None] for shape in shapes]))
            self._results[path] = keras.tree.pack_sequence_as(outputs, flat), shapes

    def read(self, tokens: tf.RaggedTensor, state: State | None) -> tuple[tf.Tensor, tf.Tensor, State]:
        """The logits of each row's next token, whether the model gave any for that row, and the new state."""
        attention: dict[int, Memory] = {}
        target, numbers = targets.current(), itertools.count()
        graph = tf.compat.v1.get_default_graph()
        once = dataclasses.replace(target, keeps_state=False, streaming=True)
        attentions = itertools.count()

        def hoisted(make: Callable[[], tf.Tensor]) -> tf.Tensor | None:
            if keras_names.is_inferring_shapes() or tf.compat.v1.get_default_graph() is not graph:
                return None  # a trial, or the body of an inner loop
            if state is None:
                self._packed.append(make())
            return self._packed[next(numbers)]

        quicker = (
            {invoking.hoisted: hoisted, checks.require_state: lambda own, *_: own}
            if state
            else {invoking.hoisted: hoisted}
        )

        def visit(call: Call, proceed: Callable[[], Nested]) -> Nested:
            if call.path in self._results:
                outputs, shapes = self._results[call.path]
                return dataclasses.replace(call, shapes=shapes).results(outputs)
            if state or not call.is_whole or any(value.is_chunk or value.is_late for value in call.values):
                return proceed()
            with targets.using(once):
                found = keras.tree.flatten(outputs := proceed())
            if all(value is not None and value.dims[:1] == (values.ROW,) for value in found):
                shapes = [value.shape() for value in found]
                self._results[call.path] = keras.tree.map_structure(values.to_batch, outputs), shapes
            return outputs

        def attend(layer: Projecting, named: dict[str, Any], *, causal: bool) -> Nested:
            number, value = next(attentions), named["value"]
            key = value if named.get("key") is None else named["key"]
            if causal:
                attention[number] = layer._remember(value, key, state and state.attention[number])
            elif number not in self._memories:
                self._memories[number] = layer._remember(value, key)
            memory = attention[number] if causal else self._memories[number]
            with_scores = bool(named.get("return_attention_scores"))
            return layer._recall(named["query"], memory, causal=causal, with_scores=with_scores)

        given = list(self._inputs)
        given[self._place] = tf.cast(tokens, self.prompts.dtype)
        if state is None:
            given[self._place] = sequences.same_rows(given, "the prompts and the context", given[self._place])
        x = keras.tree.pack_sequence_as(self._x, given)
        with targets.using(target if target.exporting else dataclasses.replace(target, primitives=quicker)):
            outputs, layers = self._stepper(
                self._model, x, state and state.layers, visit, attend=attend, last_only=state is None
            )
        return *self._last_logits(keras.tree.flatten(outputs)[0]), State(layers, attention)

    def _last_logits(self, output: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        has_steps = self._stepper.cuts_output[0]
        if output.shape.rank != 2 + has_steps or not output.dtype.is_floating or not output.shape[-1]:
            raise ValueError(
                f"Expected the model to give a score for each token, got {output.dtype.name} {output.shape}. "
                "End it with Dense(number of tokens)."
            )
        if has_steps:
            steps = sequences.from_input(output)
            given = steps.lengths > 0
            last = tf.gather(tf.pad(steps.values, [[1, 0], [0, 0]]), steps.row_splits[1:])
        else:
            last, given = output, tf.ones(tf.shape(output)[:1], tf.bool)
        return scores.as_logits(last, getattr(output, "flat_values", output)), given
