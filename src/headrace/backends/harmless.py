"""The engines' options that a stored plan may set."""

from typing import Any

_SWITCH = (True, False)
_PROVIDER_SWITCH = (True, False, "0", "1")
_THREADS = range(1025)
HARMLESS_OPTIONS: dict[str, Any] = {
    "intra_op_num_threads": _THREADS,
    "inter_op_num_threads": _THREADS,
    "enable_cpu_mem_arena": _SWITCH,
    "enable_mem_pattern": _SWITCH,
    "enable_mem_reuse": _SWITCH,
    "use_deterministic_compute": _SWITCH,
    "session.intra_op.allow_spinning": (0, 1, "0", "1"),
    "session.inter_op.allow_spinning": (0, 1, "0", "1"),
    "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "cudnn_conv_use_max_workspace": _PROVIDER_SWITCH,
    "cudnn_conv1d_pad_to_nc1d": _PROVIDER_SWITCH,
    "fuse_conv_bias": _PROVIDER_SWITCH,
    "prefer_nhwc": _PROVIDER_SWITCH,
    "sdpa_kernel": range(32),
    "use_tf32": _PROVIDER_SWITCH,
    "fixed_dimensions": _SWITCH,
    "target": ("gpu", "ref"),
    "fp16": _SWITCH,
    "bf16": _SWITCH,
    "exhaustive_tune": _SWITCH,
    "compile": _SWITCH,
    "copy_weights": _SWITCH,
}
"""Engines also have options that write files, load code or take an address, and gain more with each version."""
