"""What the interpreter is given: the layers that run on a batch in their own way, and the engines."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from varseq_tf import engines
from varseq_tf._compat import keras_hooks, keras_names
from varseq_tf.batching import calling, interpreter, traces, values
from varseq_tf.batching.calling import Call
from varseq_tf.engines import attending
from varseq_tf.engines.native import attention_op
from varseq_tf.flat.aliases import Batch, Function, Nested
from varseq_tf.layers import fused, on_steps, projections
from varseq_tf.layers.base import SequenceLayer
from varseq_tf.layers.padding import ToPadded, ToRagged

_RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional)


def is_declared(layer: keras.Operation) -> bool:
    """Whether it has said that it keeps the rows of a whole batch apart."""
    return isinstance(layer, SequenceLayer) or bool(getattr(layer, "takes_ragged", False))


def holds_masker(layer: keras.Operation) -> bool:
    """Whether it, or a layer inside, tells padding from real steps by their values."""
    return any(
        traces.makes_mask(inner) or isinstance(inner, keras.layers.TextVectorization)
        for inner in keras_names.all_layers(layer)
    )


def has_stock_loop(layer: keras.Operation) -> bool:
    is_stock = keras_names.is_builtin(type(layer).call) and not keras_hooks.has_own_call(layer)
    return isinstance(layer, _RECURRENT) and is_stock


class _Known:
    def knows(self, layer: keras.Operation) -> bool:
        from varseq_tf.layers import twins  # Those layers run their hooks through this module.

        if not isinstance(layer, keras.Layer) or is_declared(layer):
            return is_declared(layer)
        if layer.quantization_mode is not None or keras_hooks.has_own_call(layer):
            return False
        is_wrapper = type(layer) in (keras.layers.TimeDistributed, keras.layers.TextVectorization)
        return is_wrapper or on_steps.knows(layer) or twins.has_twin(layer) or has_stock_loop(layer)

    def stock_loop(self, layer: keras.layers.RNN) -> keras.layers.RNN | None:
        from varseq_tf.layers import twins

        return twins.stock_loop(layer)

    projection = staticmethod(projections.of)
    activate = staticmethod(fused.activate)

    def output_specs(self, layer: keras.Layer, args: Any, kwargs: Any) -> Nested:
        from varseq_tf.layers import on_sequences

        return on_sequences.output_specs(layer, args, kwargs)

    def run(self, call: Call) -> Nested:
        from varseq_tf.layers import on_sequences

        given, layer = call.values, call.operation
        is_stepwise = on_steps.knows(layer) and any(value.lengths or not value.is_dense for value in given)
        run = on_steps.run if is_stepwise or isinstance(layer, projections.Projection) else on_sequences.run
        if call.run.last_steps is None or len(call.shapes) != 1 or on_sequences.attends(layer):
            return run(call)

        def compute(*others: values.Value) -> list[values.Value]:
            return values.leaves(run(call.replaced(dict(zip(given, others, strict=True)))))

        moves = isinstance(layer, ToPadded | ToRagged)
        return call.run.last_steps.run(call.path, compute, given, moves=moves)[0]

    def multiply(self, steps: tf.Tensor, kernel: tf.Tensor, call: Call) -> tf.Tensor:
        fits = steps.dtype == tf.float32 and kernel.shape.num_elements()
        if fits and engines.may_fuse([steps, kernel], call.operation, call.training):
            return projections.multiply(steps, kernel, None)
        return tf.matmul(steps, kernel)

    def attend(
        self, tensors: list[tf.Tensor], splits: list[tf.Tensor], call: Call, **options: Any
    ) -> tf.Tensor:
        count, dropout = options.pop("heads"), options.pop("dropout")
        heads = attention_op.Heads(
            count, count, options.pop("scale"), options.pop("causal", False), options.pop("window", 0)
        )
        if dropout is not None:
            heads, options["seed"] = heads._replace(rate=dropout.rate), fused.next_seed(dropout)
        native = tensors[0].dtype == tf.float32 and engines.may_attend(tensors, call.operation)
        calling.tell(call, f"once for the batch, with its attention in {'C++' if native else 'TensorFlow'}")
        return attending.attend(tensors, splits, heads, native=native, **options)


KNOWN = _Known()


def run_alone(
    function: Function, inputs: Sequence[Batch], owner: object, training: bool | None, key: object = None
) -> Nested:
    """`function`, which calls `owner`, as if on each row alone. `key` is all else that it depends on."""
    call = interpreter.begin(function, inputs, owner, KNOWN, training, key)
    call.run.is_alone = True
    return keras.tree.map_structure(values.to_batch, call.run.visited(call, lambda: call.run.traced(call)))
