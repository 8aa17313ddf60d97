"""How the whole suite runs. Fixtures are in tests/conftest.py."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before it is imported, or ONNX Runtime reports each process to its maker

LONG = (
    "tests/ray/test_cluster.py",
    "tests/hip/test_standin.py",
    "tests/engines/torch/test_compiled.py",
    "tests/engines/test_onnx_standard.py",
    "tests/stateful/",
    "tests/test_packaging.py",
)


def pytest_collection_modifyitems(items):
    """Long tests first, so that no worker is left with one at the end. An idle worker steals from the back."""
    items.sort(key=lambda item: not item.nodeid.startswith(LONG))
