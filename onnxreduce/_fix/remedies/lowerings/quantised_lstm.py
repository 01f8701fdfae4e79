"""ONNX Runtime's LSTM with 8-bit weights, which quantises its state anew at every step."""

import numpy as np
import onnx.parser

from onnxreduce._fix.remedies.lowerings.quantised import Quantised, dynamically_quantised
from onnxreduce._fix.remedies.writer import Value, Writer
from onnxreduce._graph.scope import Inapplicable

# The gates lie along the first axis. The DynamicQuantizeLinear is lowered in its own turn.
_STEPS = onnx.parser.parse_graph("""
steps (count, from_inputs, weights, step_sizes, first_state, first_cell)
=> (float[?, ?] last_state, float[?, ?] last_cell, float[?, ?, ?] states)
<bool yes = {1}, int64 i = {0}, int64 o = {1}, int64 f = {2}, int64 c = {3}> {
    last_state, last_cell, states = Loop(count, yes, first_state, first_cell) <body = step (
        int64 number, bool going, float[?, ?] state, float[?, ?] cell
    ) => (bool on, float[?, ?] next_state, float[?, ?] next_cell, float[?, ?] result) {
        on = Identity(going)
        stored, scale, stored_zero = DynamicQuantizeLinear(state)
        levels = Cast<to = 1>(stored)
        zero = Cast<to = 1>(stored_zero)
        centred = Sub(levels, zero)
        product = MatMul(centred, weights)
        step_size = Mul(scale, step_sizes)
        from_state = Mul(product, step_size)
        from_input = Gather(from_inputs, number)
        gates = Add(from_input, from_state)
        openings = Sigmoid(gates)
        inward = Gather(openings, i)
        outward = Gather(openings, o)
        keeping = Gather(openings, f)
        candidate = Gather(gates, c)
        news = Tanh(candidate)
        kept = Mul(keeping, cell)
        added = Mul(inward, news)
        next_cell = Add(kept, added)
        bounded = Tanh(next_cell)
        next_state = Mul(outward, bounded)
        result = Identity(next_state)
    }>
}""")


def lstm(
    w: Writer,
    x: Value,
    input_weights: Value,
    state_weights: Value,
    bias: Value | None,
    lengths: Value | None,
    state: Value | None,
    cell: Value | None,
    peepholes: Value | None,
    *parameters: Value,
    hidden_size: int,
    direction: str = "forward",
) -> list[Value]:
    if lengths or peepholes:
        raise Inapplicable("it has sequence lengths or peepholes")
    ways = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    levels, scale, zero = dynamically_quantised(x)
    zeros, results = w.full([x.size(1), hidden_size], np.float32(0)), []

    def by_gate(values: Value) -> Value:
        """From [..., 4 * hidden] to [4, ..., hidden], where one value may stand for all."""
        values = w.Expand(values, [1, 4 * hidden_size])
        return values.reshape(-1, 4, hidden_size).transpose(1, 0, 2)

    for at, way in enumerate(ways):
        order = w.range(x.size(0)) if way > 0 else x.size(0) - 1 - w.range(x.size(0))
        inputs, states = (
            Quantised(stored.take(at), step.take(at), point.take(at), axis=1)
            for stored, step, point in (
                (input_weights, *parameters[:2]),
                (state_weights, *parameters[2:]),
            )
        )
        from_inputs = (levels - zero).take(order).unsqueeze(1) @ by_gate(inputs.centred())
        from_inputs = from_inputs * (scale * by_gate(inputs.scale))
        if bias:
            from_inputs = from_inputs + by_gate(bias.take(at).reshape(2, -1).sum(0))
        first = (each.take(at) if each else zeros for each in (state, cell))
        own = by_gate(states.centred()), by_gate(states.scale)
        last_state, last_cell, all_states = w.inline(_STEPS, [x.size(0), from_inputs, *own, *first])
        results.append(
            [all_states.take(order).unsqueeze(1), last_state.unsqueeze(0), last_cell.unsqueeze(0)]
        )
    return [w.concat(each, int(at == 0)) for at, each in enumerate(zip(*results, strict=True))]
