"""Methods of Keras's layers that users override, and that our own `call` of such a layer would pass by."""

import contextlib
import functools
import inspect
from collections.abc import Iterator

import keras

from varseq_tf._compat import keras_names, private

# Our layers run these as Keras's do. Any other method, also one of a later release, counts as a hook.
_RUN_ANYWAY = {
    *("get_initial_state", "reset_state", "reset_states", "_create_state_variables"),
    *("enable_lora", "_check_load_own_variables", "_get_input_channel", "_validate_noise_shape"),
    *("_get_common_kwargs_for_sublayer", "_make_output_dense", "finalize_state"),
}
_ATTENTION_PARTS = {
    **dict.fromkeys(("_query_dense", "_key_dense", "_value_dense"), keras.layers.EinsumDense),
    **dict.fromkeys(("_gate_dense", "_output_dense"), keras.layers.EinsumDense),
    "_softmax": keras.layers.Softmax,
    "_dropout_layer": keras.layers.Dropout,
}


def overrides(layer: keras.Layer, name: str) -> bool:
    """Whether that method of Keras's is replaced, in a subclass or on the object."""
    return name in vars(layer) or not keras_names.is_builtin(_owner(type(layer), name))


def overridden(layer: keras.Layer) -> list[str]:
    """The hooks that are replaced, and the layers inside an attention layer that are."""
    own_class: type = type(layer)
    hooks, in_class = _hooks(own_class)
    found = [name for name in hooks if name in in_class or _is_on_object(layer, name)]
    if isinstance(layer, keras.layers.MultiHeadAttention | keras.layers.GroupQueryAttention):
        for name, kind in _ATTENTION_PARTS.items():
            if (part := getattr(layer, name, None)) is not None and (
                type(part) is not kind or replaced(part)
            ):
                found.append(name)
    return found


def replaced(layer: keras.Layer) -> bool:
    """Whether an object of one of Keras's own classes no longer computes what its class does."""
    return has_own_call(layer) or bool(overridden(layer))


def has_own_call(layer: keras.Layer) -> bool:
    return _is_on_object(layer, "call")


def _is_on_object(layer: keras.Layer, name: str) -> bool:
    """Whether a user has put that method on the object. One that a trace puts there does not count."""
    method = vars(layer).get(name)
    return getattr(method, "on_the_object", method) is not None


def recomputes(layer: keras.Layer) -> bool:
    return bool((mode := private.get(layer, "_remat_mode")) and mode.mode)


@contextlib.contextmanager
def without_remat(layers: list[keras.Layer]) -> Iterator[list[keras.Layer]]:
    """Gives those that were made in a `keras.RematScope`. Inside, they do not recompute."""
    modes = [(layer, layer._remat_mode) for layer in filter(recomputes, layers)]
    for layer, _ in modes:
        vars(layer)["_remat_mode"] = None
    try:
        yield [layer for layer, _ in modes]
    finally:
        for layer, mode in modes:
            vars(layer)["_remat_mode"] = mode


def keras_call(layer: keras.Layer) -> functools.partial:
    """The `call` of the Keras class that one of our layers derives from."""
    owner = next(own for own in type(layer).__mro__ if keras_names.is_builtin(own) and "call" in vars(own))
    return functools.partial(vars(owner)["call"], layer)


def widen_states(layer: keras.layers.RNN, dtype: str) -> None:
    """Keras keeps the states of a stateful layer in the type of its weights. This makes them anew."""
    if dtype != layer.variable_dtype:
        with keras.name_scope(layer.name):
            states = keras.tree.map_structure(
                lambda state: keras.Variable(keras.ops.cast(state, dtype), trainable=False, name=state.name),
                layer.states,
            )
        object.__setattr__(layer, "states", states)  # Untracked, as Keras's are.


def _owner(kind: type, name: str) -> type:
    return next(own for own in kind.__mro__ if name in vars(own))


@functools.lru_cache(maxsize=256)
def _hooks(kind: type) -> tuple[list[str], set[str]]:
    """All those of the class, and those that it overrides."""
    names = {
        name
        for base in filter(keras_names.is_builtin, kind.__mro__)
        for name, member in vars(base).items()
        if inspect.isfunction(member) and not hasattr(keras.Layer, name)
    }
    ours = {name for base in kind.__mro__ if base.__module__.startswith("varseq_tf.") for name in vars(base)}
    hooks = sorted(names - ours - _RUN_ANYWAY)
    return hooks, {name for name in hooks if not keras_names.is_builtin(_owner(kind, name))}
