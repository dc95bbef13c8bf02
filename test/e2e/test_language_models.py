"""Language models as they are published: with ONNX Runtime's fused ops, and a key-value cache."""

import numpy as np
import onnx
import onnxruntime
import pytest

from gpipe_reference.tools import BIN, Program, attempt, run
from graphs import Graph, assert_close, check_gradients

SAMPLES, LENGTH, HEADS, DEPTH = 2, 5, 4, 16
WIDTH = HEADS * DEPTH


def microsoft(g, kind, *operands, **attributes):
    return g.op(kind, *operands, domain="com.microsoft", **attributes)


def rotary_tables(pairs):
    angles = np.arange(40)[:, None] * 10.0 ** -np.linspace(0, 2, pairs)
    return np.cos(angles), np.sin(angles)


def fused_layers(g):
    def t(*shape):
        return g.weight(g.normal(*shape))

    def x():
        return t(SAMPLES, LENGTH, 6)

    outputs = microsoft(g, "SkipLayerNormalization", x(), x(), t(6), t(6), t(6), outputs=4)
    yield from outputs[::3]
    outputs = microsoft(
        g, "SkipSimplifiedLayerNormalization", x(), x(), t(6), outputs=4, epsilon=0.1
    )
    yield from outputs[::3]
    yield g.op("SimplifiedLayerNormalization", x(), t(6), axis=-1, epsilon=0.01, stash_type=1)
    yield from (microsoft(g, kind, x()) for kind in ["Gelu", "FastGelu", "QuickGelu"])
    yield from (microsoft(g, kind, x(), t(6)) for kind in ["BiasGelu", "FastGelu"])
    yield microsoft(g, "FusedMatMul", x(), t(3, 6), transB=1, alpha=0.5)
    tokens, segments = (g.input(g.random.integers(n, size=(2, 5), dtype=np.int32)) for n in (9, 2))
    tables = [t(9, 6), t(7, 6), t(2, 6), t(6), t(6)]
    yield microsoft(g, "EmbedLayerNormalization", tokens, segments, *tables, outputs=2)[0]


def rotations(g):
    positions = g.input(g.random.integers(40, size=(SAMPLES, LENGTH)))
    flat, in_heads = (SAMPLES, LENGTH, WIDTH), (SAMPLES, HEADS, LENGTH, DEPTH)
    for shape, at, pairs, attributes in [
        (flat, positions, 8, {}),
        (in_heads, [3], 8, {"interleaved": 1}),
        (flat, positions, 3, {"num_heads": HEADS, "rotary_embedding_dim": 6}),
    ]:
        x = g.weight(g.normal(*shape))
        yield microsoft(g, "RotaryEmbedding", x, at, *rotary_tables(pairs), **attributes)


def grouped_attention(g):
    def t(heads):
        return g.weight(g.normal(SAMPLES, LENGTH, heads * DEPTH))

    lengths = ["", "", np.full(SAMPLES, LENGTH - 1, np.int32), np.int32(LENGTH)]
    restarting = np.array([[2, 3, 0, 1, 2], [2, 0, 1, 2, 3]])
    for operands, attributes in [
        ([t(4), t(2), t(2), *lengths], {}),
        ([t(8), "", "", *lengths, *rotary_tables(8)], {"do_rotary": 1, "scale": 0.1}),
        ([t(8), "", "", *lengths, *rotary_tables(8), g.input(restarting)], {"do_rotary": 1}),
        ([t(4), t(2), t(2), *lengths], {"local_window_size": 2, "softcap": 1.5}),
        ([t(4), t(2), t(2), *lengths], {"smooth_softmax": 1}),
    ]:
        attributes |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
        yield from microsoft(g, "GroupQueryAttention", *operands, **attributes)[:2]


def multi_head_attention(g):
    def t(*shape):
        return g.weight(g.normal(*shape) / 2)

    def x(length=LENGTH):
        return t(SAMPLES, length, WIDTH)

    def attend(kind, *operands, **attributes):
        return microsoft(g, kind, *operands, num_heads=HEADS, **attributes)

    ends = np.array([3, 5], np.int32)
    padding = g.input((np.arange(LENGTH) < ends[:, None]).astype(np.int32))
    past = (SAMPLES, HEADS, 3, DEPTH)
    yield attend("MultiHeadAttention", x(), x(7), x(7), t(3 * WIDTH))
    yield attend("MultiHeadAttention", x(), x(), x(), "", padding, t(1, HEADS, LENGTH, LENGTH))
    yield attend("MultiHeadAttention", x(), x(), x(), "", g.input(ends), unidirectional=1)
    yield from attend(
        "MultiHeadAttention", x(), x(), x(), "", "", "", t(*past), t(*past), outputs=3
    )

    def projected():
        return t(SAMPLES, LENGTH, 6), t(6, 3 * WIDTH), t(3 * WIDTH)

    yield attend("Attention", *projected(), padding)
    yield attend("Attention", *projected(), g.input(np.array([4, 5, 1, 0], np.int32)))
    yield from attend("Attention", *projected(), "", t(2, *past), unidirectional=1, outputs=2)


