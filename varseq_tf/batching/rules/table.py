"""The table of rules. Each gets a call, an operation and its values, and gives values or raises NoRule."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from varseq_tf.batching.values import Value

_Rule = TypeVar("_Rule", bound=Callable[..., Value | list[Value]])

RULES: dict[str, Callable[..., Value | list[Value]]] = {}
SIZE_INPUTS: dict[str, Sequence[int]] = {}  # those that are shapes or bounds, and so stay symbols


def rule(types: str, sizes: Sequence[int] = ()) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(types.split(), function))
        SIZE_INPUTS.update(dict.fromkeys(types.split(), sizes))
        return function

    return register
