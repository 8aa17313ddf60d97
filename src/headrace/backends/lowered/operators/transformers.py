"""The fused operators of transformers: the standard's and ONNX Runtime's attention, and rotary embeddings."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.backends.lowered import products
from headrace.backends.lowered.operators.attention import Mask, in_one_kernel, masked, scores_of
from headrace.backends.lowered.operators.indexing import clamped
from headrace.backends.lowered.operators.layout import pad_with
from headrace.backends.lowered.operators.table import filler, lowers
from headrace.backends.lowered.run import Run, Value, require
from headrace.shapes.specs import Array


def _heads(x: Tensor, count: int) -> Tensor:
    """With the axes batch, head, position and feature."""
    return x.unflatten(2, (count, x.shape[2] // count)).transpose(1, 2) if x.ndim == 3 else x


def _joined(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else torch.cat([past, x], 2)


def _for_each(q: Tensor, x: Tensor) -> Tensor:
    """Keys or values, repeated for the heads of `q` that share them."""
    return x.unsqueeze(2).expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def _hiding(is_kept: Tensor, like: Tensor, value: float = -math.inf) -> Mask:
    """Adds `value` to the scores that are not kept."""
    bias = torch.zeros(is_kept.shape, dtype=like.dtype, device=like.device)
    return Mask(bias.masked_fill(~is_kept, value if value == -math.inf else max(value, torch.finfo(like.dtype).min)))


def _band(run: Run, q: Tensor, keys: int, offset: Value, left: int = -1, right: int = 0) -> Mask:
    """Query i sees the keys from `left` before i + offset to `right` after it. A negative side has no limit."""
    key = "band", q.dtype, q.shape[2], keys, offset if isinstance(offset, int) else ("id", id(offset)), left, right
    if key not in run.shared:
        ahead = torch.arange(keys, device=q.device) - (torch.arange(q.shape[2], device=q.device)[:, None] + offset)
        is_kept = (ahead <= right) & (ahead >= -left) if min(left, right) >= 0 else ahead <= right
        run.shared[key] = _hiding(is_kept if right >= 0 else ahead >= -left, q), offset
    mask: Mask = run.shared[key][0]
    return mask


def _attend(run: Run, q: Tensor, k: Tensor, v: Tensor, scale: float, masks: list[Mask], cap: float = 0) -> Tensor:
    k, v, scale = _for_each(q, k), _for_each(q, v), scale or q.shape[3] ** -0.5
    if cap:
        scores = masked(run, scores_of(run, q, k.mT, scale / cap, []).tanh() * cap, masks)
    elif (result := in_one_kernel(run, q, k, v, scale, masks)) is not None:
        return result
    else:
        scores = scores_of(run, q, k.mT, scale, masks)
    return products.matmul(scores.softmax(-1), v)


@lowers("Attention")
def attention(
    run: Run,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    outputs: int,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> Value:
    q = _heads(query, q_num_heads)
    k, v = _after(past_key, _heads(key, kv_num_heads)), _after(past_value, _heads(value, kv_num_heads))
    keys, masks, offset = k.shape[2], [], 0 if past_key is None else past_key.shape[2]
    if mask is not None:
        bias = _hiding(mask, q).values if mask.dtype == torch.bool else mask.to(q.dtype)
        require(bias.shape[-1] <= keys, "the mask is longer than the keys")
        masks.append(Mask(pad_with(bias, [0], [keys - bias.shape[-1]], -math.inf)))
    seen = v
    if lengths is not None:
        lengths = clamped(run, lengths, keys + 1, 0).view(-1, 1, 1, 1)
        is_real, offset = torch.arange(keys, device=q.device) < lengths, lengths - q.shape[2]
        masks.append(Mask(is_real, -math.inf))
        seen = torch.where(is_real.mT, v, filler(run, 0, v))
    if is_causal or max(left_window_size, right_window_size) >= 0:
        masks.append(_band(run, q, keys, offset, left_window_size, 0 if is_causal else right_window_size))
    y, stages = _attend(run, q, k, seen, scale, masks, softcap), []
    if outputs > 3:
        stages = [scores_of(run, q, _for_each(q, k).mT, scale or q.shape[3] ** -0.5, [])]
        stages.append((stages[0] / softcap).tanh() * softcap if softcap else stages[0])
        stages.append(masked(run, stages[1], masks).clamp(min=torch.finfo(q.dtype).min))
        stages.append(stages[2].softmax(-1))
    if mask is not None or lengths is not None or left_window_size >= 0:
        is_blind = (masked(run, q.new_zeros(1), masks) == -math.inf).all(-1, True)  # such a query gives zeros
        y, stages[3:] = y.masked_fill(is_blind, 0), [each.masked_fill(is_blind, 0) for each in stages[3:]]
    return _joined(y) if query.ndim == 3 else y, k, v, stages[qk_matmul_output_mode] if stages else None


def _padding(mask: Tensor, q: Tensor, keys: int, value: float) -> Mask:
    """ONNX Runtime's key masks: an end for each sequence, then perhaps a start for each, or a flag for each key."""
    if mask.ndim > 1:
        return _hiding(mask[:, None, None] > 0 if mask.ndim == 2 else mask[:, None] > 0, q, value)
    require(len(mask) in (len(q), 2 * len(q)), "the mask has the wrong length")
    places, limits = torch.arange(keys, device=q.device), mask.view(-1, len(q), 1, 1, 1)
    return _hiding(places < limits[0] if len(limits) == 1 else (places < limits[0]) & (places >= limits[1]), q, value)


