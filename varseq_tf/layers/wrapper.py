"""What the layers that hold another layer share."""

from typing import Any, Self

import keras

from varseq_tf.flat.aliases import Config, Nested
from varseq_tf.layers.base import SequenceLayer


class Wrapper(SequenceLayer):
    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise ValueError(
                f"Expected a Keras layer or model, got {layer!r}. Wrap a function in a Lambda layer."
            )
        # The inner layer casts to its own dtype.
        super().__init__(**{"autocast": False, **kwargs})
        self.layer = layer
        if not self.trainable:
            layer.trainable = False

    def compute_output_shape(self, input_shape: Nested) -> Nested:
        specs = self._output_spec(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))
        return keras.tree.map_structure(lambda tensor: tensor.shape, specs)

    def get_config(self) -> Config:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})
