"""Keeps a trial call from changing the Python attributes of a user's layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names

_KERASS_OWN = ("_losses", "_layers", "_called", "_inbound_nodes", "_outbound_nodes", "_tracker")


@contextlib.contextmanager
def restored(
    operation: object, notes: list[tuple[dict[str, Any], str, Any]] | None = None
) -> Iterator[list[object]]:
    """Undoes what a trial leaves on a user's built layers. Afterwards the list holds what that was.

    With `notes`, only tensors of a graph are taken off. That list gets each with the attributes and its name.
    """
    users = [vars(x) for x in keras_names.all_layers(operation) if x.built and is_users_class(type(x))]
    before = [(found, dict(found), _contents(found)) for found in users]
    left: list[object] = []
    try:
        yield left
    finally:
        for attributes, old, contents in before:
            for name, value in list(attributes.items()):
                is_same = value is old.get(name)
                if _is_kerass_own(name) or (is_same and name not in contents):
                    continue
                new = _added(value, contents[name]) if is_same else [value]
                if notes is not None and any(map(tf.is_symbolic_tensor, keras.tree.flatten(new))):
                    notes.append((attributes, name, _plain(value)))
                elif notes is not None or not new:
                    continue
                left += new
                if is_same:
                    value.clear()
                    entries = contents[name]
                    value.update(entries) if isinstance(value, dict) else value.extend(entries.values())
                else:
                    attributes.update({name: old[name]}) if name in old else attributes.pop(name)


def is_users(operation: object) -> bool:
    """Whether the `call` of a layer is code that is neither Keras's nor ours."""
    owner = next((kind for kind in type(operation).__mro__ if "call" in vars(kind)), type(operation))
    return isinstance(operation, keras.layers.Lambda) or is_users_class(owner)


def runs_users_code(layer: keras.Operation) -> bool:
    """Whether its `call` is a user's, or calls a user's function as an activation."""
    found = (value for name, value in vars(layer).items() if name.endswith("activation") and callable(value))
    return is_users(layer) or not all(keras_names.is_builtin(x) or isinstance(x, keras.Layer) for x in found)


def has_users_code(layer: keras.Layer) -> bool:
    return any(map(runs_users_code, keras_names.all_layers(layer)))


def is_users_class(kind: type) -> bool:
    return not (keras_names.is_builtin(kind) or kind.__module__.startswith("varseq_tf."))


def _is_kerass_own(name: str) -> bool:
    return name.startswith(("_self_", "_varseq")) or name in _KERASS_OWN


def _contents(attributes: dict[str, Any]) -> dict[str, dict[Any, object]]:
    names = [name for name, value in attributes.items() if isinstance(value, list | dict)]
    return {name: _entries(attributes[name]) for name in names if not _is_kerass_own(name)}


def _entries(container: Any) -> dict[Any, object]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _added(container: Any, old: dict[Any, object]) -> list[object]:
    return [value for key, value in _entries(container).items() if value is not old.get(key)]


def _plain(value: Any) -> Any:
    """A copy that Keras does not track."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value
