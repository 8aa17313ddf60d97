"""What a session leaves in the cache for the next: evidence for padding, and the shapes in use. Never a value."""

import logging
import sys
import time
from collections.abc import Mapping
from dataclasses import astuple
from functools import cached_property
from typing import Any

import numpy as np

from headrace.errors import ModelError
from headrace.fingerprints import key_of
from headrace.session.builder import Steps
from headrace.session.lanes import Bucket
from headrace.session.plan import Mask
from headrace.session.policy import Candidate, Verdict
from headrace.session.prebuild import Foreseen
from headrace.session.roster import MOST_BUCKETS
from headrace.session.router import Router
from headrace.shapes.buckets import SizeRule
from headrace.shapes.specs import Shape
from headrace.stored import keywords
from headrace.stored.cache import VERSION, Cache
from headrace.stored.identity import Loaded, machine, model_size

_FORGOTTEN_SECONDS = 14 * 24 * 3600
"""A shape is dropped once others have been used this much later."""
_EVIDENCE = "evidence-2"
"""Numbered, so that what weaker experiments showed is not trusted."""
log = logging.getLogger("headrace")


class History:
    """It reads, hashes and writes on the builder's thread."""

    def __init__(self, router: Router, cache: Cache, loaded: Loaded, given: Mapping[str, Any]) -> None:
        self._device, self._cache, self._loaded = router.device, cache, loaded
        self._policy, self._catalog, self._promoter = router.policy, router.catalog, router.promoter
        self._prebuilder, self._notes = router.prebuilder, router.notes
        # Options that cannot be read, as a drop-in client's, could change what an experiment shows.
        self._keywords, self._keeps_evidence = keywords.describe(given)
        self._known: set[tuple[Shape, ...]] = set()
        loaded.seal()
        self._promoter.on_learning.append(self._save)
        self._promoter.add_job(self._restore())

    @cached_property
    def _key(self) -> str:
        engine = getattr(sys.modules.get("onnxruntime"), "__version__", None)  # a build from source has no metadata
        return key_of(VERSION, machine(self._device), engine, self._keywords)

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
        evidence = record.get(_EVIDENCE, {})
        proven = [c for c in self._policy.candidates if c.verdict is None and _place(c) in evidence]
        for candidate in proven:
            candidate.verdict = self._verdict(**evidence[_place(candidate)])
        if proven:
            self._catalog.forget_plans()
            self._notes.append(f"The evidence for padding {', '.join(c.label for c in proven)} comes from the cache.")
        foreseen = [
            Foreseen(_shapes(each), each["lanes"], {name: tuple(shape) for name, shape in each["outputs"].items()})
            for each in record["buckets"]
        ]
        self._known.update(each.shapes for each in foreseen)
        self._prebuilder.add(foreseen)

    def _verdict(self, reason: str, rules: list[Any], mask: list[int] | None, splits: bool) -> Verdict:
        policy, hiding = self._policy, None
        if mask is not None:
            hiding = Mask(mask[0], mask[1], policy.fills[mask[0]].number(np.dtype(policy.specs[mask[0]].dtype)))
        return Verdict(True, reason, tuple((name, at, SizeRule(*rule)) for name, at, rule in rules), hiding, splits)

    def _save(self) -> None:
        if self._name is not None:
            self._cache.update("shapes", self._name, self._merged)

    def _merged(self, old: dict[str, Any] | None) -> dict[str, Any]:
        """With what other processes have saved. A refusal to pad is not kept: one odd request may have caused it."""
        evidence, buckets = (
            (old.get(_EVIDENCE, {}), {_shapes(each): each for each in old["buckets"]}) if old else ({}, {})
        )
        for candidate in self._policy.candidates if self._keeps_evidence else ():
            if (verdict := candidate.verdict) is not None and verdict.pads:
                evidence[_place(candidate)] = {
                    "reason": verdict.reason,
                    "rules": [(name, at, astuple(rule)) for name, at, rule in verdict.rules],
                    "mask": verdict.mask and verdict.mask[:2],
                    "splits": verdict.splits,
                }
        now = int(time.time())
        for shapes, bucket in sorted(self._catalog.buckets.copy().items(), key=lambda item: item[1].uses):
            if _is_in_use(bucket):
                saved = buckets.pop(shapes, {"inputs": shapes})
                if lanes := len(bucket.lanes):
                    saved |= {"outputs": {name: place.shape for name, place in bucket.outputs.items()}, "lanes": lanes}
                if "lanes" in saved:
                    buckets = {shapes: saved | {"used": now}, **buckets}
        self._known.update(buckets)
        newest = max((each["used"] for each in buckets.values()), default=now)
        kept = [each for each in buckets.values() if each["used"] > newest - _FORGOTTEN_SECONDS][:MOST_BUCKETS]
        return {"model": self._loaded.label, "device": self._device.name, _EVIDENCE: evidence, "buckets": kept}

    def close(self) -> None:
        """Notes which of the saved shapes were used."""
        if any(_is_in_use(bucket) and bucket.shapes in self._known for bucket in list(self._catalog.buckets.values())):
            self._save()


def _is_in_use(bucket: Bucket) -> bool:
    return bool(bucket.requests or (bucket.lanes and bucket.uses))


def _place(candidate: Candidate) -> str:
    return " ".join(f"{index}:{axis}" for index, axis in candidate.members)


def _shapes(saved: dict[str, Any]) -> tuple[Shape, ...]:
    return tuple(map(tuple, saved["inputs"]))
