"""The switch interval is shortened while a busy thread delays driver calls, and at no other time."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest

import headrace as hr
from headrace.drivers import gil
from headrace.drivers.gpu import GpuDriver

DEFAULT = sys.getswitchinterval()
QUICK, SLOW = 1e-5, 0.0052


@pytest.fixture(autouse=True)
def untouched(monkeypatch):
    sys.setswitchinterval(DEFAULT)
    monkeypatch.setattr(gil.contention, "delays", 0)
    yield
    sys.setswitchinterval(DEFAULT)


def note(*calls):
    for seconds in calls:
        gil.contention.note(seconds)


def test_scattered_delays_change_nothing():
    note(*[SLOW, SLOW, QUICK, QUICK] * 50)
    assert sys.getswitchinterval() == DEFAULT


def test_delayed_driver_calls_shorten_the_interval_for_a_while(monkeypatch):
    timers = []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    driver = SimpleNamespace(_api=SimpleNamespace(EventRecord=lambda *_: (time.sleep(SLOW),)))
    for _ in range(7):
        GpuDriver.record(driver, "event", 0)
    assert sys.getswitchinterval() < DEFAULT / 10
    (timer,) = timers
    timer.function()
    assert sys.getswitchinterval() == DEFAULT


@pytest.mark.parametrize("chosen", [0.001, 0.05])
def test_the_programs_own_interval_is_kept(chosen):
    sys.setswitchinterval(chosen)
    note(*[SLOW] * 6)
    assert sys.getswitchinterval() == pytest.approx(chosen)

    sys.setswitchinterval(DEFAULT)
    note(*[SLOW] * 3)
    sys.setswitchinterval(chosen)
    gil.contention.relent()
    assert sys.getswitchinterval() == pytest.approx(chosen)


@pytest.mark.gpu
def test_a_spinning_thread_is_noticed_on_a_gpu():
    stream, noticed = hr.Device("cuda:0").stream(), threading.Event()

    def spin():
        while not noticed.is_set():
            pass

    spinner = threading.Thread(target=spin)
    spinner.start()
    try:
        assert any(stream.record() and sys.getswitchinterval() < DEFAULT for _ in range(2000))
    finally:
        noticed.set()
        spinner.join()
