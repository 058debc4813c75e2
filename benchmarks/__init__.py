"""Speed and memory beside Keras and PyTorch. Run `make bench`; the method is in `report.py`."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
