"""Arrow, Polars and Parquet columns of lists, and vs.data.take. The reference is a list of arrays."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from helpers import classifier, close, draw

import varseq_tf as vs

ROWS = draw([4, 0, 2, 7, 1], 3)
LISTS = [row.astype(float).tolist() for row in ROWS]
VECTORS = pa.list_(pa.float32(), 3)


def through_parquet(column, **options):
    pq.write_table(pa.table({"x": column}), file := pa.BufferOutputStream())
    return pd.read_parquet(pa.BufferReader(file.getvalue()), **options)["x"]


COLUMNS = {
    "list": lambda: pa.array(LISTS),
    "large": lambda: pa.array(LISTS, pa.large_list(pa.large_list(pa.float32()))),
    "fixed vectors": lambda: pa.array(LISTS, pa.list_(VECTORS)),
    "view": lambda: pa.array(LISTS, pa.list_view(VECTORS)),
    "sliced": lambda: pa.array([None, LISTS[3], *LISTS, [[None] * 3]], pa.list_(VECTORS))[2:-1],
    "chunked": lambda: pa.chunked_array([pa.array(LISTS)[:2], pa.array(LISTS)[:0], pa.array(LISTS)[2:]]),
    "polars": lambda: pl.Series([LISTS[3], *LISTS])[1:],
    "polars vectors": lambda: pl.Series(LISTS, dtype=pl.List(pl.Array(pl.Float64, 3))),
    "pandas from Parquet": lambda: through_parquet(pa.array(LISTS)),
    "pandas on Arrow": lambda: through_parquet(pa.array(LISTS), dtype_backend="pyarrow"),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_of_lists_is_its_rows(kind):
    column, expected = COLUMNS[kind](), vs.ragged(ROWS)
    got = vs.ragged(column)
    close(got, expected, 0)
    assert got.dtype == tf.float32 and got.shape.as_list() == [5, None, 3]
    ((x, y),) = vs.data.batches(column, pa.array(range(5)))
    close(x, expected, 0)
    close(y, range(5))
    close(vs.ragged(vs.data.take(column, [3, 1, 0])), tf.gather(expected, [3, 1, 0]), 0)


@pytest.mark.slow
def test_fit_and_predict_read_columns():
    labels, model, twin = [0, 1, 2, 3, 0], classifier(), classifier()
    for own, x, y in ((model, COLUMNS["chunked"](), pl.Series(labels)), (twin, ROWS, labels)):
        own.compile("sgd", "sparse_categorical_crossentropy")
        own.fit(x, y, shuffle=False, verbose=0)
    for make in COLUMNS.values():
        close(model.predict(make(), verbose=0), twin.predict(ROWS, verbose=0))


def test_ids_text_and_nesting():
    assert vs.ragged(pa.array([[2**40, 1], []])).to_list() == [[2**40, 1], []]
    assert vs.ragged(pl.Series([["a", "é"], ["c"]])).to_list() == [[b"a", "é".encode()], [b"c"]]
    assert vs.ragged(pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2))[1:]).to_list() == [
        [3, 4],
        [5, 6],
    ]
    nested = [[[1, 2], [3]], [], [[], [4]]]
    assert vs.ragged(pa.array(nested), ragged_rank=2).to_list() == nested
    close(vs.ragged(pa.array([row.T.tolist() for row in ROWS]), time_axis=-1), vs.ragged(ROWS))
    assert vs.ragged(pa.array(LISTS), dtype="float64").dtype == tf.float64


def test_no_rows_and_no_steps():
    assert vs.ragged(pa.array([], pa.list_(VECTORS))).values.shape == (0, 3)
    assert vs.ragged(pa.chunked_array([], pa.list_(pa.int64()))).to_list() == []
    assert vs.ragged(pa.array([[], []])).to_list() == [[], []]


def test_the_tensor_does_not_share_memory_that_may_change():
    values = np.arange(64, dtype="float32")
    x = vs.ragged(pa.ListArray.from_arrays([0, 64], pa.array(values)))
    values[:] = 0
    close(x.values, np.arange(64))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.chunked_array([[[1.0]], [[2.0], None]]), r"sequences\[2\] is null"),
        (pa.array([[1], [], [2, None]]), r"sequences\[2\]\[1\] is null"),
        (pa.array([[[1, 2, 3]], [[1, 2, 3], None]], pa.list_(VECTORS)), r"sequences\[1\]\[1\] is null"),
        (pl.Series([[[1, 2]], [[3, None]]]), r"sequences\[1\]\[0\]\[1\] is null"),
        (through_parquet(pa.array([[[1.0]], None])), r"sequences\[1\]"),
        (through_parquet(pa.array([[[1.0]], [[2.0], None]])), r"sequences\[1\]\[1\]"),
        (pa.array([[[1, 2]], [[3]]]), r"sequences\[1\]\[0\] has 1.*ragged_rank=2"),
        (pa.array([1, 2]), "column of lists.*from_frame"),
        (pa.array([[{"a": 1}]]), "struct"),
        (pa.table({"x": [[1]]}), "from_frame"),
    ],
)
def test_mistakes_name_the_row(column, message):
    with pytest.raises(ValueError, match=message):
        vs.ragged(column)


def test_take_keeps_the_structure_and_the_kind_of_each_part():
    series = pd.Series(list("abcde"), index=[4, 3, 2, 1, 0])
    masked = vs.ragged(ROWS).to_tensor(), vs.ragged(ROWS).row_lengths()
    data = ({"list": ROWS, "ragged": vs.ragged(ROWS), "dense": masked[1]}, series, None, np.arange(5))
    x, labels, nothing, numbers = vs.data.take(data, np.array([3, -5]))
    assert x["list"][0] is ROWS[3] and labels.tolist() == ["d", "a"] and nothing is None
    close(x["ragged"], vs.ragged([ROWS[3], ROWS[0]]))
    assert x["dense"].numpy().tolist() == [7, 4] and numbers.tolist() == [3, 0]


@pytest.mark.parametrize(
    ("data", "indices", "message"),
    [
        (ROWS, [5], "below 5, got 5"),
        (ROWS, 1, r"pass \[index\]"),
        (ROWS, [0.5], "whole numbers"),
        (ROWS, [True], "each of the 5 rows"),
        ((ROWS, [0, 1]), [0], r"data\[1\] for each of the 5"),
        (tf.data.Dataset.range(3), [0], "before you make a Dataset"),
    ],
)
def test_mistakes_in_take(data, indices, message):
    with pytest.raises(ValueError, match=message):
        vs.data.take(data, indices)


def test_data_stays_in_host_memory_whatever_the_default_device():
    """The second virtual CPU stands for a GPU."""
    frame = pd.DataFrame({"id": [1, 1, 2], "heat": 0.5, "age": 3, "ward": "A", "ill": [0, None, 1]})
    columns = {"categorical_columns": ["ward"], "static_columns": ["age"], "step_label_column": "ill"}
    with tf.device("CPU:1"):
        assert tf.constant(1.0).device.endswith("CPU:1")
        table = vs.data.from_frame(frame, id_column="id", **columns, missing="carry")
        made = [
            [vs.ragged(own) for own in (ROWS, LISTS, pa.array(LISTS), [["a"]], np.ones((2, 2)))],
            [(own.x, own.y, own.sample_weight) for own in (table, table.take([1]))],
            vs.data.origins.source_of(vs.data.batches(ROWS, np.ones(5), shuffle=True)).element,
        ]
    assert {tensor.device[-5:] for tensor in tf.nest.flatten(made, expand_composites=True)} == {"CPU:0"}


@pytest.mark.parametrize(
    "encode", [lambda values: pc.dictionary_encode(values, null_encoding="encode"), pc.run_end_encode]
)
def test_an_encoding_hides_no_null(encode):
    assert vs.ragged(pa.ListArray.from_arrays([0, 2, 3], encode(pa.array([1, 1, 3])))).to_list() == [
        [1, 1],
        [3],
    ]
    with pytest.raises(ValueError, match=r"sequences\[0\]\[1\] is null"):
        vs.ragged(pa.ListArray.from_arrays([0, 2, 3], encode(pa.array([1, None, 3]))))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_a_column_of_tensors_keeps_their_shape(order):
    stored = pa.FixedSizeListArray.from_arrays(np.arange(72, dtype="float32"), 24)
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=order)
    tensors = pa.ExtensionArray.from_storage(kind, stored)
    steps = np.stack([own.transpose(order) for own in np.arange(72).reshape(3, 2, 3, 4)])
    close(
        vs.ragged(pa.ListArray.from_arrays([0, 2, 3], tensors)),
        vs.ragged([steps[:2], steps[2:]], dtype="float32"),
    )
    close(next(iter(vs.data.batches(tensors[1:]))), steps[1:])
