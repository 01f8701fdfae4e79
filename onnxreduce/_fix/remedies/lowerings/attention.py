"""ONNX Runtime's attention operators and rotary embedding. Heads are [batch, head, token, size]."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxreduce._fix.remedies.lowerings.lowering import Form, lowering, of_microsoft
from onnxreduce._fix.remedies.writer import FLOAT, INT64, Value, Writer, lowest
from onnxreduce._graph.scope import Inapplicable


def _heads(x: Value, count: Any) -> Value:
    return x.reshape(0, 0, count, -1).transpose(0, 2, 1, 3)


def _merged(heads: Value) -> Value:
    return heads.transpose(0, 2, 1, 3).reshape(0, 0, -1)


def _scores(q: Value, k: Value, scale: float) -> Value:
    """A scale of 0 stands for the usual one."""
    factor = scale or (1 / q.w.Sqrt(q.size(3).to(FLOAT))).to(q.element)
    return (q * factor) @ k.transpose(0, 1, 3, 2)


def _unmasked(w: Writer, mask: Value, batch: Value, keys: Value) -> Value:
    """From a mask of 0 and 1, from each row's length, or from each row's end and start."""
    if mask.rank > 3:
        raise Inapplicable("its mask has four dimensions")
    if mask.rank > 1:
        return (mask > 0).unsqueeze(*([1, 2] if mask.rank == 2 else [1]))
    # Zeros follow, to be the starts where it has none.
    bounds = w.concat([mask, mask * 0], 0).to(INT64).before(3)
    ends, starts = bounds.slice(0, 0, batch), bounds.slice(0, batch, batch * 2)
    return (w.range(keys) < ends) & (w.range(keys) >= starts)


def _attended(
    w: Writer,
    heads: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float = 0,
    mask_filter_value: float = -10000,
    unidirectional: int = 0,
    past_length: Value | int = 0,
) -> Value:
    q, k, v = heads
    scores = _scores(q, k, scale)
    scores = scores + bias if bias else scores
    if mask:
        penalty = np.maximum(mask_filter_value, lowest(q).astype(float)).astype(q.dtype)
        scores = w.Where(_unmasked(w, mask, q.size(0), k.size(2)), scores, scores + penalty)
    if unidirectional:
        is_earlier = w.range(k.size(2)) <= (w.range(q.size(2)) + past_length).before(1)
        scores = w.Where(is_earlier, scores, lowest(q))
    return _merged(w.Softmax(scores, axis=-1) @ v)


def of_projections(
    w: Writer,
    packed: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> list[Value]:
    """From queries, keys and values that lie side by side."""
    for name in ("do_rotary", "rotary_embedding_dim", "past_present_share_buffer"):
        if attributes.pop(name, 0):
            raise Inapplicable(f"it has {name}")
    width: Any = qkv_hidden_sizes[0] if qkv_hidden_sizes else packed.size(2) / 3
    parts = packed.slice(2, 0, width), packed.slice(2, width, width * 2), packed.slice(2, width * 2)
    q, k, v = (_heads(each, num_heads) for each in parts)
    if past:
        k, v = w.concat([past.take(0), k], 2), w.concat([past.take(1), v], 2)
    y = _attended(w, (q, k, v), mask, bias, past_length=past.size(3) if past else 0, **attributes)
    return [y, w.concat([k.unsqueeze(0), v.unsqueeze(0)], 0)] if w.gives(1) else [y]


def _attention(
    w: Writer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    packed = x @ weights + bias if bias else x @ weights
    return of_projections(w, packed, mask, past, attention_bias, **attributes)


def _multi_head(
    w: Writer,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Value]:
    if key is None or value is None:
        raise Inapplicable("its keys and values are packed")
    heads, width = [], query.size(2)
    for x, start in ((query, 0), (key, width), (value, width * 2)):
        if x.rank == 3:  # Otherwise they come from a cache, and have their bias.
            x = _heads(x + bias.slice(0, start, start + x.size(2)) if bias else x, num_heads)
        heads.append(x)
    if past_key and past_value:
        heads[1:] = w.concat([past_key, heads[1]], 2), w.concat([past_value, heads[2]], 2)
        attributes["past_length"] = past_key.size(2)
    return [_attended(w, heads, mask, attention_bias, **attributes), *heads[1:]]


def _rotated(
    x: Value, positions: Value, cosines: Value, sines: Value, interleaved: int, width: Any = 0
) -> Value:
    """The first `width` values of each head turn, by default as many as the tables cover."""
    w, width = x.w, width or cosines.size(1) * 2
    half = width / 2 if isinstance(width, Value) else width // 2
    cos, sin = (e.take(positions).slice(2, 0, half).unsqueeze(1) for e in (cosines, sines))
    if interleaved:
        first, second = (w.Slice(x, [start], [width], [3], [2]) for start in (0, 1))
    else:
        first, second = x.slice(3, 0, half), x.slice(3, half, width)
    parts = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        parts = [w.concat([each.before(1) for each in parts], 4).reshape(0, 0, 0, -1)]
    return w.concat([*parts, x.slice(3, width)], 3)


def _rotary(
    w: Writer,
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:
    if is_packed_batching:
        raise Inapplicable("its batch is packed")
    heads = x if x.rank == 4 else _heads(x, num_heads or x.size(2) / (cosines.size(1) * 2))
    if positions.rank < 2:  # It is that of the first token.
        positions = (positions + w.range(heads.size(2))).unsqueeze(0)
    y = _rotated(heads, positions, cosines, sines, interleaved, rotary_embedding_dim)
    return y if x.rank == 4 else _merged(y)


def _appended(past: Value, new: Value, kept: Value, slots: Value) -> Value:
    """In each row of the batch: `kept` tokens of the past, the new ones, and then zeros."""
    w, length = new.w, past.size(2)
    source = w.Pad(w.concat([past, new], 2), [0, 0, 0, 0, 0, 0, 1, 0])
    index = w.Where(slots < kept, slots, (slots - kept).at_most(new.size(2)) + length)
    index = w.Expand(index.unsqueeze(1, 3), [1, new.size(1), 1, new.size(3)])
    return w.GatherElements(source, index, axis=2)


def _group_query(
    w: Writer,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    qk_output: int = 0,
) -> list[Value]:
    if key and value:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    else:
        packed, both = _heads(query, num_heads + 2 * kv_num_heads), num_heads + kv_num_heads
        q, k = packed.slice(1, 0, num_heads), packed.slice(1, num_heads, both)
        v = packed.slice(1, both)
    tokens, total = q.size(2), total.to(INT64).reshape()
    lengths = last_positions.to(INT64).reshape(-1, 1) + 1
    # A first prompt may be padded on the right, so its lengths say nothing of a past.
    kept = w.Where(w.Equal(total, tokens), 0, lengths - tokens)
    own = kept + w.range(tokens)
    if do_rotary and cosines and sines:
        q, k = (
            _rotated(each, positions or own, cosines, sines, rotary_interleaved) for each in (q, k)
        )
    if past_key and past_value:
        slots = w.range(total.at_least(past_key.size(2)))
        k, v = _appended(past_key, k, kept, slots), _appended(past_value, v, kept, slots)
    # The queries of a group are stacked, so that no key is copied.
    scores = _scores(q.reshape(0, kv_num_heads, -1, q.size(3)), k, scale)
    scores = scores.reshape(0, num_heads, -1, k.size(2))
    scores = w.Tanh(scores / softcap) * softcap if softcap else scores
    slots, own = w.range(k.size(2)), own.unsqueeze(1, 3)
    if bias:
        scores = scores + bias.take(slots.at_most(bias.size(3) - 1), 3)
    is_seen = slots < lengths.before(2)
    is_seen = is_seen & (slots <= own) if causal else is_seen
    if local_window_size >= 0:
        is_seen = is_seen & (slots > own.at_most(lengths.before(2) - 1) - local_window_size)
    scores = w.Where(is_seen, scores, lowest(q))
    if sinks or smooth_softmax == 1:  # One more score takes a share, and has no value.
        sink = sinks.before(2) if sinks else np.zeros((), q.dtype)
        extended = w.concat([scores, w.Expand(sink, [q.size(0), num_heads, tokens, 1])], 3)
        shares = w.Softmax(extended, axis=-1).slice(3, 0, -1)
    else:
        shares = w.Softmax(scores, axis=-1)
    y = shares.reshape(0, kv_num_heads, -1, k.size(2)) @ v
    return [_merged(y.reshape(0, num_heads, -1, v.size(3))), k, v]


_FORMS: dict[str, Form] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head,
    "GroupQueryAttention": _group_query,
    "RotaryEmbedding": _rotary,
}
ATTENTION = lowering("plain-attention", "Write {} in ONNX's own operators.", of_microsoft(_FORMS))
