"""Carries the weights of a PyTorch RNN over, without importing torch."""

import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from varseq_tf import layers
from varseq_tf.layers.recurrent.projected_cell import ProjectedLSTMCell

_KEY = re.compile(
    r"(?P<prefix>.*?)(?P<part>(?:weight|bias)_(?:ih|hh|hr))_l(?P<layer>\d+)(?P<reverse>_reverse)?"
)
_BY_GATES = {4: layers.LSTM, 3: layers.GRU, 1: layers.SimpleRNN}


def from_torch(module_or_state_dict: Any, *, nonlinearity: str | None = None) -> list[keras.Layer]:
    """The built layers that equal a `torch.nn.LSTM`, `GRU` or `RNN`, one for each of its layers.

    >>> state = {"weight_ih_l0": np.ones((32, 3), "float32"), "weight_hh_l0": np.ones((32, 8), "float32")}
    >>> model = vs.Sequential([keras.Input((None, 3), ragged=True), *vs.from_torch(state)])
    >>> model.output_shape
    (None, None, 8)

    All return sequences, as the module does; add `FinalState` for the top layer's `h_n`. A module's dropout
    between layers becomes the next layer's `dropout`, which drops the same features at every step of a row.

    Args:
        module_or_state_dict: The module, or its state dict of tensors or arrays.
        nonlinearity: `"tanh"` or `"relu"`. An `nn.RNN`'s state dict needs it, as it does not record it.
    """
    module = None if isinstance(module_or_state_dict, Mapping) else module_or_state_dict
    if module is not None and not _is_recurrent(module):
        inner = [name for name, own in getattr(module, "named_modules", list)() if _is_recurrent(own)]
        remedy = f" Its `forward` cannot be read, so pass the recurrent modules in it one by one: {inner}."
        raise ValueError(
            f"Expected a torch.nn.LSTM, GRU or RNN, or its state dict, got a {type(module).__name__}."
            + (remedy if inner else "")
        )
    recorded = getattr(module, "nonlinearity", None)
    if nonlinearity and recorded and nonlinearity != recorded:
        raise ValueError(
            f"Expected the module's nonlinearity, {recorded!r}, got {nonlinearity!r}. Leave it out."
        )
    parts = _parse(module_or_state_dict if module is None else module.state_dict())
    directions = (False, True) if any(reverse for _, reverse in parts) else (False,)
    result: list[keras.Layer] = []
    features = None
    for depth in range(1 + max(layer for layer, _ in parts)):
        converted = [_weights(parts.get((depth, reverse), {}), depth, features) for reverse in directions]
        (kernel, recurrent_kernel, *_), first = converted[0], parts[depth, False]
        units = recurrent_kernel.shape[0]
        dtype: dict[str, Any] = {"dtype": "float64"} if kernel.dtype == np.float64 else {}
        options: dict[str, Any] = {
            "use_bias": "bias_ih" in first,
            "dropout": getattr(module, "dropout", 0.0) if depth else 0.0,
        }
        if "weight_hr" in first:
            cell = ProjectedLSTMCell(kernel.shape[1] // 4, units, **options, **dtype)
            layer = layers.RNN(cell, return_sequences=True, **dtype)
        else:
            kind = _BY_GATES[kernel.shape[1] // units]
            if kind is layers.SimpleRNN:
                options["activation"] = _activation(nonlinearity or recorded)
            layer = kind(units, return_sequences=True, **options, **dtype)
        result.append(layers.Bidirectional(layer) if len(directions) == 2 else layer)
        result[-1].build((None, None, kernel.shape[0]))
        result[-1].set_weights([weight for direction in converted for weight in direction])
        features = units * len(directions)
    return result


def _is_recurrent(module: object) -> bool:
    return hasattr(module, "state_dict") and hasattr(module, "num_layers") and hasattr(module, "all_weights")


def _parse(state: Mapping[str, Any]) -> dict[tuple[int, bool], dict[str, np.ndarray]]:
    matches = {key: _KEY.fullmatch(str(key)) for key in state}
    found = {key: match for key, match in matches.items() if match}
    if not found or len(found) < len(matches) or len({match["prefix"] for match in found.values()}) > 1:
        raise ValueError(
            "Expected the entries of one torch.nn.LSTM, GRU or RNN, such as 'weight_ih_l0', got "
            f"{list(state)}. Pass the recurrent module alone, with any weight norm or pruning removed."
        )
    parts: dict[tuple[int, bool], dict[str, np.ndarray]] = {}
    for key, match in found.items():
        place = int(match["layer"]), bool(match["reverse"])
        parts.setdefault(place, {})[match["part"]] = _array(state[key])
    return parts


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value if value.element_size() >= 4 else value.float()).numpy()  # NumPy has no bfloat16
    return np.asarray(value)


def _weights(part: dict[str, np.ndarray], depth: int, features: int | None) -> list[np.ndarray]:
    """One direction's weights, in Keras's order and layout."""
    shapes = {name: array.shape for name, array in part.items()}
    columns, units = (*shapes.get("weight_hh", ()), 0, 0)[:2]
    expected: dict[str, tuple[int, ...]] = {
        "weight_ih": (columns, features or (0, *shapes.get("weight_ih", ()))[-1]),
        "weight_hh": (columns, units),
    }
    if "bias_ih" in part:
        expected |= {"bias_ih": (columns,), "bias_hh": (columns,)}
    if projects := "weight_hr" in part:
        expected["weight_hr"] = (units, columns // 4)
    if shapes != expected or not units or not (projects or columns in (units, 3 * units, 4 * units)):
        raise ValueError(
            f"Layer {depth} of the state dict is incomplete or inconsistent: expected weight_ih [gates x "
            f"units, inputs], weight_hh [gates x units, units], and both biases or neither; got {shapes}."
        )
    weights = [part["weight_ih"].T, part["weight_hh"].T]
    is_gru = columns == 3 * units and not projects
    if "bias_ih" in part:
        weights.append(
            np.stack([part["bias_ih"], part["bias_hh"]]) if is_gru else part["bias_ih"] + part["bias_hh"]
        )
    # PyTorch's GRU has r before z.
    order = np.r_[units : 2 * units, :units, 2 * units : columns] if is_gru else slice(None)
    return [weight[..., order] for weight in weights] + ([part["weight_hr"].T] if projects else [])


def _activation(nonlinearity: str | None) -> str:
    if nonlinearity is None:
        raise ValueError(
            "Expected `nonlinearity` with the state dict of a torch.nn.RNN, which does not record it. Pass "
            'nonlinearity="tanh" (PyTorch\'s default) or "relu", or the module itself.'
        )
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f'Expected `nonlinearity` to be "tanh" or "relu", got {nonlinearity!r}.')
    return nonlinearity
