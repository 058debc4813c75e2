"""Says which engine each recurrent layer runs on."""

import keras

from varseq_tf import hooks
from varseq_tf.layers.recurrent import Recurrent


def explain(model: keras.Layer) -> str:
    """One line for each recurrent layer of a model, at any depth: its engine here, and why.

    >>> print(vs.explain(vs.layers.LSTM(8, engine="portable", name="encoder")))
    encoder (LSTM): portable engine, because it was asked for.
    """
    if not isinstance(model, keras.Layer):
        raise ValueError(f"Expected a Keras model or layer, got {model!r}.")
    lines = []
    for layer in hooks.all_layers(model):
        title = f"{layer.name} ({type(layer).__name__})"
        if isinstance(layer, Recurrent):
            try:
                choice = layer.choose_engine()
                lines.append(f"{title}: {choice.name} engine, because {choice.reason}.")
            except ValueError as error:
                lines.append(f"{title}: will fail. {error}")
        elif isinstance(layer, keras.layers.RNN):
            lines.append(f"{title}: a stock Keras layer, which runs on none of these engines.")
    return "\n".join(lines) or f"{model.name} has no recurrent layers."
