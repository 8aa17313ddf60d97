"""Each suite is a list of rows. A row imports PyTorch and the CUDA bindings only once it knows they are there."""

from benchmarks.suites import copies, cost, dropin, latency, pytorch, shapes, throughput, tune

SUITES = {
    "latency": latency.ROWS,
    "torch": pytorch.ROWS,
    "shapes": shapes.ROWS,
    "throughput": throughput.ROWS + copies.ROWS,
    "cost": cost.ROWS,
    "dropin": dropin.ROWS,
    "tune": tune.ROWS,
}
