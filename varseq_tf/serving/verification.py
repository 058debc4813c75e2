"""Runs a finished export on hard rows, and compares its replies with what the model gives for whole rows."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import hard_rows, tracing
from varseq_tf.flat import segments
from varseq_tf.flat.aliases import Nested
from varseq_tf.serving import ports
from varseq_tf.serving.requests import Request
from varseq_tf.serving.signatures import Signature, Signatures
from varseq_tf.serving.trials import CHUNKS, Trial

Reply = Mapping[str, tf.Tensor | np.ndarray]
Runtime = Callable[..., Reply]  # takes the named tensors of a request
_Expect = Callable[[Nested], Request]  # what a reply should hold, given the outputs for whole rows
_Replies = Iterator[tuple[Reply, _Expect]]


class Failure(ValueError):
    """The export does not do what the model does."""


def check(signatures: Signatures, served: Sequence[tuple[Signature, Runtime]], trials: list[Trial]) -> None:
    for index, (signature, runtime) in enumerate(served):
        for trial in trials[: 2 if index else None]:  # The first has tried the model's own operations.
            for reply, expect in replies(signatures, signature, runtime, trial):
                _compare(signatures, reply, expect, trial, trials)


def replies(signatures: Signatures, signature: Signature, runtime: Runtime, trial: Trial) -> _Replies:
    return (_whole if signature.states is None else _in_chunks)(signatures, signature, runtime, trial)


def _compare(
    signatures: Signatures, reply: Reply, expect: _Expect, trial: Trial, trials: list[Trial]
) -> None:
    model = signatures.model
    activations = [getattr(own, "activation", None) for own in keras_names.all_layers(model)]

    def reruns(name: str) -> list[tf.Tensor]:
        outputs = hard_rows.reruns(model, lambda inputs: signatures.run(inputs)[0], trial.inputs)
        return [expect(own)[name] for own in outputs]

    for name, expected in expect(trial.outputs).items():
        if not hard_rows.difference(reply[name], expected, share := hard_rows.tolerance(model)):
            continue
        # Runtimes compute a sigmoid to about 1e-7, however small it is. Other outputs may not be lost whole.
        most = max(hard_rows.scale(signatures.reply(own.outputs, padded=True).get(name, 0)) for own in trials)
        floor = 1e-6 if keras.activations.sigmoid in activations or not most else min(1e-6, most / 10)
        if problem := hard_rows.difference(
            reply[name], expected, share, floor, functools.partial(reruns, name)
        ):
            raise Failure(
                f"The export does not give the model's numbers: its `{name}` {problem}. Run "
                "vs.testing.check_invariance, and look for a layer that acts differently when traced or "
                "when run in chunks. In a trace, `x.shape[1]` is None."
            )


def _send(runtime: Runtime, request: Request) -> Reply:
    if isinstance(reply := tracing.attempt(lambda: runtime(**request)), Exception):
        hint = " In a trace, `x.shape[1]` is None." if "shape" in str(reply) else ""
        raise Failure(f"The export fails on rows that the model takes: {reply}{hint}") from reply
    return reply


def _whole(_: Signatures, signature: Signature, runtime: Runtime, trial: Trial) -> _Replies:
    request = signature.ask(trial.inputs)
    yield _send(runtime, request), lambda outputs: signature.reply(outputs, request)


def _in_chunks(signatures: Signatures, signature: Signature, runtime: Runtime, trial: Trial) -> _Replies:
    """An output that has steps is compared chunk by chunk. Any other is known only at the end."""
    stepper, flat = signatures.stepper, keras.tree.flatten(trial.outputs)
    assert stepper is not None
    prefixes, states = ports.output_prefixes(signatures.model, trial.outputs), Request()
    spans: dict[str, Any] = {}  # the steps of each output that the latest chunk gave
    cuts = dict(zip(prefixes, stepper.cuts_output, strict=True))
    # The scores of several heads have their steps on a later axis, and are left out.
    stepped = [
        p for p, own in zip(prefixes, flat, strict=True) if cuts[p] and own.shape[1:2].as_list() == [None]
    ]

    def expect(outputs: Nested) -> Request:
        pairs = zip(prefixes, keras.tree.flatten(outputs), strict=True)
        parts = [segments.cut_rows(own, *spans[prefix]) if prefix in spans else own for prefix, own in pairs]
        known = stepped + [own for own in prefixes if is_last and not cuts[own]]
        full = signature.reply(keras.tree.pack_sequence_as(outputs, parts), request).items()
        return {name: own for name, own in full if re.sub("(inner_)?output(s|_lengths)$", "", name) in known}

    for chunk in range(CHUNKS):
        inputs = [
            segments.cut_rows(own, *(own.row_lengths() * n // CHUNKS for n in (chunk, chunk + 1)))
            if is_cut
            else own
            for own, is_cut in zip(trial.inputs, stepper.cuts_input, strict=True)
        ]
        if (is_last := chunk == CHUNKS - 1) or all(map(tf.size, inputs)):
            reply = _send(runtime, request := signature.start(inputs) | states)
            states = {spec.name: tf.constant(reply[spec.name]) for spec in signature.state_specs}
            for prefix in stepped:
                done = spans[prefix][1] if prefix in spans else 0
                count = reply.get(f"{prefix}output_lengths", reply[f"{prefix}outputs"].shape[1])
                spans[prefix] = done, 2**40 if is_last else done + count
            yield reply, expect
