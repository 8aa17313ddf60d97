"""Concurrent requests that share a launch."""
