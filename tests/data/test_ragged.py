"""vs.ragged"""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import FAILURES, close, draw, scatter

import varseq_tf as vs

ROWS = draw([3, 0, 1], 2)
EXPECTED = tf.RaggedTensor.from_row_lengths(np.concatenate(ROWS), [3, 0, 1])
PADDED, MASK = scatter(ROWS, 2, "right")


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (ROWS, {}),
        (tuple(row.astype("float64") for row in ROWS), {}),
        ([row.tolist() for row in ROWS], {}),
        ([ROWS[0], [], ROWS[2].tolist()], {}),
        (list(map(tf.constant, ROWS)), {}),
        (np.array(ROWS, dtype=object), {}),
        (pd.Series(ROWS, index=[7, 2, 5]), {}),
        (list(map(pd.DataFrame, ROWS)), {}),
        ([row.T for row in ROWS], {"time_axis": -1}),
        (EXPECTED, {}),
        (tf.ragged.constant([row.tolist() for row in ROWS]), {}),
        (PADDED.numpy().astype("float64"), {"lengths": [3, 0, 1]}),
        (PADDED.numpy().tolist(), {"lengths": np.array([3, 0, 1], "uint8")}),
        (PADDED, {"mask": MASK.numpy().astype(int)}),
        (tf.transpose(PADDED, [0, 2, 1]), {"lengths": [3, 0, 1], "time_axis": -1}),
        (scatter(ROWS, 2, "holes")[0], {"mask": scatter(ROWS, 2, "holes")[1]}),
    ],
)
def test_every_form_gives_the_same_tensor(given, options):
    got = vs.ragged(given, **options)
    assert got.dtype == tf.float32 and got.shape.as_list() == [3, None, 2]
    close(got, EXPECTED, 0)


@pytest.mark.parametrize(
    ("given", "options", "dtype"),
    [
        ([[2**40 + 1, 2], []], {}, tf.int64),
        ([np.array([1], "int32"), np.array([])], {}, tf.int32),
        ([[True], [False, True]], {}, tf.bool),
        ([[1, 2], [0.5]], {}, tf.float32),
        ([[0.1], [0.2, 0.3]], {"dtype": "float64"}, tf.float64),
        ([[1.0], [2.0]], {"dtype": tf.int32}, tf.int32),
        ([[], []], {}, tf.float32),
        ([[], []], {"dtype": "string"}, tf.string),
        ([], {}, tf.float32),
    ],
)
def test_dtypes(given, options, dtype):
    got = vs.ragged(given, **options)
    assert got.dtype == dtype and got.to_list() == [list(row) for row in given]


@pytest.mark.parametrize("row", [list, np.array, lambda words: np.array(words, object)])
def test_text(row):
    assert vs.ragged([row(["é", "bc"]), row([]), row(["d"])]).to_list() == [["é".encode(), b"bc"], [], [b"d"]]


def test_nesting():
    nested = [[[1, 2], []], [], [[3]]]
    assert vs.ragged(nested, ragged_rank=2).to_list() == nested
    assert vs.ragged([ROWS, ROWS[:1]], ragged_rank=2).shape.as_list() == [2, None, None, 2]
    assert vs.ragged([EXPECTED, EXPECTED[:1]], ragged_rank=2).row_lengths().numpy().tolist() == [3, 1]
    assert vs.ragged([[[1, 2], [3, 4]]]).ragged_rank == 1


def test_padded_input_converts_inside_a_pipeline():
    dataset = tf.data.Dataset.from_tensors((PADDED, [3, 0, 1])).map(lambda x, n: vs.ragged(x, lengths=n))
    close(dataset.get_single_element(), EXPECTED)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([row.T for row in draw([5, 7], 2)], {}, r"sequences\[1\] has \(2, 7\).*time_axis=-1"),
        ([np.ones((3, 1)), np.ones(4)], {}, r"sequences\[1\].*lacks the feature axis"),
        ([np.ones((3, 2)), np.ones((3, 2)), np.ones((4, 5))], {}, r"sequences\[2\].*same number of features"),
        ([np.ones((3, 2)), np.ones((0, 5))], {}, r"sequences\[1\]"),
        ([[[1, 2], [3]]], {}, "ragged_rank=2"),
        ([[["a", "b"], ["c"]]], {}, "ragged_rank"),
        ([[[1]], [[2], 3]], {"ragged_rank": 2}, r"sequences\[1\]\[1\] to be a sequence"),
        ([1, 2], {}, "single sequence in a list"),
        (["two words"], {}, "split text"),
        ([[1.0], [None]], {}, r"sequences\[1\] holds None"),
        ([[1.0], ["n/a"]], {}, r"sequences\[1\] holds 'n/a'"),
        ([[1.5]], {"dtype": "int32"}, "would change the value 1.5"),
        ([[2**40]], {"dtype": "int32"}, "would change"),
        (pd.DataFrame({"a": [1]}), {}, "from_frame"),
        (PADDED, {"lengths": [3, -1, 1]}, "row 1 is -1"),
        (PADDED, {"lengths": [3, 0, 6]}, "row 2 is 6.*width, 5"),
        (PADDED, {"lengths": [3, 0]}, "each of the 3 rows"),
        (PADDED, {"lengths": [3, 0.5, 1]}, "would change"),
        (PADDED, {"mask": MASK[:, 1:]}, "mask of shape"),
        (PADDED, {"mask": MASK, "lengths": [1, 1, 1]}, "got both"),
    ],
)
def test_mistakes_name_the_item_and_the_fix(given, options, message):
    with pytest.raises(FAILURES, match=message):
        vs.ragged(given, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", ">i4", "bool"])
def test_a_tensor_never_shares_memory_with_what_the_user_gave(dtype):
    padded = vs.data.buffers.empty((1, 32), dtype)  # aligned, so that TensorFlow could share it
    padded[:] = 1
    tensors = [vs.ragged([padded[0]]), vs.ragged(padded), vs.ragged([padded[0]], dtype="float64")]
    padded[:] = 0
    assert [tensor.to_list() for tensor in tensors] == [[[1] * 32]] * 3


def test_joined_rows_are_not_copied_again():
    array = vs.data.buffers.empty((5, 3), "float32")
    array[:] = 1
    tensor = vs.data.buffers.adopt(array)
    array[0, 0] = 2
    assert tensor.shape == (5, 3) and tensor[0, 0] == 2


@pytest.mark.parametrize(
    "convert",
    [vs.ragged, vs.data.batches, lambda a: vs.ragged(list(a)), lambda a: vs.ragged([a], time_axis=-1)],
)
def test_the_hidden_values_of_a_numpy_masked_array_are_never_read(convert):
    convert(np.ma.array([[1.0, 2.0]], mask=False))
    with pytest.raises(ValueError, match=r"masked array.*filled"):
        convert(np.ma.array([[1.0, 2.0]], mask=[[False, True]]))
