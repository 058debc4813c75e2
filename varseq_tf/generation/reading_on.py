"""Feeds a model tokens, and keeps whatever it need not compute again."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.engines.native import calling
from varseq_tf.flat import checks, segments, sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.generation import last_steps, scores
from varseq_tf.graph import chunked, running
from varseq_tf.graph.chunked import Path, States
from varseq_tf.graph.plans import Site
from varseq_tf.layers.attention import Memory, Projecting


class State(NamedTuple):
    """What changes from token to token. All of it has the rows on its first axis."""

    layers: States
    attention: dict[Path, Memory]  # of each causal self-attention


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
        self._results: dict[Path, tuple[Site, Nested]] = {}  # of the calls on the context alone
        self._memories: dict[Path, Memory] = {}  # of each attention to the context
        self._packed: list[tf.Tensor] = []  # the weights of each call of the native engine that a token needs

    def repeat(self, rows: tf.Tensor) -> None:
        """Gives each candidate of a beam the context of its row."""

        def taken(tensor: Batch | None, has_rows: bool = True) -> Batch | None:
            if tensor is None or not has_rows:
                return tensor
            return keras_names.rearranged(lambda own: segments.take_rows(own, rows), tensor)

        self._inputs = list(map(taken, self._inputs))
        self._memories = {path: list(map(taken, own)) for path, own in self._memories.items()}
        for path, (site, outputs) in self._results.items():
            has_rows = [own.shape[:1] == (None,) for own in site.call.outputs]
            flat = list(map(taken, keras.tree.flatten(outputs), has_rows))
            self._results[path] = site, keras.tree.pack_sequence_as(outputs, flat)

    def read(self, tokens: tf.RaggedTensor, state: State | None) -> tuple[tf.Tensor, tf.Tensor, State]:
        """The logits of each row's next token, whether the model gave any for that row, and the new state."""
        attention: dict[Path, Memory] = {}
        target, numbers = targets.current(), itertools.count()
        graph = tf.compat.v1.get_default_graph()
        once = dataclasses.replace(target, keeps_state=False, streaming=True)
        to_cut = last_steps.inputs_to_cut(self._stepper) if state is None else {}

        def hoisted(make: Callable[[], tf.Tensor]) -> tf.Tensor | None:
            if keras_names.is_inferring_shapes() or tf.compat.v1.get_default_graph() is not graph:
                return None  # a trial, or the body of an inner loop
            if state is None:
                self._packed.append(make())
            return self._packed[next(numbers)]

        quicker = (
            {calling.hoisted: hoisted, checks.require_state: lambda own, *_: own}
            if state
            else {calling.hoisted: hoisted}
        )

        def visit(site: Site, values: list[Batch], proceed: Callable[[], Nested]) -> Nested:
            path = site.place.path
            for number in to_cut.get(path, ()):
                values[number] = last_steps.cut(values[number])  # `proceed` reads this very list.
            if path in self._stepper.whole:
                if path not in self._results:
                    with targets.using(once):
                        self._results[path] = site, proceed()
                return self._results[path][1]
            if path not in self._stepper.attending or not isinstance(
                layer := chunked.as_ours(site), Projecting
            ):
                return proceed()
            named: dict[str, Any] = site.bare.named_arguments(running.bare_values(site, values))
            query, value = named["query"], named["value"]
            if causal := path in self._stepper.stateful:
                attention[path] = layer._remember(query, query, state and state.attention[path])
            elif path not in self._memories:
                self._memories[path] = layer._remember(
                    value, value if named.get("key") is None else named["key"]
                )
            memory = attention[path] if causal else self._memories[path]
            return layer._recall(
                query, memory, causal=causal, with_scores=bool(named.get("return_attention_scores"))
            )

        given = list(self._inputs)
        given[self._place] = tf.cast(tokens, self.prompts.dtype)
        if state is None:
            given[self._place] = sequences.same_rows(given, "the prompts and the context", given[self._place])
        x = keras.tree.pack_sequence_as(self._x, given)
        with targets.using(target if target.exporting else dataclasses.replace(target, primitives=quicker)):
            outputs, layers = self._stepper(self._model, x, state and state.layers, visit)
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
