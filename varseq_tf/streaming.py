"""A model on one chunk of its sequences at a time."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf.graph import chunked, entry, subclassed
from varseq_tf.ops.aliases import Nested


@tf.autograph.experimental.do_not_convert
def step(
    model: keras.Model, x: Nested, states: Sequence[tf.Tensor] | None = None
) -> tuple[Nested, list[tf.Tensor]]:
    """The outputs for the next steps of each row, and the states to pass with the steps after those.

    >>> model = vs.Sequential([keras.Input((None, 3), ragged=True), vs.layers.GRU(4)])
    >>> row = np.random.randn(5, 3)
    >>> _, states = vs.step(model, [row[:2]])
    >>> output, states = vs.step(model, [row[2:]], states)
    >>> np.allclose(output, model.predict([row], verbose=0), atol=1e-5)
    True

    It runs in inference mode, in Python or in a `tf.function`, on any model whose export has a `stream`.

    Args:
        model: Functional, Sequential, or a subclassed `vs.Model`. If a layer looks ahead, the error names it.
        x: The model's inputs. A row may have no steps. An input that serves only as attention memory, an
            initial state or a repeated vector is given whole at each call.
        states: None to start. Each has the rows on its first axis, so `tf.gather` reorders a beam.
    """
    entry.require_model(model)
    x = entry.inputs(model, x)
    try:
        stepper = chunked.stepper(model, x)
    except chunked.CannotStream:
        if not subclassed.is_subclassed(model):
            raise
        # It declares no inputs. A dense one beside a ragged one may be a chunk, as a decoder's tokens are.
        stepper = chunked.stepper(model, x, subclassed.as_streamed(x))
    keyed = None if states is None else stepper.keyed(model, x, keras.tree.flatten(states))
    outputs, new = stepper(model, x, keyed)
    return outputs, [state for own in new.values() for state in own]
