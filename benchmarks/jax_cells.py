"""The cells of `user_cells` under `jax.lax.scan`, on padded rows, with the input's products hoisted."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

from benchmarks.timing import Run
from benchmarks.workloads import Workload

Arrays = list[Any]


def _norm(x: Any, scale: Any, offset: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-3) * scale + offset


def _lstm(w: Arrays, x: Any, h: Any, c: Any) -> Arrays:
    i, f, g, o = jnp.split(x + h @ w[0], 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return [sigmoid(o) * jnp.tanh(c), c]


def _peephole(w: Arrays, x: Any, h: Any, c: Any) -> Arrays:
    i, f, g, o = jnp.split(x + h @ w[0], 4, -1)
    c = sigmoid(f + c * w[2]) * c + sigmoid(i + c * w[1]) * jnp.tanh(g)
    return [sigmoid(o + c * w[3]) * jnp.tanh(c), c]


def _projection(w: Arrays, x: Any, h: Any, c: Any) -> Arrays:
    h, c = _lstm(w, x, h, c)
    return [h @ w[1], c]


def _layer_norm(w: Arrays, x: Any, h: Any, c: Any) -> Arrays:
    i, f, g, o = jnp.split(x + _norm(h @ w[0], w[1], w[2]), 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return [sigmoid(o) * jnp.tanh(_norm(c, w[3], w[4])), c]


def _zoneout(w: Arrays, x: Any, h: Any, c: Any) -> Arrays:
    x, keeps = x
    return [
        jnp.where(keep, old, new) for keep, old, new in zip(keeps, (h, c), _lstm(w, x, h, c), strict=True)
    ]


def _exponential(w: Arrays, x: Any, h: Any, c: Any, n: Any, m: Any) -> Arrays:
    i, f, g, o = jnp.split(x + h @ w[0], 4, -1)
    highest = jnp.maximum(f + m, i)
    i, f = jnp.exp(i - highest), jnp.exp(f + m - highest)
    c, n = f * c + i * jnp.tanh(g), f * n + i
    return [sigmoid(o) * c / jnp.maximum(n, 1.0), c, n, highest]


def _decay(w: Arrays, x: Any, h: Any) -> Arrays:
    (x_z, x_r, x_n), h = jnp.split(x[0], 3, -1), h * x[1]
    z, r = sigmoid(x_z + h @ w[0]), sigmoid(x_r + h @ w[1])
    return [(1 - z) * h + z * jnp.tanh(x_n + (r * h) @ w[2])]


def _minimal(w: Arrays, x: Any, h: Any) -> Arrays:
    z, candidate = jnp.split(x, 2, -1)
    return [(1 - sigmoid(z)) * h + sigmoid(z) * candidate]


# The step, its gates and states, and the shapes of its other weights in units.
_CELLS: dict[str, tuple[Callable[..., Arrays], int, int, list[tuple[int, ...]]]] = {
    "LSTM by hand": (_lstm, 4, 2, [(1, 4)]),
    "peepholes": (_peephole, 4, 2, [(1, 4), (1,), (1,), (1,)]),
    "projection": (_projection, 4, 2, [(1, 4), (1, 1)]),
    "layer normalization": (_layer_norm, 4, 2, [(1, 4), (4,), (4,), (1,), (1,), (4,), (4,)]),
    "zoneout": (_zoneout, 4, 2, [(1, 4)]),
    "sLSTM": (_exponential, 4, 4, [(1, 4)]),
    "GRU-D": (_decay, 3, 1, [(1, 1), (1, 1), (1, 1), (1,), (1,)]),
    "minGRU": (_minimal, 2, 1, []),
}


def training_step(name: str, workload: Workload) -> Run:
    (step, gates, count, shapes), units = _CELLS[name], workload.units
    rows, random = workload.data(), np.random.default_rng(0)
    real = np.arange(workload.lengths.max())[:, None] < workload.lengths
    x = np.zeros((*real.shape, workload.features), "float32")
    x.transpose(1, 0, 2)[real.T] = np.concatenate(rows)
    sizes = [
        (workload.features, gates * units),
        (gates * units,),
        *(np.multiply(own, units) for own in shapes),
    ]
    weights = [jnp.asarray(random.normal(0, 0.05, size), "float32") for size in sizes]

    def total(weights: Arrays, x: Any, real: Any, key: Any) -> Any:
        kernel, bias, *w = weights
        projected = _norm(x @ kernel, *w[-2:]) + bias if step is _layer_norm else x @ kernel + bias
        if step is _zoneout:
            projected = projected, jax.random.uniform(key, (len(x), 2, len(rows), units)) < 0.1
        elif step is _decay:
            projected = projected, jnp.exp(-jax.nn.relu(x[..., -1:] * w[-2] + w[-1]))

        def advance(states: Arrays, given: Any) -> tuple[Arrays, None]:
            pairs = zip(step(w, given[0], *states), states, strict=True)
            return [jnp.where(given[1][:, None], new, old) for new, old in pairs], None

        return jax.lax.scan(advance, [jnp.zeros((len(rows), units))] * count, (projected, real))[0][0].sum()

    gradient, given = jax.jit(jax.grad(total)), (jnp.asarray(x), jnp.asarray(real), jax.random.key(0))
    return lambda: jax.block_until_ready(gradient(weights, *given))
