"""Sessions, a pipeline and buffers on two devices, and the random things that a program does with them."""

import random
import threading
from contextlib import suppress

import numpy as np

import headrace as hr
from tests.models import assert_same, floats, model, open_session, plain
from tests.watched import cpu_devices

ROWS = "(float[n, 4] x) => (float[n, 4] y, float[n, 1] top) { y = Gemm(x, w, b) top = ReduceMax(y, last) }"
MIXING = "(float[n, 4] y) => (float[n, 4] z) { z = Softmax<axis = 0>(y) }"
MODELS = {"x": model(ROWS, w=floats(4, 4), b=floats(4), last=np.array([1])), "y": model(MIXING)}
"""By the name of their input. The first may be padded, and the second may not."""
PLAIN = {name: plain(source) for name, source in MODELS.items()}
BUFFER = (3, 4)
FAULTS = (hr.DeviceError, hr.OutOfMemoryError, KeyboardInterrupt)


def doubled(y):
    return {"y": 2 * y}


class World:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.devices = cpu_devices(2, "seeded" if seed % 4 else "late", seed)
        self.homes = {name: pick.choice(self.devices) for name in MODELS}
        self.streams = {device: [device.stream(), device.stream()] for device in self.devices}
        self.sizes = pick.sample([1, 2, 3, 5, 9, 9000], 3)  # the last is large enough to be leased
        self.has_host_stage = pick.random() < 0.3
        self.sessions, self.pipeline, self.spread = {}, None, None
        self.is_spread = pick.random() < 0.1
        self.kept, self.futures, self.buffers = [], [], []
        self.faults = self.excused = self.checked = self.replays = self.merged = 0
        for name in MODELS:
            self._open(name)

    def step(self):
        """One action, which may fail only once a fault has been injected, and only with that fault's kind of error."""
        action = self.random.choices(*zip(*ACTIONS.items(), strict=True))[0]
        try:
            action(self)
        except FAULTS:
            self.excused += 1
            assert self.excused <= 4 * self.faults, "an error with no fault to cause it"

    def end(self):
        for device in self.devices:
            device.driver.before_call = None
        for name in MODELS:
            self._keep(*self._request(self.sessions[name].run, name, lambda feed, name=name: PLAIN[name](feed)))
        self.pipeline.close()
        for session in filter(None, [*self.sessions.values(), self.spread]):
            self._close(session)
        while self.futures:
            try:
                self.collect()
            except hr.DeviceError:
                assert self.faults
        for results, expected in self.kept:
            assert_same(results, expected)
        for buffer, values in self.buffers:
            np.testing.assert_array_equal(self._read(buffer), values)
        self.checked += len(self.kept)
        self.kept = self.buffers = self.sessions = self.pipeline = self.spread = None

    def _close(self, session):
        session.close()
        self.replays += session.stats()["replays"]
        self.merged += session.stats()["merged"]

    def _keywords(self, name):
        keywords = {"graphs": self.random.choice([True, True, True, "warmup", False])}
        keywords["lanes"] = self.random.choice([None, 1, 2])
        keywords["buckets"] = self.random.choice(["auto", None, {"n": [2, 12, 4096]} if name == "x" else None])
        keywords["merge"] = self.random.random() < (0.3 if name == "x" else 0.1) and {"largest_batch": 4}
        return keywords

    def _open(self, name):
        old = self.sessions.get(name)
        self.sessions[name] = open_session(MODELS[name], self.homes[name], **self._keywords(name))
        if len(self.sessions) == len(MODELS):
            stages = [self.sessions["x"], *[doubled] * self.has_host_stage, self.sessions["y"]]
            self.pipeline, before = hr.Pipeline(stages), self.pipeline
            if before is not None:
                before.close()
        if old is not None:
            self._close(old)

    def _values(self, shape=None):
        return floats(*shape or (self.random.choice(self.sizes), 4), seed=self.random.getrandbits(32))

    def _stream(self, device):
        return self.random.choice([None, *self.streams[device]])

    def _place(self, values, kind=None):
        device = self.random.choice(self.devices)
        kind = kind or self.random.choice(["ordinary", "pinned", "tensor"])
        if kind == "tensor":
            return device.upload(values, self._stream(device))
        array = (device.pinned if kind == "pinned" else np.empty)(values.shape, values.dtype)
        array[...] = values
        return array

    def _read(self, buffer):
        hr.copy(values := np.empty(buffer.shape, buffer.dtype), buffer)
        return values

    def _runner(self, name=None):
        """Something to call, the name of its input, and ONNX Runtime's answer."""
        name = name or self.random.choice([*MODELS, None])
        if name == "x" and self.is_spread:  # opened only now, since a pipeline cannot use it
            options = {"intra_op_num_threads": 1}
            self.spread = self.spread or hr.Session(MODELS["x"], self.devices, options=options, **self._keywords("x"))
            return self.spread, name, PLAIN[name]
        if name is not None:
            return self.sessions[name], name, PLAIN[name]

        def through_both(feed):
            first = PLAIN["x"](feed)
            return {"top": first["top"], **PLAIN["y"]({"y": first["y"] * (1 + self.has_host_stage)})}

        return self.pipeline, "x", through_both

    def _request(self, call, name, answer):
        values = self._values()
        given, expected = self._place(values), answer({name: values})
        outputs = self.random.sample(list(expected), self.random.randint(1, len(expected)))
        homes = getattr(call.__self__, "devices", [call.__self__.device])
        to, stream = self.random.choice(["host", "host", "device"]), self._stream(self.random.choice(homes))
        results = call({name: given}, outputs, to=to, stream=stream)
        if isinstance(given, np.ndarray):
            given[...] = np.nan
        else:
            hr.copy(given, np.zeros_like(values))
        return results, {output: expected[output] for output in outputs}

    def _keep(self, results, expected):
        """Some are checked now and dropped, so that their memory is used again; the rest at the very end."""
        if self.random.random() < 0.5:
            self.kept.append((results, expected))
        elif self.random.random() < 0.8:
            assert_same(results, expected)
            self.checked += 1

    def run(self):
        runner, name, answer = self._runner()
        self._keep(*self._request(runner.run, name, answer))

    def submit(self):
        runner, name, answer = self._runner()
        self.futures.append(self._request(runner.submit, name, answer))

    def map(self):
        runner, name, answer = self._runner()
        feeds = [{name: self._values()} for _ in range(self.random.randint(0, 4))]
        for feed, results in zip(feeds[: self.random.randint(1, 4)], runner.map(feeds), strict=False):
            self._keep(dict(sorted(results.items())), dict(sorted(answer(feed).items())))

    def burst(self):
        """Small requests from host to host, which may be merged."""
        runner, name, answer = self._runner(self.random.choice(["x", "x", "x", "y"]))
        for number in range(5 if runner._mergers else 1):
            if number == 1:
                runner.warmup()  # the first has started the experiment
            feed = {name: self._values((self.random.choice([1, 1, 2]), 4))}
            self.futures.append((runner.submit(feed), answer(feed)))
            feed[name][...] = np.nan

    def collect(self):
        if self.futures:
            future, expected = self.futures.pop(self.random.randrange(len(self.futures)))
            if not (self.random.random() < 0.2 and future.cancel()):
                self._keep(future.result(), expected)

    def warmup(self):
        runner, name, _ = self._runner()
        runner.warmup({name: self._values()})

    def bad_request(self):
        runner, name, _ = self._runner()
        with suppress(hr.InputError):
            runner.run({name: self._values((2, 5))})
            raise AssertionError("a wrong shape was accepted")

    def copy(self):
        while len(self.buffers) < 4:
            self.buffers.append((self._place(values := self._values(BUFFER)), values))
        target, _ = self.buffers.pop(self.random.randrange(4))  # a copy that fails leaves it unknown
        source, values = self.random.choice(self.buffers)
        tensors = [end for end in (target, source) if isinstance(end, hr.Tensor)]
        hr.copy(target, source, stream=self._stream(self.random.choice(tensors).device) if tensors else None)
        if self.random.random() < 0.3:
            np.testing.assert_array_equal(self._read(target), values)
        if self.random.random() < 0.8:
            self.buffers.append((target, values))

    def reopen(self):
        self.pipeline.close()  # its requests need the session
        try:
            self._open(self.random.choice(list(MODELS)))
        except FAULTS:
            self.pipeline = hr.Pipeline([self.sessions["x"], *[doubled] * self.has_host_stage, self.sessions["y"]])
            raise

    def trim(self):
        self.random.choice(self.devices).trim()

    def inject(self):
        """Some call to come fails, on whichever thread makes it. Ctrl-C reaches only the main one."""
        driver, kind = self.random.choice(self.devices).driver, self.random.choice(FAULTS)
        countdown = iter(range(self.random.randint(0, 25), -1, -1))

        def before_call(name):
            # A finalizer calls `memory`, and pytest would keep its frames, with all that they hold.
            is_callers = threading.current_thread() is threading.main_thread() and name != "memory"
            reaches = kind is not KeyboardInterrupt or is_callers
            if reaches and not name.startswith(("free", "destroy")) and next(countdown, None) == 0:
                self.faults += 1
                raise kind(f"injected into {name}")

        driver.before_call = before_call


ACTIONS = {
    World.run: 6,
    World.submit: 4,
    World.burst: 1.5,
    World.copy: 5,
    World.collect: 3,
    World.warmup: 3,
    World.map: 2,
    World.inject: 1.5,
    World.trim: 0.5,
    World.bad_request: 0.5,
    World.reopen: 0.3,
}
