"""Fused transformer operators. Padded keys get a bias of -inf, and padded keys and values are zeroed."""

import math

import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import expand, mask, view
from headrace.models.onnx.specialise.moves import align, compact, cut
from headrace.models.onnx.specialise.rules.indexing import checked
from headrace.models.onnx.specialise.rules.slices import concatenate
from headrace.models.onnx.specialise.sizes import Size, Sym, at_bucket, at_most
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import BOOL, NoRule, Tensor

_ATTENDS = "attends along it"


def _aligned(step: Step, labels: dict[int, str], stretch: dict[int, str] | None = None) -> dict[str, Size]:
    """Align the inputs by a letter for each axis: b for the batch, q for queries, k for keys, and . for a fixed one.

    The inputs in `stretch` may have size 1 on any axis, and may lack leading ones.
    """
    g, names = step.g, {}
    for index in step.given(*labels, *stretch or ()):
        x = step[index]
        letters = labels.get(index) or (stretch or {})[index][-x.rank :][: x.rank]
        g.refuse([dim for dim, letter in zip(x.dims, letters, strict=True) if letter == "."], "has it in its heads")
        step[index] = compact(g, x, [axis for axis, letter in enumerate(letters) if letter in "qk"])
        free = [letter == "." or (index not in labels and n == 1) for letter, n in zip(letters, x.dims, strict=True)]
        names[index] = [None if is_free else letter for letter, is_free in zip(letters, free, strict=True)]
    tensors, dims = align(g, [step[index] for index in names], list(names.values()))
    for index, tensor in zip(names, tensors, strict=True):
        step[index] = tensor
    return dims


def _hide_keys(step: Step, index: int, queries: Size, keys: Size, dtype: ir.DataType) -> None:
    """The operators' own key masks only add a large number, which fails where a model masks every real key."""
    g = step.g
    g.depend([keys], _ATTENDS)
    if isinstance(keys, Sym):
        bias = step[index] if step.has(index) else g.constant([[[[0]]]], dtype)
        if bias.dims[-2:] != (queries, keys):
            bias = expand(g, bias, [*bias.dims[:-2], queries, keys])
        step[index] = mask(g, bias, [-1], 0 if bias.dtype == BOOL else -math.inf)


def _key_mask(step: Step, index: int) -> str:
    """The letters of a mask's axes."""
    if not step.has(index):
        return ""
    if step[index].rank == 1 and step.g.tied(step[index].dims[0]) != step.g.tied(step[0].dims[0]):
        raise NoRule("has a mask of start and end positions")
    return {1: "b", 2: "bk", 3: "bqk"}[step[index].rank]


def _mask_lengths(step: Step, index: int) -> None:
    if step.has(index) and step[index].rank == 1:
        step[index] = mask(step.g, step[index], None, 1)


def by_head(g: Graph, x: Tensor, head: int) -> Tensor:
    """With the axes batch, head, position and feature."""
    if x.rank == 4:
        return x
    (batch, length, _), heads = x.dims, x.shape[2] // head
    apart = view(g, x, [batch, length, heads, head])
    return g.emit("Transpose", [apart], [batch, heads, length, head], perm=[0, 2, 1, 3])


def _join_cache(step: Step, first: int, causal: str) -> tuple[list[Tensor], dict[str, None]]:
    """Make the cache at input `first` part of the keys and values. Returns those, and the attributes to drop."""
    g, queries, past = step.g, step[0].dims[-2], step[first].dims[2]
    for index, at in ((1, first), (2, first + 1)):
        step[index] = concatenate(g, [step[at], by_head(g, step.compacted(index), step[at].shape[3])], 2)
    del step.inputs[first:]
    if not step.attribute(causal) or past == 0:
        return [step[1], step[2]], {}
    g.depend([queries], _ATTENDS)
    if queries != 1 and not g.studying:
        raise NoRule("is causal over several queries after a cache")
    return [step[1], step[2]], {causal: None}  # The last query sees every key.


