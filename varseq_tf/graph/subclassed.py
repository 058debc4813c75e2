"""A subclassed model has no graph. So its call is one site, which is made for the inputs that it gets."""

import warnings
from collections.abc import Callable
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import evidence
from varseq_tf.batching.tracing import Spec
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import calls, plans
from varseq_tf.graph.calls import Form
from varseq_tf.graph.plans import Known, Site

_MOST_SITES = 16  # Plain arguments, such as a temperature, may be new at each call.


class Opens:
    """Marks a model that takes the routes if it has a `call` of its own."""


def is_subclassed(model: keras.Layer) -> bool:
    return (
        isinstance(model, Opens)
        and calls.is_users(model)
        and not isinstance(model, keras.Sequential)
        and plans.graph_of(model) is None
    )


@tf.autograph.experimental.do_not_convert
def takes_routes(model: keras.Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call has real sequences, or dense input in which the model finds the padding itself."""
    if not is_subclassed(model) or getattr(model, "takes_ragged", False) or kwargs.get("mask") is not None:
        return False
    leaves = keras.tree.flatten((args, kwargs))
    if tf.is_tensor(kwargs.get("training")) or any(isinstance(own, keras.KerasTensor) for own in leaves):
        return False
    tensors = [own for own in leaves if tf.is_tensor(own) or isinstance(own, np.ndarray)]
    if not tensors or not all(
        isinstance(own, np.ndarray) or (isinstance(own, Batch) and own.shape.rank is not None)
        for own in tensors
    ):
        return False
    return any(map(sequences.has_lengths, tensors)) or any(
        map(calls.makes_mask, keras_names.all_layers(model))
    )


@tf.autograph.experimental.do_not_convert
def site_for(
    model: keras.Model, args: tuple[Any, ...], kwargs: dict[str, Any], *, like: Nested = None
) -> tuple[Site, list[Batch]]:
    """The site and its inputs. It builds the model.

    Args:
        like: Specs of the first argument that say which of its dense tensors are sequences.
    """
    leaves = [
        tf.convert_to_tensor(own) if isinstance(own, np.ndarray) else own
        for own in keras.tree.flatten((args, kwargs))
    ]
    values = [own for own in leaves if tf.is_tensor(own)]
    declared = iter(
        [isinstance(spec, tf.RaggedTensorSpec) for spec in keras.tree.flatten(like)]
        if like is not None
        else ()
    )
    has_lengths = any(map(sequences.has_lengths, values))
    facts = [_fact(value, next(declared, not has_lengths and _may_have_steps(value))) for value in values]
    rows = next((value.shape[0] for value, fact in zip(values, facts, strict=True) if fact), None)
    symbols = iter([_symbol(value, fact, rows) for value, fact in zip(values, facts, strict=True)])
    arguments = keras.tree.pack_sequence_as(
        (args, kwargs), [next(symbols) if tf.is_tensor(own) else own for own in leaves]
    )
    sites, warned = _kept(model).sites, _kept(model).warned
    key = evidence.frozen(arguments, lambda own: (own.shape, own.dtype)), tuple(facts)
    if not model.built:
        with warnings.catch_warnings(action="ignore"):  # One that runs only on ragged input is built later.
            keras_names.build(model, *arguments[0], **arguments[1])
    if key not in sites:
        if len(sites) == _MOST_SITES:
            sites.clear()
        site = Site(calls.ModelCall(model, *arguments), plans.Place(warned))
        site.learn(facts)
        sites[key] = site
    return sites[key], values


class _AddsLoss(keras.Layer):
    def __init__(self) -> None:
        super().__init__(name="add_loss", autocast=False)

    def compute_output_spec(self, loss: keras.KerasTensor, to: Callable[[tf.Tensor], None]) -> Nested:
        return keras.KerasTensor(loss.shape, loss.dtype)

    def call(self, loss: tf.Tensor, to: Callable[[tf.Tensor], None]) -> tf.Tensor:
        to(loss)
        return loss


class _Kept:
    """What a model keeps from call to call."""

    def __init__(self, model: keras.Model) -> None:
        self.sites: dict[object, Site] = {}
        self.warned: set[object] = set()
        self.loss_layer, self.add_loss = _AddsLoss(), model.add_loss


def _kept(model: keras.Model) -> _Kept:
    if "_varseq_kept" not in vars(model):
        vars(model)["_varseq_kept"] = _Kept(model)  # untracked: it is no state to save
    return cast(_Kept, vars(model)["_varseq_kept"])


def add_symbolic_loss(model: keras.Model, loss: keras.KerasTensor) -> None:
    """While the model is opened, this becomes one of its calls."""
    _kept(model).loss_layer(loss, to=_kept(model).add_loss)


def as_streamed(inputs: Nested) -> Nested:
    """Specs for `like`, by which all that may have steps are sequences."""

    def spec(value: Batch) -> tf.TypeSpec:
        return tf.RaggedTensorSpec([None, None]) if _may_have_steps(value) else tf.TensorSpec(None)

    return keras.tree.map_structure(spec, inputs)


def latest_site(model: keras.Model) -> Site | None:
    return next(reversed(_kept(model).sites.values()), None)


def example(spec: tf.TypeSpec) -> Batch:
    """A tensor of that spec, in a graph that is never run."""
    with tensorflow_names.scratch_graph():
        return Spec(tuple(spec.shape), spec.dtype, isinstance(spec, tf.RaggedTensorSpec)).placeholder()


def _may_have_steps(value: Batch) -> bool:
    """For dense input: ids [rows, steps], or features [rows, steps, ...]."""
    return bool(
        value.shape.rank > (2 if value.dtype.is_floating else 1) or value.shape[1:2].as_list() == [None]
    )


def _fact(value: Batch, is_sequence: bool) -> Known | None:
    if form := calls.form_of(value):
        return Known(form, True, nested=form.depth > 1)
    return Known(Form(False), False) if is_sequence else None


def _symbol(value: Batch, fact: Known | None, rows: int | None) -> keras.KerasTensor:
    """A tensor whose first axis is not as long as the rows is the same for all of them."""
    has_rows = fact or (value.shape.rank and (None in (rows, value.shape[0]) or rows == value.shape[0]))
    unknown = 1 + fact.form.depth if fact else int(bool(has_rows))
    return keras.KerasTensor((*[None] * unknown, *value.shape[unknown:]), value.dtype.name, name="input")
