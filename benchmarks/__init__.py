"""Headrace beside its peers and the hardware's floor. Run `python -m benchmarks --help`."""

import os

os.environ["HEADRACE_CACHE_DIR"] = "off"  # a cold start must be cold, in subprocesses too
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports each process to its maker
