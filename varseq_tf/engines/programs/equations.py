"""The equation of an einsum, with one letter for each axis."""

import itertools
from collections.abc import Sequence

import tensorflow as tf


def spelled_out(equation: str, shapes: Sequence[tf.TensorShape]) -> list[str]:
    """The terms and then the result, with no `...`.

    An axis of size 1 that is broadcast gets a letter of its own, so each letter stands for one size.
    """
    *terms, result = equation.replace("->", ",").split(",")
    unused = (letter for letter in map(chr, itertools.count(ord("a"))) if letter not in equation)
    hidden = [  # the sizes that each `...` stands for, last first
        list(shape)[term.index("...") :][: shape.rank - len(term) + 3][::-1] if "..." in term else []
        for term, shape in zip(terms, shapes, strict=True)
    ]
    shared, spelled = "", [""] * len(terms)
    for sizes in itertools.zip_longest(*hidden, fillvalue=0):
        shared = next(unused) + shared
        is_wide = any(size and size > 1 for size in sizes)
        for index, size in enumerate(sizes):
            if size != 0:
                spelled[index] = (next(unused) if size == 1 and is_wide else shared[0]) + spelled[index]
    pairs = zip([*terms, result], [*spelled, shared], strict=True)
    return [term.replace("...", letters) for term, letters in pairs]
