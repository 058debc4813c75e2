"""Every name in `keras.ops` and `keras.layers` gives each row what it gives alone, mostly with no loop."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import close, randomize
from keras import layers as K
from keras import ops

import varseq_tf as vs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
W = np.arange(12, dtype="float32").reshape(4, 3) / 9
KERNEL = np.arange(32, dtype="float32").reshape(2, 4, 4) / 30


def whole(x):
    return ops.cast(x * 4, "int32")


def square(x):
    """A positive definite matrix at each step."""
    return x[..., :2, None] * x[..., None, :2] + np.eye(2, dtype="float32")


def images(x):
    return K.Reshape((-1, 2, 2))(x)


def on_features(function):
    """How an operation is called if it is not in CALLS: on one or two sequences, along the features."""
    parameters = inspect.signature(function).parameters
    count = sum(
        own.default is own.empty and own.kind is own.POSITIONAL_OR_KEYWORD for own in parameters.values()
    )
    axis = {"axis": -1} if "axis" in parameters else {}
    return lambda x: function(*[x, x * x][:count], **axis)


def each(names, call):
    return {name: lambda x, name=name: call(getattr(ops, name), x) for name in names.split()}


CALLS = {
    **each("bitwise_invert bitwise_not", lambda f, x: f(whole(x))),
    **each("bitwise_and bitwise_or bitwise_xor gcd lcm", lambda f, x: f(whole(x), whole(x * x))),
    **each(
        "bitwise_left_shift bitwise_right_shift left_shift right_shift ldexp", lambda f, x: f(whole(x), 2)
    ),
    **each("dot matmul", lambda f, x: f(x, W)),
    **each("concatenate stack", lambda f, x: f([x, x * x], axis=-1)),
    **each("column_stack dstack hstack vstack", lambda f, x: f([x, x * x])),
    **each("split array_split", lambda f, x: f(x, 2, axis=-1)),
    **each("dsplit vsplit", lambda f, x: f(x, 2)),
    **each("quantile nanquantile percentile nanpercentile", lambda f, x: f(x, 0.5, axis=-1)),
    **each("max_pool average_pool", lambda f, x: f(x, 2, padding="same")),
    **each("adaptive_max_pool adaptive_average_pool", lambda f, x: f(x, 2)),
    **each("conv conv_transpose depthwise_conv", lambda f, x: f(x, KERNEL, 1, padding="same")),
    **each("cholesky cholesky_inverse det eigh inv logdet lu_factor matrix_rank", lambda f, x: f(square(x))),
    **each("pinv qr slogdet tril triu", lambda f, x: f(square(x))),
    **each("solve solve_triangular cdist", lambda f, x: f(square(x), square(x * x))),
    **each("trace diagonal", lambda f, x: f(square(x), axis1=2, axis2=3)),
    **each("fft2 ifft2", lambda f, x: f((square(x), square(x * x)))),
    **each("one_hot multi_hot", lambda f, x: f(whole(x), 5)),
    **each("cast saturate_cast", lambda f, x: f(x * 9, "int32")),
    **each("repeat roll", lambda f, x: f(x, 2, axis=-1)),
    **each("swapaxes moveaxis", lambda f, x: f(images(x), 2, 3)),
    **each("full_like top_k argpartition", lambda f, x: f(x, 2)),
    **each("angle imag real", lambda f, x: f(x)),
    "batch_normalization": lambda x: ops.batch_normalization(x, W[:, 0], W[:, 1], -1),
    "clip": lambda x: ops.clip(x, 0.3, 0.6),
    "cross": lambda x: ops.cross(x[..., :3], x[..., 1:]),
    "digitize": lambda x: ops.digitize(x, W[0]),
    "dot_product_attention": lambda x: ops.dot_product_attention(*[images(x)] * 3),
    "eig": lambda x: ops.eig(square(x))[0],
    "einsum": lambda x: ops.einsum("btf,fg->btg", x, W),
    "extract_sequences": lambda x: ops.extract_sequences(x, 2, 1),
    "expand_dims": lambda x: ops.expand_dims(x, -1),
    "fft": lambda x: ops.fft((x, x * x)),
    "get_item": lambda x: ops.get_item(x, (..., 0)),
    "in_top_k": lambda x: ops.in_top_k(whole(x[..., 0]), x, 2),
    "inner": lambda x: ops.inner(x, W.T),
    "irfft": lambda x: ops.irfft((x, x * x)),
    "isin": lambda x: ops.isin(whole(x), np.array([1, 2], "int32")),
    "matrix_power": lambda x: ops.matrix_power(square(x), 2),
    "moments": lambda x: ops.moments(x, [-1]),
    "pad": lambda x: ops.pad(x, ((0, 0), (0, 0), (1, 2))),
    "reshape": lambda x: ops.reshape(x, (-1, 2, 2)),
    "rot90": lambda x: ops.rot90(images(x), axes=(2, 3)),
    "searchsorted": lambda x: ops.searchsorted(W[0], x),
    "select": lambda x: ops.select([x > 0.5], [x * x], 0.0),
    "separable_conv": lambda x: ops.separable_conv(x, KERNEL[..., :1], KERNEL[:1], padding="same"),
    "slice": lambda x: ops.slice(x, (0, 0, 1), (-1, -1, 2)),
    "sparse_categorical_crossentropy": lambda x: ops.sparse_categorical_crossentropy(whole(x[..., 0]), x),
    "squeeze": lambda x: ops.squeeze(x[..., :1], -1),
    "stft": lambda x: ops.stft(x, 2, 1, 2),
    "istft": lambda x: ops.istft((square(x), square(x * x)), 2, 1, 2),
    "svd": lambda x: ops.svd(square(x), compute_uv=False),
    "take": lambda x: ops.take(x, [2, 0], axis=-1),
    "take_along_axis": lambda x: ops.take_along_axis(x, whole(x), axis=-1),
    "tensordot": lambda x: ops.tensordot(x, W, 1),
    "threshold": lambda x: ops.threshold(x, 0.5, 0.0),
    "tile": lambda x: ops.tile(x, (1, 1, 2)),
    "transpose": lambda x: ops.transpose(images(x), (0, 1, 3, 2)),
    "view": lambda x: ops.view(x, "int32"),
    "view_as_complex": lambda x: ops.view_as_real(ops.view_as_complex(images(x))),
    "view_as_real": lambda x: ops.view_as_real(ops.view_as_complex(images(x))),
    "where": lambda x: ops.where(x > 0.5, x, 0.0),
}
# These make a tensor from sizes, take functions, want all sizes or a fixed rank, or are no operations.
NOT_FOR_SEQUENCES = """
    arange bartlett blackman empty empty_like eye full geomspace hamming hanning identity kaiser linspace
    logspace ones tri zeros associative_scan cond custom_gradient fori_loop grad jvp map scan switch
    vectorize vectorized_map while_loop convert_to_numpy dtype is_tensor ndim shape image linalg nn numpy
    bincount broadcast_to corrcoef correlate cov ctc_decode ctc_loss depth_to_space space_to_depth diag fold
    unfold lstsq meshgrid psnr scatter scatter_update segment_max segment_min segment_prod segment_sum
    slice_update unravel_index vander hsplit rearrange size
