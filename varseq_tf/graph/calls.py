"""One call of a layer or operation in a model's graph, ready to be made on real tensors."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing
from varseq_tf.batching.tracing import Spec
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.layers import time_distributed
from varseq_tf.layers.base import SequenceLayer


class Form(NamedTuple):
    """How a tensor says which of its steps are real."""

    ragged: bool
    depth: int = 1  # 2 for sequences of sequences, and so on


Forms = Sequence[Form | None]


def form_of(tensor: Batch) -> Form | None:
    """None for a tensor that has no lengths."""
    if not sequences.has_lengths(tensor):
        return None
    return Form(isinstance(tensor, tf.RaggedTensor), sequences.depth(tensor))


class OwnOperation(keras.Operation):
    """One that we put in place of some of Keras's."""


class Call:
    def __init__(
        self,
        operation: keras.Operation,
        args: Sequence[object],
        kwargs: dict[str, Any],
        outputs: Sequence[keras.KerasTensor] = (),
        *,
        is_inner: bool = False,
    ) -> None:
        self.is_inner = is_inner  # whether a user's `call` made it, and so has the last word on `training`
        self.operation, self.args, self.kwargs, self.outputs = operation, tuple(args), kwargs, list(outputs)
        self._leaves = keras.tree.flatten((self.args, kwargs))
        # Each tensor is listed once, so that a layer can tell self-attention from cross-attention.
        symbols = {id(leaf): leaf for leaf in self._leaves if isinstance(leaf, keras.KerasTensor)}
        self.inputs: list[keras.KerasTensor] = list(symbols.values())

    @property
    def title(self) -> str:
        kind = "Layer" if isinstance(self.operation, keras.Layer) else "Operation"
        return f"{kind} '{self.operation.name}' ({type(self.operation).__name__})"

    @property
    def first_argument(self) -> Nested:
        return self.args[0] if self.args else next(iter(self.named_arguments().values()))

    def training(self, training: bool | None) -> bool | None:
        """The mode of this call, in a model that is called with `training`."""
        written = self.kwargs.get("training")
        overridden = keras_names.MODEL_OVERRIDES_TRAINING and training is not None and not self.is_inner
        return training if written is None or overridden else written

    def arguments(self, values: Sequence[Batch]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if len(self.args) == 1 and not self.kwargs and self.args[0] is self.inputs[0]:
            return (values[0],), {}
        given = {id(symbol): value for symbol, value in zip(self.inputs, values, strict=True)}
        leaves = [given.get(id(leaf), leaf) for leaf in self._leaves]
        args, kwargs = keras.tree.pack_sequence_as((self.args, self.kwargs), leaves)
        return args, dict(kwargs)

    def __call__(self, values: Sequence[Batch], training: bool | None) -> Nested:
        args, kwargs = self.arguments(values)
        if training is not None and isinstance(self.operation, keras.Layer):
            kwargs["training"] = training
        return self.invoke(*args, **kwargs)

    def invoke(self, *args: Any, **kwargs: Any) -> Nested:
        return time_distributed.call(self.operation, *args, **kwargs)

    def specs(self, forms: Forms, *, ragged: bool = False, steps: int | None = None) -> list[Spec]:
        """The inputs as ragged sequences, or as rows of one length."""

        def spec(tensor: keras.KerasTensor, form: Form | None) -> Spec:
            if form is None:
                return Spec(tensor.shape, tensor.dtype)
            # Attention scores and the like may have fixed axes before the steps: [rows, heads, steps, steps].
            second = tensor.shape[1] if form.ragged and form.depth > 1 else steps
            inner_mask = form.depth + 1 if form.depth > 1 and not form.ragged else 0
            return Spec((None, second, *tensor.shape[2:]), tensor.dtype, ragged, inner_mask)

        return list(map(spec, self.inputs, forms))

    def trial(self, specs: Sequence[Spec], training: bool | None) -> tracing.Trial | Exception:
        return tracing.run(lambda values: self(values, training), specs, self.operation)

    def dense_trial(self, forms: Forms, training: bool | None) -> tracing.Trial | Exception:
        return tracing.dense(lambda values: self(values, training), self.specs(forms), self.operation)

    def named_arguments(self, values: Sequence[Batch] | None = None) -> dict[str, Any]:
        args, kwargs = (self.args, self.kwargs) if values is None else self.arguments(values)
        signature = inspect.signature(self.operation.call)
        kwargs = {name: value for name, value in kwargs.items() if name in signature.parameters}
        return dict(signature.bind_partial(*args, **kwargs).arguments)

    def without_masks(self) -> tuple["Call", list[tuple[keras.KerasTensor, keras.KerasTensor]]]:
        """The call without its `mask=` arguments over steps, and those as pairs of (tensor, its mask)."""
        names = [name for name in self.kwargs if name == "mask" or name.endswith("_mask")]
        if not names or not isinstance(self.operation, keras.Layer):
            return self, []
        named, kwargs, pairs = self.named_arguments(), dict(self.kwargs), []
        for name in names:
            masked = next(iter(named.values())) if name == "mask" else named.get(name.removesuffix("_mask"))
            both = zip(keras.tree.flatten(masked), keras.tree.flatten(kwargs[name]), strict=False)
            found = [(tensor, mask) for tensor, mask in both if mask is not None]
            if found and all(_is_step_mask(mask, tensor) for tensor, mask in found):
                pairs += found
                del kwargs[name]
        bare = Call(self.operation, self.args, kwargs, self.outputs, is_inner=self.is_inner)
        return (bare, pairs) if pairs else (self, [])


class ModelCall(Call):
    """The call of a subclassed `vs.Model` from outside. Its own `__call__` would come back to the routes."""

    @property
    def title(self) -> str:
        return f"Model '{self.operation.name}' ({type(self.operation).__name__})"

    def invoke(self, *args: Any, **kwargs: Any) -> Nested:
        return keras.Model.__call__(self.operation, *args, **kwargs)


def is_users(operation: keras.Operation) -> bool:
    """Whether the layer's `call` is code that is neither Keras's nor ours."""
    is_known = isinstance(operation, SequenceLayer | OwnOperation) or keras_names.is_builtin(
        type(operation).call
    )
    return isinstance(operation, keras.layers.Lambda) or not is_known


def takes_mask(operation: keras.Operation) -> bool:
    function = operation.function if isinstance(operation, keras.layers.Lambda) else operation.call
    arguments = inspect.getfullargspec(function)
    names = [*arguments.args, *arguments.kwonlyargs]
    return any(name == "mask" or name.removesuffix("_mask") in set(names) - {name} for name in names)


def makes_mask(layer: keras.Operation) -> bool:
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False) is True


def as_input(layer: keras.Layer, value: Batch) -> Batch:
    """The value as Keras hands it to the layer: floats in the layer's type, with their mask."""
    if (
        not (layer.autocast and tf.is_tensor(value) and value.dtype.is_floating)
        or value.dtype == layer.input_dtype
    ):
        return value
    return keras_names.with_mask(tf.cast(value, layer.input_dtype), keras_names.get_mask(value))


def _is_step_mask(mask: Nested, tensor: Nested) -> bool:
    symbolic = isinstance(mask, keras.KerasTensor) and isinstance(tensor, keras.KerasTensor)
    return symbolic and 2 <= len(mask.shape) < len(tensor.shape)


def narrowed(tensor: Batch, mask: Batch) -> Batch:
    """The tensor with the mask attached, on top of any that it has."""
    mask, own = tf.cast(sequences.without_mask(mask), tf.bool), keras_names.get_mask(tensor)
    if own is not None and type(own) is type(mask):
        mask = tf.ragged.map_flat_values(tf.logical_and, own, mask)
    return keras_names.with_mask(sequences.without_mask(tensor), mask)
