"""The options of ONNX Runtime that are worth trying on a model."""

from collections.abc import Collection

from headrace.backends.protocol import Tuning
from headrace.device.staging import cpu_allowance

_EFFICIENT_ATTENTION, _CUDNN_ATTENTION, _PLAIN_ATTENTION = 2, 8, 16  # the bits of `sdpa_kernel`


def tuning(is_host: bool, operators: Collection[str]) -> Tuning:
    found = Tuning(precisions=["fp16"])
    if is_host:
        counts = {int(cpu_allowance()) // 2, 1} - {0}
        found.first = [("intra_op_num_threads", count) for count in sorted(counts, reverse=True)]
        found.for_buckets = [("fixed_dimensions", True)]  # on a GPU every bucket has fixed sizes
        return found
    if any("Conv" in operator for operator in operators):
        found.is_compute_bound = True
        found.first = [("prefer_nhwc", 1), ("fuse_conv_bias", 1)]
        found.likely = [("cudnn_conv_algo_search", "HEURISTIC")]
        found.last = [("cudnn_conv_use_max_workspace", 0), ("cudnn_conv_algo_search", "DEFAULT")]
    if any("Attention" in operator for operator in operators):
        kernels = (_PLAIN_ATTENTION, _CUDNN_ATTENTION | _EFFICIENT_ATTENTION | _PLAIN_ATTENTION)
        found.unlikely = [("sdpa_kernel", bits) for bits in kernels]
    return found
