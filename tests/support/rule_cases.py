"""Code for one row `[1, steps, 4]`, in which every rule of the interpreter has a part."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers as K
from keras import ops

TABLE = np.random.default_rng(1).standard_normal((64, 4)).astype("float32")
KERNEL = TABLE[:12].reshape(3, 4, 4) / 3


class Code(keras.Layer):
    """`function` gets the input, after a product with weights."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def build(self, shape):
        self.kernel = self.add_weight(shape=(4, 4))

    def call(self, x):
        return self.function(x @ self.kernel)

    def compute_output_spec(self, x):
        with tf.init_scope():
            shapes = [self.function(tf.ones([1, steps, 4])).shape for steps in (12, 30)]
        sizes = [a if a == b else None for a, b in zip(*shapes, strict=True)]
        return keras.KerasTensor((None, *sizes[1:]))


def steps(x):
    return tf.shape(x)[1]


def times(x):
    return tf.range(steps(x))


def rotary(x):
    angles = tf.cast(times(x), x.dtype)[:, None] * [1.0, 0.1]
    first, second = tf.split(x, 2, -1)
    return tf.concat([first * tf.cos(angles) - second * tf.sin(angles), first * tf.sin(angles)], -1)


def heads(x):
    return tf.transpose(tf.reshape(x, [tf.shape(x)[0], -1, 2, 2]), [0, 2, 1, 3])


def attention(hide):
    def attend(x):
        scores = tf.matmul(heads(x), heads(tf.sin(x)), transpose_b=True) / 2**0.5
        contexts = tf.transpose(tf.nn.softmax(hide(scores, x)) @ heads(x * x), [0, 2, 1, 3])
        return tf.reshape(contexts, [tf.shape(x)[0], steps(x), 4])

    return attend


def band(x):
    return tf.linalg.band_part(tf.ones([steps(x), steps(x)]), -1, 0)


def gaps(x):
    return times(x)[:, None] - times(x)


def pairs(x):
    return tf.einsum("btf,bsf->bts", x, tf.cos(x))


def image(x):
    return tf.reshape(x, [tf.shape(x)[0], steps(x), 2, 2])


def relative_shift(x):
    padded = tf.pad(tf.matmul(heads(x), heads(tf.sin(x)), transpose_b=True), [[0, 0], [0, 0], [0, 0], [1, 0]])
    turned = tf.reshape(padded, [tf.shape(x)[0], 2, steps(x) + 1, steps(x)])[:, :, 1:]
    return tf.einsum("bhts,bsf->bthf", tf.reshape(turned, [tf.shape(x)[0], 2, steps(x), steps(x)]), x)


def relative_bias(x):
    """The mask and the bias are added to each other first."""
    bias = tf.gather(TABLE[:, :2], tf.clip_by_value(gaps(x), 0, 5))
    return tf.transpose(bias, [2, 0, 1]) + (1 - band(x)) * -1e9


def by_a_product(scores, x):
    mask = tf.cast(times(x)[:, None] >= times(x) - tf.shape(scores)[3] + tf.shape(scores)[2], x.dtype)
    return scores * mask - 1e4 * (1 - mask) + tf.zeros_like(x)[:, None, None, :, 0]


def diagonals(x):
    table = tf.linalg.set_diag(pairs(x), x[..., 0]) + tf.linalg.diag(x[..., 1]) + tf.eye(steps(x))
    return table @ x + tf.linalg.diag_part(table)[..., None]


def checked(x):
    tf.debugging.assert_less(tf.reduce_max(x), 1e6)
    return tf.ensure_shape(x, [None, None, 4])


@tf.function(autograph=False, input_signature=[tf.TensorSpec([None, None, 4])])
def compiled(x):
    return x - tf.reduce_mean(x, 1, keepdims=True)


