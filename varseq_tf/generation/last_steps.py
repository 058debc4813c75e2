"""Finds the calls at the end of a model that need only a prompt's last step, such as the one that scores."""

from collections.abc import Collection

import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch
from varseq_tf.graph import calls, chunked
from varseq_tf.graph.chunked import Path
from varseq_tf.graph.plans import Site
from varseq_tf.layers.base import SequenceLayer


def inputs_to_cut(stepper: chunked.Stepper) -> dict[Path, Collection[int]]:
    """The calls that treat each step by itself, as all after them do. With the inputs that have steps."""
    # The call that last decided which steps of a tensor are real. Tensors that share it end at the same step.
    deciders: dict[Path, Path] = {(): ()}
    for path, (site, makers) in stepper.links.items():
        found = {deciders[maker] for maker in makers.values()}
        deciders[path] = found.pop() if len(found) == 1 and not _may_mask(site) else path
    needed_whole: set[Path] = set()
    chosen: dict[Path, Collection[int]] = {}
    for path, (site, makers) in reversed(stepper.links.items()):
        is_stepwise = path not in stepper.stateful and path not in stepper.attending
        is_flat = all(
            fact and fact.form.depth == 1 for fact in [*site.facts, *(site.known[n] for n in makers)]
        )
        if is_stepwise and is_flat and deciders[path] != path and path not in needed_whole:
            chosen[path] = makers.keys()
        else:
            needed_whole.update(makers.values())
    return chosen


def cut(tensor: Batch) -> tf.RaggedTensor:
    """Each row's last real step, if it has one."""
    steps = sequences.from_input(tensor)
    ends = steps.row_splits[1:]
    return segments.spans(steps.values, tf.maximum(steps.row_splits[:-1], ends - 1), ends)


def _may_mask(site: Site) -> bool:
    return bool(site.masks) or any(
        calls.makes_mask(layer)
        or not (isinstance(layer, SequenceLayer) or keras_names.is_builtin(type(layer).compute_mask))
        for layer in keras_names.all_layers(site.operation)
    )
