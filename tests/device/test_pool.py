from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from headrace.device.pool import Pools, size_class
from tests.watched import cpu_devices, delay

BLOCK = 4096


@pytest.fixture
def late():
    """A device on which nothing finishes until it is waited for."""
    return cpu_devices(capacity=4 * BLOCK)[0]


@pytest.fixture(params=["device", "pinned"])
def pool(request, late):
    return getattr(Pools(late, 1 << 20, 1 << 20), request.param)


@given(st.integers(0, 1 << 40))
def test_a_size_class_holds_its_size_with_bounded_waste(size):
    assert size <= size_class(size) <= max(BLOCK, size * (1.25 if size > 1 << 20 else 2))
    assert size_class(size_class(size)) == size_class(size)


def test_results_of_many_sizes_stop_pinning_new_memory(cpu):
    """Each size class would keep blocks of its own, which together pass the limit, and are freed and pinned again."""
    pools, kept = Pools(cpu, 0, 64 << 20), deque(maxlen=5)
    for turn, size in enumerate(np.random.default_rng(0).integers(2 << 20, 7 << 20, 2000).tolist()):
        lease = pools.pinned.take(size, or_larger=True)
        assert size <= lease.block.size <= 2 * size_class(size)
        assert all(lease.address != other.address for other in kept)
        kept.extend([lease] * (turn % 17 == 0))
    assert pools.traffic.allocations < 40
    kept.clear()
    held = [pools.pinned.take(2 << 20) for _ in range(8)]
    assert {lease.block.size for lease in held} == {2 << 20}


def test_a_block_is_not_reused_while_a_view_of_it_lives(late):
    view = late.pinned(8)[2:].view(np.uint8)
    address = view.ctypes.data - 8
    other = late.pinned(8)
    assert other.ctypes.data != address
    del view
    assert late.pinned(8).ctypes.data == address


@pytest.mark.parametrize("records", [True, False], ids=["with its event", "interrupted before its event"])
def test_a_block_is_reused_only_after_its_last_use(pool, late, records):
    first, second = late.stream(), late.stream()
    lease = pool.take(1)
    address = lease.address
    lease.uses.update({stream: stream.record() if records else None for stream in (first, second)})
    del lease
    kept = [pool.take(1)]
    first.synchronize()
    kept += [pool.take(1), pool.take(1, first)]
    assert address not in [lease.address for lease in kept]
    second.synchronize()
    assert pool.take(1).address == address


def test_the_same_stream_reuses_at_once_and_the_use_is_remembered(pool, late):
    stream = late.stream()
    with late.driver.counting() as calls:
        addresses = {pool.take(1, stream).address for _ in range(10)}
    assert len(addresses) == 1 and calls["synchronize"] == 0
    assert pool.take(1, late.stream()).address not in addresses


def test_a_dropped_tensor_is_not_overwritten_under_its_reader(device):
    reader, result = device.stream(), device.pinned(8)
    tensor = device.upload(np.ones(8, np.float32))
    delay(reader)
    done = hr.copy(result, tensor, stream=reader)
    del tensor
    assert not device.upload(np.zeros(8, np.float32)).numpy().any()
    done.synchronize()
    assert result.all()


def test_an_exported_block_waits_for_streams_that_we_cannot_name():
    (late,) = cpu_devices()
    tensor, unknown = late.empty(8), late.stream()
    address = np.from_dlpack(tensor).ctypes.data
    unknown.record()
    del tensor
    other = late.empty(8)
    assert other.address != address
    unknown.synchronize()
    assert late.empty(8).address == address


def test_at_its_limit_a_pool_waits_instead_of_growing(late):
    pools = Pools(late, 0, 2 * BLOCK)
    streams = [late.stream() for _ in range(10)]
    for stream in streams:
        pools.pinned.take(1, stream)
    assert (pools.pinned.held, pools.traffic.allocations, pools.traffic.host_waits) == (2 * BLOCK, 2, 8)


def test_at_its_limit_a_pool_frees_idle_blocks_of_other_sizes(late):
    pool = Pools(late, 0, 2 * BLOCK).pinned
    pool.take(BLOCK)
    pool.take(2 * BLOCK)
    assert list(late.driver.pinned.values()) == [2 * BLOCK] == [pool.held]


def test_out_of_memory_trims_every_pool_and_retries(late):
    hoarder, asker = (Pools(late, 1 << 20, 0).device for _ in range(2))
    stream, log = late.stream(), []
    hoarder.take(4 * BLOCK, stream)
    late.driver.enqueue(lambda: log.append(hoarder.held), stream.handle)
    kept = asker.take(4 * BLOCK)
    assert log == [4 * BLOCK] and hoarder.held == 0  # the work ran, and ran before the block was freed
    with pytest.raises(hr.OutOfMemoryError):
        asker.take(1)
    del kept
    assert asker.take(1).block.size == BLOCK == asker.held


def test_a_lease_outlives_its_closed_pool_and_is_freed_later(pool, late):
    kept = pool.take(1)
    pool.take(1, late.stream())
    pool.close()
    assert [*late.driver.pinned, *late.driver.on_device] == [kept.address]
    del kept
    late.sweep()
    assert not late.driver.pinned and not late.driver.on_device and not late.pools


def test_ctrl_c_during_a_free_does_not_put_the_block_back(late, monkeypatch):
    free = late.driver.free

    def interrupted(address):
        free(address)
        raise KeyboardInterrupt

    late.empty(1)
    monkeypatch.setattr(late.driver, "free", interrupted)
    with pytest.raises(KeyboardInterrupt):
        late.trim()
    assert late.empty(1).address in late.driver.on_device


def test_a_finalizer_calls_no_driver(device):
    stream = device.stream()
    things = [stream.record(), device.upload([1], stream), device.pinned(1), stream]
    with device.driver.counting() as calls:
        del stream
        things.clear()
    assert not calls
