"""One embedding for each of many long sequences, with a gradient, in little memory.

    python examples/long_sequences.py

Padding this batch would take 16 GB before any training began.
"""

import time

import keras
import numpy as np
import tensorflow as tf

import varseq_tf as vs


def make_rows(lengths: list[int]) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal((length, 100), np.float32) for length in lengths]


def main(rows: int = 2000, length: int = 490, longest: int = 20_000) -> float:
    keras.utils.set_random_seed(0)
    x = vs.ragged(make_rows([length] * rows + [longest]))
    # recompute=True keeps a checkpoint every few steps, and computes the rest again on the way back.
    encoder = vs.layers.LSTM(30, recompute=True)

    start = time.perf_counter()
    with tf.GradientTape() as tape:
        embeddings = encoder(x)
        loss = tf.reduce_mean(embeddings**2)
    norm = float(tf.linalg.global_norm(tape.gradient(loss, encoder.trainable_weights)))
    print(vs.explain(encoder))
    print(f"{x.values.shape[0]:,} steps gave embeddings of shape {embeddings.shape}")
    print(f"and a gradient of norm {norm:.4f} in {time.perf_counter() - start:.1f} s.")
    return norm


if __name__ == "__main__":
    main()
