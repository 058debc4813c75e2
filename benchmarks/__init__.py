"""Speed and memory beside Keras and PyTorch. `python -m benchmarks --help` says how to run it."""

import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
sys.path.append(str(Path(__file__).parent.parent / "examples"))  # Those scripts import one another.
