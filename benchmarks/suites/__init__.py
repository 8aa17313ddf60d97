"""Each suite is a list of rows. A row imports PyTorch and the CUDA bindings only once it knows they are there."""

from benchmarks.suites import (
    buckets,
    copies,
    cost,
    dropin,
    fused,
    latency,
    libraries,
    pytorch,
    state,
    throughput,
    traffic,
    tune,
)

SUITES = {
    "traffic": traffic.ROWS,
    "state": state.ROWS,
    "latency": latency.ROWS,
    "fused": fused.ROWS,
    "torch": pytorch.ROWS,
    "throughput": throughput.ROWS + copies.ROWS,
    "cost": cost.ROWS + buckets.ROWS,
    "dropin": dropin.ROWS + libraries.ROWS,
    "tune": tune.ROWS,
}
