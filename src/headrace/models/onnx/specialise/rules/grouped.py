"""GroupQueryAttention. It reads its length on the host, so where that is padded it is written out in plain operators.

They work on whole allocations. A real query sees only the keys up to its own, so no padding reaches it.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import choose, expand, positions, view
from headrace.models.onnx.specialise.moves import align, clamp, compact, cut
from headrace.models.onnx.specialise.rules.attention import by_head
from headrace.models.onnx.specialise.sizes import Size, at_bucket, at_most, equal, maximum
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import FLOAT, INT64, NoRule, Op, Tensor

_KNOWN = {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved"}
_UNUSED = {"causal": (1,), "smooth_softmax": (0, -1)}
"""The values of other attributes that change nothing. For the rest they are 0 and "NONE"."""


def _group_query_attention(step: Step) -> list[Tensor]:
    g, heads, shared = step.g, step.attribute("num_heads"), step.attribute("kv_num_heads")
    head = step[0].shape[2] // (heads if step.has(1) else heads + 2 * shared)
    if not step.has(3) or step[3].dims[3] != head:
        raise NoRule("has no cache, or a packed one")
    (total,) = step.sizes(6)
    sizes = [size for index in step.given() for size in step[index].expressions()]
    others = step.node.attributes.keys() - _KNOWN - {"qk_norm_epsilon"}
    is_usual = all(step.attribute(name) in _UNUSED.get(name, (0, "NONE")) for name in others)
    if any(step.inputs[10:]) or not is_usual or g.opset < 13:
        g.refuse(sizes, "has no mask rule for a bias, a sink, a norm or a quantized cache")
    elif sizes:
        return _written_out(step, g.tied(total), heads, shared, head)
    batch, length, _ = step[0].dims
    cache = [batch, shared, maximum(step[3].dims[2], total), head]
    return step.emit([batch, length, heads * head], cache, cache, dtypes=[step[0].dtype, step[3].dtype])


def _written_out(step: Step, total: Size, heads: int, shared: int, head: int) -> list[Tensor]:
    g, batch, length, past = step.g, *_align(step)
    g.depend([length, past, total], "attends along it")
    if g.decide(at_most(total, past)):  # The cache has room already, and keeps its size.
        keys = past
    else:
        g.equate(total, keys := past + length)
    cache, result = [batch, shared, keys, head], [batch, length, heads * head]
    if g.studying:
        return step.emit(result, cache, cache)
    b, s, n = map(at_bucket, (batch, length, keys))
    ends = g.math("Add", g.cast(view(g, step[5], [b, 1, 1, 1]), INT64), 1)
    is_first = g.decide(equal(total, length))
    starts = g.constant(np.zeros((b, 1, 1, 1))) if is_first else g.math("Sub", ends, length)
    places = g.math("Add", starts, positions(g, s, 1))
    q, k, v = _parts(step, [b, s], [heads * head, shared * head, shared * head])
    if step.attribute("do_rotary"):
        g.require(at_most(total, rows := step[7].shape[0]))
        index = clamp(g, view(g, step[9] if step.has(9) else places, [b, s]), 0, rows - 1)
        q, k = (_rotated(step, x, index, head) for x in (q, k))
    k, v = (_stored(g, step[at], by_head(g, x, head), starts, length, n) for at, x in ((3, k), (4, v)))

    reach = g.math("Where", g.math("Less", places, ends), g.math("Add", places, 1), ends)
    distance = g.math("Sub", reach, positions(g, n))
    is_seen = g.math("Less", 0, distance)
    if (window := step.attribute("local_window_size", -1)) > 0:
        is_seen = g.math("And", is_seen, g.math("Less", distance, window + 1))
    # The heads that share keys become further queries. Half precision would overflow in the scores.
    group = heads // shared
    q = g.math("Mul", g.cast(by_head(g, q, head), FLOAT), step.attribute("scale") or head**-0.5)
    by_feature = g.emit("Transpose", [g.cast(k, FLOAT)], [b, shared, head, n], perm=[0, 1, 3, 2])
    scores = g.emit("MatMul", [view(g, q, [b, shared, group * s, head]), by_feature], [b, shared, group * s, n])
    if cap := step.attribute("softcap"):
        scores = g.math("Mul", g.math("Tanh", g.math("Div", scores, cap)), cap)
    scores = choose(g, is_seen, view(g, scores, [b, heads, s, n]), -math.inf)
    weights = view(g, g.emit("Softmax", [scores], scores.dims, axis=-1), [b, shared, group * s, n])
    mixed = g.emit("MatMul", [weights, g.cast(v, FLOAT)], [b, shared, group * s, head])
    joined = g.emit("Transpose", [view(g, mixed, [b, heads, s, head])], [b, s, heads, head], perm=[0, 2, 1, 3])
    return [view(g, g.cast(joined, step[0].dtype), result), view(g, k, cache), view(g, v, cache)]


def _align(step: Step) -> tuple[Size, Size, Size]:
    """The batch, and the lengths of the queries and of the cache."""
    step.fixed(7, 8)
    labels = {0: "bq.", 1: "bq.", 2: "bq.", 3: "b.p.", 4: "b.p.", 5: "b..", 9: "bq"}
    given = step.given(*labels)
    names = [[None if letter == "." else letter for letter in labels[i][: step[i].rank]] for i in given]
    pairs = [pair for i, each in zip(given, names, strict=True) for pair in zip(step[i].dims, each, strict=True)]
    step.g.refuse([dim for dim, name in pairs if name is None], "has it in its heads")
    tensors, dims = align(step.g, [compact(step.g, step[index]) for index in given], names)
    for index, tensor in zip(given, tensors, strict=True):
        step[index] = tensor
    return dims["b"], dims["q"], dims["p"]


def _parts(step: Step, rows: Sequence[int], widths: Sequence[int]) -> list[Tensor]:
    g = step.g
    if step.has(1):
        return [view(g, step[index], [*rows, width]) for index, width in enumerate(widths)]
    packed = view(g, step[0], [*rows, sum(widths)])
    return [cut(g, packed, 2, sum(widths[:index]), width) for index, width in enumerate(widths)]


def _rotated(step: Step, x: Tensor, index: Tensor, head: int) -> Tensor:
    settings = {
        "interleaved": step.attribute("rotary_interleaved", 0),
        "num_heads": x.shape[2] // head,
        "rotary_embedding_dim": 2 * step[7].shape[1],
    }
    attributes = ir.convenience.convert_attributes(settings)
    op = Op("RotaryEmbedding", [x, index, step[7], step[8]], attributes, "com.microsoft")
    return step.g.add(op, [(x.dtype, x.dims)])[0]


def _stored(g: Graph, past: Tensor, new: Tensor, starts: Tensor, length: Size, size: int) -> Tensor:
    """The cache up to each sequence's start, then the new entries, and then zeros."""
    b, heads, s, head = new.shape
    dims, offsets = [b, heads, size, head], g.math("Sub", positions(g, size, 1), starts)
    spread = new
    if s > 1:
        spread = g.emit("GatherElements", [new, expand(g, clamp(g, offsets, 0, s - 1), dims)], dims, axis=2)
    later = choose(g, g.math("Less", offsets, length), spread, 0)
    if not past.shape[2]:
        return later
    earlier = view(g, past, past.shape)
    if past.shape[2] < size:
        earlier = g.emit("Concat", [earlier, new], dims, axis=2)
    return choose(g, g.math("Less", offsets, 0), earlier, later)


RULES: dict[str, Rule] = {"com.microsoft.GroupQueryAttention": _group_query_attention}
