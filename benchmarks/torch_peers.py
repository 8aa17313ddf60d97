"""PyTorch on the GPU, with the speed-ups that it offers to a careful user."""

import numpy as np
import torch

from benchmarks.agreement import Runner
from benchmarks.workloads import Feed

# From here up, PyTorch's threaded copy into pinned memory beats NumPy's copy and the driver's own staging.
LARGE = 2**20

torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")  # TF32, as ONNX Runtime has by default


def torch_eager(module: torch.nn.Module) -> Runner:
    def upload(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if array.nbytes >= LARGE else tensor).cuda(non_blocking=True)

    @torch.inference_mode()
    def run(feed: Feed) -> list[np.ndarray]:
        return [_download(module(*map(upload, feed.values())))]

    return run


def torch_graph(module: torch.nn.Module, example: Feed, *, packed: bool = False) -> Runner:
    """Pinned buffers and a CUDA graph that holds the uploads: one for each input, or one in all if `packed`."""
    tensors = [torch.from_numpy(array) for array in example.values()]
    sources = [torch.cat([t.flatten().view(torch.uint8) for t in tensors])] if packed else tensors
    pinned = [source.pin_memory() for source in sources]
    device = [source.cuda() for source in sources]
    staged, inputs = (_unpack(pinned[0], tensors), _unpack(device[0], tensors)) if packed else (pinned, device)
    views = [tensor.numpy() for tensor in staged]

    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            output = module(*inputs)
    landing = torch.empty(output.shape, dtype=output.dtype).pin_memory() if output.nbytes < LARGE else None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for target, source in zip(device, pinned, strict=True):
            target.copy_(source, non_blocking=True)
        output = module(*inputs)
        if landing is not None:
            landing.copy_(output, non_blocking=True)
    wait = torch.cuda.current_stream().synchronize
    landed = None if landing is None else landing.numpy()

    def run(feed: Feed) -> list[np.ndarray]:
        _stage(feed, staged, views)
        graph.replay()
        if landed is None:
            return [_download(output)]
        wait()
        return [landed.copy()]

    run.keep = module, device  # type: ignore[attr-defined]  # the graph holds only their addresses
    return run


def torch_compiled(module: torch.nn.Module, example: Feed) -> Runner:
    """`mode="reduce-overhead"` over pinned staging. Inputs and weights are marked static, so it copies neither."""
    torch.compiler.reset()
    pinned = [torch.from_numpy(array).pin_memory() for array in example.values()]
    device, views = [tensor.cuda() for tensor in pinned], [tensor.numpy() for tensor in pinned]
    for tensor in (*device, *module.weights.values()):
        torch._dynamo.mark_static_address(tensor, guard=False)
    compiled = torch.compile(module, mode="reduce-overhead", fullgraph=True, dynamic=False)

    @torch.no_grad()
    def run(feed: Feed) -> list[np.ndarray]:
        _stage(feed, pinned, views)
        torch._foreach_copy_(device, pinned, non_blocking=True)
        torch.compiler.cudagraph_mark_step_begin()
        return [_download(compiled(*device))]

    for _ in range(4):  # it compiles, warms up and then records
        run(example)
    return run


def _stage(feed: Feed, tensors: list[torch.Tensor], views: list[np.ndarray]) -> None:
    for tensor, view, array in zip(tensors, views, feed.values(), strict=True):
        if array.nbytes < LARGE:
            view[...] = array
        else:
            tensor.copy_(torch.from_numpy(array))


def _download(tensor: torch.Tensor) -> np.ndarray:
    """Unlike `.cpu()`, this lands in a cached pinned block, which the caller then owns: no page faults."""
    result = tensor.to("cpu", non_blocking=True)
    torch.cuda.current_stream().synchronize()
    return result.numpy()


def _unpack(block: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    parts = block.split([tensor.nbytes for tensor in like])
    return [part.view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
