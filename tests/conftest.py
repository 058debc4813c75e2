import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import cudnn_double
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf

import varseq_tf as vs
from varseq_tf.engines import cudnn, native

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

# Two virtual CPUs for MirroredStrategy. This must come before TensorFlow's first op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.config.experimental.enable_tensor_float_32_execution(False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cudnn.is_nvidia_gpu("GPU"):
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(autouse=True)
def _fresh(request):
    keras.utils.set_random_seed(0)
    with tf.device("GPU:0" if request.node.get_closest_marker("gpu") else None):
        yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def double(monkeypatch):
    """Pretends that there is a GPU, whose CudnnRNNV3 is the test double."""
    op = cudnn_double.Op()
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", op)
    monkeypatch.setattr(cudnn, "is_nvidia_gpu", lambda device_type: True)
    cudnn.self_check.cache_clear()
    yield op
    cudnn.self_check.cache_clear()


@pytest.fixture(params=["native", "portable", "cudnn double", pytest.param("cudnn", marks=pytest.mark.gpu)])
def engine(request):
    if request.param == "cudnn double":
        request.getfixturevalue("double")
    return request.param.split()[0]


@pytest.fixture(params=native.library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    if native.library.load().problem is None and request.param not in native.library.load().instruction_sets:
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv("VARSEQ_INSTRUCTION_SET", request.param)


@pytest.fixture
def names():
    """What docstrings take for granted."""
    return {"keras": keras, "np": np, "tf": tf, "vs": vs}
