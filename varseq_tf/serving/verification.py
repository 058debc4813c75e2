"""Runs a finished export on hard rows, and compares its replies with what the model gives for whole rows."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import entry, running
from varseq_tf.ops import hard_rows, segments, tracing
from varseq_tf.ops.aliases import Batch, Nested
from varseq_tf.serving import ports
from varseq_tf.serving.requests import Request
from varseq_tf.serving.signatures import Signature, Signatures

Reply = Mapping[str, tf.Tensor | np.ndarray]
Runtime = Callable[..., Reply]  # takes the named tensors of a request
_CHUNKS = 3


class Failure(ValueError):
    """The export does not do what the model does."""


class Trial(NamedTuple):
    inputs: list[Batch]
    outputs: Nested
    inner: list[Any]  # each call, with its outputs


def batches(signatures: Signatures) -> list[Trial]:
    """A model may need short rows for its positions, or long ones for its pooling, so several are tried."""
    candidates = [(24, 0, 3, 11, 3), (5, 0, 2, 2), (2, 1), (32, 24), (512, 384)]
    return first_usable(signatures, candidates, harder=True)


def single_rows(signatures: Signatures) -> list[Trial]:
    """Without those that give no output, which LiteRT cannot return."""
    trials = first_usable(signatures, [(24,), (3,), (1,), (512,)], harder=True) + first_usable(
        signatures, [(3,)]
    )
    return list(filter(_has_output, trials))


def first_usable(
    signatures: Signatures, candidates: Sequence[Sequence[int]], *, harder: bool = False
) -> list[Trial]:
    """The tame trial at the first lengths for which the model gives an output, or else runs at all."""

    def run(lengths: Sequence[int], *level: Any) -> Trial:
        inner: list[Any] = []
        with hard_rows.no_effects(), tf.device("CPU:0"):  # A GPU takes ids that are out of range.
            inputs = entry.made_up(
                signatures.model, [port.spec for port in signatures.ports], lengths, *level
            )
            outputs, _ = signatures.run(inputs, visit=running.recorder(inner))
        return Trial(inputs, outputs, inner)

    found = []
    for lengths in candidates:
        if isinstance(tame := tracing.attempt(run, lengths), Trial):
            found.append((functools.partial(run, lengths), tame))
            if _has_output(tame):
                found.reverse()
                break
    return list(hard_rows.harder(*found[0])) if found and harder else [tame for _, tame in found[:1]]


def _has_output(trial: Trial) -> bool:
    return all(tf.size(own) for own in keras.tree.flatten(trial.outputs))


def check(signatures: Signatures, served: Sequence[tuple[Signature, Runtime]], trials: list[Trial]) -> None:
    model = signatures.model
    if not trials:
        warnings.warn(
            f"Model '{model.name}' gives no result for any made-up input, so its export was loaded but not "
            "run. Compare the two on real rows before you serve it.",
            stacklevel=4,
        )
    # Runtimes compute a sigmoid to about 1e-7, however small it is. Other outputs have no such excuse.
    squashes = any(
        getattr(own, "activation", None) is keras.activations.sigmoid for own in keras_names.all_layers(model)
    )
    scales = [
        [hard_rows.scale(getattr(t, "flat_values", t)) for t in keras.tree.flatten(own.outputs)]
        for own in trials
    ]
    floor = (
        1e-6 if squashes else min([1e-6, *(max(own) / 10 for own in zip(*scales, strict=True) if max(own))])
    )
    for index, (signature, runtime) in enumerate(served):
        for trial in trials[: 2 if index else None]:  # The first has tried the model's own operations.
            again = functools.cache(
                functools.partial(hard_rows.reruns, model, lambda x: signatures.run(x)[0], trial.inputs)
            )
            for reply, expect in _replies(signatures, signature, runtime, trial):
                for name, expected in expect(trial.outputs).items():

                    def others(name: str = name, expect: Any = expect, again: Any = again) -> list[tf.Tensor]:
                        return [expect(own)[name] for own in again()]

                    if problem := hard_rows.difference(
                        reply[name], expected, hard_rows.tolerance(model), floor, others
                    ):
                        raise Failure(
                            f"The export does not give the model's numbers: its `{name}` {problem}"
                            f"{' when run in chunks' * (signature.states is not None)}. Run vs.testing."
                            "check_invariance, and look for a layer that acts differently when traced."
                        )


def _replies(
    signatures: Signatures, signature: Signature, runtime: Runtime, trial: Trial
) -> Iterator[tuple[Reply, Callable[[Nested], Request]]]:
    """Each reply, with a function from the outputs for whole rows to what that reply should hold."""

    def ask(request: Request) -> Reply:
        if isinstance(reply := tracing.attempt(lambda: runtime(**request)), Exception):
            raise Failure(f"The export fails on rows that the model takes: {reply}") from reply
        return reply

    if signature.states is None or signatures.stepper is None:
        yield ask(request := signature.start(trial.inputs)), lambda outputs: signature.reply(outputs, request)
        return
    prefixes, states = ports.output_prefixes(signatures.model, trial.outputs), dict[str, tf.Tensor]()
    done: dict[str, Any] = dict.fromkeys(prefixes, 0)  # steps of each output so far
    for chunk in range(1, _CHUNKS + 1):
        inputs = [
            _cut(own, *(own.row_lengths() * n // _CHUNKS for n in (chunk - 1, chunk))) if cuts else own
            for own, cuts in zip(trial.inputs, signatures.stepper.cuts_input, strict=True)
        ]
        if chunk < _CHUNKS and not all(map(tf.size, inputs)):
            continue
        reply = ask(request := signature.start(inputs) | states)
        states = {spec.name: tf.constant(reply[spec.name]) for spec in signature.state_specs}
        wholes = dict(zip(prefixes, keras.tree.flatten(trial.outputs), strict=True))
        cut = [own for own, cuts in zip(prefixes, signatures.stepper.cuts_output, strict=True) if cuts]
        spans = {}
        for own in (
            own for own in cut if isinstance(wholes[own], tf.RaggedTensor) and wholes[own].shape[1] is None
        ):
            count = reply.get(f"{own}output_lengths", reply[f"{own}outputs"].shape[1])
            spans[own] = done[own], done[own] + count if chunk < _CHUNKS else 2**40
            done[own] = spans[own][1]
        # An output that does not come in chunks is known only at the end.
        known = [*spans, *(own for own in prefixes if own not in cut and chunk == _CHUNKS)]

        def expect(
            outputs: Nested, request: Request = request, spans: Any = spans, known: Any = known
        ) -> Request:
            pairs = zip(prefixes, keras.tree.flatten(outputs), strict=True)
            parts = [_cut(own, *spans[prefix]) if prefix in spans else own for prefix, own in pairs]
            full = signature.reply(keras.tree.pack_sequence_as(outputs, parts), request)
            return {
                name: own
                for name, own in full.items()
                if re.sub("(inner_)?output(s|_lengths)$", "", name) in known
            }

        yield reply, expect


def _cut(rows: tf.RaggedTensor, start: tf.Tensor | int, stop: tf.Tensor | int) -> tf.RaggedTensor:
    """Each row from its own start up to its own stop."""
    bounds = (tf.minimum(rows.row_starts() + own, rows.row_limits()) for own in (start, stop))
    return segments.spans(rows.values, *bounds)
