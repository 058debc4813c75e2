"""The signatures of an export: `serving_default`, `ragged`, `examples`, `stream`, `serve`, and one row."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.graph import chunked, feeding, running, sites
from varseq_tf.ops import checks, segments, sequences, targets
from varseq_tf.ops.aliases import Nested
from varseq_tf.ops.sequences import Batch
from varseq_tf.serving import asking, ports, requests
from varseq_tf.serving.ports import Port
from varseq_tf.serving.requests import Request

_StateSpecs = dict[sites.Site, list[tf.TensorSpec]]


class Signature(NamedTuple):
    specs: list[tf.TensorSpec]
    answer: Callable[[Request], Request]
    ask: Callable[[list[Batch]], Request]  # the request for these inputs of the model
    states: Sequence[str] = ()  # the names that are both sent and returned

    def function(self, target: targets.Target) -> tf.types.experimental.PolymorphicFunction:
        def signature(*tensors: tf.Tensor) -> Request:
            pairs = zip(self.specs, tensors, strict=True)
            with targets.using(target):
                # ONNX Runtime and LiteRT check a request's shapes themselves.
                return self.answer(
                    {s.name: t if target.is_converted else requests.shaped(t, s) for s, t in pairs}
                )

        # Not a concrete function: a user's own tf.function inside is traced afresh only while saving.
        return tf.function(signature, input_signature=self.specs, autograph=False)


class Signatures:
    def __init__(self, model: keras.Model, input_signature: Nested, *, must_stream: bool = False) -> None:
        feeding.refuse_dropped_masks(model)
        self.model = model
        self._visit: running.Visit | None = None
        self._stepper = None
        try:
            self._stepper = chunked.stepper(model)
        except chunked.CannotStream:
            if must_stream:
                raise
        self._specs = ports.input_specs(model, input_signature)
        self.ports = ports.inputs(model, self._specs)

    def watched_by(self, visit: running.Visit) -> "Signatures":
        watched = copy.copy(self)
        watched._visit = visit
        return watched

    def serve(self, target: targets.Target) -> tf.types.experimental.PolymorphicFunction:
        """For Python callers: the model's inputs and outputs as they are, every sequence ragged."""

        def serve(inputs: Nested) -> Nested:
            with targets.using(target):
                return self.run(keras.tree.flatten(inputs))[0]

        return tf.function(serve, input_signature=[self._specs], autograph=False)

    def all(self) -> dict[str, Signature]:
        flat = [spec for port in self.ports for spec in requests.specs(port, padded=False)]
        examples = [tf.TensorSpec([None], tf.string, "examples")]
        named = {
            "serving_default": self.padded(stream=False),
            "ragged": Signature(flat, self._flat, functools.partial(self._ask, asking.flat, [])),
            "examples": Signature(examples, self._examples, functools.partial(asking.examples, self.ports)),
        }
        return named if self._stepper is None else named | {"stream": self.padded(stream=True)}

    def padded(self, *, stream: bool) -> Signature:
        def answer(request: Request, states: chunked.States | None) -> tuple[Request, chunked.States]:
            inputs = [requests.from_padded(port, request) for port in self.ports]
            # The client has sent the padding, so padding again takes no more memory than the request.
            with targets.using(dataclasses.replace(targets.current(), limits_padding=False)):
                outputs, states = self.run(inputs, states)
            given = [request.get(f"{port.prefix}sequences") for port in self.ports]
            return self._reply(outputs, padded=True, like=given), states

        specs = [spec for port in self.ports for spec in requests.specs(port, padded=True)]
        return self._signature(specs, answer, asking.padded, stream)

    def one_row(self, *, stream: bool) -> Signature:
        """Takes no lengths, since one row needs no padding. Nor is the reply padded."""
        specs = [requests.specs(port, padded=True)[0] for port in self.ports]

        def answer(request: Request, states: chunked.States | None) -> tuple[Request, chunked.States]:
            inputs = [request[spec.name] for spec in specs]
            if not targets.current().is_converted:  # The check compares the file with the ragged model.
                pairs = zip(inputs, self.ports, strict=True)
                inputs = [tf.RaggedTensor.from_tensor(x) if port.depth else x for x, port in pairs]
            outputs, states = self.run(inputs, states)
            reply = self._reply(outputs, padded=True)
            return {name: own for name, own in reply.items() if name.endswith("outputs")}, states

        signature = self._signature(specs, answer, asking.one_row, stream)
        return signature._replace(
            specs=[tf.TensorSpec([1, *spec.shape[1:]], spec.dtype, spec.name) for spec in signature.specs]
        )

    def _signature(
        self,
        specs: list[tf.TensorSpec],
        answer: Callable[[Request, chunked.States | None], tuple[Request, chunked.States]],
        ask: Callable[[Port, Batch], Request],
        stream: bool,
    ) -> Signature:
        by_site = self._state_specs if stream else {}
        states = list(itertools.chain.from_iterable(by_site.values()))

        def with_states(request: Request) -> Request:
            given = {site: [request[spec.name] for spec in own] for site, own in by_site.items()}
            reply, new = answer(request, given if stream else None)
            for site, own in by_site.items():
                reply |= {spec.name: ports.for_wire(s) for spec, s in zip(own, new[site], strict=True)}
            return reply

        names = [spec.name for spec in states]
        return Signature(specs + states, with_states, functools.partial(self._ask, ask, states), names)

    def _ask(
        self, ask: Callable[[Port, Batch], Request], states: list[tf.TensorSpec], inputs: list[Batch]
    ) -> Request:
        request = {name: own for part in map(ask, self.ports, inputs) for name, own in part.items()}
        for spec in states:
            shape = [inputs[0].shape[0], *(size or 0 for size in spec.shape[1:])]
            request[spec.name] = tf.zeros(shape, spec.dtype)
        return request

    def run(self, inputs: list[Batch], states: chunked.States | None = None) -> tuple[Nested, chunked.States]:
        """With `states`, the inputs are one chunk of a stream. An empty dict starts it."""
        if len(inputs) > 1:
            rows = tf.stack(list(map(sequences.row_count, inputs)))
            message = "Expected the same number of rows in all inputs, got {}."
            inputs = checks.require(inputs, tf.reduce_all(rows == rows[0]), message, rows)
        x = keras.tree.pack_sequence_as(self._specs, inputs)
        new_states: chunked.States = {}
        if self._stepper is not None and states is not None:
            outputs, new_states = self._stepper(self.model, x, states or None, self._visit)
        elif sites.graph_of(self.model) is not None:
            outputs = running.run(self.model, x, training=False, visit=self._visit)
        else:
            with keras_names.no_warning_of_lost_mask(self.model):
                outputs = self.model(feeding.feed(self.model, x), training=False)
        return keras.tree.map_structure(
            lambda t: ports.for_wire(sequences.real_steps(t)), outputs
        ), new_states

    def _flat(self, request: Request) -> Request:
        return self._reply(self.run([requests.from_flat(p, request) for p in self.ports])[0], padded=False)

    def _examples(self, request: Request) -> Request:
        inputs = [requests.from_examples(port, request["examples"]) for port in self.ports]
        return self._reply(self.run(inputs)[0], padded=True)

    def _reply(self, outputs: Nested, *, padded: bool, like: Sequence[tf.Tensor | None] = ()) -> Request:
        reply = {}
        prefixes = ports.output_prefixes(self.model, outputs)
        for index, (prefix, output) in enumerate(zip(prefixes, keras.tree.flatten(outputs), strict=True)):
            if not isinstance(output, tf.RaggedTensor):
                reply[f"{prefix}outputs"] = output
                continue
            source = ports.source_of(self.model, index) if like else None
            width = None
            if source is not None and like[source] is not None:
                width = tf.maximum(
                    tf.shape(like[source], tf.int64)[1], segments.longest(output.row_lengths())
                )
            reply[f"{prefix}outputs"] = sequences.pad(output, width) if padded else output.flat_values
            reply[f"{prefix}output_lengths"] = output.row_lengths()
            if output.ragged_rank > 1:
                inner = output.with_values(output.values.row_lengths())
                reply[f"{prefix}inner_output_lengths"] = (
                    sequences.pad(inner, width) if padded else inner.values
                )
        return reply

    @functools.cached_property
    def _state_specs(self) -> _StateSpecs:
        specs, names = {}, (f"state_{index}" for index in itertools.count())

        def trace(*inputs: Batch) -> None:
            for site, states in self.run(list(inputs), {})[1].items():
                sent = map(ports.for_wire, states)
                specs[site] = [tf.TensorSpec([None, *s.shape[1:]], s.dtype, next(names)) for s in sent]

        # As if saving, so that a user's own tf.function does not keep this trace for use in this process.
        with (
            tensorflow_names.as_if_saving(),
            targets.using(targets.Target(exporting=True, keeps_state=False)),
        ):
            tf.function(trace, autograph=False).get_concrete_function(*(port.spec for port in self.ports))
        return specs
