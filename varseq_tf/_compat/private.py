"""Looks private names up, so that a missing one gives an error or a warning, never a wrong number."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

# The oldest and the newest releases that the tests have run on.
_TESTED = {"Keras": (keras, (3, 15), (3, 16)), "TensorFlow": (tf, (2, 16), (2, 22))}
_REMEDY = "Install a tested release: " + " and ".join(
    "{} {}.{} to {}.{}".format(name, *oldest, *newest) for name, (_, oldest, newest) in _TESTED.items()
)


class Unsupported(RuntimeError):
    def __init__(self, message: str) -> None:
        super().__init__(message if _REMEDY in message else f"{message} {_REMEDY}.")


def release(library: Any) -> tuple[int, ...]:
    return tuple(map(int, library.__version__.split(".")[:2]))


def warn_if_newer() -> None:
    if newer := [f"{n} {own.__version__}" for n, (own, _, last) in _TESTED.items() if release(own) > last]:
        warnings.warn(
            f"varseq_tf has not been tested on {' or '.join(newer)}. Run vs.testing.check_invariance on your "
            f"models. {_REMEDY}, to be sure.",
            stacklevel=2,
        )


def get(owner: object, name: str) -> Any:
    """An attribute of an object, or of the module whose name is given."""
    try:
        if isinstance(owner, str):
            owner = sys.modules.get(owner) or importlib.import_module(owner)
        return getattr(owner, name)
    except (AttributeError, ImportError):
        raise lacking(name) from None


def method(name: str) -> Callable[..., Any]:
    """A function that calls that method of its first argument."""
    return lambda owner, *args, **kwargs: get(owner, name)(*args, **kwargs)


def function(module: str, name: str) -> Callable[..., Any]:
    """A function of that module, which is looked up when it is called."""
    return functools.partial(method(name), module)


def lacking(name: str) -> Unsupported:
    return Unsupported(
        f"varseq_tf needs `{name}`, which it does not find in Keras {keras.__version__} with TensorFlow "
        f"{tf.__version__}."
    )


def allow(fast_path: str, *needs: tuple[object, str]) -> bool:
    """Whether each owner has all its names, given with spaces between. If not, it warns."""
    try:
        for owner, names in needs:
            for name in names.split():
                get(owner, name)
    except Unsupported as problem:
        warnings.warn(f"Keras's own, slower {fast_path} is used. {problem}", stacklevel=2)
        return False
    return True
