"""Gradients from a second forward pass, for engines that have no checkpoints of their own."""

from collections.abc import Callable

import tensorflow as tf

from varseq_tf.engines.job import Engine, Job, Result


def run(job: Job, forward: Engine, again: Engine) -> Result:
    """Runs `forward` and keeps only its inputs. Dropout masks are part of the job, so both runs agree."""

    def outputs_of(result: Result) -> list[tf.Tensor]:
        return result.states if result.sequences is None else [result.sequences, *result.states]

    @tf.custom_gradient
    def apply(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            gradients = [tf.convert_to_tensor(g) for g in upstream]
            # The dependency stops a graph from running the second pass early, and holding its memory.
            with tf.control_dependencies(gradients):
                inputs = [tf.identity(tensor) for tensor in tensors]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(inputs)
                outputs = outputs_of(again(job.with_differentiable(inputs)))
            return list(tape.gradient(outputs, inputs, gradients, tf.UnconnectedGradients.ZERO))

        return outputs_of(forward(job.with_differentiable(map(tf.stop_gradient, tensors)))), gradient

    outputs = list(apply(*job.differentiable))
    return Result(outputs[0], outputs[1:]) if job.return_sequences else Result(None, outputs)
