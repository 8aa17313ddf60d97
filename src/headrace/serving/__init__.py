"""Many requests: routing, futures, the queue, merging and several devices."""
