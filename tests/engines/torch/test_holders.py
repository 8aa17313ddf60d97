"""State in the standard library's holders, and what watching it costs a request."""

import argparse
import array
import collections
import dataclasses
import io
import queue
import types

import numpy as np
import pytest

import headrace as hr
from headrace.models.torch.watch import Watch
from tests.engines.torch.modules import Wrapped, rows

ZEROS = {"x": np.zeros((2, 4), np.float32)}
SETTINGS = argparse.Namespace(scale=1)


class Attributes(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


def subclass(base):
    return type("Own", (base,), {})


def by_key(state, key="n"):
    state[key] += 1
    return state[key]


def by_index(state):
    return by_key(state, 0)


def by_attribute(state):
    state.n += 1
    return state.n


def tagged_list():
    state = subclass(list)()
    state.n = 0
    return state


HOLDERS = {
    "dict": (lambda: subclass(dict)(n=0), by_key),
    "dict of attributes": (lambda: Attributes(n=0), by_attribute),
    "OrderedDict": (lambda: subclass(collections.OrderedDict)(n=0), by_key),
    "defaultdict": (lambda: subclass(collections.defaultdict)(int), by_key),
    "Counter": (collections.Counter, by_key),
    "list": (lambda: subclass(list)([0]), by_index),
    "list's attribute": (tagged_list, by_attribute),
    "deque": (lambda: subclass(collections.deque)([0], 1), by_index),
    "set": (subclass(set), lambda state: state.add(len(state)) or len(state)),
    "tuple": (lambda: subclass(tuple)([[0]]), lambda state: by_index(state[0])),
    "UserDict": (lambda: collections.UserDict(n=0), by_key),
    "UserList": (lambda: collections.UserList([0]), by_index),
    "ChainMap": (lambda: collections.ChainMap({"n": 0}), by_key),
    "mapping proxy": (lambda: types.MappingProxyType({"n": [0]}), lambda state: by_index(state["n"])),
    "Namespace": (lambda: argparse.Namespace(n=0), by_attribute),
    "SimpleNamespace": (lambda: subclass(types.SimpleNamespace)(n=0), by_attribute),
    "dataclass": (lambda: dataclasses.make_dataclass("State", ["n"])(0), by_attribute),
    "bytearray": (lambda: bytearray(1), by_index),
    "array": (lambda: array.array("i", [0]), by_index),
    "StringIO": (io.StringIO, lambda state: state.write("x") and state.tell()),
    "Queue": (queue.Queue, lambda state: state.put(0) or state.qsize()),
}


def open_on_cpu(model, **keywords):
    return hr.Session(model, "cpu", example=ZEROS, **{"graphs": True} | keywords)


@pytest.mark.parametrize("holder", HOLDERS)
def test_only_requests_advance_it(holder):
    make, advance = HOLDERS[holder]
    with open_on_cpu(Wrapped(lambda self, x: x + advance(self.state), state=make())) as session:
        session.warmup(ZEROS)
        assert [session.run(ZEROS)["output"][0, 0] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_in_it_ends_graphs(holder):
    make, advance = HOLDERS[holder]
    with open_on_cpu(model := Wrapped(lambda _, x: x + 1, state=make())) as session:
        for _ in range(2):
            session.warmup(ZEROS)
            session.run(ZEROS)
            assert session.stats()["replays"] == 1
            advance(model.state)


def test_a_change_in_a_global_namespace_ends_graphs(monkeypatch):
    class Scaled(Wrapped):
        def forward(self, x):
            return x + SETTINGS.scale

    with open_on_cpu(Scaled(None)) as session:
        session.warmup(ZEROS)
        monkeypatch.setattr(SETTINGS, "scale", 5)
        session.warmup()
        assert session.run(ZEROS)["output"][0, 0] == 5


@pytest.fixture
def no_lookout(monkeypatch):
    monkeypatch.setattr("headrace.buckets.scheduler.start_lookout", lambda *_: None)


@pytest.mark.parametrize("graphs", ["auto", False, True])
def test_requests_do_not_look_at_attributes(graphs, monkeypatch, no_lookout):
    looks = []
    with open_on_cpu(Wrapped(lambda _, x: x + 1, table=np.ones(9)), graphs=graphs) as session:
        session.warmup(ZEROS)
        monkeypatch.setattr(Watch, "changed", looks.append)
        for feed in [ZEROS] * 3 + [rows(5)] * (graphs is not True):
            session.run(feed)
        assert not looks


def test_a_request_that_writes_into_a_large_array_ends_graphs_at_once(no_lookout):
    def body(self, x):
        if len(x) > 4:
            self.table[7777] += 1
        return x + float(self.table[7777])

    with open_on_cpu(Wrapped(body, table=np.zeros(10_000))) as session:
        session.warmup(ZEROS)
        assert session.run(ZEROS)["output"][0, 0] == 0 and session.stats()["replays"] == 1
        session.run(rows(6))
        assert session.run(ZEROS)["output"][0, 0] == 1