"""
# All others run once for the batch. The results of the refused have no rows, or Keras cannot trace them.
OPERATION_WAYS = {
    "slow": "adaptive_average_pool adaptive_max_pool gcd inner lcm unique",
    "refused": """allclose diagflat histogram isin lu_factor nonzero outer ravel reshape vdot vsplit vstack
        view_as_complex view_as_real""",
}


def way_and_check(function, features=(4,), dtype="float32"):
    """Raises if a row's result is not the one that it has alone."""
    random = np.random.default_rng(0)
    rows = [random.uniform(0.05, 0.95, (n, *features)).astype("float32") for n in (6, 4, 6)]
    rows = [(own * 4).astype(dtype) for own in rows] if dtype == "int32" else rows
    inputs = keras.Input((None, *features), dtype=dtype, ragged=True)
    outputs = function(inputs)
    try:
        model = randomize(vs.Model(inputs, outputs))
        got = keras.tree.flatten(model(vs.ragged(rows)))
    except (ValueError, TypeError, tf.errors.InvalidArgumentError):
        return "refused"
    for index, row in enumerate(rows):
        for a, b in zip(got, keras.tree.flatten(function(tf.constant(row[None]))), strict=True):
            own = a[index].to_tensor() if isinstance(a[index], tf.RaggedTensor) else a[index]
            close(np.nan_to_num(np.real(own)), np.nan_to_num(np.real(b[0])), 1e-4)
    return "slow" if vs.explain(model).slow else "fast"


def expected(name, ways):
    return next((way for way, names in ways.items() if name in names.split()), "fast")


@pytest.mark.parametrize(
    "name", sorted({n for n in dir(ops) if n[0] != "_"} - set(NOT_FOR_SEQUENCES.split()))
)
def test_each_operation(name):
    function = CALLS.get(name) or on_features(getattr(ops, name))
    assert way_and_check(function) == expected(name, OPERATION_WAYS)


def layers(names, *args, features=(4,), dtype="float32", call=lambda layer, x: layer(x), **kwargs):
    return dict.fromkeys(names.split(), (args, kwargs, call, features, dtype))


def twice(layer, x):
    return layer([x, x * x])


