"""Matches the structures of losses, labels and weights that `compile` and `fit` take to a model's outputs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.losses.sequence_loss import SequenceLoss


class Output(NamedTuple):
    y_true: Nested
    y_pred: Batch
    weight: tf.Tensor | None


class Term(NamedTuple):
    """One compiled loss."""

    place: Nested  # the number of its output, or a structure of them
    path: tuple[Any, ...]  # to that output
    loss: SequenceLoss
    name: str
    weight: float | None


def _names(model: keras.Model, y_pred: Nested) -> list[str]:
    paths = [_joined(path) for path, _ in keras.tree.flatten_with_path(y_pred)]
    declared = getattr(model, "output_names", None)
    return list(declared) if declared and not isinstance(y_pred, dict) else paths


def _for_each_output(value: Any, names: Sequence[str], what: str, wanted: Sequence[bool] = ()) -> list[Any]:
    """One item for each output, from one item for all, a list, or a dict by name.

    A shorter list is spread over the `wanted` outputs.
    """
    if isinstance(value, dict):
        named = {_joined(path): item for path, item in keras.tree.flatten_with_path(dict(value))}
        if len(names) == 1 and names[0] not in named and (what == "labels" or len(named) == 1):
            return [value] if len(named) > 1 else list(named.values())
        if unknown := sorted(set(named) - set(names)):
            raise ValueError(
                f"Expected {what} for the outputs {list(names)}, got the unknown names {unknown}."
            )
        return [named.get(name) for name in names]
    items = keras.tree.flatten(value)
    if len(items) == len(names):
        return list(items)
    if len(items) == sum(wanted):
        remaining = iter(items)
        return [next(remaining) if flag else None for flag in wanted]
    if len(items) == 1:
        return list(items) * len(names)
    if len(names) == 1 and what == "labels":
        return [value]
    raise ValueError(f"Expected {what} for the {len(names)} output(s) {list(names)}, got {len(items)}.")


def terms(model: keras.Model, losses: Any, weights: Any, y_pred: Nested) -> list[Term]:
    names, flat = _names(model, y_pred), keras.tree.flatten(losses)
    numbers, places = _numbered(losses), _numbered(y_pred)
    is_one_each = len(flat) == len(names) and not (len(names) > 1 and _holds_a_joint_loss(losses, places))
    if (len(flat) == 1 or is_one_each) and (len(names) == 1 or not isinstance(losses, dict)):
        numbers = places if len(flat) > 1 else keras.tree.map_structure(lambda _: 0, places)
    elif isinstance(losses, dict):
        by_name = {name: index for index, name in enumerate(names)}
        places = by_name | places if isinstance(places, dict) else by_name
    elif len(names) == 1:
        places = []  # Keras would use only the first of several losses here.
    try:
        found = list(_walk(numbers, places, ()))
    except (LookupError, TypeError) as error:
        message = f"Expected losses for the {len(names)} output(s) {names}, got {model.loss}."
        raise ValueError(message) from error
    # The weights are one for each output, unless they are laid out as the losses, or those are not.
    firsts, flat_weights = [keras.tree.flatten(place)[0] for place, *_ in found], keras.tree.flatten(weights)
    is_simple = len(set(firsts)) == len(found) and firsts == [place for place, *_ in found]
    if len(flat_weights) == len(flat) and (not is_simple or _numbered(weights) == _numbered(losses)):
        chosen = [flat_weights[number] for *_, number in found]
    else:
        chosen = [_for_each_output(weights, names, "losses")[first] for first in firsts]
    return [
        Term(place, path, flat[number], _name(place, path, names), weight)
        for (place, path, number), weight in zip(found, chosen, strict=True)
        if flat[number]
    ]


def _numbered(structure: Nested) -> Nested:
    return keras.tree.pack_sequence_as(structure, range(len(keras.tree.flatten(structure))))


def _walk(loss: Any, place: Nested, path: tuple[Any, ...]) -> Iterator[tuple[Nested, Any, int]]:
    """A list of losses gives all of them to a place that is laid out otherwise."""
    if not keras.tree.is_nested(loss):
        yield place, path, loss
        return
    goes_in = isinstance(loss, dict) or (
        isinstance(place, list | tuple) and not _holds_a_joint_loss(loss, place)
    )
    for key, own in loss.items() if isinstance(loss, dict) else enumerate(loss):
        yield from _walk(own, place[key], (*path, key)) if goes_in else _walk(own, place, path)


def _holds_a_joint_loss(loss: Any, place: Nested) -> bool:
    """As in Keras, that is shown by a list of losses for a tuple of outputs, or the other way round."""
    if not isinstance(loss, list | tuple) or not keras.tree.is_nested(place):
        return False
    if isinstance(place, list if isinstance(loss, list) else tuple):
        return False
    return any(map(keras.tree.is_nested, loss)) and _paths(loss) != _paths(place)


def _paths(structure: Nested) -> list[tuple[Any, ...]]:
    return [path for path, _ in keras.tree.flatten_with_path(structure)]


def _name(place: Nested, path: tuple[Any, ...], names: list[str]) -> str:
    if isinstance(place, int):
        return names[place]
    return _joined(path) or "_".join(
        place if isinstance(place, dict) else (names[number] for number in keras.tree.flatten(place))
    )


def _joined(path: Sequence[object]) -> str:
    return "/".join(map(str, path))


def name_in_keras(model: keras.Model, term: Term) -> str:
    """Keras names an output in a list after its layer, or else after its loss."""
    if not (isinstance(term.place, int) and term.path and isinstance(term.path[-1], int)):
        return term.name
    declared = getattr(model, "output_names", None)
    return _joined([*term.path[:-1], declared[term.place] if declared else term.loss.name])


def outputs(model: keras.Model, found: list[Term], y: Nested, y_pred: Nested, weight: Nested) -> list[Output]:
    names, used = _names(model, y_pred), keras.tree.flatten([term.place for term in found])
    wanted = [index in used for index in range(len(names))]
    labels = _for_each_output(y, names, "labels", wanted)
    weights = _for_each_output(weight, names, "weights", wanted)
    return list(map(Output, labels, keras.tree.flatten(y_pred), weights))
