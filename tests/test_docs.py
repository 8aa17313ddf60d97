"""The manual's Python examples run, and its links lead somewhere. tests/ray runs the examples that need a cluster."""

import re
import wave

import numpy as np
import pytest

from tests.engines.migraphx.library import LATEST, Fake
from tests.manual import EXAMPLES, FENCED, PAGES
from tests.state.sequences import ByHand, decoder

JOBS = EMBEDDINGS, OCR, DETECTION, SPEECH, GENERATION = [each for each in EXAMPLES if each.page.name == "jobs.md"]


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
        if each not in JOBS
        for where, marks in places(each)
    ],
)
def test_an_example_runs(example, where, tmp_path, monkeypatch):
    if where == "hip":
        monkeypatch.setenv("MIGRAPHX_PATH", str(Fake(LATEST).prefix))
    monkeypatch.chdir(tmp_path)
    example.run(where)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The jobs choose their own device."""
    monkeypatch.chdir(tmp_path)
    return lambda job: job.run("cpu")


def test_the_embeddings_tell_a_kitten_from_interest_rates(run):
    cat, kitten, rates = run(EMBEDDINGS)["vectors"]
    assert cat @ kitten > 0.5 > cat @ rates


def test_the_ocr_reads_the_page(run, capsys):
    run(OCR)
    assert "('Hello river',)" in capsys.readouterr().out


def test_the_detector_gives_boxes_for_each_frame(run, capsys):
    run(DETECTION)
    assert len(re.findall(r"\([1-9]\d*, 4\)", capsys.readouterr().out)) == 4


def test_the_voice_speaks(run):
    run(SPEECH)
    with wave.open("hello.wav") as file:
        assert 0.5 < file.getnframes() / file.getframerate() < 3


def test_generation_gives_the_engines_tokens(run):
    tokens = run(GENERATION)["tokens"]
    ids = np.array([tokens[:-1]])
    whole = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    assert ByHand(decoder("gpt2"))(whole)["logits"][0, -20:].argmax(-1).tolist() == tokens[-20:]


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