CLIP = (4, 4, 1)
LAYERS = {
    **layers("Activation", "gelu"),
    **layers("ActivityRegularization", 0.1),
    **layers("AlphaDropout Dropout GaussianDropout GaussianNoise Rescaling SpatialDropout1D", 0.5),
    **layers("SpatialDropout2D", 0.5, features=(2, 2)),
    **layers("SpatialDropout3D", 0.5, features=CLIP),
    **layers(
        "Add Average Concatenate Maximum Minimum Multiply Subtract AdditiveAttention Attention", call=twice
    ),
    **layers("Dot", 1, call=twice),
    **layers("MultiHeadAttention", 2, 2, call=lambda layer, x: layer(x, x)),
    **layers("GroupQueryAttention", 2, 2, 1, call=lambda layer, x: layer(x, x)),
    **layers(
        "BatchNormalization ELU Flatten Identity LayerNormalization LeakyReLU Masking Normalization ReLU"
    ),
    **layers("RMSNormalization Softmax UnitNormalization GlobalAveragePooling1D GlobalMaxPooling1D"),
    **layers("Cropping1D UpSampling1D ZeroPadding1D"),
    **layers(
        "AveragePooling1D MaxPooling1D AdaptiveAveragePooling1D AdaptiveMaxPooling1D DepthwiseConv1D", 2
    ),
    **layers("Dense TernaryDense GRU LSTM SimpleRNN GroupNormalization", 2),
    **layers("Conv1D Conv1DTranspose SeparableConv1D", 2, 2),
    **layers("GlobalAveragePooling2D GlobalMaxPooling2D UpSampling2D ZeroPadding2D", features=(2, 2)),
    **layers(
        "AveragePooling2D MaxPooling2D DepthwiseConv2D AdaptiveAveragePooling2D AdaptiveMaxPooling2D",
        2,
        features=(4, 2),
    ),
    **layers("Conv2D Conv2DTranspose SeparableConv2D ConvLSTM1D", 2, 2, features=(4, 2)),
    **layers("Cropping2D", 1, features=(4, 2)),
    **layers(
        "GlobalAveragePooling3D GlobalMaxPooling3D Cropping3D UpSampling3D ZeroPadding3D", features=CLIP
    ),
    **layers("AveragePooling3D MaxPooling3D AdaptiveAveragePooling3D AdaptiveMaxPooling3D", 2, features=CLIP),
    **layers("Conv3D Conv3DTranspose ConvLSTM2D", 2, 2, features=CLIP),
    **layers("ConvLSTM3D", 2, 2, features=(2, 2, 2, 1)),
    **layers("Embedding ReversibleEmbedding", 5, 2, features=(), dtype="int32"),
    **layers("CategoryEncoding", 5, "one_hot", features=(), dtype="int32"),
    **layers("Hashing", 5, features=(), dtype="int32"),
    **layers("IntegerLookup", vocabulary=[2, 1], features=(), dtype="int32"),
    **layers("Discretization", [0.3, 0.6]),
    **layers("EinsumDense", "abc,cd->abd", (None, 2)),
    **layers("Lambda", lambda x: x * x),
    **layers("MelSpectrogram", 4, 1, 4, num_mel_bins=2, features=()),
    **layers("STFTSpectrogram", "magnitude", 4, 2, 4, features=(1,)),
    **layers("PReLU", shared_axes=[1]),
    **layers("Permute", (1, 3, 2), features=(2, 2)),
    **layers("Reshape", (-1, 2, 2)),
}
WRAPPERS = {
    "Bidirectional": lambda: K.Bidirectional(K.GRU(2)),
    "Pipeline": lambda: K.Pipeline([K.Rescaling(2.0), K.Dense(2)]),
    "RNN": lambda: K.RNN([K.GRUCell(2), K.LSTMCell(2), K.SimpleRNNCell(2)]),
    "SpectralNormalization": lambda: K.SpectralNormalization(K.Dense(2)),
    "TimeDistributed": lambda: K.TimeDistributed(K.Dense(2)),
}
# Cells, bases, bridges to other libraries, and layers for text, for one vector or for a batch of images.
# A clip's images go through TimeDistributed.
NOT_ON_STEPS = """
    GRUCell LSTMCell SimpleRNNCell StackedRNNCells InputLayer Layer Wrapper FlaxLayer JaxLayer TFSMLayer
    TorchModuleWrapper StringLookup TextVectorization HashedCrossing RepeatVector AugMix AutoContrast
    CenterCrop ContrastLimitedAdaptiveHistogramEqualization CutMix Equalization MaxNumBoundingBoxes MixUp
    Mosaic RandAugment Resizing Solarization
"""
LAYER_WAYS = {
    "slow": """AdaptiveAveragePooling1D AdaptiveAveragePooling2D AdaptiveAveragePooling3D AdaptiveMaxPooling1D
        AdaptiveMaxPooling2D AdaptiveMaxPooling3D ConvLSTM1D ConvLSTM2D ConvLSTM3D"""
}


def layer_names():
    classes = {own for own in vars(K).values() if inspect.isclass(own) and issubclass(own, keras.Layer)}
    names = {own.__name__.replace("GroupedQuery", "GroupQuery") for own in classes}
    return sorted(own for own in names - set(NOT_ON_STEPS.split()) if not own.startswith("Random"))


@pytest.mark.parametrize("name", layer_names())
def test_each_layer(name):
    if name in WRAPPERS:
        assert way_and_check(WRAPPERS[name]()) == expected(name, LAYER_WAYS)
        return
    args, kwargs, call, features, dtype = LAYERS[name]
    layer = getattr(K, name)(*args, **kwargs)
    assert way_and_check(lambda x: call(layer, x), features, dtype) == expected(name, LAYER_WAYS)
