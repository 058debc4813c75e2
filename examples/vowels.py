"""Who is speaking? A stacked bidirectional LSTM on utterances of 7 to 29 steps.

    python examples/vowels.py [--picture vowels.png] [--save saved_models]

Data: JapaneseVowels (Kudo, Toyama and Shimbo 1999; UCI Machine Learning Repository), which comes with the
`sktime` package.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure
from sktime import datasets

import varseq_tf as vs


def load(split: str, name: str = "JapaneseVowels") -> tuple[list[np.ndarray], np.ndarray]:
    """A list of [steps, channels] arrays, and a class from 0 for each."""
    loader = {"JapaneseVowels": datasets.load_japanese_vowels, "PLAID": datasets.load_plaid}[name]
    table, labels = loader(split=split, return_X_y=True)
    sequences = [np.stack(row, axis=1).astype("float32") for row in table.to_numpy()]
    return sequences, np.unique(labels, return_inverse=True)[1]


def make_model(sequences: list[np.ndarray]) -> keras.Model:
    steps = np.concatenate(sequences)
    scale = keras.layers.Normalization(mean=steps.mean(0).tolist(), variance=steps.var(0).tolist())
    return vs.Sequential(
        [
            keras.Input((None, 12), ragged=True),
            scale,
            vs.layers.Bidirectional(vs.layers.LSTM(48, return_sequences=True, dropout=0.1)),
            vs.layers.Bidirectional(vs.layers.LSTM(32, return_sequences=True, dropout=0.3)),
            vs.layers.FinalState(bidirectional=True),
            keras.layers.Dense(9, activation="softmax"),
        ]
    )


def draw(history: dict[str, list[float]], truth: np.ndarray, predicted: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    curve, matrix = figure.subplots(1, 2)
    for name in ("loss", "accuracy"):
        curve.plot(np.arange(len(history[name])) + 1, history[name], label=name)
    curve.set(title="Training", xlabel="epoch")
    curve.legend()
    counts = np.zeros((9, 9), int)
    np.add.at(counts, (truth, predicted), 1)
    matrix.imshow(counts, cmap="Blues", vmax=2 * counts.max())
    for row, column in np.argwhere(counts):
        matrix.text(column, row, counts[row, column], ha="center", va="center")
    title = f"Test accuracy {np.mean(truth == predicted):.1%}"
    matrix.set(title=title, xlabel="predicted speaker", ylabel="speaker", xticks=range(9), yticks=range(9))
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--picture", type=Path, default="vowels.png")
    parser.add_argument("--save", type=Path, help="a folder for vowels.keras and its exports")
    options = parser.parse_args(arguments)

    keras.utils.set_random_seed(0)
    (train_x, train_y), (test_x, test_y) = load("train"), load("test")
    model, epochs = make_model(train_x), 40
    batches = vs.data.batches(train_x, train_y, batch_size=16, shuffle=True)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(batches)))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(batches, epochs=epochs).history

    predicted = model.predict(test_x, verbose=0).argmax(axis=1)
    accuracy = float(np.mean(predicted == test_y))
    draw(history, test_y, predicted, options.picture)
    print(f"{vs.explain(model)}\nTest accuracy: {accuracy:.1%}. Picture: {options.picture}")
    if options.save:
        vs.export(model, options.save / "vowels" / "1")
        model.save(options.save / "vowels.keras")
        vs.export(model, options.save / "vowels.onnx", format="onnx")
        vs.export(model, options.save / "vowels.tflite", format="litert")
    return accuracy


if __name__ == "__main__":
    main()
