"""Whatever a graph would freeze runs eagerly with a reason, and only requests advance it."""

import gc
import itertools
import os
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn

import headrace as hr
from tests.engines.torch.modules import Wrapped, check, dense, eager, rows
from tests.models import assert_same

CALLS = 0


def count(self, x):
    self.count += 1
    return x + self.count


def count_on_large_batches(self, x):
    self.count += len(x) > 4
    return x + self.count


def add_up(self, x):
    self.total[1:].add_(x.sum(0)[1:])
    return self.total


def subtract_the_last(self, x):
    last, self.last = self.last, x
    return x - last[:1]


def remember(self, x):
    self.memory.seen.append(len(x))
    return x * len(self.memory.seen)


def count_behind_a_branch(self, x):
    return count(self, x) if x.max() > 1.5 else x


@dataclass(slots=True)
class Memory:
    seen: list


class Global(nn.Module):
    def __init__(self, _):
        global CALLS
        super().__init__()
        CALLS = 0

    def forward(self, x):
        global CALLS
        CALLS += 1
        return x * CALLS


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


def seeded_table(where):
    table = cache(lambda size: torch.randn(size, 4, generator=torch.Generator().manual_seed(size)))
    return lambda x: x + table(len(x)).to(where)


def closure(_):
    calls = 0

    def model(x):
        nonlocal calls
        calls += 1
        return x * calls

    return model


def function(body):
    return lambda _: body


@torch.inference_mode()
def drop_in_inference_mode(x):
    return nn.functional.dropout(x)


IMPURE = {
    "item": (function(lambda x: x * x.sum().item()), "reads a tensor's values"),
    "branch": (function(lambda x: x if x.sum() > 0 else -x), "reads a tensor's values"),
    "tolist": (function(lambda x: x * x.tolist()[0][0]), "values|the host"),
    "numpy": (function(lambda x: x * float(x.cpu().numpy().max())), "values|the host"),
    "mask": (function(lambda x: x[x > 0]), "depends on values"),
    "unique": (function(lambda x: x.round().unique()), "depends on values"),
    "noise": (function(lambda x: x + torch.randn_like(x) + torch.rand(4, device=x.device)), "random numbers"),
    "noise in place": (function(lambda x: x.clone().uniform_()), "random numbers"),
    "dirichlet": (function(lambda x: torch.distributions.Dirichlet(x.abs() + 1, False).sample()), "random numbers"),
    "cached noise": (seeded_table, "random numbers"),
    "dropout": (function(drop_in_inference_mode), "random numbers"),
    "python's noise": (function(lambda x: x + random.uniform(0, 1)), "random numbers in Python"),
    "numpy's noise": (function(lambda x: x + np.random.rand()), "random numbers in Python"),
    "own generator": (lambda _: Wrapped(lambda m, x: x + m.rng.random(), rng=np.random.default_rng(1)), "'rng'"),
    "batch norm": (lambda where: nn.BatchNorm1d(4).to(where), "in place"),
    "counter": (lambda _: Wrapped(count, count=0), "'count'"),
    "script": (lambda _: torch.jit.script(nn.Sequential(Scripted())), "'0.count'"),
    "buffer": (lambda where: Wrapped(add_up, total=torch.zeros(4, device=where)), "in place"),
    "kept input": (lambda where: Wrapped(subtract_the_last, last=torch.zeros(1, 4, device=where)), "'last'"),
    "list": (lambda _: Wrapped(remember, memory=Memory([])), "'memory.seen'"),
    "closure": (closure, "'calls'"),
    "global": (Global, "'CALLS'"),
    "on some shapes": (lambda _: Wrapped(count_on_large_batches, count=0), "'count'"),
    "on some values": (lambda _: Wrapped(count_behind_a_branch, count=0), "reads a tensor's values"),
}


def seed_all():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(7)


def next_draws(where):
    return torch.rand(1).item(), torch.rand(1, device=where).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("case", IMPURE)
def test_requests_give_the_eager_sequence_and_nothing_else_advances_it(open_model, where, case):
    make, reason = IMPURE[case]
    feeds = [rows(size, seed) for seed, size in enumerate([2, 2, 2, 6, 2, 6, 2, 6, 2, 2])]
    seed_all()
    reference = make(where)
    expected, draws = [eager(reference, feed, where) for feed in feeds], next_draws(where)
    seed_all()
    model = make(where)
    session = open_model(model, rows(2), buckets={"x:0": [2, 4]})
    session.warmup(rows(2), rows(3))
    futures = [session.submit(feed) for feed in feeds[:5]]
    session.warmup(rows(6))
    for result, wanted in zip([f.result() for f in futures] + list(session.map(feeds[5:])), expected, strict=True):
        assert_same(result, wanted)
    assert next_draws(where) == draws
    if isinstance(model, nn.Module):
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        assert getattr(model, "count", None) == getattr(reference, "count", None)
    explanation = session.explain().partition("No graph is captured: ")[2].splitlines()[0]
    assert any(words in explanation for words in reason.split("|"))