ATTENTION = {
    "causal by a band": attention(lambda scores, x: scores + (1 - band(x)) * -1e9),
    "causal by positions": attention(lambda scores, x: tf.where(gaps(x) >= 0, scores, -np.inf)),
    "causal by a triangle": attention(lambda scores, x: scores + (1 - ops.tri(ops.shape(x)[1])) * -1e9),
    "causal by a product": attention(by_a_product),
    "window": attention(lambda scores, x: tf.where((gaps(x) >= 0) & (gaps(x) < 3), scores, -1e9)),
    "all steps": attention(lambda scores, x: scores),
    "hidden keys": attention(lambda scores, x: tf.where(x[:, None, None, :, 0] > 0, scores, -1e9)),
    "bias": attention(lambda scores, x: scores - tf.cast(tf.abs(gaps(x)), tf.float32) * [[[0.5]], [[0.1]]]),
}
# These never look ahead.
CAUSAL = {
    **dict(list(ATTENTION.items())[:5]),
    "relative bias": attention(lambda scores, x: scores + relative_bias(x)),
    "bias of the keys, in a window": attention(
        lambda scores, x: tf.where((gaps(x) >= 0) & (gaps(x) < 3), scores + x[:, None, None, :, 0], -1e9)
    ),
    "dilated": lambda x: ops.conv(tf.pad(x, [[0, 0], [6, 0], [0, 0]]), KERNEL, dilation_rate=3),
    "positions": lambda x: x + tf.gather(TABLE, times(x)),
    "table": lambda x: x + tf.constant(TABLE)[None, : steps(x)],
    "slice of a table": lambda x: x + tf.broadcast_to(tf.slice(TABLE, [0, 0], [steps(x), 4]), tf.shape(x)),
    "counted ones": lambda x: x * tf.cumsum(tf.ones_like(x[..., :1]), 1),
    "rotary": rotary,
    "class token": lambda x: tf.concat([tf.tile(TABLE[None, :1], [tf.shape(x)[0], 1, 1]), x], 1),
    "sum so far": lambda x: tf.cumsum(x, 1, exclusive=True),
    "mean so far": lambda x: tf.cumsum(x, 1) / tf.cast(times(x) + 1, x.dtype)[:, None],
    "upsampling": lambda x: K.UpSampling1D(2)(x),
    "every other": lambda x: x[:, ::2],
    "shift": lambda x: tf.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1],
    "convolution": lambda x: tf.nn.conv1d(tf.pad(x, [[0, 0], [2, 0], [0, 0]]), KERNEL, 1, "VALID"),
    "mean": lambda x: tf.reduce_mean(x, 1),
    "greatest": lambda x: tf.reduce_max(x, 1),
    "last": lambda x: x[:, -1],
    "features": lambda x: tf.stack(tf.unstack(tf.nn.softmax(x), axis=-1)[::-1], -1)[..., 1:],
}
# These export to ONNX and LiteRT, as do all those above.
CONVERTED = {
    **dict(list(ATTENTION.items())[5:]),
    "softmax": lambda x: tf.nn.softmax(x, 1) + tf.nn.log_softmax(x, 1),
    "length": lambda x: tf.reduce_sum(x, 1) / tf.sqrt(tf.cast(steps(x), x.dtype)),
    "backwards": lambda x: tf.cumsum(x[:, ::-1], 1, reverse=True) + tf.reverse(x, [1]),
    "ends": lambda x: tf.concat([x[:, -3:], x[:, : steps(x) // 2]], 1),
    "same convolution": lambda x: tf.nn.conv2d(image(x), KERNEL.reshape(3, 2, 2, 4), [2, 1], "SAME"),
    "same, dilated": lambda x: ops.depthwise_conv(x, KERNEL[:2, :, :1], 1, "same", dilation_rate=3),
    "middle of a table": lambda x: x + tf.constant(TABLE)[32 - steps(x) : 31 + steps(x) : 2],
    "repeated edge": lambda x: tf.concat([tf.tile(x[:, :1], [1, 2, 1]), x], 1),
    "last at each step": lambda x: x * tf.tile(x[:, -1:], [1, steps(x), 1]),
    "narrow band": lambda x: tf.linalg.band_part(pairs(x), tf.minimum(steps(x), 2), 0) @ x,
    "diagonals": diagonals,
    "transposed": lambda x: ops.conv_transpose(x, KERNEL, 2, "same"),
    "pools": lambda x: tf.nn.max_pool2d(image(x), 3, 2, "SAME") + tf.nn.avg_pool2d(image(x), 3, 2, "SAME"),
    "variance": lambda x: (
        (x - tf.reduce_mean(x, [1, 2], True)) / (1 + tf.math.reduce_variance(x, [1, 2], True))
    ),
    "pairs": lambda x: tf.tanh(pairs(x)) @ x,
    "best of pairs": lambda x: tf.reduce_max(pairs(x), 1)[..., None],
    "products of steps": lambda x: tf.einsum("btf,btg->bfg", x, tf.sin(x)),
}
OTHERS = {
    "checked": checked,
    "compiled": compiled,
    "relative shift": relative_shift,
    "dot of a table": lambda x: tf.reduce_sum(
        tf.tensordot(tf.tanh(x[:, None] + x[:, :, None]), TABLE[:4], 1), 2
    ),
    "zeros": lambda x: x + tf.zeros_like(x) + tf.fill(tf.shape(x), 2.0) + tf.squeeze(tf.expand_dims(x, 2), 2),
    "steps in twos": lambda x: tf.reshape(x[:, : steps(x) // 2 * 2], [tf.shape(x)[0], -1, 8]),
    "flattened": lambda x: tf.reshape(x, [tf.shape(x)[0], -1, 1]),
    "best step": lambda x: tf.gather(x, tf.argmax(x[..., 0], 1), batch_dims=1),
    "last by index": lambda x: tf.gather_nd(
        x, tf.stack([tf.range(tf.shape(x)[0]), tf.fill(tf.shape(x)[:1], steps(x) - 1)], 1)
    ),
    "roll": lambda x: tf.roll(x, [2, 1], [1, 2]),
    "mirror": lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 1]], "SYMMETRIC"),
    "product so far": lambda x: tf.math.cumprod(tf.sigmoid(x), 1),
    "any": lambda x: tf.reduce_min(x, 1) * tf.cast(tf.reduce_any(x > 0.5, 1), x.dtype),
    "top": lambda x: tf.math.top_k(x, 2)[0] * tf.one_hot(tf.argmin(x[..., :2], -1), 2),
    "in top": lambda x: x * tf.cast(tf.math.in_top_k(tf.argmax(tf.sin(x[0]), -1), x[0], 2), x.dtype)[:, None],
    "search": lambda x: x + tf.cast(tf.searchsorted([[-0.5, 0.5]], x[..., 0]), x.dtype)[..., None],
    "resize": lambda x: tf.reshape(tf.image.resize(tf.reshape(x, [-1, 2, 2, 1]), [3, 2]), [-1, steps(x), 6]),
    "cross-entropy": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmin(x, -1), x)[..., None],
    "norm": lambda x: x / tf.norm(x) + tf.add_n([tf.reduce_max(x, [0, 1]), TABLE[0]]),
    "one-hot steps": lambda x: tf.one_hot(tf.argmax(x, 1), steps(x)) @ x,
    "reversed in part": lambda x: tf.reverse_sequence(x, tf.math.count_nonzero(x[..., 0] > 0, 1), 1),
    "unpacked shape": lambda x: tf.reshape(x, [*tf.shape(x)[:2], len(tf.shape(x)) - 1, 2]),
    "noise": lambda x: x + tf.floor(tf.random.uniform(tf.shape(x))),
}
ALL = CAUSAL | CONVERTED | OTHERS