def _packed_attention(step: Step) -> list[Tensor]:
    if step.has(4) or step.attribute("do_rotary"):
        raise NoRule("has no mask rule for a cache or a rotation")
    step.fixed(1, 2)
    dims = _aligned(step, {0: "bk.", 3: _key_mask(step, 3).replace("q", "k")}, {5: "b.kk"})
    _mask_lengths(step, 3)
    _hide_keys(step, 5, dims["k"], dims["k"], step[0].dtype)
    step[0] = mask(step.g, step[0], [1], 0)
    hidden = (step.attribute("qkv_hidden_sizes") or [step[1].shape[1] // 3])[-1]
    return step.emit([dims["b"], dims["k"], hidden])


def _multi_head_attention(step: Step) -> list[Tensor]:
    g = step.g
    if step.given(8, 9) or step[0].rank != 3 or not step.has(2):
        raise NoRule("has no mask rule for a shared cache or packed inputs")
    step.fixed(3)
    cache, dropped = list[Tensor](), dict[str, None]()
    if step.given(6, 7):
        for index in range(3) if step.has(3) else ():
            start, width = sum(step[each].shape[2] for each in range(index)), step[index].shape[2]
            step[index] = g.math("Add", step[index], cut(g, step[3], 0, start, width))
        step[3] = None
        cache, dropped = _join_cache(step, 6, "unidirectional")
    keys = "bk." if step[1].rank == 3 else "b.k."
    dims = _aligned(step, {0: "bq.", 1: keys, 2: keys, 4: _key_mask(step, 4)}, {5: "b.qk"})
    if step.attribute("unidirectional") and not dropped:  # Where the diagonal lies depends on the difference.
        g.depend([dims["q"]], _ATTENDS)
        if g.tied(dims["q"]) != g.tied(dims["k"]):
            g.refuse([dims["q"], dims["k"]], "is causal over queries and keys of different lengths")
    _mask_lengths(step, 4)
    _hide_keys(step, 5, dims["q"], dims["k"], step[0].dtype)
    for index in (1, 2):
        step[index] = mask(g, step[index], [keys.index("k")], 0)
    hidden = step[2].shape[-1] * (step[2].shape[1] if step[2].rank == 4 else 1)
    return [*step.emit([dims["b"], dims["q"], hidden], attributes=dropped), *cache]


def _attention(step: Step) -> list[Tensor]:
    g, is_flat = step.g, step[0].rank == 3
    if step.has(6) or (step.has(4) and is_flat):
        raise NoRule("has no mask rule for lengths of keys, or for a cache beside inputs with merged heads")
    cache, dropped = _join_cache(step, 4, "is_causal") if step.has(4) else ([], {})
    keys = "bk." if is_flat else "b.k."
    dims = _aligned(step, {0: keys.replace("k", "q"), 1: keys, 2: keys}, {3: "b.qk"})
    if step.has(3) and step[3].dims[-1] == 1 != dims["k"]:
        raise NoRule("has a mask that is shorter than its keys")
    if step.attribute("is_causal"):
        g.depend([dims["q"]], _ATTENDS)
    if step.attribute("softcap"):  # Some engines cap after they add the mask.
        g.refuse([dims["k"]], "caps its scores")
    _hide_keys(step, 3, dims["q"], dims["k"], step[0].dtype)
    for index in (1, 2):
        step[index] = mask(g, step[index], [keys.index("k")], 0)
    width = step[2].shape[-1]
    if is_flat:
        width = width // step.attribute("kv_num_heads") * step.attribute("q_num_heads")
    return [*step.emit([*step[0].dims[:-1], width], attributes=dropped), *cache]


def _within_table(step: Step, length: Size, rows: int) -> None:
    step.g.depend([length], "counts along it")
    step.g.require(at_most(length, rows))
    if at_bucket(length) > rows:
        step.g.refuse([length], f"has only {rows} positions")


def _rotary(step: Step) -> list[Tensor]:
    labels = {0: "bq." if step[0].rank == 3 else "b.q."}
    if step.has(3):
        step.fixed(1, 2)
        _aligned(step, labels | {3: "bq"})
        step[3] = checked(step.g, step[3], step[1].dims[:1])
    else:
        _aligned(step, labels | {1: "bq.", 2: "bq."})
    return step.emit(step[0].dims)


def _microsoft_rotary(step: Step) -> list[Tensor]:
    step.fixed(2, 3)
    is_offset = step[1].dims in ((), (1,))
    dims = _aligned(step, {0: "bq." if step[0].rank == 3 else "b.q."} | ({} if is_offset else {1: "bq"}))
    if is_offset:
        step.g.refuse([dims["q"]], "counts from an offset, which could pass the end of its table")
    else:
        _within_table(step, dims["q"], step[2].shape[0])
        step[1] = checked(step.g, step[1], step[2].dims[:1])
    return step.emit(step[0].dims)


def _embed_layer_norm(step: Step) -> list[Tensor]:
    g = step.g
    step.fixed(2, 3, 4, 5, 6)
    dims = _aligned(step, {0: "bq", 1: "bq", 7: "bq"}, {8: "bq"})
    if not step.has(8):
        _within_table(step, dims["q"], step[3].shape[0])
    for index, table in ((0, 2), (1, 4), (8, 3)):
        if step.has(index):
            step[index] = checked(g, step[index], step[table].dims[:1])
    if step.has(7):
        g.depend([dims["q"]], "reduces along it")
        step[7] = mask(g, step[7], [1], 0)
    embedded, dtype = [dims["b"], dims["q"], step[2].shape[1]], step[2].dtype
    return step.emit(embedded, [dims["b"]], embedded, dtypes=[dtype, ir.DataType.INT32, dtype])


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "com.microsoft.Attention": _packed_attention,
    "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.RotaryEmbedding": _microsoft_rotary,
}
