"""Recurrences, `Loop` and `Scan` stay loops, so that a program does not grow with their steps."""

import numpy as np
import onnx
import pytest
from onnx import parser

from gpipe_reference.tools import Program
from graphs import Graph, check_gradients

SAMPLES, WIDTH = 4, 3


def inputs_of(g, steps):
    x = g.op("MatMul", g.batched(g.normal(SAMPLES, steps, WIDTH)), g.weight(g.normal(WIDTH, WIDTH)))
    g.weight(g.normal(WIDTH, WIDTH) / 2, "w")
    return x, g.op("Gather", x, 0, axis=1)


def recurrence(kind, gates, with_lengths=False, **attributes):
    def build(g, steps):
        sides = 2 if attributes.get("direction") == "bidirectional" else 1
        operands = [g.op("Transpose", inputs_of(g, steps)[0], perm=[1, 0, 2])]
        operands += [g.weight(g.normal(sides, gates * WIDTH, WIDTH) / 2) for _ in range(2)]
        operands.append(g.weight(g.normal(sides, 2 * gates * WIDTH)))
        if with_lengths:
            operands.append(g.batched(np.array([3, 17, 1, 9], np.int32)))
        each, last = g.op(kind, *operands, hidden_size=WIDTH, outputs=2, **attributes)
        return g.op("Transpose", g.op("Add", each, last), perm=[2, 0, 1, 3])

    return build


def scan(g, steps):
    """Its states swap places, and it runs backward along the second axis."""
    x, first = inputs_of(g, steps)
    body = parser.parse_graph("""body (float[N, 3] a, float[N, 3] b, float[N, 3] entry)
        => (float[N, 3] next_a, float[N, 3] next_b, float[N, 3] result) {
      product = MatMul(b, w)
      sum = Add(product, entry)
      next_b = Identity(a)
      next_a = Tanh(sum)
      result = Mul(a, entry)
    }""")
    axes = {"scan_input_axes": [1], "scan_output_axes": [1], "scan_input_directions": [1]}
    _, last, each = g.op("Scan", first, first, x, body=body, num_scan_inputs=1, outputs=3, **axes)
    return g.op("Add", each, g.op("Unsqueeze", last, [1]))


def loop(g, steps):
    """It looks up its entry by the step's number."""
    x, first = inputs_of(g, steps)
    body = parser.parse_graph(f"""body (int64 i, bool go, float[N, 3] h)
        => (bool more, float[N, 3] next, float[N, 3] result) {{
      entry = Gather <axis = 1> ({x}, i)
      product = MatMul(h, w)
      sum = Add(product, entry)
      next = Tanh(sum)
      result = Identity(h)
      more = Identity(go)
    }}""")
    last, each = g.op("Loop", steps, np.array(True), first, body=body, outputs=2)
    return g.op("Transpose", g.op("Add", each, last), perm=[1, 0, 2])


LOOPS = {
    "lstm": recurrence("LSTM", 4),
    "lstm_with_lengths": recurrence("LSTM", 4, with_lengths=True, direction="bidirectional"),
    "gru": recurrence("GRU", 3, direction="reverse", linear_before_reset=1),
    "rnn": recurrence("RNN", 1, with_lengths=True),
    "scan": scan,
    "loop": loop,
}


def graph_of(name, steps):
    g = Graph()
    return g.output(LOOPS[name](g, steps))


@pytest.mark.parametrize("name", LOOPS)
def test_results_and_gradients(name, target, tmp_path):
    check_gradients(
        graph_of(name, 40), tmp_path, target=target, stages=2, batch=SAMPLES, micro_batches=2
    )


@pytest.mark.parametrize("name", ["lstm", "scan", "loop"])
def test_a_program_does_not_grow_with_its_steps(name, tmp_path):
    launches = []
    for steps in [50, 5000]:
        onnx.save(graph_of(name, steps).model(), tmp_path / "model.onnx")
        options = {
            "loss": "mse",
            "stages": 1,
            "batch": SAMPLES,
            "micro_batches": 1,
            "emit": tmp_path / str(steps),
        }
        Program.compile(tmp_path / "model.onnx", tmp_path / "program", **options)
        launches.append((tmp_path / str(steps) / "host.c").read_text().count("gpipe_launch("))
    assert launches[0] == launches[1]
