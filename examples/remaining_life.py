"""How many cycles has an engine left? From a long table to a regression at every step.

    python examples/remaining_life.py path/to/CMAPSS

Data: train_FD001.txt, test_FD001.txt and RUL_FD001.txt of the Turbofan Engine Degradation Simulation data
set, in NASA's Prognostics Data Repository (Saxena, Goebel, Simon and Eklund 2008).

Training labels are capped at 125 cycles, since a new engine shows no sign of how long it will last. The
test error is given against both the capped and the true remaining life.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import varseq_tf as vs

CAP = 125
SENSORS = [f"sensor_{number}" for number in range(1, 22)]


def numbers(path: Path, width: int) -> np.ndarray:
    expected = f"Expected {width} number(s) on each line of {path}, between spaces and with no header"
    try:
        values = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise ValueError(f"{expected}: {error}") from None
    if not len(values) or values.shape[1] != width:
        raise ValueError(f"{expected}; got {len(values)} lines of {values.shape[1]}.")
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise ValueError(f"{expected}; got NaN or infinity in row {finite.argmin()}.")
    return values


def read(path: Path) -> pd.DataFrame:
    names = ["engine", "cycle", "altitude", "speed", "throttle", *SENSORS]
    return pd.DataFrame(numbers(path, len(names)), columns=names)


def main(folder: Path, epochs: int = 60) -> float:
    keras.utils.set_random_seed(0)
    train, test = read(folder / "train_FD001.txt"), read(folder / "test_FD001.txt")
    lives = numbers(folder / "RUL_FD001.txt", 1)[:, 0]
    if set(test["engine"]) != set(range(1, len(lives) + 1)):
        raise ValueError(
            f"Expected the test engines 1 to {len(lives)}, one for each line of RUL_FD001.txt; got "
            f"{test['engine'].nunique()} from {test['engine'].min():g} to {test['engine'].max():g}."
        )
    features = [name for name in SENSORS if train[name].nunique() > 2]
    mean, deviation = train[features].mean(), train[features].std()
    for table in (train, test):
        table[features] = (table[features] - mean) / deviation
    train["life"] = (train.groupby("engine")["cycle"].transform("max") - train["cycle"]).clip(upper=CAP) / CAP

    columns = {"id_column": "engine", "time_column": "cycle", "feature_columns": features}
    data = vs.data.from_frame(train, **columns, step_label_column="life")
    model = vs.Sequential(
        [
            keras.Input((None, len(features)), ragged=True),
            vs.layers.LSTM(64, return_sequences=True),
            keras.layers.Dense(1),
        ]
    )
    batches = vs.data.batches(data.x, data.y, batch_size=8, shuffle=True, bucket=False)
    schedule = keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(batches))
    model.compile(keras.optimizers.Adam(schedule, global_clipnorm=1.0), "mse")
    model.fit(batches, epochs=epochs, verbose=2)

    unseen = vs.data.from_frame(test, **columns)
    predicted = CAP * vs.layers.GlobalPooling1D("last")(model.predict(unseen.x, verbose=0)).numpy()[:, 0]
    truth = lives[unseen.ids.astype(int) - 1]
    capped, uncapped = (np.sqrt(np.mean((predicted - life) ** 2)) for life in (np.minimum(truth, CAP), truth))
    print(f"Test RMSE: {capped:.2f} cycles with the truth capped at {CAP}, {uncapped:.2f} uncapped.")
    return float(capped)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
