"""The cache folder. Whatever goes wrong in it is a miss or a lost write, and never the caller's error."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_cache_dir

from headrace.backends import PROGRAM_SUFFIX
from headrace.device.device import Device
from headrace.errors import HeadraceError, InputError
from headrace.fingerprints import key_of
from headrace.stored import documents, keywords
from headrace.stored.identity import IN_PYTHON, machine
from headrace.stored.plan import Plan
from headrace.writing import whole_file

VERSION = 1
KINDS = ("plans", "shapes", "programs", "fused", "digests")
DEFAULT_MIB = 8192
_OURS = re.compile(rf"[0-9a-f-]{{32,}}\.(json|{PROGRAM_SUFFIX})")
_DRAFT = re.compile(r"\.headrace-[0-9a-f]{16}|[0-9a-f]{32}\.part")  # earlier versions left the second
_ABANDONED_SECONDS = 3600
LOCK_SECONDS = 2.0
log = logging.getLogger("headrace")


class Entry(NamedTuple):
    """A file in the cache, with when it was last used."""

    used: float
    size: int
    path: Path


def open_cache(cache_dir: Any = None) -> "Cache | None":
    """None if it is off. Nothing is touched until there is something to read or write."""
    if cache_dir is None:
        try:
            cache_dir = os.environ.get("HEADRACE_CACHE_DIR") or user_cache_dir("headrace")
        except RuntimeError:
            _warn_once("There is no cache, because this user has no home folder; set HEADRACE_CACHE_DIR.")
            return None
        if cache_dir.lower() in ("off", "0", "false"):
            return None
    if cache_dir is False:
        return None
    if not isinstance(cache_dir, str | os.PathLike) or cache_dir == "" or "\0" in os.fsdecode(cache_dir):
        raise InputError(f"cache_dir={cache_dir!r} is not valid; use the path of a folder, None or False")
    mib = os.environ.get("HEADRACE_CACHE_MIB") or str(DEFAULT_MIB)
    if not re.fullmatch(r"[0-9]{1,12}", mib):
        _warn_once(f"HEADRACE_CACHE_MIB={mib!r} is not a whole number, so the cache's cap is {DEFAULT_MIB} MiB.")
        mib = str(DEFAULT_MIB)
    return Cache(Path(os.path.abspath(os.path.expanduser(os.fsdecode(cache_dir)))), int(mib) << 20)


class Cache:
    """A folder of plans, shapes, programs, fused kernels and digests, under a cap on its size."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self.limit = path, limit

    def put_plan(self, plan: Plan, device: str | Device, given_keywords: Mapping[str, Any]) -> None:
        """For later sessions of this model that are given the same keywords."""
        if not plan.model.startswith(IN_PYTHON) and (key := plan_key(device, given_keywords)) is not None:
            self.put("plans", f"{plan.model}-{key}", json.loads(plan.encode()))

    def get_plan(self, digest: str, key: str) -> Plan | None:
        body = self.get("plans", f"{digest}-{key}")
        with suppress(InputError):
            return None if body is None else Plan.decode(json.dumps(body).encode(), "the cached plan")
        return None

    def names(self, kind: str) -> list[str]:
        return [name.partition(".")[0] for name in _listed(self.path / kind) if _OURS.fullmatch(name)]

    def get(self, kind: str, name: str) -> Any:
        """None unless the entry is whole. It needs no lock, since an entry is replaced in one step."""
        path = self.path / kind / f"{name}.json"
        body = read_body(path)
        if body is not None:
            with suppress(OSError):
                os.utime(path)
        return body

    def put(self, kind: str, name: str, body: Any) -> None:
        self.update(kind, name, lambda _: body)

    def update(self, kind: str, name: str, change: Callable[[Any], Any]) -> None:
        """`change` gets the entry as it is now, or None."""
        with self._harmlessly(), self._locked():
            path = _private_folder(self.path / kind) / f"{name}.json"
            body = change(read_body(path))
            with whole_file(path, mode=0o600) as file:
                file.write(documents.encode("cache", VERSION, {"checksum": key_of(kind, name, body), "body": body}))
            self._evict()

    def programs(self) -> Path | None:
        """The folder for compiled programs and specialised graphs, if there is or can be one."""
        with self._harmlessly():
            return _private_folder(self.path / "programs")
        return None

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        return files([self.path / kind for kind in KINDS])

    def trim(self) -> None:
        if sum(entry.size for entry in self.entries()) > self.limit:
            with self._harmlessly(), self._locked():
                self._evict()

    def clear(self) -> None:
        """Only files with our own kind of name go, since the folder may hold others."""
        try:
            if doomed := self.entries() + self._drafts():
                with self._locked():
                    for entry in doomed:
                        entry.path.unlink(missing_ok=True)
        except OSError as error:
            raise HeadraceError(f"cannot clear {str(self.path)!r}: {error.strerror or error}") from error

    def _drafts(self) -> list[Entry]:
        return files([self.path / kind for kind in KINDS], _DRAFT)

    def _evict(self) -> None:
        evict(self.entries(), self.limit)
        evict([draft for draft in self._drafts() if draft.used < time.time() - _ABANDONED_SECONDS], -1)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # slow to import, and most processes write nothing

        with FileLock(_private_folder(self.path) / "headrace.lock", LOCK_SECONDS, 0o600):
            yield

    @contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HeadraceError, NotImplementedError) as error:  # the last is a file system without locks
            cause = getattr(error.__cause__ or error, "strerror", None) or error
            _warn_once(f"The cache in {str(self.path)!r} cannot be written ({cause}); set cache_dir to another folder.")


def plan_key(device: str | Device, given_keywords: Mapping[str, Any]) -> str | None:
    described, is_complete = keywords.describe(given_keywords)
    return key_of(VERSION, machine(device), described) if is_complete else None


def read_body(path: Path) -> Any:
    with suppress(OSError, InputError, RecursionError):
        if path.is_file():
            with path.open("rb") as file:
                entry = documents.parse(file.read(documents.LARGEST_DOCUMENT + 1), str(path), "cache", VERSION)
            if entry.get("checksum") == key_of(path.parent.name, path.stem, entry.get("body")):
                return entry.get("body")
    return None


def files(folders: Iterable[Path], pattern: re.Pattern[str] = _OURS) -> list[Entry]:
    found = []
    for path in [folder / name for folder in folders for name in _listed(folder) if pattern.fullmatch(name)]:
        with suppress(OSError):
            status = path.lstat()
            found.append(Entry(status.st_mtime, status.st_size, path))
    return sorted(found, reverse=True)


def evict(entries: Iterable[Entry], limit: int) -> None:
    """Keep the first that fit. One that could never fit goes alone."""
    total = 0
    for entry in entries:
        total += entry.size * (entry.size <= limit)
        if total > limit or entry.size > limit:
            with suppress(OSError):
                entry.path.unlink()


def _listed(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _private_folder(path: Path) -> Path:
    """Whatever the umask: another user could plant programs in an open folder."""
    if not path.is_dir():
        _private_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir(0o700)
            path.chmod(0o700)
        if not path.is_dir():
            raise HeadraceError(f"{str(path)!r} is not a folder")
    return path


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
