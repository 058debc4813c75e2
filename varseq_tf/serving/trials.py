"""The rows that an export is checked on. They must reach every layer, or the check would show nothing."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import hard_rows, tracing
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import entry, running
from varseq_tf.serving.signatures import Signatures

CHUNKS = 3  # that a stream is sent. Each sequence in the model should have a step for each.
# A model may need short rows for its positions, or long ones for its pooling.
_LONG = [(2**power, 3 * 2 ** (power - 2)) for power in range(5, 18, 2)]
_BATCHES = [(24, 0, 3, 11, 3), (5, 0, 2, 2), (2, 1), *_LONG]
_SINGLE_ROWS = [(24,), (5,), (3,), (1,), *(lengths[:1] for lengths in _LONG)]
_LONGEST_AFTER_A_FAILURE, _MOST_NUMBERS = 2**13, 2**25


class Trial(NamedTuple):
    inputs: list[Batch]
    outputs: Nested
    inner: list[Any]  # each call, with its outputs


def batches(signatures: Signatures) -> list[Trial]:
    """The user's example, if there is one. Then made-up rows, the tamest first."""
    return _with_example(signatures, _BATCHES, [signatures.example] if signatures.example else [])


def single_rows(signatures: Signatures) -> list[Trial]:
    """Without those that leave a layer no steps, on which some of LiteRT's operators fail."""
    example = signatures.example or []
    count = int(sequences.row_count(example[0])) if example else 0
    rows = [[tensor[row : row + 1] for tensor in example] for row in range(count)]
    return list(filter(_reach, _with_example(signatures, _SINGLE_ROWS, rows) + short(signatures, [(3,)])))


def short(signatures: Signatures, candidates: Sequence[Sequence[int]]) -> list[Trial]:
    """The tame trial at the first lengths that reach every layer, or else that run at all, if any do."""
    found = []
    for lengths in candidates:
        if isinstance(trial := tracing.attempt(_made_up, signatures, lengths), Trial):
            if _reach(trial):
                return [trial]
            found.append(trial)
    return found[:1]


def _with_example(
    signatures: Signatures, candidates: Sequence[Sequence[int]], examples: list[list[Batch]]
) -> list[Trial]:
    trials = [_run(signatures, inputs) for inputs in examples]
    made_up, problem = _search(signatures, candidates)
    trials = sorted(trials + made_up, key=lambda trial: -_reach(trial))
    if not trials or not _reach(trials[0]):
        reason = "they give only NaN, or leave a layer with no steps" if trials else f"it fails: {problem}"
        raise ValueError(
            f"The export cannot be checked, since model '{signatures.model.name}' gives no result for "
            f"{'`example` or ' if examples else ''}made-up rows ({reason[:400]}). Pass a few real rows "
            "that it gives a result for, as in vs.export(model, path, example=x[:4])."
        )
    return trials


def _search(signatures: Signatures, candidates: Sequence[Sequence[int]]) -> tuple[list[Trial], object]:
    """The trials at the first lengths that reach far enough, or else the best. Also the first failure."""
    best: list[Trial] = []
    reached, longest, problem = 0, 0, None
    for lengths in candidates:
        if lengths[0] < 4 * longest:
            continue
        run = functools.partial(_made_up, signatures, lengths)
        if not isinstance(tame := tracing.attempt(run), Trial):
            problem = problem or tame
            if lengths[0] >= _LONGEST_AFTER_A_FAILURE:
                break
            continue
        trials = list(hard_rows.harder(run, tame))
        reach, longest = max(map(_reach, trials)), lengths[0]
        if reached and reach <= reached:  # Longer rows add nothing, as where a layer keeps two steps.
            break
        if reach or not best:
            best, reached = trials, reach
        if reach == CHUNKS or sum(int(tf.size(tensor)) for tensor in _tensors(tame)) > _MOST_NUMBERS:
            break
    return best, problem


def _made_up(signatures: Signatures, lengths: Sequence[int], *level: Any) -> Trial:
    with hard_rows.no_effects(), tf.device("CPU:0"):
        inputs = entry.made_up(signatures.model, [port.spec for port in signatures.ports], lengths, *level)
    return _run(signatures, inputs)


def _run(signatures: Signatures, inputs: list[Batch]) -> Trial:
    inner: list[Any] = []
    # On the CPU, since a GPU takes ids that are out of range. There, only an export can do without cuDNN.
    engines = [getattr(layer, "engine", None) for layer in keras_names.all_layers(signatures.model)]
    target = targets.Target(exporting="cudnn" in engines, keeps_state=False)
    with hard_rows.no_effects(), targets.using(target), tf.device("CPU:0"):
        outputs, _ = signatures.run(inputs, visit=running.recorder(inner))
    return Trial(inputs, outputs, inner)


def _tensors(trial: Trial) -> list[Batch]:
    results = keras.tree.flatten([trial.outputs, [outputs for _, outputs in trial.inner]])
    return [result for result in results if isinstance(result, tf.Tensor | tf.RaggedTensor)]


def _reach(trial: Trial) -> int:
    """The steps of the longest row, where the model leaves it the fewest, up to `CHUNKS`. 0 checks nothing.

    Sequences of whole numbers are left out, since a decoder may rightly read no label in any number of steps.
    """
    for output in keras.tree.flatten(trial.outputs):
        values = getattr(output, "flat_values", output)
        if values.dtype.is_floating and tf.reduce_all(tf.math.is_nan(values)):
            return 0
    reach = CHUNKS
    for tensor in _tensors(trial):
        if tensor.dtype.is_floating and isinstance(tensor, tf.RaggedTensor):
            longest = [int(segments.longest(lengths)) for lengths in tensor.nested_row_lengths()]
            reach = min(reach, max(longest) if all(longest) else 0)
    return reach
