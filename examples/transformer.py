"""Who is speaking? A small Transformer on utterances of 7 to 29 steps, with no padding and no masks.

    python examples/transformer.py

Data: JapaneseVowels, as in vowels.py.
"""

import keras
import numpy as np
from keras import layers
from vowels import load

import varseq_tf as vs


class TransformerBlock(keras.Layer):
    """Plain Keras, written as if for one sequence. A vs.Model runs it on rows of any lengths."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.attend = layers.MultiHeadAttention(heads, width // heads)
        self.widen = keras.Sequential([layers.Dense(2 * width, activation="gelu"), layers.Dense(width)])
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.drop = layers.Dropout(0.1)

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        z = self.norms[0](x)
        x = x + self.drop(self.attend(z, z))
        return x + self.drop(self.widen(self.norms[1](x)))


def make_model(sequences: list[np.ndarray], width: int = 64) -> keras.Model:
    inputs, scale = keras.Input((None, 12), ragged=True), vs.layers.Normalization()
    scale.adapt(sequences)
    h = vs.layers.PositionEmbedding()(layers.Dense(width)(layers.GaussianNoise(0.5)(scale(inputs))))
    for _ in range(2):
        h = TransformerBlock(width)(h)
    pooled = keras.ops.mean(layers.LayerNormalization()(h), axis=1)
    return vs.Model(inputs, layers.Dense(9, activation="softmax")(pooled))


def train(x: list[np.ndarray], y: np.ndarray, epochs: int) -> keras.Model:
    model, batches = make_model(x), vs.data.batches(x, y, batch_size=16, shuffle=True, bucket=False)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, epochs * len(batches)))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(batches, epochs=epochs, verbose=0)
    return model


def main(epochs: int = 60) -> float:
    keras.utils.set_random_seed(0)
    model, (x, y) = train(*load("train"), epochs), load("test")
    vs.testing.check_invariance(model, x[:8])
    accuracy = model.evaluate(x, y, verbose=0)[1]
    print(f"Accuracy on {len(x)} test utterances: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
