"""From a model's inputs to the request that a client would send: the reverse of `requests`."""

import numpy as np
import tensorflow as tf

from varseq_tf.flat.aliases import Batch
from varseq_tf.serving.ports import Port
from varseq_tf.serving.requests import Request


def padded(port: Port, rows: Batch) -> Request:
    """Floats are padded with NaN, which shows if the padding is read."""
    if port.depth == 0:
        return {f"{port.prefix}inputs": rows}
    request = {"sequences": rows.to_tensor(np.nan if rows.dtype.is_floating else None)}
    request["lengths"] = rows.row_lengths()
    if port.depth == 2:
        request["inner_lengths"] = rows.row_lengths(2).to_tensor()
    return {port.prefix + name: tensor for name, tensor in request.items()}


def flat(port: Port, rows: Batch) -> Request:
    if port.depth == 0:
        return {f"{port.prefix}inputs": rows}
    names = (port.prefix + name for name in ("values", "lengths", "inner_lengths"))
    return dict(zip(names, (rows.flat_values, *rows.nested_row_lengths()), strict=False))


def examples(ports: list[Port], inputs: list[Batch]) -> Request:
    records = [tf.train.Example() for _ in range(inputs[0].shape[0])]
    for port, rows in zip(ports, inputs, strict=True):
        for index, record in enumerate(records):
            row, features = rows[index], record.features.feature
            values, stored = np.ravel(getattr(row, "flat_values", row)), features[f"{port.prefix}values"]
            if rows.dtype == tf.string:
                stored.bytes_list.value.extend(values)
            elif rows.dtype.is_floating:
                stored.float_list.value.extend(values.tolist())
            else:
                stored.int64_list.value.extend(values.astype("int64").tolist())
            if port.depth == 2:
                features[f"{port.prefix}inner_lengths"].int64_list.value.extend(row.row_lengths().numpy())
    return {"examples": tf.constant([record.SerializeToString() for record in records])}
