"""What a `vs.Model` does with a metric that does not say whether it is for steps or for whole rows."""

import functools
import inspect
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.losses import single_steps, whole_rows

_OVER_CLASSES = ("categorical", "onehot", "cosine", "divergence", "pearson", "concordance")


def keras_name(metric: Any) -> str:
    """That of Keras's class or function, in lower case, and "" for any other."""
    if type(metric) is keras.metrics.MeanMetricWrapper:
        metric = keras_training.metric_function(metric)
    if isinstance(metric, keras.Loss):
        return keras_training.keras_loss_name(metric)
    definition = metric if inspect.isfunction(metric) else type(metric)
    return definition.__name__.lower() if keras_names.is_builtin(definition) else ""


def reads_classes(metric: Any) -> bool:
    return any(word in keras_name(metric) for word in _OVER_CLASSES)


def reads_last_axis(metric: keras.Metric) -> bool:
    """Whether it is one of Keras's that has its classes there."""
    return reads_classes(metric) and keras_training.metric_axis(metric) == -1


def takes_flat_steps(metric: keras.Metric, y_pred: Batch) -> bool:
    """Whether it is one of Keras's that reads no more than the features of a step."""
    if not keras_name(metric) or keras_training.metric_axis(metric) not in (-1, None):
        return False
    return not (reads_classes(metric) and whole_rows.ends_in_steps(y_pred))


def treats_steps_alone(metric: keras.Metric, y_true: Nested, y_pred: Batch, is_weighted: bool) -> bool:
    depth, like = max(sequences.depth(y_pred), 1), whole_rows.as_shaped(y_true, y_pred)
    like += [tf.TensorSpec([None] * (depth + 1), metric.dtype)] * is_weighted

    def update(given: list[tf.Tensor]) -> Nested:
        return _means_of(metric, *given), [variable.value for variable in metric.variables]

    return single_steps.show(update, like, depth, metric) is not None


def update_on_rows(metric: keras.Metric, rows: whole_rows.Rows) -> None:
    """A mean counts each step or row that it gets a value for. Other variables change as the code says."""
    before = [tf.identity(variable.value) for variable in metric.variables]
    found, count = whole_rows.run(functools.partial(_means_of, metric), rows, metric)
    for place, value, weight in found:
        mean = _held(metric)[place]
        data = tf.cast(whole_rows.entries(value), mean.dtype)
        weights = tf.ones_like(data) if weight is None else whole_rows.weights_for(value, weight, metric)
        weights = tf.cast(weights, mean.dtype)
        if value.shared:
            weights *= tf.cast(count, mean.dtype) / tf.cast(tf.size(data), mean.dtype)
        keras.metrics.Mean.update_state(mean, tf.where(weights == 0, tf.zeros_like(data), data), weights)
    for variable, old in zip(metric.variables, before, strict=True):  # The least of no rows would be 0.
        variable.assign(tf.where(rows.y_pred.nrows() > 0, variable.value, old))


class _Noting(keras.metrics.Mean):
    """Keras's own would average each row first, and so count the steps of a short row for more."""

    def update_state(self, values: Any, sample_weight: Any = None) -> None:
        weight = None if sample_weight is None else tf.convert_to_tensor(sample_weight)
        self._varseq_note(tf.identity(tf.cast(values, self.dtype)), weight)


@functools.cache
def _noting(kind: type) -> type:
    if not issubclass(kind, keras.metrics.Mean):
        return kind
    return _Noting if kind is keras.metrics.Mean else type(kind.__name__, (kind, _Noting), {})


def _held(metric: keras.Metric) -> list[keras.Metric]:
    """The metric, and those that it holds."""
    inner = [leaf for leaf in _leaves(metric) if isinstance(leaf, keras.Metric)]
    return list({id(x): x for x in (metric, *(x for leaf in inner for x in _held(leaf)))}.values())


def _leaves(metric: keras.Metric) -> list[Any]:
    found = list(vars(metric).values())
    for item in found:
        found += item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return found


def _means_of(metric: keras.Metric, y_true: tf.Tensor, y_pred: tf.Tensor, weight: Any = None) -> Nested:
    """Updates a copy, which shares the variables. Returns what each mean was given, after its place."""
    held, notes = _held(metric), []
    copies: dict[int, Any] = {id(each): object.__new__(_noting(each.__class__)) for each in held}

    def copied(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: copied(value) for key, value in item.items()}
        return list(map(copied, item)) if isinstance(item, list) else copies.get(id(item), item)

    for place, each in enumerate(held):
        # With no tracker, a copy cannot add variables to the original.
        attributes = copied({name: value for name, value in vars(each).items() if name != "_tracker"})
        attributes["_varseq_note"] = lambda *given, place=place: notes.append((place, *given))
        vars(copies[id(each)]).update(attributes)
    copies[id(metric)].update_state(y_true, y_pred, sample_weight=weight)
    leaves = (leaf for copy in copies.values() for leaf in _leaves(copy))
    if any(tf.is_symbolic_tensor(leaf) and leaf.graph is y_pred.graph for leaf in leaves):
        raise ValueError("It keeps tensors outside its variables.")
    return notes
