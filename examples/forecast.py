"""Forecasts the next cycles of each sensor of an engine, from windows over many series of different lengths.

    python examples/forecast.py path/to/CMAPSS

Data: train_FD001.txt and test_FD001.txt, as in remaining_life.py. The sensors are noisy, so the mean of the
window is a harder forecast to beat than its last value. Both are given.
"""

import argparse
from pathlib import Path

import keras
from remaining_life import SENSORS, read

import varseq_tf as vs

WINDOW = {"steps": 30, "min_steps": 10, "horizon": 5}


def main(folder: Path, epochs: int = 10) -> dict[str, float]:
    keras.utils.set_random_seed(0)
    train, test = read(folder / "train_FD001.txt"), read(folder / "test_FD001.txt")
    sensors = [name for name in SENSORS if train[name].nunique() > 2]
    mean, deviation = train[sensors].mean(), train[sensors].std()
    for table in (train, test):
        table[sensors] = (table[sensors] - mean) / deviation
    columns = {"id_column": "engine", "time_column": "cycle", "feature_columns": sensors}
    seen = vs.data.windows(vs.data.from_frame(train, **columns).x, **WINDOW, batch_size=128, shuffle=True)
    unseen = vs.data.windows(vs.data.from_frame(test, **columns).x, **WINDOW, batch_size=1024)

    past, horizon = keras.Input((None, len(sensors)), ragged=True), WINDOW["horizon"]
    future = keras.layers.Dense(horizon * len(sensors))(vs.layers.GRU(64)(past))
    forecasts = {
        "GRU": keras.layers.Reshape((horizon, len(sensors)))(future),
        "last value": keras.layers.RepeatVector(horizon)(vs.layers.GlobalPooling1D("last")(past)),
        "mean of the window": keras.layers.RepeatVector(horizon)(vs.layers.GlobalPooling1D("mean")(past)),
    }
    errors = {}
    for name, forecast in forecasts.items():
        model = vs.Model(past, forecast)
        model.compile(
            keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(seen))), "mse"
        )
        if model.trainable_weights:
            model.fit(seen, epochs=epochs, verbose=2)
        errors[name] = model.evaluate(unseen, verbose=0) ** 0.5
        print(f"Test RMSE in standard deviations, {name}: {errors[name]:.3f}")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
