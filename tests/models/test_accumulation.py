"""`gradient_accumulation_steps` gives the update of one large batch."""

import keras
import numpy as np
import pytest
from helpers import all_close, draw, draw_ids, randomize, slow

import varseq_tf as vs

LENGTHS = [9, 5, 0, 0, 1, 2, 7, 1, 3, 2, 8]
X, TAGS, ROW_LABELS = draw(LENGTHS, 2), draw_ids(LENGTHS, 3), np.arange(11.0)[:, None] / 11
GAPS = [np.where(row[:, 0] > 0.3, np.nan, tags) for row, tags in zip(X, TAGS, strict=True)]


class Doubled(vs.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight) + keras.ops.mean(y_pred[1] ** 2)


def build(kind=vs.Model):
    inputs = keras.Input((None, 2), ragged=True)
    steps = vs.layers.GRU(3, return_sequences=True, kernel_regularizer="l2")(inputs)
    row = keras.layers.Dense(1, activity_regularizer="l1")(vs.layers.GlobalPooling1D("mean")(steps))
    return randomize(kind(inputs, [keras.layers.Dense(3, "softmax")(steps), row]))


def trained(
    size, steps, kind=vs.Model, wrap=lambda optimizer: optimizer, tags=GAPS, reduction=None, **options
):
    model = build(kind)
    optimizer = keras.optimizers.Adam(0.1, epsilon=0.1, clipnorm=0.2, gradient_accumulation_steps=steps)
    tagging = keras.losses.SparseCategoricalCrossentropy(reduction=reduction or "sum_over_batch_size")
    model.compile(wrap(optimizer), [tagging, "mse"], [1.0, 0.3], **options)
    weights = np.arange(11.0) % 3
    model.fit(X, (tags, ROW_LABELS), size, 2, 0, shuffle=False, sample_weight=(weights, weights))
    return model.get_weights()


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"tags": TAGS, "run_eagerly": True}),
        slow({"reduction": "mean_with_sample_weight"}),
        slow({"wrap": keras.optimizers.LossScaleOptimizer}),
        slow({"kind": Doubled}),
    ],
)
def test_steps_rows_and_penalties_each_get_their_own_mean(options):
    all_close(trained(2, 3, **options), trained(6, None, **options))


def simple(loss, rate, steps=None, kind=vs.Sequential):
    model = kind([keras.Input((None, 2), ragged=True), keras.layers.Dense(2, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(rate, gradient_accumulation_steps=steps), loss)
    return model


@pytest.mark.slow
def test_sums_are_averaged_over_the_batches_as_in_keras():
    summed = keras.losses.MeanSquaredError(reduction="sum")
    several, one = simple(summed, 0.02, 2), simple(summed, 0.01)
    several.fit(X, X, 3, verbose=0, shuffle=False), one.fit(X, X, 6, verbose=0, shuffle=False)
    all_close(several.get_weights(), one.get_weights())


@pytest.mark.slow
def test_a_backup_keeps_the_gradients_that_wait(tmp_path):
    def run(*callbacks):
        model = simple("mse", 0.1, 4)
        model.fit(X, X, 2, 2, 0, list(callbacks), shuffle=False)
        return model.get_weights()

    def cut(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run(keras.callbacks.BackupAndRestore(tmp_path), keras.callbacks.LambdaCallback(on_epoch_begin=cut))
    all_close(run(keras.callbacks.BackupAndRestore(tmp_path)), run())


def test_a_loss_that_does_not_say_what_it_is_a_mean_over_is_refused():
    class OwnLoss(vs.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return keras.ops.mean(y_pred.values**2)

    with pytest.raises(ValueError, match="Give the loss to `compile`"):
        simple(None, 0.1, 2, OwnLoss).fit(X, X, verbose=0)
