"""Models in the styles of public tutorials, written for a padded batch and with no thought of this package.

Each function takes a Keras input and returns the output.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

WIDTH, HEADS, BLOCKS, FEATURES, CLASSES, WORDS, LONGEST = 64, 4, 2, 16, 5, 200, 512


def autoencoder(x: Any) -> Any:
    h = layers.Conv1D(WIDTH, 7, strides=2, padding="same", activation="relu")(x)
    h = layers.Conv1D(WIDTH // 2, 7, strides=2, padding="same", activation="relu")(layers.Dropout(0.2)(h))
    h = layers.Conv1DTranspose(WIDTH // 2, 7, strides=2, padding="same", activation="relu")(h)
    h = layers.Dropout(0.2)(h)
    h = layers.Conv1DTranspose(WIDTH, 7, strides=2, padding="same", activation="relu")(h)
    return layers.Conv1DTranspose(FEATURES, 7, padding="same")(h)


def speech(x: Any) -> Any:
    h = layers.Reshape((-1, FEATURES, 1))(x)
    for strides in ((2, 2), (1, 2)):
        h = layers.Conv2D(WIDTH // 4, 5, strides, padding="same", use_bias=False)(h)
        h = layers.ReLU()(layers.BatchNormalization()(h))
    h = layers.Reshape((-1, h.shape[2] * h.shape[3]))(h)
    return layers.Dense(CLASSES)(layers.Bidirectional(layers.GRU(WIDTH, return_sequences=True))(h))


class Placed(keras.Layer):
    """The embedding of each word, plus that of its position."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = layers.Embedding(WORDS, WIDTH), layers.Embedding(LONGEST, WIDTH)

    def call(self, ids: Any) -> Any:
        return self.words(ids) + self.places(ops.arange(ops.shape(ids)[-1]))


class Block(keras.Layer):
    def __init__(self, causal: bool = False) -> None:
        super().__init__()
        self.causal, self.attend = causal, layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
        self.widen = keras.Sequential([layers.Dense(2 * WIDTH, "relu"), layers.Dense(WIDTH)])
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.drops = [layers.Dropout(0.1) for _ in range(2)]

    def call(self, x: Any) -> Any:
        allowed = None
        if self.causal:
            rows, steps = ops.shape(x)[0], ops.shape(x)[1]
            places = ops.arange(steps)
            allowed = ops.tile(ops.reshape(places[:, None] >= places, (1, steps, steps)), (rows, 1, 1))
        x = self.norms[0](x + self.drops[0](self.attend(x, x, attention_mask=allowed)))
        return self.norms[1](x + self.drops[1](self.widen(x)))


def classifier(ids: Any) -> Any:
    h = Placed()(ids)
    for _ in range(BLOCKS):
        h = Block()(h)
    return layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(h))


def miniature_gpt(ids: Any) -> Any:
    h = Placed()(ids)
    for _ in range(BLOCKS):
        h = Block(causal=True)(h)
    return layers.Dense(WORDS)(h)


class RotaryAttention(keras.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.merge = layers.Dense(3 * WIDTH), layers.Dense(WIDTH)

    def call(self, x: Any) -> Any:
        rows, steps, depth = tf.shape(x)[0], tf.shape(x)[1], WIDTH // HEADS
        queries, keys, values = (
            tf.transpose(tf.reshape(part, [rows, steps, HEADS, depth]), [0, 2, 1, 3])
            for part in tf.split(self.project(x), 3, axis=-1)
        )
        rates = 10_000.0 ** (-tf.range(0, depth, 2, dtype=tf.float32) / depth)
        angles = tf.cast(tf.range(steps), tf.float32)[:, None] * rates
        cos, sin = tf.cos(angles), tf.sin(angles)

        def turned(heads: Any) -> Any:
            a, b = tf.split(heads, 2, axis=-1)
            return tf.concat([a * cos - b * sin, a * sin + b * cos], axis=-1)

        scores = tf.matmul(turned(queries), turned(keys), transpose_b=True) / depth**0.5
        mixed = tf.matmul(tf.nn.softmax(scores), values)
        return self.merge(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [rows, steps, WIDTH]))


def rotary(ids: Any) -> Any:
    h = layers.Embedding(WORDS, WIDTH)(ids)
    for _ in range(BLOCKS):
        h = h + RotaryAttention()(layers.LayerNormalization()(h))
        h = h + layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, "gelu")(layers.LayerNormalization()(h)))
    return layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(h))


class Pooling(keras.Layer):
    def build(self, shape: Any) -> None:
        self.kernel, self.query = self.add_weight((shape[-1], WIDTH)), self.add_weight((WIDTH,))

    def call(self, x: Any) -> Any:
        scores = tf.tensordot(tf.tanh(tf.tensordot(x, self.kernel, 1)), self.query, 1)
        return tf.reduce_sum(x * tf.expand_dims(tf.nn.softmax(scores, axis=1), -1), axis=1)


def pooled_bilstm(ids: Any) -> Any:
    h = layers.Bidirectional(layers.LSTM(WIDTH, return_sequences=True))(layers.Embedding(WORDS, WIDTH)(ids))
    return layers.Dense(CLASSES)(Pooling()(h))


def u_net(x: Any) -> Any:
    def convolved(h: Any) -> Any:
        h = layers.GroupNormalization(8)(layers.Conv1D(WIDTH, 3, padding="same")(h))
        return layers.Activation("silu")(h)

    h, skips = convolved(x), []
    for _ in range(2):
        skips.append(h)
        h = convolved(layers.MaxPooling1D(2)(h))
    for skip in reversed(skips):
        h = convolved(layers.Concatenate()([layers.UpSampling1D(2)(h), skip]))
    return layers.Conv1D(CLASSES, 1)(h)
