"""Keeps a trial call from changing the Python attributes of a user's layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from varseq_tf._compat import keras_names


@contextlib.contextmanager
def restored(operation: keras.Operation) -> Iterator[list[object]]:
    """Undoes what a trial leaves on a user's built layers. Afterwards the list holds what that was."""
    users = [
        vars(own) for own in keras_names.all_layers(operation) if own.built and is_users_class(type(own))
    ]
    before = [
        (own, dict(own), {n: _entries(v) for n, v in own.items() if _is_changeable(n, v)}) for own in users
    ]
    left: list[object] = []
    try:
        yield left
    finally:
        for attributes, old, contents in before:
            for name, value in list(attributes.items()):
                if value is not old.get(name) and not _is_kerass_own(name):
                    left.append(value)
                    attributes.update({name: old[name]}) if name in old else attributes.pop(name)
            for name, content in contents.items():
                left += _refill(old[name], content)


def is_users_class(kind: type) -> bool:
    return not (keras_names.is_builtin(kind) or kind.__module__.startswith("varseq_tf."))


def _is_kerass_own(name: str) -> bool:
    return name.startswith("_self_") or name in ("_called", "_inbound_nodes", "_outbound_nodes", "_tracker")


def _is_changeable(name: str, value: object) -> bool:
    return isinstance(value, list | dict) and not _is_kerass_own(name)


def _entries(container: Any) -> dict[Any, object]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _refill(container: Any, old: dict[Any, object]) -> list[object]:
    """Gives a list or a dict its old entries, and returns the new ones."""
    new = [value for key, value in _entries(container).items() if value is not old.get(key)]
    if new:
        container.clear()
        container.update(old) if isinstance(container, dict) else container.extend(old.values())
    return new