@pytest.mark.parametrize("graphs", [True, "auto"])
def test_a_stateful_module_takes_one_request_at_a_time_in_order(open_model, graphs):
    session = open_model(model := Wrapped(count, count=0), rows(2), graphs=graphs, lanes=4)
    zeros, seen = {"x": np.zeros((2, 4), np.float32)}, []

    def client():
        futures = [session.submit(zeros) for _ in range(20)]
        session.warmup(zeros)
        seen.append([future.result()["output"][0, 0] for future in futures])

    threads = [threading.Thread(target=client, daemon=True) for _ in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert all(numbers == sorted(numbers) for numbers in seen)
    assert sorted(itertools.chain(*seen)) == list(range(1, 61)) and model.count == 60


def test_a_pipeline_keeps_the_order_and_its_warm_up_leaves_no_trace(open_model):
    first = open_model(model := Wrapped(count, count=0), rows(2))
    with hr.Pipeline([first, lambda output: {"y": output * 2}]) as pipeline:
        pipeline.warmup(rows(2))
        assert model.count == 0
        futures = [pipeline.submit({"x": np.zeros((size, 4), np.float32)}) for size in range(1, 30)]
        assert [future.result()["y"][0, 0] for future in futures] == list(range(2, 60, 2))


def test_a_build_that_meets_state_leaves_it_alone(open_model, caplog):
    session = open_model(model := Wrapped(count_on_large_batches, count=0), rows(2))
    session.warmup(rows(2))
    assert session.stats()["buckets"] == 1
    session.warmup(rows(6))
    assert model.count == session.stats()["buckets"] == 0
    assert "runs eagerly from now on: it changes 'count'" in caplog.text


def test_other_threads_draws_are_neither_blamed_on_the_model_nor_undone(open_model, where):
    model, drawn, done = dense(where), [], threading.Event()

    def draw():
        while not done.wait(0.001):
            drawn.append((random.random(), np.random.rand(), torch.rand(1).item()))

    seed_all()
    (thread := threading.Thread(target=draw, daemon=True)).start()
    session = open_model(model, rows(2), buckets={"x:0": [4, 8]})
    session.warmup(rows(3), rows(7))
    done.set()
    thread.join()
    seed_all()
    assert drawn and drawn == [(random.random(), np.random.rand(), torch.rand(1).item()) for _ in drawn]
    assert session.stats()["buckets"] == 2


def test_state_that_cannot_be_copied_shows_in_the_results(open_model):
    session = open_model(partial(lambda ticks, x: x + next(ticks), itertools.count()), rows(2))
    assert "two runs of the example gave different results" in session.explain()


def test_a_model_that_changes_its_answer_for_a_capture_is_not_captured(open_model, where):
    def model(x):
        try:
            return x + torch.cuda.is_current_stream_capturing()
        except RuntimeError:  # a CPU build
            return x

    session = open_model(model, rows(2))
    session.warmup(rows(2))
    assert check(session, model, [rows(2)], where)["eager_runs"] == 1
    assert "another result when it sees a capture" in session.explain()


def test_weights_updated_in_place_reach_graphs_and_replaced_ones_end_them(open_model, where):
    session = open_model(model := dense(where), rows(2))
    session.warmup(rows(2))
    model.load_state_dict(dense(where).state_dict())
    model[0].bias.sum().item()  # waits for the update
    assert check(session, model, [rows(2), rows(3), rows(2)], where)["replays"] == 2
    model[0].weight = nn.Parameter(torch.ones(8, 4).to(where))
    session.warmup()
    assert check(session, model, [rows(2)], where)["replays"] == 0
    assert "'0.weight' has changed since the session opened" in session.explain()


@pytest.mark.parametrize("name", ["weight", "factor"])
def test_a_change_in_torchscript_or_in_a_class_is_noticed(open_model, where, name):
    class Scaled(Wrapped):
        factor = 2

        def forward(self, x):
            return self.body(x) * self.factor

    session = open_model(model := Scaled(torch.jit.script(nn.Linear(4, 4).to(where))), rows(2))
    session.warmup(rows(2))
    assert check(session, model, [rows(2)], where)["replays"] == 1
    if name == "weight":
        model.body.weight = nn.Parameter(torch.ones(4, 4).to(where))
    else:
        Scaled.factor = 3
    session.warmup()
    assert check(session, model, [rows(2)], where)["replays"] == 0
    assert f"{name}' has changed" in session.explain()


def test_an_update_of_a_scalar_that_lies_elsewhere_ends_graphs(open_model, where):
    scale = torch.tensor(2.0, device="meta" if where == "cpu" else "cpu")
    model = Wrapped(lambda self, x: x * (2 if self.scale.is_meta else self.scale), scale=scale)
    session = open_model(model, rows(2))
    session.warmup(rows(2))
    assert check(session, model, [rows(2)], where)["replays"] == 1
    scale.add_(1)
    session.warmup()
    assert check(session, model, [rows(2)], where)["replays"] == 0


def test_a_change_is_noticed_with_no_eager_request(open_model, where):
    session = open_model(model := dense(where), rows(2))
    session.warmup(rows(2))
    model[0].weight = nn.Parameter(torch.ones(8, 4).to(where))
    deadline = time.monotonic() + 10
    while session.stats()["buckets"] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert check(session, model, [rows(2)], where)["replays"] == 0


def test_compiling_the_model_elsewhere_is_no_change(open_model, where):
    session = open_model(model := Wrapped(lambda _, x: x + 1), rows(2))
    torch.compile(model, backend="eager")(torch.ones(2, 4))
    session.warmup(rows(2))
    assert check(session, model, [rows(2)], where)["replays"] == 1


def test_a_graph_keeps_what_it_reads_from_a_cache(open_model, where):
    table = cache(lambda size: torch.arange(size, device=where)[:, None])
    session = open_model(lambda x: x + table(len(x)), rows(2), buckets={"x:0": [4, 200]}, lossy=True)
    session.warmup(rows(2))
    session.warmup(rows(150))  # its bucket's table is first made in the build
    storage = weakref.ref(table(200).untyped_storage())
    table.cache_clear()
    assert session.stats()["buckets"] == 2 and storage() is not None


def test_lanes_take_turns_in_a_model_that_keeps_values_during_a_run():
    def gather(self, x):
        self.features.append(x)
        with suppress(threading.BrokenBarrierError):
            if racing.is_set():
                meeting.wait(0.2)
        return self.features.pop(0) + len(self.features)

    meeting, racing = threading.Barrier(2), threading.Event()
    with hr.Session(Wrapped(gather, features=[]), "cpu", example=rows(2), graphs=True, lanes=2) as session:
        session.warmup(rows(2))
        racing.set()
        futures = [session.submit(rows(2, seed)) for seed in range(2)]
        for seed, future in enumerate(futures):
            assert_same(future.result(), {"output": rows(2, seed)["x"]})
        assert session.stats()["replays"] == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_rehearsal_holds_up_neither_another_close_nor_a_forked_child():
    def slow(x):
        started.set()
        assert may_finish.wait(30)
        return x

    started, may_finish = threading.Event(), threading.Event()
    other = hr.Session(torch.relu, "cpu", example=rows(2))
    with ThreadPoolExecutor(1) as thread:
        opening = thread.submit(hr.Session, slow, "cpu", example=rows(2))
        assert started.wait(30)
        other.close()
        if not (child := os.fork()):
            try:
                signal.alarm(10)
                os._exit(len(hr.Session(torch.relu, "cpu", example=rows(2)).run(rows(7))["output"]))
            finally:
                os._exit(1)
        status = os.waitpid(child, 0)[1]
        may_finish.set()
        opening.result().close()
    assert os.waitstatus_to_exitcode(status) == 7


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Sequential(nn.LSTM(4, 4), Wrapped(lambda _, x: x[0])),
        lambda: nn.TransformerEncoderLayer(4, 2, 8),
        lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    ],
)
def test_ordinary_layers_are_captured(open_model, where, layer):
    session = open_model(model := layer().eval().to(where), rows(3))
    session.warmup(rows(3))
    assert check(session, model, [rows(3, 1)], where)["replays"] == 1, session.explain()


def test_a_closed_session_lets_go_of_the_model():
    model = dense("cpu")
    with hr.Session(model, "cpu", example=rows(2), graphs=True) as session:
        session.warmup(rows(2))
    storage = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None and session.stats()["buckets"] == 0
