"""A sample of each stored format, as its first version wrote it. Never write these again; add one for a new version."""

import shutil
from pathlib import Path

import headrace as hr
from headrace.stored import digests
from headrace.stored.cache import Cache, open_cache
from headrace.stored.plan import Plan
from tests.models import assert_same
from tests.stored.cases import entries, rows

SAMPLES = Path(__file__).with_name("samples")
MODEL = SAMPLES / "model.onnx"


def replays(session, count):
    assert_same(session.run(rows(count)), {"y": 2 * rows(count)["x"]})
    return session.stats()["replays"] == 1


def test_the_plan():
    assert Plan.load(SAMPLES / "plan-1.json").candidates[0]["name"] == "default"
    with hr.Session(MODEL, "cpu", plan=SAMPLES / "plan-1.json") as session:
        session.warmup()
        assert replays(session, 4)


def test_the_bundle():
    with hr.Session(SAMPLES / "bundle-1.headrace", "cpu") as session:
        session.warmup()
        assert replays(session, 4)


def test_the_cache(folder, tmp_path):
    """An entry's name holds the machine, so each is put under the name that it has here."""
    old, cache = Cache(shutil.copytree(SAMPLES / "cache-1", tmp_path / "old"), 1 << 20), open_cache()
    bodies = {kind: old.get(kind, *old.names(kind)) for kind in ("plans", "shapes", "digests")}
    assert (bodies["digests"]["sha256"], bodies["digests"]["weights"]) == digests.hash_file(MODEL, is_graph=True)
    cache.put_plan(old.get_plan(*old.names("plans")[0].rsplit("-", 1)), "cpu", {})
    with hr.Session(MODEL, "cpu") as session:
        session.warmup(rows(7))  # a bucket that the plan does not build
    cache.put("shapes", entries(folder, "shapes")[0].stem, bodies["shapes"])
    with hr.Session(MODEL, "cpu") as session:
        session.warmup()
        assert replays(session, 8) and "the cached plan" in session.explain()
        assert not session.stats()["padded"] and "evidence" not in session.explain()  # that release's is not trusted
