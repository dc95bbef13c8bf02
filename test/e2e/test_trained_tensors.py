"""Which tensors train by default, and the gradients that other importers got wrong."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from gpipe_reference.cases import read_facts
from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights, run
from graphs import Graph, assert_close, check_gradients, check_inference
from planner import write_plan


def plan_of(model, **options):
    plan, printed = write_plan(model.with_name("plan.json"), model, **{"loss": "mse", **options})
    return plan | {"printed": printed}


def model_with_tables():
    """The names of the tensors that should train start with "w"."""
    g = Graph()
    x = g.op("MatMul", g.batched(g.normal(2, 4, 6)), g.weight(g.normal(6, 6), "w_matrix"))
    x = g.op("Add", x, g.weight(g.normal(6), "w_bias"))

    def vector(name):
        return g.weight(1 + np.abs(g.normal(6)), name)

    deviation = g.op("Sqrt", g.op("Add", vector("variance"), 1e-5))
    x = g.op("Div", g.op("Sub", x, vector("mean")), deviation)
    deviation = g.op("Sqrt", g.op("Add", vector("variance2"), 1e-5))
    scale = g.op("Mul", g.op("Reciprocal", deviation), vector("w_gain"))
    shift = g.op("Sub", vector("w_shift"), g.op("Mul", vector("mean2"), scale))
    x = g.op("Add", g.op("Mul", x, scale), shift)

    angles = g.normal(4, 6)
    cosines, sines = g.weight(np.cos(angles), "cosines"), g.weight(np.sin(angles), "sines")
    x = g.op("Add", g.op("Mul", x, cosines), g.op("Mul", g.op("Tanh", x), sines))
    gates = [g.weight(g.normal(4, 6), name) for name in ("w_gate", "w_gate2")]
    x = g.op("Add", g.op("Mul", x, gates[0]), g.op("Mul", g.op("Tanh", x), gates[1]))
    angles = g.op("Mul", np.arange(4.0)[:, None], vector("frequencies"))
    x = g.op("Add", g.op("Mul", x, g.op("Cos", angles)), g.op("Sin", angles))

    x = g.op("Mul", x, g.weight(np.array(0.5, "f"), "scalar"))
    x = g.op("Add", x, g.weight(np.triu(np.full((4, 6), -1e4, "f"), 1), "mask"))
    x = g.op("Add", x, g.weight(g.normal(4, 6), "w_positions"))
    return g.output(g.op("Softmax", x))


def test_statistics_tables_masks_and_scalars_do_not_train(tmp_path):
    g = model_with_tables()
    plan = plan_of(g.save(tmp_path)[0])
    assert set(plan["trained"]) == {name for name in g.weights if name.startswith("w")}
    assert set(plan["frozen"]) == g.weights.keys() - {*plan["trained"], "scalar"}
    assert f"Trained: 7 tensors of 126 values: '{plan['trained'][0]}'" in plan["printed"]


def test_in_a_marked_file_only_unmarked_weights_of_layers_train(tmp_path):
    g = Graph()
    x = g.op("MatMul", g.batched(g.normal(2, 3, 4)), g.weight(g.normal(4, 4), "transposed"))
    x = g.op("InstanceNormalization", x, g.weight(np.ones(3, "f")), g.weight(np.zeros(3, "f")))
    x = g.op("Add", g.op("Mul", x, g.weight(g.normal(3, 1), "gain")), g.weight(g.normal(3, 1), "b"))
    x = g.op("Add", x, g.weight(g.normal(3, 4), "folded"))
    x = g.op("Mul", x, g.weight(np.array(2, "f"), "parameter"))
    model = g.output(g.op("MatMul", x, g.weight(g.normal(4, 2), "buffer"))).model()
    for name in ("parameter", "buffer"):
        model.graph.value_info.add(name=name).metadata_props.add(
            key="pkg.torch.export.graph_signature.InputSpec.kind", value=name.upper()
        )
    onnx.save(model, tmp_path / "model.onnx")
    trained = plan_of(tmp_path / "model.onnx")["trained"]
    assert set(trained) == {"transposed", "gain", "b", "parameter"}


def test_folded_tensors_inherit_their_sources_marks(tmp_path):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = torch.nn.Embedding(9, 4)
            self.token = torch.nn.Parameter(torch.randn(1, 1, 4))
            self.register_buffer("filters", torch.randn(5, 4))

        def forward(self, x):
            x = x + self.positions(torch.arange(3)[None])
            return torch.cat([self.token.expand(2, 1, 4), x], dim=1) @ self.filters.T

    module, model = Module().eval(), tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.zeros(2, 3, 4),), model, verbose=False)
    shapes = {tensor.name: list(tensor.dims) for tensor in onnx.load(model).graph.initializer}
    plan = plan_of(model)
    assert [shapes[name] for name in plan["trained"]] == [[1, 3, 4], [2, 1, 4]]

    # The token's copies for the batch train as one.
    x, y = torch.randn(2, 3, 4), torch.randn(2, 4, 5)
    np.savez(tmp_path / "data.npz", x=x, labels=y)
    program = Program.compile(model, tmp_path / "program", loss="mse", optimizer="sgd")
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for loss in program.train(tmp_path / "data.npz", steps=3, lr=0.1):
        optimizer.zero_grad()
        expected = torch.nn.functional.mse_loss(module(x), y)
        expected.backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_initializers_that_are_also_inputs_are_weights(tmp_path):
    g = Graph()
    g.output(g.op("MatMul", g.batched(g.normal(8, 3)), g.weight(g.normal(3, 2), "w")))
    g.inputs.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [3, 2]))
    check_gradients(g, tmp_path)
    assert plan_of(tmp_path / "model.onnx")["trained"] == ["w"]


def test_weights_in_constant_nodes_can_be_promoted(tmp_path):
    g = Graph()
    g.output(g.op("Mul", g.op("MatMul", g.batched(g.normal(8, 3)), g.normal(3, 2)), 0.5))
    model, _ = g.save(tmp_path)
    refusal = attempt(BIN / "gpipe-plan", model, loss="mse")
    assert refusal.returncode == 1
    assert "nothing to train" in refusal.stderr
    assert "--unfreeze @constants" in refusal.stderr
    assert plan_of(model, unfreeze="@constants")["trained"] == ["Constant0_0"]


@pytest.mark.parametrize(
    ("options", "trained", "warns"),
    [
        ({"freeze": "/body/*"}, {"head.bias", "onnx::MatMul_2"}, False),
        ({"freeze": "*.weight"}, {"body.bias", "head.bias"}, False),
        ({"freeze": "body.*"}, {"head.bias", "onnx::MatMul_1", "onnx::MatMul_2"}, True),
        ({"freeze": ["body.*", "/body/MatMul"]}, {"head.bias", "onnx::MatMul_2"}, False),
        ({"freeze": "*", "unfreeze": "/head/*"}, {"head.bias", "onnx::MatMul_2"}, False),
        (
            {"lora": "*", "unfreeze": "/head/*"},
            {"head.bias", "onnx::MatMul_2", "onnx::MatMul_1.lora_A", "onnx::MatMul_1.lora_B"},
            False,
        ),
    ],
)
def test_globs_reach_weights_that_the_exporter_renamed(options, trained, warns, tmp_path):
    g = Graph()
    x = g.batched(g.normal(8, 3))
    for number, layer in enumerate(["body", "head"], 1):
        weight = g.weight(g.normal(3, 3), f"onnx::MatMul_{number}")
        x = g.op("MatMul", x, weight, name=f"/{layer}/MatMul")
        x = g.op("Add", x, g.weight(g.normal(3), f"{layer}.bias"), name=f"/{layer}/Add")
    plan = plan_of(g.output(x).save(tmp_path)[0], **options)
    assert set(plan["trained"]) == trained
    assert ("renamed: 'onnx::MatMul_1' of node" in " ".join(plan["printed"].split())) == warns


def tied_model(change=0.0):
    g = Graph()
    table = g.normal(7, 5)
    tied = table.T.copy()
    tied[2, 3] += change
    rows = g.op("Gather", g.weight(table, "table"), g.batched(g.random.integers(7, size=8), "ids"))
    return g.output(g.op("MatMul", g.op("Tanh", rows), g.weight(tied, "tied")))


def test_a_transposed_copy_is_tied_and_exported(tmp_path):
    g = tied_model()
    labels = g.normal(8, 7)
    model, data = g.save(tmp_path, labels=labels)
    assert "'tied' to 'table'" in plan_of(model)["printed"]

    table = torch.tensor(g.weights["table"], requires_grad=True)
    output = torch.tanh(table[g.data["ids"]]) @ table.T
    torch.nn.functional.mse_loss(output, torch.tensor(labels)).backward()
    expected = (table - table.grad).detach().numpy()

    program = Program.compile(model, tmp_path / "program", loss="mse", optimizer="sgd", stages=2)
    program.train(data, steps=1, lr=1, checkpoint=tmp_path / "saved")
    assert_close(checkpoint_weights(tmp_path / "saved"), {"table": expected})
    run(BIN / "gpipe-export", model, tmp_path / "saved", "-o", tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    tuned = {tensor.name: numpy_helper.to_array(tensor) for tensor in tuned}
    assert_close(tuned, {"table": expected, "tied": expected.T})


def test_only_an_exact_copy_that_can_be_read_is_tied(tmp_path):
    model, _ = tied_model(change=1e-3).save(tmp_path)
    assert set(plan_of(model)["trained"]) == {"table", "tied"}

    onnx.save(
        tied_model().model(), model, save_as_external_data=True, size_threshold=0, location="gone"
    )
    (tmp_path / "gone").unlink()
    plan = plan_of(model)
    assert set(plan["trained"]) == {"table", "tied"}
    assert "cannot be read" in plan["notes"][0]


def test_constants_that_normalise_the_input_and_tensors_without_a_gradient_do_not_train(tmp_path):
    g = Graph()
    x = g.op("Sub", g.batched(g.normal(8, 3)), g.weight(g.normal(1, 3), "mean"))
    x = g.op("Mul", x, g.weight(g.normal(1, 3), "inverse_deviation"))
    x = g.op("MatMul", x, g.weight(g.normal(3, 3), "w"))
    is_high = g.op("Greater", g.op("MatMul", x, g.weight(g.normal(3, 3), "chooser")), 0.0)
    plan = plan_of(g.output(g.op("Where", is_high, x, 0.0)).save(tmp_path)[0])
    assert plan["trained"] == ["w"]
    assert set(plan["frozen"]) == {"mean", "inverse_deviation", "chooser"}


def test_gradient_of_negative_and_repeated_indices(tmp_path):
    g = Graph()
    indices = g.batched(np.array([[-1, 4, 4], [0, -5, 2], [-1, -1, 1]]))
    check_gradients(g.output(g.op("Gather", g.weight(g.normal(5, 3)), indices)), tmp_path, batch=3)


def test_gradient_of_each_way_that_a_product_broadcasts(tmp_path):
    g = Graph()
    lefts, rights = [(3,), (2, 3), (4, 2, 3), (5, 1, 2, 3)], [(3,), (3, 2), (1, 3, 2), (4, 3, 2)]
    products = [
        g.op("MatMul", g.weight(g.normal(*left)), g.weight(g.normal(*right)))
        for left in lefts
        for right in rights
    ]
    flat = g.op("Concat", *(g.op("Reshape", product, [1, -1]) for product in products), axis=1)
    check_gradients(g.output(g.op("Mul", flat, g.input(g.normal(1, 1)))), tmp_path)


def test_a_folded_model_trains_as_its_source_did(case, tmp_path):
    """Folding keeps a decoder's parameters apart, which it does not for a batch normalisation."""
    if not case.name.startswith(("gpt2", "llama")) or not (case / "model.onnx").exists():
        pytest.skip("the case is not a folded decoder")
    facts = read_facts(case)
    options = {"loss": facts["loss"], "batch": facts["batch"], "optimizer": "sgd", "stages": 3}
    program = Program.compile(case / "model.onnx", tmp_path / "program", **options)
    losses = program.train(case / "data.npz", steps=4, lr=facts["lr"])
    np.testing.assert_allclose(losses, facts["losses"], rtol=2e-4)


