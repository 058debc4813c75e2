"""What one run over the steps gives, whichever kind of cell made it."""

from typing import NamedTuple

import tensorflow as tf

from varseq_tf.flat.aliases import Nested


class Pass(NamedTuple):
    """Where there are two directions, their outputs lie side by side."""

    sequences: tf.Tensor | None  # [N, ...], each at the position of its input step; None if not wanted
    last: tf.Tensor  # [B, ...]: each row's last output, which need not be one of the states
    states: list[Nested]  # for each direction, in the structure of the cell's states
