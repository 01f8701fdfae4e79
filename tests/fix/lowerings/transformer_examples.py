"""What ONNX Runtime's optimisers and the exporters of language models write."""

import numpy as np

from tests.fix.lowerings.examples import Fed, example, node


@example("unfused")
def activations(c):
    x, bias = Fed(c.floats(2, 3, 8, scale=c.pick(1, 30))), c.floats(8)
    return c.turn(
        node("ms.Gelu", x),
        node("ms.BiasGelu", x, bias),
        node("ms.FastGelu", x, c.maybe(bias)),
        node("ms.QuickGelu", x, alpha=c.maybe(1.0)),
    )


@example("unfused", seeds=18)
def normalisations(c):
    x, skip = Fed(c.floats(2, 3, 8)), Fed(c.floats(*c.pick((2, 3, 8), (1, 3, 8), (3, 8))))
    gamma, beta, bias = c.floats(8), c.maybe(c.floats(8)), c.maybe(c.floats(8))
    more = {"epsilon": c.maybe(0.1), **c.pick({}, {"count": 4, "skipped": (1, 2)})}
    return c.turn(
        node("ms.SkipLayerNormalization", x, skip, gamma, beta, bias, **more),
        node("ms.SkipSimplifiedLayerNormalization", x, skip, gamma, bias, **more),
        c.pick(
            node("SimplifiedLayerNormalization", x, gamma, epsilon=0.01, count=2),
            node("SimplifiedLayerNormalization", x, c.floats(3, 8), axis=1),
        ),
    )


@example("unfused")
def embeddings(c):
    ids, segments, positions = (Fed(c.integers(np.int32, 2, 5, low=0, high=e)) for e in (9, 1, 6))
    segments, mask = c.maybe(segments), c.maybe(Fed(np.int32([[1] * 5, [1, 1, 0, 0, 0]])))
    tables = c.floats(10, 8), c.floats(7, 8), segments and c.floats(2, 8), c.floats(8), c.floats(8)
    operands = ids, segments, *tables, mask, c.maybe(positions)
    return node("ms.EmbedLayerNormalization", *operands, count=c.pick(2, 3))


@example("unfused")
def fused_convolutions(c):
    activation, given = c.turn(
        *((each, None) for each in ("Relu", "Tanh", "Sigmoid")),
        ("LeakyRelu", [0.2]),
        ("Clip", [0.0, 1.5]),
        ("HardSigmoid", [0.3, 0.4]),
    )
    operands = Fed(c.floats(2, 4, 5, 5)), c.floats(6, 2, 3, 3), c.floats(6)
    more = {"activation": activation, "activation_params": given, "pads": [1] * 4, "group": 2}
    return node("ms.FusedConv", *operands, c.maybe(Fed(c.floats(2, 6, 5, 5))), **more)


@example("unfused", seeds=18)
def fused_products(c):
    flags = {name: c.pick(0, 1) for name in ("transA", "transB")} | {"alpha": c.maybe(0.5)}
    if c.seed % 3 == 0:
        activation = c.pick({"activation": "Relu"}, {"activation": "Elu", "activation_alpha": 0.5})
        operands = Fed(c.floats(3, 3)), c.floats(3, 3), c.floats(3)
        return node("ms.FusedGemm", *operands, beta=2.0, **flags, **activation)
    if c.seed % 3 == 1:
        flags |= {name: c.pick(0, 1) for name in ("transBatchA", "transBatchB")}
    op = "ms.FusedMatMul" if c.seed % 3 == 1 else "ms.TransposeMatMul"
    return node(op, Fed(c.floats(3, 3, 3, 3)), Fed(c.floats(3, 3, 3, 3)), **flags)


def masks(c, tokens, keys):
    padded = np.int32(np.arange(keys) < [[keys], [2]])
    by_token = np.int32((c.floats(2, tokens, keys) > 0) | (np.arange(keys) == 0))
    return [None, Fed(np.int32([keys, 2])), Fed(padded), Fed(by_token)]


