"""The collector for Prometheus, and the recipe for gunicorn."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import onnxruntime as ort
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import headrace as hr
from headrace.prometheus import Collector
from tests.models import add_one, filled, open_session

RECIPE = Path(__file__).parents[2] / "examples/gunicorn"


def samples(text, name, **labels):
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return [sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items()]


def test_named_and_living_drop_in_sessions_are_reported(cpu, tmp_path):
    (path := tmp_path / 'the "model".onnx').write_bytes(add_one())
    hr.install(cpu, graphs=True)
    twins, registry = [ort.InferenceSession(path) for _ in range(2)], CollectorRegistry()
    twins[0].warmup(filled(1)), twins[0].run(None, filled(1)), twins[1].run(None, filled(1))
    with open_session(add_one(), cpu) as session:
        registry.register(Collector({"ranker": session}))
        session.run(filled(1))
        text = generate_latest(registry).decode()
        assert samples(text, "headrace_runs_total", model=str(path), route="replay") == [1, 0]
        assert samples(text, "headrace_runs_total", model="ranker") == [0, 0, 1, 0]
        assert samples(text, "headrace_device_bytes", model="ranker") == [session.stats()["device_bytes"]]
        slowest = samples(text, "headrace_latency_seconds", model="ranker", quantile="0.99")
        assert slowest == [session.stats()["cold_p99_us"] / 1e6]
        del twins[0]
        gc.collect()
        assert samples(generate_latest(registry).decode(), "headrace_requests_total", model=str(path)) == [1]


def adjacent_ports():
    """Two that are free just now."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.socket() as second:
            try:
                second.bind(("127.0.0.1", (port := first.getsockname()[1]) + 1))
            except OSError:
                continue
            return port, port + 1


def test_preloaded_workers_replay_and_are_replaced(target, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(add_one())
    listener, ports, client = socket.create_server(("127.0.0.1", 0)), adjacent_ports(), build_opener(ProxyHandler({}))
    settings = {"MODEL": str(path), "INSTALL_KEYWORDS": json.dumps(target), "METRICS_PORT": str(ports[0])}
    settings["HOME"] = str(tmp_path)  # for its control socket
    flags = ["--config", "gunicorn.conf.py", "--workers", "2", "--preload", "--bind", f"fd://{listener.fileno()}"]
    command = [sys.executable, "-m", "gunicorn", *flags, "app:application"]

    def read(port, name, **labels):
        try:
            return sum(samples(client.open(f"http://127.0.0.1:{port}", timeout=60).read().decode(), name, **labels))
        except OSError:  # its worker is starting, or has gone
            return 0

    def serve_until(is_done):
        deadline = time.monotonic() + 100
        while not is_done():
            assert server.poll() is None and time.monotonic() < deadline
            for number in range(10):
                body = json.dumps({"x": [[number] * 4]}).encode()
                answer = client.open(f"http://127.0.0.1:{listener.getsockname()[1]}", body, timeout=60)
                assert json.load(answer) == {"y": [[number + 1] * 4]}

    def all_replay():
        return all(read(port, "headrace_runs_total", route="replay") for port in ports)

    with (
        listener,
        subprocess.Popen(command, cwd=RECIPE, env=os.environ | settings, pass_fds=[listener.fileno()]) as server,
    ):
        try:
            serve_until(all_replay)
            server.send_signal(signal.SIGTTOU)  # one worker fewer
            serve_until(lambda: not all_replay())
            while len(Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()) > 1:
                time.sleep(0.05)
            server.send_signal(signal.SIGTTIN)
            serve_until(all_replay)
        finally:
            server.terminate()
        assert server.wait(60) == 0
