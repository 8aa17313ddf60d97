"""`hr.copy` between every kind of memory, on one device and across several."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product

import numpy as np
import pytest

import headrace as hr
from headrace.device import transfer
from tests.watched import cpu_devices, delay

KINDS = ["ordinary", "strided", "pinned", "strided pinned", "device"]
LARGE = (7 << 19) // 4 + 3  # more chunks than are fetched ahead, and an odd last one


def numbers(size, start=1):
    return np.arange(start, start + size, dtype=np.int32)


def holding(kind, device, values):
    if kind == "device":
        return device.upload(values)
    step = 2 if "strided" in kind else 1
    array = (device.pinned if "pinned" in kind else np.empty)(values.size * step, values.dtype)[::step]
    array[:] = values
    return array


def read(end):
    return end.numpy() if isinstance(end, hr.Tensor) else end


@pytest.mark.parametrize(("to", "start"), list(product(KINDS, KINDS)))
def test_every_pair(device, to, start):
    for size, stream in product([0, 5, LARGE], [None, device.stream()]):
        target, source = holding(to, device, -numbers(size)), holding(start, device, numbers(size))
        done = hr.copy(target, source, stream=stream)
        if stream is not None and "pinned" in (to, start):
            done.synchronize()
        if start != "device":
            source[:] = 0
        assert np.array_equal(read(target), numbers(size))


@pytest.mark.parametrize("middle", ["pinned", "device"])
@pytest.mark.parametrize("end", KINDS)
def test_a_read_follows_a_write_on_another_stream(device, middle, end):
    writer, reader = device.stream(), device.stream()
    source, between, target = (
        holding(kind, device, numbers(5, 9 * i)) for i, kind in enumerate(["device", middle, end])
    )
    delay(writer, 0.01)
    hr.copy(between, source, stream=writer)
    hr.copy(target, between, stream=reader).synchronize()
    assert np.array_equal(read(target), numbers(5, 0))


@pytest.mark.parametrize("middle", ["pinned", "device"])
@pytest.mark.parametrize("start", KINDS)
def test_a_write_follows_a_read_on_another_stream(device, middle, start):
    writer, reader = device.stream(), device.stream()
    target, between, source = (
        holding(kind, device, numbers(5, 9 * i)) for i, kind in enumerate(["device", middle, start])
    )
    delay(reader, 0.01)
    hr.copy(target, between, stream=reader)
    hr.copy(between, source, stream=writer).synchronize()
    assert np.array_equal(target.numpy(), numbers(5, 9))


def test_a_pinned_array_travels_in_one_copy_with_no_wait(device):
    pinned, tensor, stream = device.pinned(LARGE), device.empty(LARGE), device.stream()
    with device.driver.counting() as calls:
        hr.copy(tensor, pinned, stream=stream)
        hr.copy(pinned, tensor, stream=stream)
    assert [calls[name] for name in ("upload", "download", "allocate_pinned", "synchronize")] == [1, 1, 0, 0]


def test_uploads_behind_a_slow_stream_keep_the_values_at_their_call(device):
    stream, array, tensors = device.stream(), numbers(5), []
    delay(stream)
    for value in range(20):
        array[:] = value
        tensors.append(device.upload(array, stream))
    assert [set(tensor.numpy()) for tensor in tensors] == [{value} for value in range(20)]


def test_an_upload_of_several_blocks(device, monkeypatch):
    monkeypatch.setattr(transfer, "_UPLOAD_BLOCK", 1 << 20)
    assert np.array_equal(device.upload(numbers(LARGE)).numpy(), numbers(LARGE))


def test_either_byte_order(device):
    swapped = numbers(5).astype(">i4")
    tensor, target = device.upload(swapped), np.zeros_like(swapped)
    hr.copy(target, tensor)
    assert tensor.numpy().tolist() == target.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.zeros(4, np.int32), r"int32 \[5\] into int32 \[4\]"),
        (np.zeros((1, 5), np.int32), "neither casts nor broadcasts"),
        (np.zeros(5, np.float32), "into float32"),
        (np.broadcast_to(np.int32(0), 5), "writable"),
        ([0] * 5, "not to this list"),
    ],
)
def test_a_wrong_target_is_refused(device, target, message):
    with pytest.raises(hr.InputError, match=message):
        hr.copy(target, device.upload(numbers(5)))


def test_a_wrong_stream_is_refused():
    first, second = cpu_devices(2)
    with pytest.raises(hr.InputError, match="stream of cpu:1 for a tensor on cpu"):
        first.upload([1], second.stream())
    with pytest.raises(hr.InputError, match=r"Device\.stream"):
        first.upload([1], 7)


def test_a_long_lived_tensor_does_not_collect_streams():
    (device,) = cpu_devices()
    tensor = device.upload(numbers(5))
    for _ in range(100):
        hr.copy(np.empty(5, np.int32), tensor, stream=device.stream())
        hr.copy(tensor, numbers(5), stream=device.stream()).synchronize()
    assert device.driver.calls["create_stream"] < 20


def linked(link, count=2, order="seeded", seed=0):
    """Devices whose peer copies work, are not offered, or report success and deliver nothing."""
    devices = cpu_devices(count, order, seed)
    for driver in (device.driver.inner for device in devices):
        if link == "none":
            driver.enable_peer = lambda peer: False
        elif link == "lossy":
            others = [device.driver.inner for device in devices if device.driver.inner is not driver]

            def copy(target, source, size, stream, real=driver.copy, others=others):
                if not any(other.owns(target) or other.owns(source) for other in others):
                    real(target, source, size, stream)

            driver.copy = copy
    return devices


@pytest.mark.parametrize("order", ["late", "seeded", "threads"])
@pytest.mark.parametrize(("link", "words"), [("good", "direct"), ("none", "no peer access"), ("lossy", "lost data")])
def test_a_copy_between_devices_takes_the_route_that_works(link, words, order):
    first, second = linked(link, order=order)
    assert words in first.route_to(second)
    for stream in (None, first.stream(), second.stream()):
        source, target = first.upload(numbers(LARGE), first.stream()), second.upload(-numbers(LARGE))
        with first.driver.counting() as here, second.driver.counting() as there:
            hr.copy(target, source, stream=stream)
        assert here["download_bytes"] == (0 if link == "good" else source.nbytes)
        assert here["synchronize"] == there["synchronize"] == 0
        assert np.array_equal(target.numpy(), numbers(LARGE))


@pytest.mark.parametrize("order", ["late", "seeded", "threads"])
def test_a_copy_with_more_chunks_than_staging_blocks(order):
    first, second = linked("none", order=order)
    values = numbers((41 << 20) // 4 + 3)
    source, target = first.upload(values), np.zeros_like(values)
    with first.driver.counting() as calls:
        hr.copy(target, source)
    assert calls["download"] == 6 > calls["allocate_pinned"]
    assert np.array_equal(target, values)
    assert np.array_equal(second.upload(source).numpy(), values)


def test_a_link_that_is_lossy_from_one_side_is_not_used():
    first, second = linked("lossy")
    del first.driver.inner.copy
    assert "lost data" in first.route_to(second) and "lost data" in second.route_to(first)


def test_first_copies_in_opposite_directions_do_not_deadlock():
    devices, both_testing = linked("good", order="threads"), threading.Barrier(2)
    for device in devices:
        device.driver.inner.enable_peer = lambda peer: both_testing.wait(20) >= 0
    sources = [device.upload([index]) for index, device in enumerate(devices)]
    results = []
    threads = [
        threading.Thread(target=lambda d=device, s=source: results.append(d.upload(s).numpy().item()), daemon=True)
        for device, source in zip(devices, sources[::-1], strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    assert sorted(results) == [0, 1]


@pytest.mark.parametrize("link", ["good", "none"])
@pytest.mark.parametrize("seed", range(12))
def test_random_copies_act_as_if_made_one_by_one(link, seed):
    devices, choose = linked(link, 3, "seeded" if seed else "late", seed), random.Random(seed).choice
    streams = {device: [None, device.stream(), device.stream()] for device in devices}
    values = list(range(8))
    ends = [holding("pinned" if value < 2 else "device", choose(devices), numbers(3, value)) for value in values]
    for step in range(100, 250):
        to, start = choose(range(8)), choose(range(8))
        if to == start:  # the dropped memory may still be in use
            values[to], ends[to] = step, holding("pinned" if to < 2 else "device", choose(devices), numbers(3, step))
            continue
        device = choose([end.device for end in (ends[to], ends[start]) if isinstance(end, hr.Tensor)] or devices)
        hr.copy(ends[to], ends[start], stream=choose(streams[device]))
        values[to] = values[start]
        if step % 5 == 0:
            hr.copy(seen := np.empty(3, np.int32), ends[to])
            assert seen[0] == values[to]
    assert [tensor.numpy()[0] for tensor in ends[2:]] == values[2:]


def test_threads_share_a_device(device):
    def round_trip(value):
        return np.array_equal(device.upload(numbers(1000, value)).numpy(), numbers(1000, value))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(round_trip, range(200)))


@pytest.mark.parametrize("link", ["good", "none"])
@pytest.mark.parametrize("failing", [0, 1])
def test_any_driver_call_may_fail_and_a_retry_works(link, failing):
    values = numbers(300_000)
    for nth in count(1):
        devices = linked(link, seed=nth)

        def there_and_back(first=devices[0], second=devices[1]):
            hr.copy(result := np.empty_like(values), second.upload(first.upload(values), first.stream()))
            return result

        with devices[failing].driver.failing(nth) as failed:
            try:
                there_and_back()
            except hr.DeviceError as error:
                assert str(error) == f"injected into {failed[0]}"
            else:
                assert not failed
                break
        assert np.array_equal(there_and_back(), values)
        for device in devices:
            device.trim()
            assert not device.driver.blocks
    assert nth > 10


@pytest.mark.gpu
def test_between_the_cpu_device_and_a_gpu():
    cpu, gpu = hr.Device("cpu"), hr.Device("cuda:0")
    assert "through pinned memory" in cpu.route_to(gpu)
    assert np.array_equal(cpu.upload(gpu.upload(cpu.upload(numbers(LARGE)))).numpy(), numbers(LARGE))
