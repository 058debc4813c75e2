"""vs.data.from_frame"""

import io

import numpy as np
import pandas as pd
import pytest

import varseq_tf as vs

NAMES = {"id_column": "id", "time_column": "time"}


def table(**changes):
    columns = {"id": ["b", "a", "b", "a", "b"], "time": [10, 2, 9, 1, 30], "heat": [2.0, 5, 1, 4, 3]}
    return pd.DataFrame(columns | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"time": pd.to_datetime([10, 2, 9, 1, 30], unit="D", utc=True)},
        {"time": pd.to_datetime([10, 2, 9, 1, 30], unit="D").date},
        {"time": pd.to_timedelta([10, 2, 9, 1, 30])},
        {"time": pd.array(2**60 + np.array([10, 2, 9, 1, 30]), "Int64")},
        {"id": [(2, "x"), (1, "y"), (2, "x"), (1, "y"), (2, "x")]},
        {"id": pd.Categorical(list("babab"), list("zab"))},
        {"id": [7, "7", 7, "7", 7]},
        {"heat": pd.array([2, 5, 1, 4, 3], "Int64")},
        {"heat": pd.array([2, 5, 1, 4, 3], "Float32")},
        {"heat": np.array([2, 5.0, 1, 4, 3], object)},
    ],
)
def test_rows_in_any_order_and_columns_of_any_type(changes):
    frame = table(**changes)
    x, y, ids = vs.data.from_frame(frame, **NAMES)
    assert x.to_list() == [[[1], [2], [3]], [[4], [5]]] and x.dtype == "float32"
    assert y is None and list(ids) == list(frame["id"][:2])


def test_labels_and_booleans():
    frame = table(kind=list("pqpqp"), on=pd.array([True, False, False, True, True], "boolean"))
    data = vs.data.from_frame(frame, **NAMES, feature_columns=["on", "heat"], label_column="kind")
    assert data.y.tolist() == ["p", "q"] and data.x[1].numpy().tolist() == [[1, 4], [0, 5]]
    data = vs.data.from_frame(
        frame.drop(columns="kind"), id_column="id", feature_columns=["heat", "on"], step_label_column="time"
    )
    assert data.y.to_list() == [[10, 9, 30], [2, 1]] and data.x.shape[2] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heat": ["2", "5", "1,5", "4", "3"]}, "'heat'.*row 2: '1,5'.*decimal"),
        ({"heat": ["2", "5", "1", "4 kg", "n/a"]}, "'heat'.*row 3: '4 kg'.*units"),
        ({"heat": list("25143")}, "'heat'.*row 0.*to_numeric"),
        ({"heat": [2, np.nan, 1, 4, 3]}, "'heat' has a missing value.*row 1.*fillna"),
        ({"heat": [2, 1e300, 1, 4, 3]}, "'heat' is infinite.*row 1"),
        ({"heat": pd.to_datetime([1, 2, 3, 4, 5], unit="D")}, "'heat'.*row 0"),
        ({"time": ["01/02/2024"] * 5}, "'time'.*row 0.*to_datetime"),
        ({"time": pd.array([10, 2, None, 1, 30], "Int64")}, "'time' has a missing value.*row 2"),
        ({"time": [10, 2, 9, 2, 10]}, "'time' repeats.*row 3.*drop_duplicates"),
        ({"id": ["b", "a", "b", "a", None]}, "'id' has a missing value.*row 4"),
        ({"id": ["b", "a", "b ", "a", "b"]}, "'id'.*spaces.*row 2"),
        ({"id": ["b 1", "a", "b\u00a01", "a", "b 1"]}, "'id'.*spaces.*row 2"),
        ({"id": ["b", "a", "b", "a", "Total"]}, "'id' ends with a row of totals.*row 4"),
        ({"label": [0, 1, 0, 1, 1]}, "'label' changes.*row 4.*step_label_column"),
    ],
)
def test_mistakes_name_the_column_the_row_and_the_remedy(changes, message):
    with pytest.raises(ValueError, match=message):
        vs.data.from_frame(table(**{"label": 0, **changes}), **NAMES, label_column="label")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table().to_csv(sep=";", index=False), "no column 'id'.*sep"),
        ("Readings,,\n" + table().to_csv(index=False), "no column 'id'.*skiprows"),
        (table().to_csv(), "saved index"),
        ("id,time,heat\n", "empty"),
    ],
)
def test_a_misread_file_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        vs.data.from_frame(pd.read_csv(io.StringIO(text)), **NAMES)