@example("plain-attention", seeds=30)
def attention(c):
    past = c.pick(0, 3)
    sizes = c.maybe([8, 8, 12]) if not past else None
    width, unidirectional = sum(sizes or [24]), c.pick(0, 1)
    bounds = Fed(np.int32([4 + past, 3, 0, 1 - unidirectional]))
    operands = (
        *(Fed(c.floats(2, 4, 6)), c.floats(6, width, scale=0.5), c.floats(width)),
        c.turn(*masks(c, 4, 4 + past), bounds),
        Fed(c.floats(2, 2, 2, past, 4)) if past else None,
        None if past else c.maybe(Fed(c.floats(c.pick(1, 2), 2, 4, 4))),
    )
    more = {"scale": c.maybe(0.3), "mask_filter_value": c.maybe(-3.0), "qkv_hidden_sizes": sizes}
    count = 2 if past else 1
    return node(
        "ms.Attention", *operands, count=count, num_heads=2, unidirectional=unidirectional, **more
    )


@example("plain-attention", seeds=32)
def multi_head_attention(c):
    form, tokens = c.pick("self", "cross", "cached", "past"), c.pick(1, 4)
    keys = 5 if form in ("cross", "cached") else tokens
    total, shape = (
        keys + 3 * (form == "past"),
        (2, 2, keys, 4) if form == "cached" else (2, keys, 8),
    )
    operands = (
        *(Fed(c.floats(2, tokens, 8)), Fed(c.floats(*shape)), Fed(c.floats(*shape))),
        c.maybe(c.floats(24)),
        c.turn(*masks(c, tokens, total)),
        c.maybe(Fed(c.floats(1, 2, tokens, total))),
        *[Fed(c.floats(2, 2, 3, 4)) for _ in range(2 * (form == "past"))],
    )
    more = {"scale": c.maybe(0.3), "unidirectional": c.pick(0, 1) * (keys == tokens)}
    return node(
        "ms.MultiHeadAttention", *operands, count=3 if form == "past" else 1, num_heads=2, **more
    )


@example("plain-attention", seeds=16)
def rotary_embedding(c):
    x, part = Fed(c.floats(*c.pick((2, 3, 16), (2, 2, 3, 8)))), c.maybe(4)
    positions = Fed(c.pick(c.integers(np.int64, 2, 3, low=0, high=9), np.int64([2])))
    tables = (c.floats(10, (part or 8) // 2) for _ in range(2))
    more = {"rotary_embedding_dim": part, "num_heads": 2 if part else c.maybe(2)}
    return node("ms.RotaryEmbedding", x, positions, *tables, interleaved=c.pick(0, 1), **more)


@example("plain-attention", seeds=50)
def group_query_attention(c):
    # The lengths so far with the new tokens, the new tokens, and the slots of the past.
    lengths, tokens, slots = c.turn(
        ([4, 2], 4, 0),  # A first prompt, padded.
        ([6, 3], 1, 5),  # One more token.
        ([7], 3, 4),  # A later prompt.
        ([5, 3], 1, 9),  # A cache with room left.
        ([3, 3], 3, None),
    )
    batch, total, rotates = len(lengths), max(lengths), c.pick(0, 1)
    separate = [Fed(c.floats(batch, tokens, width)) for width in (64, 32, 32)]
    operands = (
        *c.pick(separate, [Fed(c.floats(batch, tokens, 128)), None, None]),
        *[None if slots is None else Fed(c.floats(batch, 2, slots, 16)) for _ in range(2)],
        Fed(np.int32(lengths) - 1),
        np.int32(total),
        *[c.floats(12, 8) if rotates else None for _ in range(2)],
        None,
        c.pick(None, None, Fed(c.floats(batch, 4, tokens, total))),
        c.pick(None, None, c.floats(4)),
    )
    more = {"scale": c.maybe(0.2), "softcap": c.maybe(2.0), "local_window_size": c.maybe(2)}
    more |= {"do_rotary": rotates, "rotary_interleaved": c.pick(0, 1), "smooth_softmax": c.maybe(1)}
    return node("ms.GroupQueryAttention", *operands, count=3, num_heads=4, kv_num_heads=2, **more)
