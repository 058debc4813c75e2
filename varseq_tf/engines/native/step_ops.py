"""Convolution, layer normalization and dropout on flat values, each as one native op with its gradient."""

from typing import NamedTuple

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.engines.native import invoking, library
from varseq_tf.flat import host

_Gradients = list[tf.Tensor | None]
_PADDINGS = ("valid", "same", "causal")  # as in the C++ enum Padding
_CONVOLUTION = ("columns", "taps", "dilation", "stride", "padding", "relu", *invoking.MACHINE)


class Window(NamedTuple):
    """The default makes a dense layer."""

    taps: int = 1
    dilation: int = 1
    stride: int = 1
    padding: str = "valid"


def convolve(
    values: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    *,
    relu: bool = False,
    row_splits: tf.Tensor | None = None,
    window: Window = Window(),  # noqa: B008
) -> tf.Tensor:
    """`[steps, features]` to `[output steps, columns]`. The kernel holds `[taps, features, columns]`."""
    columns = kernel.shape.num_elements() // (window.taps * values.shape[1])
    outputs = library.load().ops.varseq_convolution(
        values,
        kernel,
        [] if bias is None else [bias],
        [] if row_splits is None else [row_splits],
        columns=columns,
        relu=relu,
        **window._asdict() | {"padding": _PADDINGS.index(window.padding)},
        **invoking.machine(),
    )
    outputs.set_shape([values.shape[0] if window == Window() else None, columns])
    return outputs


def normalize(values: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Over the features of `[steps, features]`."""
    outputs = library.load().ops.varseq_normalization(
        values, gamma, beta, epsilon=epsilon, **invoking.machine()
    )
    return invoking.shaped([outputs], [values])[0]


def drop(values: tf.Tensor, seed: tf.Tensor, rate: float, lines: tf.Tensor | None = None) -> tf.Tensor:
    """A number's fate depends on the seed, its place on the last axis, and the number of its line."""
    numbered = [] if lines is None else [lines]
    outputs = library.load().ops.varseq_dropout(values, seed, numbered, rate=rate, **invoking.machine())
    return invoking.shaped([outputs], [values])[0]


def _convolution_inputs(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor], list[tf.Tensor]]:
    values, kernel, *rest = op.inputs
    biases = op.get_attr("biases")
    return values, kernel, rest[:biases], rest[biases:][: op.get_attr("given_splits")]


@tf.RegisterGradient("VarseqConvolution")
@host.pinned
def _convolution_gradient(op: tf.Operation, gradient: tf.Tensor) -> _Gradients:
    values, kernel, bias, splits = inputs = _convolution_inputs(op)
    wanted = tensorflow_names.wants_gradient(op, 0)
    first, *others = library.load().ops.varseq_convolution_grad(
        *inputs, op.outputs[0], gradient, input_gradient=wanted, **invoking.attributes_of(op, _CONVOLUTION)
    )
    first = invoking.shaped([first], [values])[0] if wanted else None
    return [first, *invoking.shaped(others[: 1 + len(bias)], [kernel, *bias]), *[None] * len(splits)]


@tf.RegisterGradient("VarseqConvolutionGrad")
@host.pinned
def _convolution_second_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> _Gradients:
    """A convolution is linear in its values and in its kernel, so the same two ops serve."""
    ops, attributes = library.load().ops, invoking.attributes_of(op, _CONVOLUTION)
    values, kernel, bias, splits = _convolution_inputs(op)
    *_, outputs, gradient = op.inputs
    given = [upstream[0] if op.get_attr("input_gradient") else None, upstream[1]]
    for_values, for_kernel = (
        tf.zeros_like(like) if own is None else own for own, like in zip(given, (values, kernel), strict=True)
    )
    firsts = ops.varseq_convolution_grad(
        for_values, for_kernel, [], splits, outputs, gradient, input_gradient=True, **attributes
    )
    linear, for_bias = attributes | {"relu": False}, [] if upstream[2] is None else [upstream[2]]
    last = ops.varseq_convolution(for_values, kernel, for_bias, splits, **linear)
    last += ops.varseq_convolution(values, for_kernel, [], splits, **linear)
    last = tf.where(outputs > 0, last, 0.0) if attributes["relu"] else last
    *firsts, last = invoking.shaped([*firsts[:2], last], [values, kernel, gradient])
    return [*firsts, *[None] * (len(bias) + len(splits) + 1), last]


@tf.RegisterGradient("VarseqNormalization")
@host.pinned
def _normalization_gradient(op: tf.Operation, gradient: tf.Tensor) -> _Gradients:
    attributes = invoking.attributes_of(op, ("epsilon", *invoking.MACHINE))
    return invoking.shaped(
        library.load().ops.varseq_normalization_grad(*op.inputs, gradient, **attributes), op.inputs
    )


@tf.RegisterGradient("VarseqNormalizationGrad")
def _normalization_second_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> _Gradients:
    def normalized(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        values, gamma, beta = inputs
        centred = values - tf.reduce_mean(values, 1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), 1, keepdims=True)
        return [centred * tf.math.rsqrt(variance + op.get_attr("epsilon")) * gamma + beta]

    *inputs, gradient = op.inputs
    return invoking.second_gradients(normalized, inputs, [gradient], upstream)


@tf.RegisterGradient("VarseqDropout")
@host.pinned
def _dropout_gradient(op: tf.Operation, gradient: tf.Tensor) -> _Gradients:
    values, seed, *lines = op.inputs
    attributes = invoking.attributes_of(op, ("rate", *invoking.MACHINE))
    dropped = library.load().ops.varseq_dropout(gradient, seed, lines, **attributes)
    return [*invoking.shaped([dropped], [values]), None, *[None] * len(lines)]
