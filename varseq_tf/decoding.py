"""From the scores of a model that was trained with CTC to its labels, and to their times."""

import keras
import tensorflow as tf

from varseq_tf.data import reader
from varseq_tf.engines.ctc import ctc_alignment, ctc_beams, ctc_logits, ctc_paths
from varseq_tf.flat import checks
from varseq_tf.flat.aliases import Nested, TensorLike
from varseq_tf.layers.transcription import CtcDecode


@tf.autograph.experimental.do_not_convert
def ctc_decode(
    scores: TensorLike, *, beam_width: int = 1, blank: int = 0, top_paths: int | None = None
) -> Nested:
    """The labels that a model trained with CTC reads in each row, as ragged int32.

    >>> vs.ctc_decode([np.eye(3)[[1, 1, 0, 1, 2]], np.eye(3)[[0, 0]]]).to_list()
    [[1, 1, 2], []]
    >>> labels, log_probabilities = vs.ctc_decode([np.zeros((2, 2))], beam_width=4, top_paths=3)
    >>> labels.to_list(), np.exp(log_probabilities[0].numpy().astype(float)).round(2).tolist()
    ([[[1], []]], [0.75, 0.25])

    Args:
        scores: Logits `[rows, steps, classes]`, or the probabilities of a softmax: ragged, padded with a
            mask, or a list of arrays. Given a model's symbolic output, it adds the decoding to the model.
        beam_width: With 1, it takes the best class of each step. With more, it is a beam search that keeps
            that many label sequences, each scored by all the paths that decode to it. At most 65,536.
        blank: The class that stands for no label. -1 is the last.
        top_paths: With a number up to `beam_width`, the result is a pair: the best label sequences of each
            row, `[rows, (paths), (labels)]`, and their log-probabilities, `[rows, (paths)]`. The best comes
            first, and a short row may have fewer. A probability counts the paths that the search kept.
    """
    width, blank = checks.positive_integer("beam_width", beam_width), ctc_paths.checked_blank(blank)
    if width > ctc_beams.WIDEST:
        raise ValueError(
            f"Expected `beam_width` of at most {ctc_beams.WIDEST:,}, got {width:,}. 10 to 100 is usual."
        )
    if top_paths is not None and (top_paths := checks.positive_integer("top_paths", top_paths)) > width:
        raise ValueError(
            f"Expected `top_paths` of at most `beam_width`, {width}, got {top_paths}. Pass a wider beam."
        )
    if isinstance(scores, keras.KerasTensor):
        return CtcDecode(width, blank, top_paths)(scores)
    return ctc_paths.decode(reader.read(scores, "scores"), blank, width, top_paths)


@tf.autograph.experimental.do_not_convert
def ctc_align(scores: TensorLike, labels: TensorLike, *, blank: int = 0) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """When each label is read, on the best path that spells a row's labels.

    >>> spans, log_probabilities = vs.ctc_align([9 * np.eye(3)[[0, 1, 1, 0, 2]]], [[1, 2]])
    >>> spans.to_list()
    [[[1, 3], [4, 5]]]

    Args:
        scores: As in `ctc_decode`.
        labels: As in `vs.losses.CTC`. If a row's labels cannot be aligned, the error names the row.
        blank: The class that stands for no label. -1 is the last.

    Returns:
        Ragged int32 `[rows, (labels), 2]`: the first step of each label, and the step after its last. Only
        real steps are counted. Then `[rows]`: the log-probability of each row's path.
    """
    given = reader.read(scores, "scores")
    scores, blank = ctc_paths.usable_scores(given, ctc_paths.checked_blank(blank))
    labels = ctc_paths.read_labels(reader.read(labels, "labels"), blank, scores.nrows())
    labels = ctc_paths.checked_labels(labels, scores, blank, tf.ones([scores.nrows()], tf.bool))
    labels = ctc_paths.within_limit(labels, scores.row_lengths(), ctc_alignment.MOST_PAIRS, "an alignment")
    spans, totals = ctc_alignment.align(ctc_logits.of(scores, given), labels, blank)
    return spans, tf.cast(totals, ctc_paths.result_dtype(scores.dtype))
