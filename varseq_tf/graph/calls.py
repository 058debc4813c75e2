"""One call of a layer or operation in a model's graph, ready to be made on real tensors."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras

from varseq_tf._compat import keras_names
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.layers import time_distributed


class Call:
    def __init__(
        self,
        operation: keras.Operation,
        args: Sequence[object],
        kwargs: dict[str, Any],
        outputs: Sequence[keras.KerasTensor] = (),
    ) -> None:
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
        overridden = keras_names.MODEL_OVERRIDES_TRAINING and training is not None
        return training if written is None or overridden else written

    def arguments(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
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
        return time_distributed.call(self.operation, *args, **kwargs)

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
        bare = Call(self.operation, self.args, kwargs, self.outputs)
        return (bare, pairs) if pairs else (self, [])


def _is_step_mask(mask: Nested, tensor: Nested) -> bool:
    symbolic = isinstance(mask, keras.KerasTensor) and isinstance(tensor, keras.KerasTensor)
    return symbolic and 2 <= len(mask.shape) < len(tensor.shape)
