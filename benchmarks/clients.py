"""Unmodified libraries that make their own ONNX Runtime sessions, called as their manuals show.

Each opener takes the model's place and the library's own keywords, and returns a function from a request to an array.
"""

import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.pages import WORDS

Call = Callable[[Any], np.ndarray]
EXPORTER = Path(sys.prefix, "exporter")
"""optimum, with the older libraries that it needs. The Makefile installs it."""
NEW_TOKENS = 32


def with_exporter() -> dict[str, str]:
    """The environment of a process that can import optimum."""
    paths = [str(EXPORTER), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def length(rng: np.random.Generator, median: int) -> int:
    return int(np.clip(rng.lognormal(math.log(median), 0.6), 2, 10 * median))


def sentence(rng: np.random.Generator, median: int = 22) -> str:
    return " ".join(rng.choice(WORDS.split(), length(rng, median))) + "."


def minilm_folder() -> Path:
    names = ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "config.json")
    return [workloads.minilm(name) for name in names][-1].parent


def _generating(model: Any, new_tokens: int) -> Call:
    import torch

    def generate(tokens: np.ndarray) -> np.ndarray:
        ids = torch.from_numpy(tokens).to(model.device)
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths).cpu().numpy()

    return generate


def causal(folder: Path, new_tokens: int = NEW_TOKENS, **keywords: Any) -> Call:
    from optimum.onnxruntime import ORTModelForCausalLM

    return _generating(ORTModelForCausalLM.from_pretrained(folder, **keywords), new_tokens)


def seq2seq(folder: Path, new_tokens: int = NEW_TOKENS, **keywords: Any) -> Call:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    return _generating(ORTModelForSeq2SeqLM.from_pretrained(folder, **keywords), new_tokens)


def sentence_transformer(folder: Path, **keywords: Any) -> Call:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), backend="onnx", model_kwargs=keywords).encode


def cross_encoder(folder: Path, **keywords: Any) -> Call:
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), backend="onnx", model_kwargs=keywords).predict


def fastembed(folder: Path, **keywords: Any) -> Call:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    if all(known["model"] != name for known in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    embedder = TextEmbedding(name, str(folder), specific_model_path=str(folder), **keywords)
    return lambda texts: np.stack(list(embedder.embed(texts)))


def piper(path: Path, **keywords: Any) -> Call:
    """A request is a text, and whether to speak it without noise, so that it sounds the same each time."""
    from piper import PiperVoice, SynthesisConfig

    voice, quiet = PiperVoice.load(path, **keywords), SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak(request: tuple[str, bool]) -> np.ndarray:
        chunks = voice.synthesize(request[0], quiet if request[1] else None)
        return np.concatenate([chunk.audio_float_array for chunk in chunks])

    return speak


def piper_voice() -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    return workloads.piper()


def silero(_: Path) -> Call:
    """The package has its model inside, and always asks for the CPU. A request is audio, a row for each stream."""
    import torch
    from silero_vad import load_silero_vad

    model = load_silero_vad(onnx=True)
    return lambda audio: model.audio_forward(torch.from_numpy(audio), 16000).numpy()
