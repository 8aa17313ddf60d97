"""The fused tier: Inductor compiles a bucket in a worker process, and a session replays the launches that it made."""
