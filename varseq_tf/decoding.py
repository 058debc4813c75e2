"""From a model's scores to labels."""

import tensorflow as tf

from varseq_tf.data import reader
from varseq_tf.ops import checks, ctc_paths, segments
from varseq_tf.ops.aliases import TensorLike


@tf.autograph.experimental.do_not_convert
def ctc_decode(scores: TensorLike, *, beam_width: int = 1, blank: int = 0) -> tf.RaggedTensor:
    """The labels that a model trained with CTC reads in each row, as ragged int32.

    >>> vs.ctc_decode([np.eye(3)[[1, 1, 0, 1, 2]], np.eye(3)[[0, 0]]]).to_list()
    [[1, 1, 2], []]

    Args:
        scores: Logits `[rows, steps, classes]`: ragged, padded with a mask, or a list of arrays.
        beam_width: With 1, it takes the best class of each step. With more, it is a beam search that keeps
            that many label sequences, each scored by all the paths that decode to it.
        blank: The class that stands for no label. -1 is the last.
    """
    width = checks.positive_integer("beam_width", beam_width)
    scores, blank = ctc_paths.read_scores(reader.read(scores, "scores"), ctc_paths.checked_blank(blank))
    # The logarithm of a probability may be minus infinity, but not for every class.
    unusable = tf.reduce_any(tf.math.is_nan(scores.values), 1) | tf.math.is_inf(
        tf.reduce_max(scores.values, 1)
    )
    bad = segments.sum_rows(tf.cast(unusable, tf.int64), scores.row_splits)
    message = "Expected scores that are numbers, but row {} has NaN or infinity at {} of its steps."
    scores = checks.require_rows(scores, bad == 0, message, bad)
    return ctc_paths.greedy(scores, blank) if width == 1 else ctc_paths.beam_search(scores, blank, width)
