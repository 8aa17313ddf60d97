"""Real PyTorch, CuPy and JAX tensors behind a slow stream. Each control drops the order and must see stale values."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import headrace as hr
from tests.libraries import CYCLES, ONES, SIZE, check_with_control, cupy, late_ones, slow_jax_fill
from tests.watched import delay

pytestmark = pytest.mark.gpu


def test_a_read_follows_a_slow_producer(gpu, library):
    def is_right(stream, ordered):
        source = late_ones(library)
        bare = {"data": (library.address(source), False), "shape": (SIZE,), "typestr": "<f4"}
        result = gpu.upload(source if ordered else SimpleNamespace(__cuda_array_interface__=bare), stream)
        return (gpu.download(result, stream) == 1).all()

    check_with_control(gpu, is_right)


@pytest.mark.parametrize("gives_stream", [False, True])
def test_an_input_may_be_overwritten_at_once_and_its_stream_saves_the_host_wait(gpu, library, gives_stream):
    source = late_ones(library)
    with gpu.driver.counting() as calls:
        result = gpu.upload(source, library.stream if gives_stream else None)
    library.fill(source, 2)
    assert (result.numpy() == 1).all() and calls["synchronize"] == (not gives_stream)


def test_a_download_waits_for_a_slow_producer(library):
    hr.copy(result := np.zeros_like(ONES), late_ones(library))
    assert (result == 1).all()


@pytest.mark.parametrize("gives_stream", [False, True])
def test_a_write_follows_the_librarys_earlier_work(gpu, library, gives_stream):
    source = gpu.upload(2 * ONES)
    target = late_ones(library)
    hr.copy(target, source, stream=library.stream if gives_stream else None)
    assert (library.numpy(target) == 2).all()


def test_a_dropped_input_is_not_recycled_under_our_copy(gpu, library):
    source, stream = late_ones(library), gpu.stream()
    delay(stream, 0.4)
    result = gpu.upload(source, stream)
    del source
    library.fill(library.zeros(SIZE), 2)
    assert (result.numpy() == 1).all()


def written_late(gpu, stream, ordered):
    tensor = gpu.upload(0 * ONES, stream)
    stream.synchronize()
    delay(stream, 0.3)
    hr.copy(tensor, ONES, stream=stream)
    if not ordered:
        tensor.ready = None
    return tensor


def test_a_consumer_follows_our_slow_stream(gpu, library):
    seen = library.zeros(SIZE)

    def is_right(stream, ordered):
        tensor = written_late(gpu, stream, ordered)
        with gpu.driver.counting() as calls:
            library.assign(seen, library.from_dlpack(tensor))
        assert calls["synchronize"] == 0
        return (library.numpy(seen) == 1).all()

    check_with_control(gpu, is_right)


def test_a_consumer_on_a_third_stream_may_drop_its_tensor_early(gpu, library):
    seen = library.zeros(SIZE)

    def is_right(stream, ordered):
        tensor = gpu.upload(ONES, stream)
        stream.synchronize()
        theirs = library.from_dlpack(tensor)
        if not ordered:
            tensor.memory.uses.clear()
        library.sleep(CYCLES)
        library.assign(seen, theirs)
        del tensor, theirs
        others = []
        for _ in range(gpu.own.device.held // ONES.nbytes):  # every block, since the one just dropped comes last
            others.append(gpu.upload(2 * ONES, stream))
            stream.synchronize()
        return (library.numpy(seen) == 1).all()

    check_with_control(gpu, is_right)


def test_the_programs_capture_survives_the_reuse_of_an_exported_block(gpu):
    torch = pytest.importorskip("torch")

    def export():
        for _ in range(4):
            tensor = gpu.upload(ONES)
            torch.from_dlpack(tensor)
            assert (tensor.numpy() == 1).all()

    export()
    count, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with gpu.driver.counting() as calls, ThreadPoolExecutor(1) as thread:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            count += 1
            thread.submit(export).result()
        graph.replay()
    assert calls["record_all"] and count.tolist() == [1] * 8


def test_an_offset_tensor_is_read_and_a_strided_one_is_refused(gpu, library):
    grid = library.zeros((4, 6))
    library.fill(grid[2], 1)
    assert gpu.upload(grid[2:]).numpy().tolist() == [[1] * 6, [0] * 6]
    for strided in (grid.T, grid[:, ::2], grid[:, 1:]):
        with pytest.raises(hr.InputError, match="not contiguous"):
            gpu.upload(strided)


def test_the_cuda_array_interface_both_ways(gpu):
    library = cupy()
    with library.current():
        source = late_ones(library)
        result = gpu.upload(SimpleNamespace(__cuda_array_interface__=source.__cuda_array_interface__), gpu.stream())
        library.fill(source, 2)
        exported = SimpleNamespace(__cuda_array_interface__=result.__cuda_array_interface__)
        assert (pytest.importorskip("cupy").asarray(exported).get() == 1).all()


def test_bfloat16_both_ways(gpu):
    torch = pytest.importorskip("torch")
    tensor = gpu.upload(torch.arange(4, device="cuda").bfloat16())
    assert tensor.dtype == ml_dtypes.bfloat16 and torch.from_dlpack(tensor).tolist() == [0, 1, 2, 3]


def test_a_slow_jax_producer_is_waited_for(gpu, jax):
    slowly = slow_jax_fill(jax)
    for value in (1.0, 2.0, 3.0):
        assert (gpu.upload(slowly(value), gpu.stream()).numpy() == value).all()


def test_a_jax_consumer_follows_our_slow_stream(gpu, jax):
    def doubled(tensor):
        return np.asarray(jax.numpy.from_dlpack(tensor) * 2)

    assert (doubled(gpu.upload(ONES)) == 2).all()  # compiles
    check_with_control(gpu, lambda stream, ordered: (doubled(written_late(gpu, stream, ordered)) == 2).all())