FAMILIES = [fused_layers, rotations, grouped_attention, multi_head_attention]


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_ops_infer_and_train(family, tmp_path):
    g = Graph()
    results = [g.op("Reshape", result, [-1]) for result in family(g)]
    check_gradients(g.output(g.op("Concat", *results, axis=0)), tmp_path, stages=1)


def test_a_packed_product_without_weights_is_refused(tmp_path):
    g = Graph()
    model, _ = g.output(microsoft(g, "MatMulNBits", g.input(g.normal(2, 16)))).save(tmp_path)
    result = attempt(BIN / "gpipe-plan", model)
    assert result.returncode == 1
    assert "(MatMulNBits): it needs one output, and stored weights" in result.stderr


def tiny_llama():
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**shape, **heads, vocab_size=50, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).eval()


def cache_names(stem, model):
    layers = range(model.config.num_hidden_layers)
    return [f"{stem}.{layer}.{kind}" for layer in layers for kind in ["key", "value"]]


def export_as_optimum_does(model, path):
    import torch
    import transformers

    class WithCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, tokens, mask, positions, *past):
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(tokens, mask, positions, cache, use_cache=True)
            layers = result.past_key_values.layers
            return result.logits, *(x for layer in layers for x in (layer.keys, layer.values))

    pasts = cache_names("past_key_values", model)
    names = ["input_ids", "attention_mask", "position_ids", *pasts]
    example = [torch.ones(2, n, dtype=torch.int64) for n in (3, 7, 3)]
    example += [torch.zeros(2, 2, 4, DEPTH) for _ in pasts]
    lengths = ["sequence_length", "past_sequence_length + 1", "sequence_length"]
    axes = {name: {0: "batch_size", 1: x} for name, x in zip(names, lengths, strict=False)}
    axes |= {name: {0: "batch_size", 2: "past_sequence_length"} for name in pasts}
    outputs = ["logits", *cache_names("present", model)]
    options = {"dynamic_axes": axes, "opset_version": 17, "do_constant_folding": False}
    options["keep_initializers_as_inputs"] = True  # Or the norms' equal weights are merged.
    torch.onnx.export(
        WithCache().eval(), tuple(example), path, input_names=names, output_names=outputs,
        dynamo=False, **options,
    )  # fmt: skip


def build_as_genai_does(model, path):
    g, weights = Graph(), {k: v.numpy() for k, v in model.state_dict().items()}
    tokens = g.input(np.zeros((1, 1), np.int64), "input_ids", ["batch_size", "sequence_length"])
    dims = ["batch_size", "total_sequence_length"]
    mask = g.input(np.zeros((1, 1), np.int64), "attention_mask", dims)
    last = g.op("Cast", g.op("Sub", g.op("ReduceSum", mask, [1], keepdims=0), 1), to=6)
    total = g.op("Cast", g.op("Gather", g.op("Shape", mask), 1), to=6)
    angles = np.arange(40)[:, None] * 10000.0 ** -(np.arange(0, DEPTH, 2) / DEPTH)
    tables = [g.weight(f(angles).astype("f"), f"{f.__name__}_cache") for f in (np.cos, np.sin)]

    def weight(name):
        return g.weight(weights[f"{name}.weight"], name)

    def linear(x, name):
        return g.op("MatMul", x, g.weight(weights[f"{name}.weight"].T.copy(), name))

    def add_and_normalize(x, skip, name):
        norm = [x, skip, weight(name)]
        return microsoft(g, "SkipSimplifiedLayerNormalization", *norm, epsilon=1e-6, outputs=4)[::3]

    skip, presents = g.op("Gather", weight("model.embed_tokens"), tokens), []
    first = weight("model.layers.0.input_layernorm")
    x = g.op("SimplifiedLayerNormalization", skip, first, axis=-1, epsilon=1e-6, stash_type=1)
    for layer, following in enumerate(["model.layers.1.input_layernorm", "model.norm"]):
        at, dims = f"model.layers.{layer}", ["batch_size", 2, "past_sequence_length", DEPTH]
        past = [f"past_key_values.{layer}.{kind}" for kind in ["key", "value"]]
        operands = [linear(x, f"{at}.self_attn.{kind}_proj") for kind in "qkv"]
        operands += [*(g.input(g.normal(1), name, dims) for name in past), last, total, *tables]
        heads = {"num_heads": HEADS, "kv_num_heads": 2, "do_rotary": 1}
        x, *present = microsoft(g, "GroupQueryAttention", *operands, **heads, outputs=3)
        presents += present
        x = linear(x, f"{at}.self_attn.o_proj")
        x, skip = add_and_normalize(x, skip, f"{at}.post_attention_layernorm")
        gate, up = linear(x, f"{at}.mlp.gate_proj"), linear(x, f"{at}.mlp.up_proj")
        x = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        x, skip = add_and_normalize(linear(x, f"{at}.mlp.down_proj"), skip, following)
    outputs = ["logits", *cache_names("present", model)]
    for value, name in zip([linear(x, "lm_head"), *presents], outputs, strict=True):
        g.nodes.append(onnx.helper.make_node("Identity", [value], [name]))
    onnx.save(g.output(*outputs).model(), path)


