"""Exports a model and calls the result as a client would, alike for every target."""

import numpy as np
import tensorflow as tf

import varseq_tf as vs

TARGETS = {
    "portable": {},
    "native": {"engine": "native"},
    "onnx": {"format": "onnx"},
    "litert": {"format": "litert"},
}


def export(model, path, target, stream=False):
    vs.export(model, path, stream=stream, **TARGETS[target])
    return Served(path, target, stream)


class Served:
    def __init__(self, path, target, stream=False):
        self.target = target
        if target == "onnx":
            import onnxruntime

            self.session = onnxruntime.InferenceSession(path)
            types = {"tensor(float)": "float32", "tensor(double)": "float64"}
            self.inputs = {
                own.name: (own.shape, types.get(own.type, own.type[7:-1]))
                for own in self.session.get_inputs()
            }
        elif target == "litert":
            from ai_edge_litert.interpreter import Interpreter

            self.function = Interpreter(str(path)).get_signature_runner()
            details = self.function.get_input_details()
            self.inputs = {n: (own["shape_signature"].tolist(), own["dtype"]) for n, own in details.items()}
        else:
            self.loaded = tf.saved_model.load(path)
            self.use("stream" if stream else "serving_default")

    def use(self, signature):
        self.function = self.loaded.signatures[signature]
        specs = self.function.structured_input_signature[1]
        self.inputs = {name: (own.shape, own.dtype.name) for name, own in specs.items()}

    def request(self, **tensors):
        tensors = {name: np.asarray(own, self.inputs[name][1]) for name, own in tensors.items()}
        if self.target != "onnx":
            return {name: np.asarray(own) for name, own in self.function(**tensors).items()}
        names = [own.name.removesuffix("_out") for own in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, tensors), strict=True))

    def __call__(self, x, chunk=None):
        """The outputs for a batch. Either may be a dict by name. The first input is cut into chunks."""
        named = {f"{name}_": own for name, own in x.items()} if isinstance(x, dict) else {"": x}
        if self.target != "litert":
            return self._run(named, chunk)
        count = next(iter(named.values())).shape[0]
        rows = [self._run({n: own[i : i + 1] for n, own in named.items()}, chunk) for i in range(count)]
        return tf.nest.map_structure(lambda *parts: [own[0] for own in parts], *rows)

    def _run(self, named, chunk):
        (first, x), replies = next(iter(named.items())), []
        states = {
            name: np.zeros([x.shape[0], *(max(n, 0) if isinstance(n, int) else 0 for n in shape[1:])])
            for name, (shape, _) in self.inputs.items()
            if name.startswith("state_")
        }
        for part in (list(vs.data.chunks(x, steps=chunk)) if chunk and x.shape[0] else []) or [x]:
            reply = self.request(**self._padded(named | {first: part}), **states)
            states = {name: reply[name] for name in states}
            replies.append(reply)
        prefixes = [name.removesuffix("outputs") for name in reply if name.endswith("outputs")]
        outputs = {prefix[:-1]: self._joined(replies, prefix) for prefix in prefixes}
        return outputs.get("", outputs)

    def _joined(self, replies, prefix):
        pieces = [tf.constant(reply[f"{prefix}outputs"]) for reply in replies]
        if (lengths := f"{prefix}output_lengths") in replies[0]:
            pieces = [
                tf.RaggedTensor.from_tensor(a, b[lengths]) for a, b in zip(pieces, replies, strict=True)
            ]
        is_per_step = lengths in replies[0] or (self.target == "litert" and pieces[-1].shape.rank == 3)
        return tf.concat(pieces, 1) if is_per_step else pieces[-1]

    def _padded(self, named):
        """With a spare column, and junk in the padding."""
        request = {}
        for prefix, own in named.items():
            if not isinstance(own, tf.RaggedTensor):
                request[f"{prefix}inputs"] = own
            elif self.target == "litert":
                request[f"{prefix}sequences"] = own.flat_values[None]
            else:
                shape = own.bounding_shape().numpy() + (np.arange(own.shape.rank) == 1)
                junk = np.nan if own.dtype.is_floating else -7
                request[f"{prefix}sequences"] = own.to_tensor(junk, shape=shape)
                request[f"{prefix}lengths"] = own.row_lengths()
                if own.ragged_rank == 2:
                    request[f"{prefix}inner_lengths"] = own.row_lengths(2).to_tensor(-1, shape=shape[:2])
        return request
