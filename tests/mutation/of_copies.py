"""Scenarios for streams, pools, copies and the exchange of tensors with other libraries."""

import numpy as np

import headrace as hr
from headrace.device.host import host_array
from headrace.device.pool import Pool, Traffic
from tests.mutation.trial import expect, raises
from tests.mutation.unseen import ONES, foreign, overwrite, read
from tests.watched import cpu_devices


def a_copy_follows_the_writer_of_its_source(device):
    expect(device.download(device.upload(ONES, device.stream()), device.stream()) == 1)


def a_synchronized_stream_is_done(device):
    tensor = device.upload(ONES, stream := device.stream())
    stream.synchronize()
    expect(read(tensor) == 1)


def a_pinned_array_is_filled_on_return(device):
    hr.copy(pinned := device.pinned(ONES.shape), device.upload(ONES))
    expect(pinned == 1)


def a_leased_download_is_filled_on_return(device):
    expect(device.download(device.upload(np.ones(1 << 16)), device.stream()) == 1)


def the_host_reads_a_pinned_array_after_the_copy_that_fills_it(device):
    hr.copy(pinned := device.pinned(ONES.shape), device.upload(ONES), stream=device.stream())
    hr.copy(array := np.zeros_like(ONES), pinned)
    expect(array == 1)


def a_full_pool_reuses_a_block_after_its_work(device):
    pool = Pool(device, Traffic(), 1, pinned=False)
    for stream in (device.stream(), device.stream()):
        overwrite(pool.take(4, stream), stream)


def memory_about_to_be_free_is_not_out_of_memory(_):
    (device,) = cpu_devices(capacity=1 << 20)
    device.upload(np.ones(1 << 20, np.uint8))
    expect(not raises(hr.OutOfMemoryError, lambda: device.empty(4)))


def a_copy_between_peers(_):
    here, there = cpu_devices(2)
    expect(here.route_to(there) == "direct")


def a_copy_without_peer_access(_):
    here, there = cpu_devices(2)
    here.driver.enable_peer = lambda peer: False
    for issuer in (here, there):
        hr.copy(target := there.empty(ONES.shape), here.upload(ONES), stream=issuer.stream())
        expect(target.numpy() == 1)


def a_stream_follows_an_event_of_another_vendor(device):
    (other,) = cpu_devices()
    other.driver.kind, stream = "other", device.stream()
    tensor = other.upload(ONES)
    stream.wait(tensor.ready)
    overwrite(tensor, stream)


def a_dlpack_consumer_on_the_host_reads_a_finished_tensor(device):
    expect(np.from_dlpack(device.upload(ONES)) == 1)


def a_dlpack_consumers_stream_follows_the_writer(device):
    tensor, consumer = device.upload(ONES), device.stream()
    device.driver.is_host = False
    tensor.__dlpack__(stream=consumer.handle)
    expect(read(tensor, consumer) == 1)


def the_cuda_array_interface_gives_a_finished_tensor(device):
    tensor = device.upload(ONES)
    device.driver.kind = "cuda"
    address, _ = tensor.__cuda_array_interface__["data"]
    expect(host_array(address, ONES.shape, ONES.dtype) == 1)


def a_producer_may_overwrite_its_tensor_after_a_copy(device):
    theirs = device.upload(ONES, producer := device.stream())
    ours = device.upload(foreign(theirs, producer), device.stream())
    overwrite(theirs, producer)
    expect(ours.numpy() == 1)


def another_librarys_tensor_is_written_on_return(device):
    hr.copy(foreign(theirs := device.empty(ONES.shape)), device.upload(ONES))
    expect(read(theirs) == 1)
