"""A model on one chunk of its sequences at a time."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf.graph import chunked, entry
from varseq_tf.models import kept_traces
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
    Called from Python it traces itself, and does so again when an attribute of a layer has changed.

    Args:
        model: Functional, Sequential, or a subclassed `vs.Model`. If a layer looks ahead, the error names it.
        x: The model's inputs. A row may have no steps. An input that serves only as attention memory, an
            initial state or a repeated vector is given whole at each call.
        states: None to start. Each has the rows on its first axis, so `tf.gather` reorders a beam.
    """
    entry.require_model(model)
    if not all(isinstance(own, tf.RaggedTensor) for own in keras.tree.flatten(x)):
        x = entry.inputs(model, x)
    flat = None if states is None else keras.tree.flatten(states)

    def run(x: Nested, flat: list[tf.Tensor] | None) -> tuple[Nested, list[tf.Tensor]]:
        x = entry.inputs(model, x)
        stepper = chunked.stepper_for(model, x)
        outputs, new = stepper(model, x, None if flat is None else stepper.keyed(model, x, flat))
        return outputs, [state for own in new.values() for state in own]

    flat = flat and [tf.convert_to_tensor(own) if isinstance(own, np.ndarray) else own for own in flat]
    if not kept_traces.may_trace(model, (x, flat)):
        return run(x, flat)
    outputs, new = kept_traces.of(model).attempt(model, "step", run, x, flat)
    return outputs, new
