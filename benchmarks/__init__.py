"""Speed and memory beside Keras and PyTorch. `python -m benchmarks --help` says how to run it."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