def test_a_part_of_the_scales_of_a_resize_is_no_weight(tmp_path):
    g = Graph()
    scales = g.op("Concat", g.weight(np.ones(2, "f")), [2.0, 3.0], axis=0)
    check_inference(g.output(g.op("Resize", g.input(g.normal(1, 2, 3, 4)), "", scales)), tmp_path)


def test_weights_that_were_merged_with_statistics_get_a_warning(tmp_path):
    g = Graph()
    ones, zeros = g.weight(np.ones(3, "f"), "scale"), g.weight(np.zeros(3, "f"), "bias")
    x = g.op("MatMul", g.batched(g.normal(4, 3)), g.weight(g.normal(3, 3)))
    statistics = [g.op("Identity", name) for name in (zeros, ones)]
    model, _ = g.output(g.op("BatchNormalization", x, ones, zeros, *statistics)).save(tmp_path)
    assert any("do not train: 'bias', 'scale'" in note for note in plan_of(model)["notes"])


def test_statistics_without_names_do_not_select_training_mode(tmp_path):
    g = Graph(opset=13)
    vectors = [g.weight(1 + np.abs(g.normal(3))) for _ in range(4)]
    g.output(g.op("BatchNormalization", g.batched(g.normal(4, 3)), *vectors))
    expected = g.expected()
    g.nodes[-1].output.extend([""] * 4)
    model, data = g.save(tmp_path)
    assert_close(Program.compile(model, tmp_path / "program").infer(data), expected)
