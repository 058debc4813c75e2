"""Every private name of Keras and TensorFlow that the package relies on."""

from varseq_tf._compat import backend  # noqa: F401  (first, to check Keras's backend)

# isort: split
from varseq_tf._compat import private

private.warn_if_newer()