@pytest.mark.parametrize("export", [export_as_optimum_does, build_as_genai_does])
def test_a_decoder_with_a_cache_infers_and_trains_as_pytorch_does(export, target, tmp_path):
    import torch

    model = tiny_llama()
    export(model, tmp_path / "model.onnx")
    tokens, labels = torch.randint(50, (2, 8, 9))
    np.savez(tmp_path / "data.npz", input_ids=tokens, labels=labels)
    options = {"loss": "cross-entropy", "optimizer": "sgd", "example": tmp_path / "data.npz"}
    program = Program.compile(
        tmp_path / "model.onnx", tmp_path / "program", target=target, stages=2, **options
    )
    assert_close(
        program.infer(tmp_path / "data.npz"), {"logits": model(tokens).logits.detach().numpy()}
    )

    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens).logits.mT, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(program.train(tmp_path / "data.npz", steps=4, lr=0.1), losses, 2e-4)


def test_positions_follow_the_mask_and_a_past_can_be_given(tmp_path):
    model, path = tiny_llama(), tmp_path / "model.onnx"
    export_as_optimum_does(model, path)
    session, random = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    pasts = cache_names("past_key_values", model)

    mask = np.array([[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 1, 0]])
    data = {"input_ids": random.integers(50, size=(3, 4)), "attention_mask": mask}
    np.savez(tmp_path / "data.npz", **data)
    data["position_ids"] = np.array([[0, 1, 2, 3], [0, 0, 0, 1], [0, 1, 2, 3]])
    data |= {name: np.zeros((3, 2, 0, DEPTH), "f") for name in pasts}
    program = Program.compile(path, tmp_path / "p", dim="sequence_length=4", outputs="present.1.*")
    names = cache_names("present", model)[2:]
    expected = dict(zip(names, session.run(names, data), strict=True))
    assert_close(program.infer(tmp_path / "data.npz"), expected)
    assert "'position_ids': int64[samples, 4], if the data has it" in run(program.path, "info")

    data |= {name: random.standard_normal((3, 2, 6, DEPTH), "f") for name in pasts}
    data["attention_mask"] = np.ones((3, 10), np.int64)
    np.savez(tmp_path / "data.npz", **data)
    program = Program.compile(path, tmp_path / "p", example=tmp_path / "data.npz")
    names = [output.name for output in session.get_outputs()]
    expected = dict(zip(names, session.run(names, data), strict=True))
    assert_close(program.infer(tmp_path / "data.npz"), expected)


@pytest.mark.parametrize("kind", ["mean", "cls", "last"])
def test_pooling_skips_masked_tokens(kind, tmp_path):
    g = Graph()
    mask = np.array([[1, 1, 1, 1], [0, 1, 1, 0], [1, 0, 0, 0]])
    x = g.normal(3, 4, 5)
    g.batched(mask, "attention_mask")
    g.output(g.op("Neg", g.batched(x)), g.op("Flatten", "input1"))
    model, data = g.save(tmp_path)
    pooled, flat = Program.compile(model, tmp_path / "p", pool=kind).infer(data).values()
    pick = {
        "mean": lambda rows: rows.mean(0),
        "cls": lambda rows: rows[0],
        "last": lambda rows: rows[-1],
    }
    expected = [pick[kind](-rows[kept > 0]) for rows, kept in zip(x, mask, strict=True)]
    np.testing.assert_allclose(pooled, expected, 1e-5, 1e-6)
    np.testing.assert_array_equal(flat, x.reshape(3, -1))


@pytest.mark.parametrize("unsupported", ["causal", "norms"])
def test_forms_of_grouped_attention_that_would_be_misread_are_refused(unsupported, tmp_path):
    g = Graph()
    x = g.input(g.normal(SAMPLES, LENGTH, WIDTH))
    operands = [x, x, x, "", "", np.full(SAMPLES, LENGTH - 1, np.int32), np.int32(LENGTH)]
    attributes = {"num_heads": HEADS, "kv_num_heads": HEADS, "causal": int(unsupported != "causal")}
    if unsupported == "norms":
        operands += [""] * 7 + [g.normal(DEPTH), g.normal(DEPTH)]
    g.output(microsoft(g, "GroupQueryAttention", *operands, **attributes))
    result = attempt(BIN / "gpipe-plan", g.save(tmp_path)[0])
    assert result.returncode == 1
    assert unsupported in result.stderr
