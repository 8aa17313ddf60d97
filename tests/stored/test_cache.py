"""The cache folder under damage, crowding and refusal."""

import errno
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.stored import cache as cache_module
from headrace.stored.cache import Cache, open_cache
from tests.models import GEMM, assert_same, plain
from tests.stored.cases import entries, plan_for, rows

NAME = "a" * 32
BODY = {"buckets": [[1, 22], [333, 4]], "reason": "its rows are independent"}


def serves(session):
    assert_same(session.run(rows(2)), plain(GEMM)(rows(2)))
    return session.stats()["replays"] == 1


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 8))
def test_a_cut_or_flipped_entry_is_never_another(place, bit):
    (cache := open_cache()).put("shapes", NAME, BODY)
    data = bytearray((path := cache.path / "shapes" / f"{NAME}.json").read_bytes())
    if bit == 8:
        del data[int(place * len(data)) :]
    else:
        data[int(place * len(data))] ^= 1 << bit
    path.write_bytes(data)
    assert cache.get("shapes", NAME) in (None, BODY)


def test_an_entry_under_another_name_is_a_miss(folder):
    (cache := open_cache()).put("shapes", NAME, BODY)
    assert cache.get("shapes", NAME) == BODY
    entries(folder)[0].rename(folder / "shapes" / f"{'b' * 32}.json")
    assert cache.get("shapes", "b" * 32) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"[[2, 4]]", b"[[3, 4]]"),
        lambda data: data.replace(b'"version": 1', b'"version": 2'),
    ],
    ids=["cut", "flipped", "newer"],
)
def test_a_damaged_entry_is_ignored_and_replaced(start, folder, headrace, damage):
    start(GEMM, rows(2))
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert "it is ignored" in headrace.text("cache")
    assert start(GEMM).stats()["builds"] == 0
    assert serves(start(GEMM, rows(2))) and serves(start(GEMM))


WRITERS = """
import os, signal, sys
import filelock
from headrace.stored import cache as module
module.LOCK_SECONDS = 60
cache, name = module.open_cache(), sys.argv[1]
for number in range(8):
    if not os.fork():
        for _ in range(5):
            cache.update("shapes", name, lambda old: [*(old or []), number])
        os._exit(0)
for _ in range(8):
    assert not os.wait()[1]

def die(frame, event, callee):
    if event == "c_call" and callee is os.replace:
        (draft,) = (cache.path / "shapes").glob(".headrace-*")
        os.truncate(draft, 40)
        os.kill(os.getpid(), signal.SIGKILL)

sys.setprofile(die)
cache.put("shapes", name, "lost")
"""


def test_eight_writers_lose_nothing_and_kill_9_in_a_write_leaves_the_old_entry(folder):
    (cache := open_cache()).put("shapes", NAME, [])
    with subprocess.Popen([sys.executable, "-c", WRITERS, NAME]) as writers:
        while writers.poll() is None:
            assert isinstance(cache.get("shapes", NAME), list)
            time.sleep(0.005)
    assert writers.returncode == -signal.SIGKILL
    assert sorted(cache.get("shapes", NAME)) == sorted(list(range(8)) * 5)
    (draft,) = folder.glob("shapes/.headrace-*")
    os.utime(draft, (0, 0))
    cache.put("shapes", NAME, BODY)
    assert cache.get("shapes", NAME) == BODY and not draft.exists()


def test_eight_sessions_add_to_one_entry(start):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda count: start(GEMM, rows(count), buckets=None), range(1, 9)))
    assert start(GEMM, buckets=None).stats()["builds"] == 8


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_folder_is_still_read(start, folder, monkeypatch, caplog, code):
    start(GEMM, rows(2), buckets=None)
    before = [path.read_bytes() for path in entries(folder)]

    def refuse(*_, **__):  # permissions do not bind root
        raise OSError(code, os.strerror(code))

    for name in ("fchmod", "utime"):
        monkeypatch.setattr(os, name, refuse)
    session = start(GEMM, rows(3), rows(4), buckets=None)
    assert serves(session) and session.stats()["builds"] == 3
    assert [path.read_bytes() for path in entries(folder)] == before
    assert caplog.text.count("cannot be written") == 1 and os.strerror(code) in caplog.text


def test_a_file_in_the_folders_place_or_a_lock_never_released_stops_nothing(start, folder, monkeypatch, caplog):
    Path("file").touch()
    assert serves(start(GEMM, rows(2), cache_dir="file/cache"))
    monkeypatch.setattr(cache_module, "LOCK_SECONDS", 0.01)
    with FileLock(folder / "headrace.lock"):
        assert serves(start(GEMM, rows(2)))
    assert caplog.text.count("cannot be written") == 2 and not entries(folder)


@pytest.mark.parametrize("umask", [0, 0o777])
def test_the_cache_is_private_and_usable_under_any_umask(folder, umask):
    before = os.umask(umask)
    try:
        open_cache(folder / "deep").put("shapes", NAME, BODY)
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [folder, *folder.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_the_cap_evicts_the_least_recently_used(folder):
    cache = Cache(folder, 3500)
    for age, letter in enumerate("abc"):
        cache.put("shapes", letter * 32, "x" * 1000)
        os.utime(folder / "shapes" / f"{letter * 32}.json", (age, age))
    assert cache.get("shapes", "a" * 32)
    cache.put("plans", "d" * 32, "x" * 1000)
    cache.put("plans", "e" * 32, "x" * 5000)
    assert [path.name[0] for path in entries(folder)] == ["d", "a", "c"]


def test_where_the_cache_is(monkeypatch, tmp_path, folder):
    assert (open_cache().path, open_cache("own").path, open_cache(False)) == (folder, tmp_path / "own", None)
    monkeypatch.setenv("HEADRACE_CACHE_DIR", "off")
    assert open_cache() is None and open_cache("own")
    monkeypatch.delenv("HEADRACE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert open_cache().path == tmp_path / "headrace"
    for bad in (True, 3, ""):
        with pytest.raises(hr.InputError, match=f"cache_dir={bad!r} is not valid"):
            hr.Session(GEMM, "cpu", cache_dir=bad)


def test_a_user_with_no_home_is_served_without_a_cache(start, monkeypatch, tmp_path, caplog):
    for name in ("HEADRACE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert serves(start(GEMM, rows(2)))
    assert "no home folder" in caplog.text and not list(tmp_path.iterdir())


def test_the_command_lists_and_clears_only_its_own_files(start, folder, headrace):
    assert "0 entries" in headrace.text("cache", "clear") and not folder.exists()
    start(GEMM, rows(2))
    open_cache().put_plan(plan_for(GEMM), "cpu", {})
    (notes := folder / "plans" / "notes.json").write_text("mine")
    listing = headrace.json("cache")
    assert sorted(entry["kind"] for entry in listing["entries"]) == ["plans", "shapes"]
    assert listing["bytes"] == sum(path.stat().st_size for path in entries(folder) if path != notes)
    assert "for latency" in headrace.text("cache", "list", "--cache-dir", str(folder))
    assert "Removed 2 entries" in headrace.text("cache", "clear")
    assert entries(folder) == [notes]
    assert "purge" in headrace.refusal("cache", "purge")
