"""What outlives a process: plans, the cache and bundles."""
