"""Classifies CT topograms, and trains and evaluates the bundles that do so."""

import os

# The libraries read these variables at import time, so they are set before any other module loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# By default, TensorFlow and JAX each reserve nearly all the memory of every GPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
