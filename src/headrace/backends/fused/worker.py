"""The process that compiles one bucket. It reads its job from a folder and leaves the answer there."""

import json
import os
from pathlib import Path
from typing import Any

from headrace.backends.fused.jobs import ANSWER, GRAPH, JOB


def main(folder: str) -> None:
    os.nice(19)  # before the imports, which take seconds of a core
    job = json.loads(Path(folder, JOB).read_text())
    answer: dict[str, Any]
    try:
        answer = {"record": _compile(job, Path(folder, GRAPH))}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"}
    Path(folder, ANSWER).write_text(json.dumps(answer))
    os._exit(0)  # The parent ends the compiler's processes, sooner than their own shutdown would.


def _compile(job: dict[str, Any], graph: Path) -> dict[str, Any]:
    import onnx_ir as ir
    import torch
    import torch._inductor.async_compile

    from headrace.backends.fused import recorder
    from headrace.backends.fused.launches import Launches
    from headrace.backends.lowered.graph import Lowered, Style, Weights
    from headrace.models.onnx.load import DTYPES
    from headrace.models.torch.tensors import TORCH_DTYPES

    where = torch.device(job["device"])
    if where.type != "cpu":
        torch._inductor.async_compile.AsyncCompile.warm_pool()  # It forks, which is safe only before CUDA starts.
        torch.cuda.set_device(where)
        torch.backends.cuda.matmul.fp32_precision = "tf32" if job["tf32"] and torch.version.cuda else "ieee"
    recorder.watch_kernels(where)

    def made_up(like: Any) -> Any:
        """The code depends on no large weight and no request, so neither leaves the session."""
        dtype, shape = TORCH_DTYPES[DTYPES[like.dtype]], like.shape.numpy()
        ones = torch.ones(shape, dtype=dtype, device=where)
        return ones.uniform_(0, 0.01) if dtype.is_floating_point else ones

    model = ir.load(graph, "protobuf")
    weights = Weights(where, lambda tensor: made_up(tensor) if isinstance(tensor, ir.ExternalTensor) else None)
    lowered = Lowered(model, weights, Style(**job["style"]))
    inputs = {str(value.name): made_up(value) for value in model.graph.inputs}
    with torch.no_grad():
        lowered(inputs)
        traced = lowered.trace(inputs)
        arguments = [_apart(tensor) for tensor in (*inputs.values(), *lowered.constants)]
        record = recorder.record(torch._inductor.compile(traced, arguments, _settings()), arguments)
        for output in Launches(record, where)(arguments):
            output.cpu()  # A kernel that traps ends this process, and not the session's.
    return record


def _apart(tensor: Any) -> Any:
    """The same view of a storage of its own."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _settings() -> dict[str, Any]:
    from torch._inductor import config

    settings = {
        "assert_indirect_indexing": False,  # Indices are clamped, and a failed assertion would be fatal.
        "use_static_cuda_launcher": True,
        "strict_static_cuda_launcher": True,
        "use_fast_triton_launcher": False,  # The recorder would miss its launches.
        "shape_padding": False,  # It would pad a weight on every run.
        "cpp_cache_precompile_headers": False,  # Each worker starts with an empty folder.
    }
    known = {name: value for name, value in settings.items() if hasattr(config, name)}
    return known | {"triton.descriptive_names": False}  # Triton cuts a long name short, and Inductor then misses it.
