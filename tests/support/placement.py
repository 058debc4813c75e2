"""Places a traced graph as a machine with a GPU would, and lists where the host must wait for the GPU.

It needs no GPU: TensorFlow's CUDA wheel registers its GPU kernels, and the arguments that they keep in host
memory, on any machine. The graph is read as traced, before Grappler. Inputs come from the host, as a
dataset's do, and variables are on the GPU. Loops are not followed.
"""

import functools

import tensorflow as tf
from tensorflow.python.framework import kernels

from varseq_tf.models import nan_guard

# These run where their input is, unless they are given a device.
_READ_ONLY_THE_SHAPE = ("Shape", "ShapeN", "Size", "Rank")
# These read a count back from the GPU before they can allocate their result.
_SIZED_BY_THEIR_DATA = ("Where", "Unique", "UniqueV2", "DynamicPartition", "SegmentSum", "SegmentMean")


def has_gpu_kernels():
    return any(kernel.device_type == "GPU" for kernel in _kernels("CudnnRNNV3"))


def waits(function):
    """The ops that wait in an ordinary batch: one for each tensor that is copied back or op that must end."""
    found = {}
    _place(function.graph, [None] * len(function.graph.inputs), found)
    return list(found.values())


def operations(graph):
    """All that run for an ordinary batch."""
    for op in graph.get_operations():
        yield op
        for inner in _inner_graphs(op):
            yield from operations(inner)


def _place(graph, arguments, found):
    """For each output, as for each argument: the tensor in GPU memory that it stands for, or None."""
    on_gpu = {tensor.ref(): source for tensor, source in zip(graph.inputs, arguments, strict=True)}
    gpu_ops = set()
    for op in graph.get_operations():
        if op.type == "Placeholder":
            continue
        kernel = _gpu_kernel(op)
        # A loop's gradient adds inputs to it that come later in the graph.
        read, outputs = _memory(op, kernel, [on_gpu.get(tensor.ref()) for tensor in op.inputs], found)
        awaited = [source.ref() for source in read if source is not None and source.dtype != tf.resource]
        if kernel is None:
            awaited += [earlier for earlier in op.control_inputs if earlier in gpu_ops]
        else:
            awaited += [op] if op.type in _SIZED_BY_THEIR_DATA else []
            gpu_ops.add(op)
        for key in awaited:
            found.setdefault(key, op)
        on_gpu.update({tensor.ref(): source for tensor, source in zip(op.outputs, outputs, strict=True)})
    return [on_gpu[tensor.ref()] for tensor in graph.outputs]


def _memory(op, kernel, inputs, found):
    """The inputs that the op reads in host memory, and where its outputs are."""
    on_host = [None] * len(op.outputs)
    if op.type.endswith("PartitionedCall"):
        return [], _place(*_inner_graphs(op), inputs, found)
    if op.type.endswith("If"):
        for branch in _inner_graphs(op):
            _place(branch, inputs[1:], found)
        # The branches' results meet on the device of the op.
        return inputs[:1], [own if kernel and own.dtype != tf.int32 else None for own in op.outputs]
    if op.type == "Identity" and any(op.outputs[0] is own for own in op.graph.outputs):
        return [], inputs  # It only marks a result of the function.
    if kernel is None:
        return inputs, on_host
    if op.type == "Const" or op.type in _READ_ONLY_THE_SHAPE:
        return [], on_host
    ins = zip(inputs, _argument_names(op, op.op_def.input_arg), strict=True)
    outs = zip(op.outputs, _argument_names(op, op.op_def.output_arg), strict=True)
    return (
        [source for source, name in ins if name in kernel.host_memory_arg],
        [None if name in kernel.host_memory_arg else tensor for tensor, name in outs],
    )


def _inner_graphs(op):
    """A branch that calls cuDNN is for very long rows, which an ordinary batch has not. Nor has it NaN."""
    names = [name for name in ("f", "then_branch", "else_branch") if name in op.node_def.attr]
    graphs = [op.graph._get_function(op.get_attr(name).name).graph for name in names]
    if op.type.endswith("If"):
        return [g for g in graphs if not any(map(_is_for_rare_batches, g.get_operations()))]
    return graphs


def _is_for_rare_batches(op):
    return op.type.startswith("Cudnn") or nan_guard.FOR_NAN in op.name


def _gpu_kernel(op):
    """None for an op that runs on the host."""
    if tf.DeviceSpec.from_string(op.device).device_type == "CPU":
        return None

    def allows(constraint):
        value, types = op.node_def.attr[constraint.name], constraint.allowed_values.list.type
        return not types or set(value.list.type or [value.type]) <= set(types)

    usable = [own for own in _kernels(op.type) if not own.label and all(map(allows, own.constraint))]
    return next((own for kind in ("GPU", "DEFAULT") for own in usable if own.device_type == kind), None)


@functools.cache
def _kernels(op_type):
    return list(kernels.get_registered_kernels_for_op(op_type).kernel)


def _argument_names(op, arguments):
    """One for each tensor; an argument may be a list of them."""
    for argument in arguments:
        if argument.type_list_attr:
            yield from [argument.name] * len(op.get_attr(argument.type_list_attr))
        else:
            yield from [argument.name] * (op.get_attr(argument.number_attr) if argument.number_attr else 1)
