"""PyTorch, CuPy and JAX on a GPU, with a stream that can be made slow."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from tests.watched import delay, open_device

SIZE = 1024
BLOCKS = 4
ONES = np.ones(SIZE, np.float32)
CYCLES = 400_000_000  # about 0.2 s
SPIN = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'


def pytorch():
    torch = pytest.importorskip("torch")
    stream = torch.cuda.Stream()
    return SimpleNamespace(
        stream=stream,
        current=lambda: torch.cuda.stream(stream),
        zeros=lambda shape: torch.zeros(shape, device="cuda"),
        sleep=torch.cuda._sleep,
        fill=lambda tensor, value: tensor.fill_(value),
        assign=lambda target, source: target.copy_(source),
        address=lambda tensor: tensor.data_ptr(),
        from_dlpack=torch.from_dlpack,
        numpy=lambda tensor: tensor.cpu().numpy(),
    )


def cupy():
    cp = pytest.importorskip("cupy")
    stream, spin = cp.cuda.Stream(non_blocking=True), cp.RawKernel(SPIN, "spin")
    return SimpleNamespace(
        stream=stream,
        current=lambda: stream,
        zeros=lambda shape: cp.zeros(shape, np.float32),
        sleep=lambda cycles: spin((1,), (1,), (np.int64(cycles),)),
        fill=lambda tensor, value: tensor.fill(value),
        assign=cp.copyto,
        address=lambda tensor: tensor.data.ptr,
        from_dlpack=cp.from_dlpack,
        numpy=cp.asnumpy,
    )


@pytest.fixture
def gpu():
    """With warm pools, because an allocation can wait for the device and so hide a missing order."""
    device = open_device("cuda")
    delay(device.own_stream, 0.001)
    spares = [make(SIZE) for make in (device.empty, device.pinned) for _ in range(BLOCKS)]
    del spares
    return device


@pytest.fixture(params=[pytorch, cupy])
def library(request):
    """Its own stream is current, and its kernels are loaded, since loading one waits for the device."""
    library = request.param()
    with library.current():
        first, second = library.zeros(SIZE), library.zeros(SIZE)
        library.sleep(1)
        library.fill(first, 1)
        library.assign(second, first)
        library.stream.synchronize()
        del first, second
        yield library
        library.stream.synchronize()


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


def slow_jax_fill(jax):
    """A function from a value to an array of it, which JAX is still computing when the function returns."""

    def square(_, matrix):
        return jax.numpy.minimum(matrix @ matrix, 1)

    slowly = jax.jit(lambda matrix, value: jax.lax.fori_loop(0, 200, square, matrix)[0, :SIZE] * value)
    matrix = jax.numpy.ones((4096, 4096), np.float32)
    return lambda value: slowly(matrix, value)


def late_ones(library):
    tensor = library.zeros(SIZE)
    library.stream.synchronize()
    library.sleep(CYCLES)
    library.fill(tensor, 1)
    return tensor


def check_with_control(gpu, is_right):
    """`is_right(stream, ordered)` holds with the order and fails without it.

    Two streams can share a hardware queue, which orders them by accident, so the control may try several.
    """
    streams = [gpu.stream() for _ in range(3)]
    assert is_right(streams[0], True)
    assert not all(is_right(stream, False) for stream in streams)
