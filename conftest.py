"""How the whole suite runs. Fixtures are in tests/conftest.py."""

import gc
import os
import signal

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before it is imported, or ONNX Runtime reports each process to its maker
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or NumPy starts a pool that spins, in every process
os.environ["OMP_NUM_THREADS"] = "1"  # so does PyTorch, and Dynamo compiles again for a thread with another count
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored

LONG = (
    "tests/ray/test_cluster.py",
    "tests/hip/test_standin.py",
    "tests/dropin/test_hugging_face.py",
    "tests/engines/torch/test_compiled.py",
    "tests/engines/test_onnx_standard.py",
    "tests/engines/lowered/test_fused.py",
    "tests/stateful/",
    "tests/test_packaging.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules that it imports live to the end, so the garbage collector need never go through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """So do the modules that earlier tests imported, which would make each `gc.collect()` take half a second."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Long tests first, so that no worker is left with one at the end. An idle worker steals from the back."""
    items.sort(key=lambda item: not item.nodeid.startswith(LONG))
