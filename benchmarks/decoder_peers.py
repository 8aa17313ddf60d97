"""The quickest usual ways to step a decoder. Each takes a feed without the cache, and gives the logits."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.agreement import Runner
from benchmarks.episodes import GPT2_CACHE, empty_cache, is_prompt
from benchmarks.ort_peers import open_session, ort_named
from benchmarks.workloads import Feed

POSITIONS = 576
"""The longest prompt and its steps."""


def ort_passed_back(model: Path, device: str) -> Runner:
    run, cache = ort_named(model, device), empty_cache()

    def step(feed: Feed) -> dict[str, np.ndarray]:
        outputs = run(feed | (empty_cache() if is_prompt(feed) else cache))
        cache.update({past: outputs[present] for past, present in GPT2_CACHE.items()})
        return {"logits": outputs["logits"]}

    return step


def ort_bound(model: Path, device: str) -> Runner:
    """IOBinding, with each step's cache left on the GPU and bound as the next one's input."""
    session, cache = open_session(model, device), {}

    def step(feed: Feed) -> dict[str, np.ndarray]:
        binding = session.io_binding()
        for name, array in (feed | empty_cache() if is_prompt(feed) else feed).items():
            binding.bind_cpu_input(name, array)
        for name, value in () if is_prompt(feed) else cache.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("logits")
        for present in GPT2_CACHE.values():
            binding.bind_output(present, device.partition(":")[0])
        session.run_with_iobinding(binding)
        logits, *values = binding.get_outputs()
        cache.update(zip(GPT2_CACHE, values, strict=True))
        return {"logits": logits.numpy()}

    return step


def with_static_cache(model: Path, device: str) -> tuple[Any, Any]:
    """The same decoder in Transformers, with the export's weights: a function of a step's inputs, and its cache."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, StaticCache

    config = GPT2Config(n_layer=len(GPT2_CACHE) // 2)
    module = GPT2LMHeadModel(config).eval()
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(model).graph.initializer}
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(torch.tensor(weights[name]))
    # The export holds the last layer transposed, under a name of the exporter's.
    (head,) = (array for array in weights.values() if array.shape == (config.n_embd, config.vocab_size))
    module.lm_head.weight = torch.nn.Parameter(torch.tensor(head).T.contiguous())
    module.to(device)
    cache = StaticCache(config, max_cache_len=POSITIONS)
    cache.early_initialization(1, config.n_head, config.n_embd // config.n_head, torch.float32, torch.device(device))

    def forward(input_ids: Any, position_ids: Any) -> dict[str, Any]:
        return {"logits": module(input_ids, position_ids=position_ids, past_key_values=cache, use_cache=True).logits}

    return forward, cache


def transformers_compiled(model: Path, device: str) -> Runner:
    """As `generate` does it, without its sampling: the prompt eagerly, and each step compiled and replayed."""
    import torch

    forward, cache = with_static_cache(model, device)
    compiled = torch.compile(forward, mode="reduce-overhead", fullgraph=True)

    @torch.no_grad()
    def step(feed: Feed) -> dict[str, np.ndarray]:
        if is_prompt(feed):
            cache.reset()
        inputs = [torch.from_numpy(feed[name]).to(device) for name in ("input_ids", "position_ids")]
        return {"logits": (forward if is_prompt(feed) else compiled)(*inputs)["logits"].cpu().numpy()}

    return step
