"""The job of vowels.py with a GradientTape loop in place of `fit`.

python examples/vowels_tape.py
"""

import keras
import numpy as np
import tensorflow as tf
from vowels import load, make_model

import varseq_tf as vs


def main(epochs: int = 40) -> float:
    keras.utils.set_random_seed(0)
    (train_x, train_y), (test_x, test_y) = load("train"), load("test")
    model = make_model(train_x)
    batches = vs.data.batches(train_x, train_y, batch_size=16, shuffle=True)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(batches)))
    crossentropy = keras.losses.SparseCategoricalCrossentropy()

    @tf.function(input_signature=batches.element_spec)  # One trace serves all lengths and batch sizes.
    def step(x: tf.RaggedTensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = crossentropy(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    for epoch in range(epochs):
        print(f"Epoch {epoch + 1}: loss {np.mean([step(x, y) for x, y in batches]):.4f}")
    accuracy = float(np.mean(np.argmax(model(vs.ragged(test_x)), axis=1) == test_y))
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
