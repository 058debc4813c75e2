"""One step of a workload in each library, with the batch ready in that library's own form."""

import contextlib
from typing import Any

import keras
import tensorflow as tf
import torch

import varseq_tf as vs
from benchmarks.timing import Run
from benchmarks.workloads import Workload
from varseq_tf._compat import keras_names
from varseq_tf.engines import cudnn

ON_GPU = cudnn.is_nvidia_gpu("GPU")
FAST_ENGINE = "cudnn" if ON_GPU else "native"
PYTORCH_THREADS = sorted({1, 2, vs.engines.native.library.threads()})


def stack(module: Any, workload: Workload, **options: Any) -> list[keras.Layer]:
    """The workload's layers, from `keras.layers` or `vs.layers`."""
    layers = []
    for depth in range(workload.layers):
        layer = getattr(module, workload.cell)(
            workload.units, return_sequences=depth + 1 < workload.layers, **options
        )
        layers.append(module.Bidirectional(layer) if workload.bidirectional else layer)
    return layers


def repair_masking(model: keras.Layer) -> keras.Layer:
    """Keras 3.16.0's recurrent layers drop their mask, which would be both wrong and quicker."""
    for layer in keras_names.all_layers(model):
        if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional | keras.Sequential):
            layer.supports_masking = True
    return model


def tensorflow_step(
    forward: Any, weights: list[Any], training: bool, inputs: list[Any], jit: bool = False
) -> Run:
    def step(*inputs: Any) -> Any:
        if not training:
            return forward(*inputs)
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(forward(*inputs))
        return tape.gradient(total, weights)

    function = tf.function(step, jit_compile=jit, autograph=False)
    if ON_GPU:
        return lambda: (function(*inputs), tf.test.experimental.sync_devices())
    return lambda: function(*inputs)


def our_model(workload: Workload, engine: str = FAST_ENGINE, **options: Any) -> keras.Model:
    inputs = keras.Input((None, workload.features), ragged=True)
    return vs.Sequential([inputs, *stack(vs.layers, workload, engine=engine, **options)])


def ours(workload: Workload, engine: str = FAST_ENGINE, **options: Any) -> Run:
    model = our_model(workload, engine, **options)
    return tensorflow_step(model, model.trainable_weights, workload.training, [vs.ragged(workload.data())])


def masked_keras(workload: Workload, jit: bool = False) -> Run:
    inputs = keras.Input((None, workload.features))
    model = repair_masking(keras.Sequential([inputs, *stack(keras.layers, workload)]))
    batch = [vs.ragged(workload.data()).to_tensor(), tf.sequence_mask(workload.lengths)]
    return tensorflow_step(
        lambda x, mask: model(x, mask=mask), model.trainable_weights, workload.training, batch, jit
    )


def pytorch(workload: Workload, packed: bool, threads: int, *, bfloat16: bool = False) -> Run:
    kind = getattr(torch.nn, workload.cell)
    module = kind(workload.features, workload.units, workload.layers, bidirectional=workload.bidirectional)
    rows, weights = [torch.from_numpy(row) for row in workload.data()], list(module.parameters())
    x = (
        torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)
        if packed
        else torch.nn.utils.rnn.pad_sequence(rows)
    )
    directions = 1 + workload.bidirectional
    torch.set_flush_denormal(True)

    def step() -> Any:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with (
            torch.inference_mode(not workload.training),
            torch.autocast("cpu") if bfloat16 else contextlib.nullcontext(),
        ):
            final = module(x)[1]
            final = (final[0] if workload.cell == "LSTM" else final)[-directions:]
            return torch.autograd.grad(final.sum(), weights) if workload.training else final

    return step


def everyone(workload: Workload) -> dict[str, Run]:
    found = {"varseq_tf": ours(workload), "Keras": masked_keras(workload)}
    if not ON_GPU:  # On a GPU we race Keras's own cuDNN path, which XLA cannot compile.
        found["Keras, XLA"] = masked_keras(workload, jit=True)
        for form in ("padded", "packed"):
            for threads in PYTORCH_THREADS:
                found[f"PyTorch {form}, {threads}"] = pytorch(workload, form == "packed", threads)
    return found
