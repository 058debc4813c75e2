"""Random code, of operations on any axis of any earlier tensor, gives each row what it gives alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import draw, slow
from keras import ops
from one_by_one import FORMS, check
from rule_cases import Code

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NUMBERS = np.random.default_rng(1).standard_normal(4096).astype("float32")


def weights(*shape):
    return NUMBERS[: np.prod(shape)].reshape(shape)


def size(x, axis):
    return tf.shape(x)[axis]


def along(x, axis, part):
    return x[(*[slice(None)] * axis, part)]


def places(x, axis):
    return tf.reshape(tf.range(size(x, axis), dtype=x.dtype), [-1, *[1] * (x.shape.rank - axis - 1)])


def only(x, axis, entry, others):
    return [entry if other == axis else others for other in range(x.shape.rank)]


def reshaped(x, axis, count, *sizes):
    """With these sizes in place of `count` axes."""
    shape = tf.unstack(tf.shape(x))
    return tf.reshape(x, [*shape[:axis], *sizes, *shape[axis + count :]])


# Two tensors, two axes of the first, a number from -2 to 2, and a flag.
OPERATIONS = [
    lambda x, y, a, b, n, flag: x * y + tf.where(x > 0.1, x, y),
    lambda x, y, a, b, n, flag: tf.add_n([tf.nn.silu(x), y]),
    lambda x, y, a, b, n, flag: x / tf.norm(x + 2),
    lambda x, y, a, b, n, flag: tf.reduce_mean(x, list({a, b}), flag),
    lambda x, y, a, b, n, flag: tf.reduce_max(x, a, flag),
    lambda x, y, a, b, n, flag: tf.nn.softmax(x, a),
    lambda x, y, a, b, n, flag: tf.cumsum(x, a, flag, n > 0),
    lambda x, y, a, b, n, flag: tf.one_hot(tf.argmax(x, a), size(x, a)),
    lambda x, y, a, b, n, flag: ops.moveaxis(x, a, b),
    lambda x, y, a, b, n, flag: tf.expand_dims(x, a) - tf.expand_dims(x, a + 1),
    lambda x, y, a, b, n, flag: reshaped(x, a, 2, -1 if flag else size(x, a) * size(x, a + 1)),
    lambda x, y, a, b, n, flag: reshaped(x, a, 1, size(x, a) // 2, 2),
    lambda x, y, a, b, n, flag: along(x, a, slice(n, None, -2 if flag else 1)),
    lambda x, y, a, b, n, flag: along(x, a, slice(None, size(x, a) // 2 + 1)),
    lambda x, y, a, b, n, flag: along(x, a, size(x, a) // 2 if flag else n),
    lambda x, y, a, b, n, flag: tf.roll(x, n, a),
    lambda x, y, a, b, n, flag: (tf.concat if flag else tf.stack)([x, y], a),
    lambda x, y, a, b, n, flag: tf.pad(x, only(x, a, [abs(n), 1], [0, 0]), "REFLECT" if flag else "CONSTANT"),
    lambda x, y, a, b, n, flag: tf.tile(x, only(x, a, 2, 1)) if flag else tf.repeat(x, 2, a),
    lambda x, y, a, b, n, flag: tf.where(places(x, a) + n > places(x, b), x, places(x, a)),
    lambda x, y, a, b, n, flag: ops.take_along_axis(x, tf.expand_dims(tf.argmax(x, a), a), a),
    lambda x, y, a, b, n, flag: tf.matmul(x, tf.cos(y), transpose_a=flag, transpose_b=not flag),
    lambda x, y, a, b, n, flag: tf.nn.softmax(tf.matmul(x, tf.cos(x), transpose_b=True)) @ x,
    lambda x, y, a, b, n, flag: x @ weights(x.shape[-1], 3),
    lambda x, y, a, b, n, flag: tf.linalg.band_part(x, n, 0) if flag else ops.tril(x, n),
    lambda x, y, a, b, n, flag: ops.conv(x, weights(3, x.shape[-1], 2), 1, "same", None, 1 + abs(n)),
    lambda x, y, a, b, n, flag: tf.nn.avg_pool1d(x, 3, 1 + flag, "SAME"),
]


class Program:
    """It takes only lines that run on each of these rows, and on any number of steps."""

    def __init__(self, random, rows, count):
        self.lines = []
        while len(self.lines) < count:
            pool = self.tensors(tf.constant(rows[0][None]))
            first = len(pool) - 1 if random.random() < 0.8 else random.integers(len(pool))
            axes = random.integers(1, max(pool[first].shape.rank, 2), 2).tolist()
            options = *axes, int(random.integers(-2, 3)), bool(random.integers(2))
            self.lines.append((random.integers(len(OPERATIONS)), first, random.integers(len(pool)), options))
            if not self._runs(rows):
                self.lines.pop()

    def _runs(self, rows):
        try:
            shapes = np.array([self(tf.constant(row[None])).shape for row in rows])
            tf.function(self, autograph=False).get_concrete_function(tf.TensorSpec([None, None, 4]))
        except (ValueError, TypeError, tf.errors.OpError):
            return False
        varying = (shapes != shapes[0]).any(0).sum()
        return shapes.all() and (shapes[:, 0] == 1).all() and varying < 3 and 1 < shapes.shape[1] < 6

    def tensors(self, x):
        pool = [x]
        for number, first, second, options in self.lines:
            pool.append(OPERATIONS[number](pool[first], pool[second], *options))
        return pool

    def __call__(self, x):
        return self.tensors(x)[-1]


@pytest.mark.parametrize("seed", [*range(15), *map(slow, range(15, 50))])
def test_values_and_gradients(seed):
    random = np.random.default_rng(seed)
    lengths = random.permutation([random.integers(1, 4), 6, 11]).tolist()
    program = Program(random, draw(lengths, 4), 5)
    layer = Code(lambda x: tf.reshape(tf.tanh(program(x)), [tf.shape(x)[0], -1, 1]))
    layer.compute_output_spec = lambda x: keras.KerasTensor((None, None, 1))
    check(layer, lengths, [FORMS[seed % 3]], traced=seed % 10 == 9)
