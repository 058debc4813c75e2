"""Reads the arguments of `generate`, and runs its search as one graph."""

import math
import numbers
import re
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import reader
from varseq_tf.generation import searching
from varseq_tf.generation.reading_on import Reader
from varseq_tf.graph import chunked, entry
from varseq_tf.models import kept_traces
from varseq_tf.ops import checks, sequences, tracing
from varseq_tf.ops.aliases import Nested, TensorLike


@tf.autograph.experimental.do_not_convert
def generate(
    model: keras.Model,
    prompts: TensorLike,
    *,
    max_steps: int,
    end: int | None = None,
    context: Nested = None,
    temperature: float = 0,
    top_k: int | None = None,
    beam_width: int = 1,
    seed: int | None = None,
) -> tf.RaggedTensor:
    """What follows each prompt, as ragged int32, without the prompt and without `end`.

    >>> model = vs.Sequential([
    ...     keras.Input((None,), dtype="int32", ragged=True),
    ...     keras.layers.Embedding(10, 8),
    ...     vs.layers.GRU(8, return_sequences=True),
    ...     keras.layers.Dense(10),
    ... ])
    >>> vs.generate(model, [[1, 2, 3], [4]], max_steps=5).row_lengths().numpy()
    array([5, 5])

    Args:
        model: Any model that `vs.step` takes. It has one output: a score for each token. The scores are
            probabilities if the last layer ends in a softmax, and otherwise logits.
        prompts: Token ids: ragged, padded with a mask, or a list of lists. A model with an output at each
            step has nothing to say after an empty prompt, so that row stays empty, with a warning.
        max_steps: The most new tokens in a row, `end` included.
        end: The token that ends a row. Each row ends by itself.
        context: The model's other inputs, such as an encoder's: one, a list, or a dict by name.
        temperature: With 0, it takes the best token. Above 0, it draws one, from the logits divided by this.
        top_k: Draws only among that many of the best tokens.
        beam_width: Above 1, it keeps that many candidates for each row, and returns the one with the greatest
            total log-probability, `end` included.
        seed: Makes the draws repeat for the same batch. Without one, each call draws anew.
    """
    entry.require_model(model)
    if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
        raise ValueError(f"Expected `temperature` to be a number of 0 or more, got {temperature!r}.")
    rule = searching.Rule(
        temperature > 0,
        top_k if top_k is None else checks.positive_integer("top_k", top_k),
        checks.positive_integer("beam_width", beam_width),
    )
    if rule.draws and rule.width > 1:
        raise ValueError("A beam search draws nothing. Leave out `temperature` or `beam_width`.")
    if (rule.top_k or 1) > 1 and not rule.draws:
        warnings.warn(
            "`top_k` does nothing at a `temperature` of 0. To draw, pass one such as 1.", stacklevel=3
        )
    limits = searching.Limits(
        _whole_number("max_steps", max_steps),
        None if end is None else _whole_number("end", end),
        tf.constant(temperature, tf.float32) if rule.draws else None,
        (keras.random.randint((), 0, 2**31 - 1) if seed is None else _whole_number("seed", seed))
        if rule.draws
        else None,
    )
    x = _inputs(model, prompts, context)

    def search(x: Nested, *given: tf.Tensor | None) -> tuple[tf.RaggedTensor, tf.Tensor]:
        return searching.search(Reader(model, x), rule, searching.Limits(*given))

    if not tf.executing_eagerly():
        return searching.finished(*search(x, *limits))
    try:
        return searching.finished(*kept_traces.of(model).call(model, rule, search, x, *limits))
    except tf.errors.InvalidArgumentError as error:
        if check := re.search(r"assertion failed: \[(.*)\]", error.message):
            raise ValueError(check[1].replace("\\'", "'")) from None
        if look_up := re.search(r"= (-?\d+) is not in \[0, (\d+)\)", error.message):
            raise ValueError(
                f"Expected ids from 0 to {int(look_up[2]) - 1}, got {look_up[1]}. Check the prompts and the "
                "context, and that the model scores no more tokens than its Embedding has."
            ) from error
        raise


def _whole_number(name: str, value: Any) -> tf.Tensor:
    is_whole = (
        value.dtype.is_integer
        if tf.is_tensor(value)
        else isinstance(value, numbers.Integral) and int(value) >= 0
    )
    if isinstance(value, bool) or not is_whole:
        raise ValueError(f"Expected `{name}` to be a whole number of 0 or more, got {value!r}.")
    return tf.cast(value if tf.is_tensor(value) else tf.constant(int(value), tf.int64), tf.int64)


def _inputs(model: keras.Model, prompts: TensorLike, context: Nested) -> Nested:
    """The model's inputs, with the prompts ragged, in the place of the one that comes in chunks."""
    structure, graph = entry.symbols(model), keras_names.graph_of(model)
    flat: list[Any] = [None] if structure is None else keras.tree.flatten(structure)
    if isinstance(context, Mapping) and len(flat) > 1:
        names = [own.name for own in flat] if not isinstance(structure, dict) else sorted(structure)
        if unknown := [name for name in context if name not in names]:
            raise ValueError(f"Expected `context` to name some of the inputs {names}, got {unknown}.")
        others = [context[name] for name in names if name in context]
    else:
        is_several = isinstance(context, list | tuple) and (
            len(flat) > 2
            or isinstance(context, tuple)
            or (len(context) == 1 and isinstance(context[0], tf.RaggedTensor))
        )
        others = [] if context is None else list(context) if is_several else [context]
    if len(others) != len(flat) - 1:
        raise ValueError(
            f"Expected `context` to hold the {len(flat) - 1} input(s) that the model has beside the prompts, "
            f"got {len(others)}. Give them in the model's order, or in a dict by their names."
        )
    prompts = reader.read(prompts, "prompts")
    if not tf.is_tensor(prompts) or prompts.shape.rank != 2:
        raise ValueError(
            f"Expected `prompts` to be a row of token ids for each sequence, got {prompts!r:.80}. Put a "
            "single prompt in a list."
        )
    prompts = sequences.to_ragged(prompts)
    if graph is None:  # A list of empty lists is read as floats.
        prompts = checks.exact_cast(prompts, tf.int32, "the prompts", "They must be token ids.")

    def at(place: int) -> Nested:
        given = [*others[:place], prompts, *others[place:]]
        x = entry.inputs(model, keras.tree.pack_sequence_as(structure, given) if others else prompts)
        return entry.as_declared(model, x)

    if not others:
        return at(0)

    # A subclassed model shows its structure only on inputs, so each place is tried.
    def stepper_with(place: int) -> chunked.Stepper:
        return chunked.stepper_for(model, None if graph else at(place))

    for place in range(1 if graph else len(flat)):
        if not isinstance(stepper := tracing.attempt(stepper_with, place), Exception):
            break
    if isinstance(stepper, Exception):
        raise stepper
    return at(stepper.cuts_input.index(True))
