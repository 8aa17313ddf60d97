"""Tables of copies, and steps, on a GPU whose driver nothing wraps."""

import ctypes

import numpy as np
import pytest

import headrace as hr
from headrace.device import staging
from headrace.device.native_batch import open_batch
from headrace.drivers.copy_kernel import THREADS, CopyKernel
from tests.engines.migraphx.library import LATEST, Fake
from tests.models import floats, model
from tests.state.sequences import Checked, together

pytestmark = pytest.mark.skipif(not staging.IS_NATIVE, reason="every batch is direct")
ON_HIP = [pytest.mark.hip, pytest.mark.standin]
_WORD, _WORDS = ctypes.c_uint64, ctypes.POINTER(ctypes.c_uint64)
LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, *[ctypes.c_uint] * 7, _WORD, ctypes.POINTER(_WORDS), _WORD)


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.gpu), *(pytest.param(n, marks=ON_HIP) for n in ("hip", "launch"))]
)
def bare(request, monkeypatch):
    """HIP has no kernel of ours. "launch" gives it a function in CUDA's form that does what the kernel would."""
    device = hr.Device(request.param.replace("launch", "hip"))
    if request.param != "cuda":
        monkeypatch.setenv("MIGRAPHX_PATH", str(Fake(LATEST).prefix))

    @LAUNCH
    def launch(function, rows, blocks, z, threads, y, deep, shared, stream, parameters, extra):
        table = np.ctypeslib.as_array(ctypes.cast(parameters[0][0], _WORDS), (rows, 6))
        for row in table.tolist():
            device.driver.copy_rows(*row, stream)
        return (function, blocks > 0, z, threads, y, deep, shared, extra) != (7, True, 1, THREADS, 1, 1, 0, 0)

    if request.param == "launch":
        monkeypatch.setitem(
            vars(device.driver), "copy_kernel", CopyKernel(ctypes.cast(launch, ctypes.c_void_p).value, 7)
        )
    assert (device.driver.copy_kernel is None) == (request.param == "hip")
    yield device


@pytest.mark.parametrize("unit", [1, 16])
def test_a_table_of_copies_writes_its_rows_and_nothing_else(bare, unit):
    random, size = np.random.default_rng(unit), 1 << 20
    source, table = random.integers(1, 256, size, np.uint8), []
    expected = np.zeros((6, size), np.uint8)
    tensors = bare.upload(expected), bare.upload(source)
    for index, (width, rows) in enumerate([(1, 1), (3, 700), (9000, 3), (40_000, 1), (17, 2), (256, 24)]):
        width, (to, at, more, other) = width * unit, unit * random.integers(9, size=4)
        for row in range(rows):
            expected[index, to + row * (width + more) :][:width] = source[at + row * (width + other) :][:width]
        table.append(
            [tensors[0].address + index * size + to, width + more, tensors[1].address + at, width + other, width, rows]
        )
    batch = open_batch(bare.stream())
    for tensor in tensors:
        batch.wait(tensor.ready)
    held = batch.copy_table(np.array(table), bare.own.pinned)
    batch.submit().synchronize()
    assert len(held) == (bare.driver.copy_kernel is not None)
    np.testing.assert_array_equal(tensors[0].numpy(), expected)


def test_steps_replay_alone_and_together(bare):
    source = model(
        """(float[n, 5] x, float[3, n, 5] state) => (float[3, n, 5] y, float[3, n, 5] stateN) {
            stateN = Add(state, x)  y = Relu(stateN) }""",
    )
    with hr.Session(source, bare, merge=True, cold="device") as session:
        streams = [Checked(session, source, ({"x": floats(1, 5, seed=k)} for k in range(n, 99))) for n in range(5)]
        for _ in range(7):
            together(streams)
            streams[0].run()
            session.warmup()
        assert session.stats()["replays"] >= 6 and session.stats()["merged"] >= 20, session.explain()
        for stream in streams:
            stream.check_state()
