"""What a session leaves in the cache for the next: the buckets in use. The only values in it are those of guards."""

import logging
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from headrace.backends.identity import imported_version
from headrace.buckets.bucket import Bucket, Key
from headrace.buckets.builder import Steps
from headrace.buckets.eviction import MOST_BUCKETS
from headrace.buckets.prebuild import Foreseen
from headrace.errors import ModelError
from headrace.fingerprints import key_of
from headrace.serving.router import Router
from headrace.stored import keywords
from headrace.stored.cache import VERSION, Cache
from headrace.stored.identity import Loaded, machine, model_size

_FORGOTTEN_SECONDS = 14 * 24 * 3600
"""A shape is dropped once others have been used this much later."""
log = logging.getLogger("headrace")


class History:
    """A session's entry in the cache. It reads, hashes and writes on the builder's thread."""

    def __init__(self, router: Router, cache: Cache, loaded: Loaded, given: Mapping[str, Any]) -> None:
        self._device, self._cache, self._loaded = router.device, cache, loaded
        self._table, self._prebuilder = router.table, router.prebuilder
        self._keywords = keywords.describe(given)[0]
        self._known: set[Key] = set()
        loaded.seal()
        router.scheduler.on_learning.append(self._save)
        router.scheduler.add_job(self._restore())

    @cached_property
    def _key(self) -> str:
        return key_of(VERSION, machine(self._device), imported_version(), self._keywords)

    @cached_property
    def _name(self) -> str | None:
        try:
            return f"{self._loaded.digest(self._cache)}-{self._key}"
        except ModelError as error:
            log.info("Nothing is cached for this session: %s.", error)
            return None

    def _restore(self) -> Steps:
        start = f"{model_size(self._loaded.model)}-"
        may_exist = any(name.startswith(start) and name.endswith(self._key) for name in self._cache.names("shapes"))
        if may_exist and self._name is not None and (record := self._cache.get("shapes", self._name)) is not None:
            self._adopt(record)
        yield None

    def _adopt(self, record: dict[str, Any]) -> None:
        """Nothing in it is trusted: each bucket is rewritten and checked as a new one is."""
        foreseen = [
            Foreseen(_key(each), each["lanes"], {name: tuple(shape) for name, shape in each["outputs"].items()})
            for each in record["buckets"]
        ]
        self._known.update(each.key for each in foreseen)
        guards = list(self._table.guards.seen)
        self._prebuilder.add([each for each in foreseen if [index for index, _ in each.key.guards] == guards])

    def _save(self) -> None:
        if self._name is not None:
            self._cache.update("shapes", self._name, self._merged)

    def _merged(self, old: dict[str, Any] | None) -> dict[str, Any]:
        """With what other processes have saved."""
        buckets, now = {_key(each): each for each in old["buckets"]} if old else {}, int(time.time())
        for key, bucket in sorted(self._table.buckets.copy().items(), key=lambda item: item[1].demand.uses):
            if _is_in_use(bucket):
                guards = [(index, value.hex()) for index, value in key.guards]
                saved = buckets.pop(key, {"inputs": key.shapes, "masked": key.masked, "guards": guards})
                if (compiled := bucket.compiled) and (lanes := len(compiled.programs)):
                    saved |= {
                        "outputs": {name: place.shape for name, place in compiled.outputs.items()},
                        "lanes": lanes,
                    }
                if "lanes" in saved:
                    buckets = {key: saved | {"used": now}, **buckets}
        self._known.update(buckets)
        newest = max((each["used"] for each in buckets.values()), default=now)
        kept = [each for each in buckets.values() if each["used"] > newest - _FORGOTTEN_SECONDS][:MOST_BUCKETS]
        # An earlier release that shares the folder expects the evidence, and must find none.
        return {"model": self._loaded.label, "device": self._device.name, "evidence": {}, "buckets": kept}

    def close(self) -> None:
        """Notes which of the saved shapes were used."""
        if any(_is_in_use(bucket) and key in self._known for key, bucket in self._table.buckets.copy().items()):
            self._save()


def _is_in_use(bucket: Bucket) -> bool:
    return bool(bucket.demand.requests or (bucket.programs and bucket.demand.uses))


def _key(saved: dict[str, Any]) -> Key:
    masked = tuple((index, axis) for index, axis in saved.get("masked", ()))
    guards = tuple((index, bytes.fromhex(value)) for index, value in saved.get("guards", ()))
    return Key(tuple(map(tuple, saved["inputs"])), masked, guards)
