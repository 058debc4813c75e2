"""Proves from its TensorFlow operations that a layer which takes a mask is not swayed by the padding.

It follows what each tensor holds at the padded steps. An operation may work along the steps only where that
makes no difference, as zeros make none to a sum. This is enough for the usual kinds of attention pooling.
"""

import math
import operator
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import proofs
from varseq_tf.graph.operation_rules import Axis, Unproved
from varseq_tf.graph.proofs import Kind
from varseq_tf.ops.tracing import Function, Spec, Trial

_LOW = -1e9  # What Keras's own Softmax adds to a score, to leave it out.
_MOVES = "Cast Identity Reshape ExpandDims Squeeze Transpose Tile BroadcastTo StridedSlice StopGradient"
_ARITHMETIC = {"AddV2": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq}
_ARITHMETIC |= {"LogicalNot": operator.not_, "Neg": operator.neg}
_PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum")
# At the padding these may give NaN, or such a gradient, and no mask takes that away again. By their input.
_RISKY = {"RealDiv": 1, "Log": 0, "Log1p": 0, "Sqrt": 0, "Rsqrt": 0, "Pow": 0, "Reciprocal": 0}


def ignores_padding(function: Function, specs: Sequence[Spec], operation: keras.Operation) -> bool:
    """The specs that have a mask are of sequences."""
    trials = proofs.traces(function, [[spec.sized(3, n) for spec in specs] for n in proofs.SIZES], operation)
    return trials is not None and proofs.obstacle(trials, _PaddingWalk(trials)) is None


class _PaddingWalk(proofs.Walk):
    def __init__(self, trials: list[Trial]) -> None:
        super().__init__(trials, 1)
        masks = map(keras_names.get_mask, trials[0].inputs)
        self._padding = {mask.name: 0.0 for mask in masks if mask is not None}

    def is_result(self, a: tf.Tensor, b: tf.Tensor) -> bool:
        return self.state(a, b) is Kind.SAME or super().is_result(a, b)

    def follow(self, a: tf.Tensor, b: tf.Tensor, axes: dict[int, Axis]) -> Axis | Kind:
        kind, held = a.op.type, [self._held(own) for own in a.op.inputs]
        if _RISKY.get(kind) in axes:
            raise Unproved(f"its {kind} reads the padding")
        if a.shape == b.shape:  # The steps are gone.
            is_sum = kind in ("Sum", *_PRODUCTS) and any(held[index] == 0 for index in axes)
            if is_sum or (kind == "Max" and held[0] <= _LOW):
                return Kind.SAME
        elif kind == "Softmax" and held[0] <= _LOW and (a.shape[-1], b.shape[-1]) == proofs.SIZES:
            self._padding[a.name] = 0.0
            return axes[0]
        state = super().follow(a, b, axes)
        self._padding[a.name] = _result(kind, held)
        return state

    def _held(self, tensor: tf.Tensor) -> float:
        """The one number that it holds at the padding, or NaN if that is not known."""
        if tensor.name in self._padding:
            return self._padding[tensor.name]
        source = tensor.op.inputs[1] if tensor.op.type == "Fill" else tensor
        value = tf.get_static_value(source) if source.dtype.is_floating else None
        return float(value.flat[0]) if value is not None and len(np.unique(value)) == 1 else math.nan


def _result(kind: str, held: list[float]) -> float:
    if kind in _MOVES.split():
        return held[0]
    if kind in _ARITHMETIC and not any(map(math.isnan, held)):
        return float(_ARITHMETIC[kind](*held))
    if kind in ("Select", "SelectV2") and not math.isnan(held[0]):
        return held[1 if held[0] else 2]
    if (kind == "Mul" and 0 in held) or (kind == "RealDiv" and held[0] == 0):
        return 0.0
    if kind == "Exp" and held[0] <= _LOW:
        return 0.0
    if kind in ("AddV2", "Sub"):  # A score that is so low stays so.
        terms = (held[0], held[1] if kind == "AddV2" else -held[1])
        return next((own for own in terms if own <= _LOW), math.nan)
    return math.nan