@lowers("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    run: Run,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    added: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if key is None:  # all three are packed, as batch, position, head, part and feature
        q, k, v = query.transpose(1, 2).unbind(3)
    elif value is None:
        q, (k, v) = _heads(query, num_heads), key.transpose(1, 2).unbind(3)
    else:
        q, k, v = (_heads(x, num_heads) for x in (query, key, value))
    if bias is not None:
        parts = [part.view(num_heads, 1, -1) for part in bias.split([num_heads * x.shape[3] for x in (q, k, v)])]
        q = q + parts[0]
        if key is None or key.ndim != 4:  # Keys that come by head are a cache, and have their bias already.
            k, v = k + parts[1], v + parts[2]
    k, v = _after(past_key, k), _after(past_value, v)
    masks = [] if added is None else [Mask(added)]
    if mask is not None:
        key_of_mask = "padding", id(mask), k.shape[2], q.dtype, mask_filter_value
        if key_of_mask not in run.shared:
            run.shared[key_of_mask] = _padding(mask, q, k.shape[2], mask_filter_value), mask
        masks.append(run.shared[key_of_mask][0])
    if unidirectional and q.shape[2] > 1:
        masks.append(_band(run, q, k.shape[2], 0 if past_key is None else past_key.shape[2]))
    return _joined(_attend(run, q, k, v, scale, masks)), k, v


@lowers("com.microsoft.Attention")
def packed_attention(
    run: Run,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    added: Tensor | None = None,
    *,
    num_heads: int,
    outputs: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    q, k, v = products.matmul(x, w, bias).split(list(qkv_hidden_sizes) or w.shape[1] // 3, 2)
    y, k, v = multi_head_attention(
        *(run, q, k, v, None, mask, added),
        *(() if past is None else past.unbind()),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (y, torch.stack([k, v])) if outputs > 1 else y


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is by head. The angles have the axes batch, position and pair of features."""
    cos, sin, width = cos.unsqueeze(1), sin.unsqueeze(1), 2 * cos.shape[-1]
    a, b = (x[..., :width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, 3)
    turned = [torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)]
    parts = [torch.stack(turned, 4).flatten(3)] if interleaved else turned
    return torch.cat([*parts, x[..., width:]] if width < x.shape[3] else parts, 3)


def _angles(run: Run, cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    safe = clamped(run, positions, len(cos), 0)
    return cos[safe], sin[safe]


@lowers("RotaryEmbedding")
def rotary(
    run: Run,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    cos, sin = (cos, sin) if positions is None else _angles(run, cos, sin, positions)
    by_head = _heads(x, num_heads or x.shape[2] // (2 * cos.shape[2]))
    pairs = (rotary_embedding_dim or by_head.shape[3]) // 2
    y = _rotated(by_head, cos.narrow(2, 0, pairs), sin.narrow(2, 0, pairs), interleaved)
    return _joined(y) if x.ndim == 3 else y


@lowers("com.microsoft.RotaryEmbedding")
def rotary_from(
    run: Run,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if positions.ndim < 2:  # one position, from which the rest count on
        positions = positions.reshape(1, 1) + torch.arange(x.shape[-2], device=x.device)
    settings = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary(run, x, cos, sin, positions, **settings)


def _cached(past: Tensor | None, new: Tensor, starts: Tensor, size: int) -> Tensor:
    """Each sequence's past up to its start, then the new keys or values, then zeros."""
    ahead = torch.arange(size, device=new.device)[:, None] - starts
    places = ahead.clamp(0, new.shape[2] - 1)
    cache = new.gather(2, places.expand(*new.shape[:2], -1, new.shape[3])).masked_fill(places != ahead, 0)
    return cache if past is None else torch.where(ahead < 0, pad_with(past, [0, 0], [size - past.shape[2], 0]), cache)


@lowers("com.microsoft.GroupQueryAttention", host=(6,))
def group_query_attention(
    run: Run,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last: Tensor,
    total: Array,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    added: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`last` is the place of each sequence's last key, and `total` the length of the longest."""
    if key is None:
        q, k, v = _heads(query, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    length, longest = q.shape[2], total.item()
    size, is_first = max(longest, 0 if past_key is None else past_key.shape[2]), longest == length
    require(0 < length <= longest and last.numel() == len(q), "the lengths do not fit the queries")
    if (key_of_lengths := ("lengths", id(last), length, longest, size)) not in run.shared:
        ends = clamped(run, last, size, 0 if is_first else length - 1).long().view(-1, 1, 1, 1) + 1
        is_real = torch.arange(longest, device=q.device) < ends
        run.shared[key_of_lengths] = ends * 0 if is_first else ends - length, _hiding(is_real, q), last
    starts, padding, _ = run.shared[key_of_lengths]
    if do_rotary:
        if positions is None:
            positions = starts.view(-1, 1) + torch.arange(length, device=q.device)
        q, k = (_rotated(x, *_angles(run, cos, sin, positions), rotary_interleaved) for x in (q, k))
    k, v = _cached(past_key, k, starts, size), _cached(past_value, v, starts, size)
    masks = [_band(run, q, longest, starts, local_window_size - 1), *[padding] * is_first]
    masks += [] if added is None else [Mask(added[..., :longest])]
    return _joined(_attend(run, q, k[:, :, :longest], v[:, :, :longest], scale, masks, softcap)), k, v
