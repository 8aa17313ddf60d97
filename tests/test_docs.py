"""The manual's Python examples run, and its links lead somewhere. tests/ray runs the examples that need a cluster."""

import re

import pytest

from tests.engines.migraphx.library import LATEST, Fake
from tests.manual import EXAMPLES, FENCED, PAGES


def places(example):
    """Where it runs, judged by what it mentions."""
    if example.needs_cluster:
        return []
    if example.mentions(r'"hip\b'):
        return [("hip", [pytest.mark.hip, pytest.mark.standin])]
    needs_cuda = example.mentions(r"\.cuda\b|\b(cupy|jax|torchvision)\b")
    return [("cpu", [])] * (not needs_cuda) + [("cuda", [pytest.mark.gpu])] * (needs_cuda or example.mentions('"cuda'))


@pytest.mark.parametrize(
    ("example", "where"),
    [
        pytest.param(each, where, marks=marks, id=f"{each}-{where}")
        for each in EXAMPLES
        for where, marks in places(each)
    ],
)
def test_an_example_runs(example, where, tmp_path, monkeypatch):
    if where == "hip":
        monkeypatch.setenv("MIGRAPHX_PATH", str(Fake(LATEST).prefix))
    monkeypatch.chdir(tmp_path)
    example.run(where)


def test_every_python_block_is_found():
    assert len(EXAMPLES) == sum(page.read_text().count("```py") for page in PAGES) > 0


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
