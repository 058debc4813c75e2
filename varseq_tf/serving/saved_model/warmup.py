"""`assets.extra/`, where TensorFlow Serving finds the requests that it runs before it takes real ones."""

import os
from pathlib import Path

import tensorflow as tf

from varseq_tf.flat.aliases import Batch
from varseq_tf.serving.requests import Request
from varseq_tf.serving.signatures import Signature

_FOLDER, _FILE = "assets.extra", "tf_serving_warmup_requests"
# Goes in the field for the model's name, which the server ignores here. It tells our file from a user's.
_MARK = b"written by varseq_tf"


def written(folder: Path) -> set[Path]:
    """The warm-up file, unless it is the user's."""
    path = folder / _FOLDER / _FILE
    is_plain = path.is_file() and not path.is_symlink() and not path.parent.is_symlink()
    return {path} if is_plain and _MARK in path.read_bytes() else set()


def write(draft: Path, earlier: Path, signatures: dict[str, Signature], batches: list[list[Batch]]) -> None:
    """Writes nothing where the user has warm-up requests of their own, or a link to a folder."""
    if (earlier / _FOLDER).is_symlink() or (
        os.path.lexists(earlier / _FOLDER / _FILE) and not written(earlier)
    ):
        return
    path = draft / _FOLDER / _FILE
    # A warm-up request that fails keeps the model from loading, and a server that batches refuses `ragged`.
    records = [
        _record(name, request)
        for name, signature in signatures.items()
        for request in map(signature.start, batches)
        if name != "ragged" and all(0 not in tensor.shape for tensor in request.values())
    ]
    if records:
        path.parent.mkdir(exist_ok=True)
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in records:
                writer.write(record)


def _record(signature: str, request: Request) -> bytes:
    """A `PredictionLog`. Its Python class is in a package that pins TensorFlow, so it is written by hand."""
    model_spec = _field(1, _MARK) + _field(3, signature.encode())
    inputs = [
        _field(2, _field(1, name.encode()) + _field(2, tf.make_tensor_proto(tensor).SerializeToString()))
        for name, tensor in request.items()
    ]
    predict_request = _field(1, model_spec) + b"".join(inputs)
    return _field(6, _field(1, predict_request))


def _field(number: int, content: bytes) -> bytes:
    """A protocol buffer's field of bytes: its number, its size in groups of seven bits, and the content."""
    head, size = [number << 3 | 2], len(content)
    while size >= 128:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + content
