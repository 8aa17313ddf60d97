"""The manual's Python examples, and the files and names that they take for granted."""

import ast
import asyncio
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import headrace as hr
from headrace.stored import bundle
from headrace.stored.identity import machine, model_digest
from headrace.stored.plan import Plan
from tests.models import floats, model
from tests.state.sequences import RECURRENT, decoder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
MODELS = {
    "model.onnx": model("(float[batch_size, 4] x) => (float[batch_size, 4] y) { y = Relu(x) }"),
    "ocr.onnx": model("(float[n, 3, 8, width] x) => (float[n, 3, 8, width] y) { y = Relu(x) }"),
    "encoder.onnx": model(
        """(int64[batch_size, sequence_length] input_ids, int64[batch_size, sequence_length] attention_mask)
        => (float[batch_size, sequence_length, 4] last_hidden_state)
        { kept = Mul(input_ids, attention_mask) last_hidden_state = Gather(table, kept) }""",
        table=floats(2, 4),
    ),
    "stream.onnx": RECURRENT,
    "detector.onnx": model(
        """(float[1, 3, 320, 320] images) => (float[count, 4] boxes) {
            cells = Conv<strides = [32, 32]>(images, filters)  flat = Reshape(cells, rows)
            corners, scores = Split<axis = 1>(flat, parts)  candidates = Transpose<perm = [0, 2, 1]>(corners)
            kept = NonMaxSuppression(candidates, scores, most)  places = Gather<axis = 1>(kept, last)
            listed = Squeeze(candidates)  boxes = Gather(listed, places)
        }""",
        filters=floats(5, 3, 2, 2),
        rows=[1, 5, -1],
        parts=[4, 1],
        most=[10],
        last=2,
    ),
    "ranker.onnx": model("(float[n, s, 4] hidden) => (float[n, s, 4] score) { score = Neg(hidden) }"),
}
TOKENS = np.ones((2, 5), np.int64)
NAMES = {
    "hr": lambda _: hr,
    "np": lambda _: np,
    "torch": lambda _: pytest.importorskip("torch"),
    "torchvision": lambda _: pytest.importorskip("torchvision"),
    "array": lambda _: floats(2, 4),
    "images": lambda _: floats(1, 3, 32, 32),
    "ids": lambda _: TOKENS,
    "mask": lambda _: TOKENS,
    "feed": lambda _: {"x": floats(2, 4)},
    "feeds": lambda _: [{"x": floats(2, 4, seed=seed)} for seed in range(3)],
    "torch_tensor": lambda device: pytest.importorskip("torch").ones(2, 4, device=device),
    "gpu": hr.Device,
    "stream": lambda device: hr.Device(device).stream(),
    "session": lambda device: hr.Session("model.onnx", device),
    "encoder": lambda device: hr.Session("encoder.onnx", device),
    "ranker": lambda device: hr.Session("ranker.onnx", device),
}


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def mentions(self, pattern):
        """Outside comments."""
        return bool(re.search(pattern, re.sub(r"(^|  )# .*", "", self.code, flags=re.MULTILINE)))

    @property
    def needs_cluster(self):
        return self.mentions(r"\bray\b")

    def fitted(self):
        """The names whose values follow from what the example says."""
        names = {}
        if shape := re.search(r"\.empty\((\([\d, ]+\))", self.code):
            names["array"] = floats(*ast.literal_eval(shape[1]))
        if self.mentions('"encoder.onnx"'):
            names["feed"] = {"input_ids": TOKENS, "attention_mask": TOKENS}
            names["feeds"] = [names["feed"]] * 3
        return names

    def run(self, device, **given):
        """In the current folder. Returns its variables. On the CPU, a simulated device stands in for each GPU."""
        code = re.sub(r"\bseconds=\d+", "seconds=1", self.code)
        if device == "cpu":
            code = re.sub(r'"cuda(:\d)?"', r'"cpu\1"', code)
        elif lacking := set(re.findall(r'"((?:cuda|hip):\d)"', code)) - set(hr.devices()):
            pytest.skip(f"needs {min(lacking)}")
        for name, content in MODELS.items():
            Path(name).write_bytes(content)
        if self.mentions('"page.png"'):
            make_page(Path("page.png"))
        if self.mentions('"distilgpt2/'):
            make_decoder(Path("distilgpt2"))
        make_bundle(Path("model.onnx"), Path("model.headrace"), device).save("plan.json")
        names = {name: make(device) for name, make in NAMES.items() if self.mentions(rf"\b{name}\b")}
        names |= self.fitted() | given
        program = compile("\n" * self.line + code, self.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        try:
            if awaiting := eval(program, names):
                asyncio.run(awaiting)
        finally:
            hr.uninstall()
            for value in names.values():
                if isinstance(value, hr.Session | hr.Pipeline):
                    value.close()
        return names


def make_page(path):
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (320, 320), "white")
    ImageDraw.Draw(page).text((20, 140), "Hello river", "black", ImageFont.load_default(32))
    page.save(path)


def make_decoder(folder):
    """A tiny GPT-2 in the layout of optimum's export. Each word that it does not know is token 0."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(64)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "model.onnx").write_bytes(decoder("gpt2"))


def make_bundle(source, target, device="cpu"):
    """Returns its plan."""
    plan = Plan(model_digest(source), machine(hr.Device(device)), "latency", {})
    bundle.write(target, source, plan, source.with_name("no programs"))
    return plan


EXAMPLES = [
    Example(page, text.count("\n", 0, block.start(2)), textwrap.dedent(block[2]))
    for page in PAGES
    for text in [page.read_text()]
    for block in FENCED.finditer(text)
    if block[1] == "python"
]
