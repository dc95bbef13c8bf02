"""Sampling, streams, the ends of requests, and what generation refuses."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gpipe
from gpipe_reference.decoders import CONTEXT, TEXT, WORDS, build, example_for, greedy, prompts_of
from gpipe_reference.tools import BIN, ROOT, Program, attempt, configured, run

NEW = 10


@pytest.fixture(scope="module")
def module():
    return build("gpt2", num_hidden_layers=1)


@pytest.fixture(scope="module")
def model(module):
    with gpipe.compile(module, example_for(module), generate=True, batch=4, stages=2) as compiled:
        yield compiled


@pytest.fixture(scope="module")
def program(module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    gpipe.export(module, example_for(module), folder / "model.onnx")
    return Program.compile(folder / "model.onnx", folder / "program", generate=True, batch=3)


SAMPLINGS = [
    {"temperature": 1.0},
    {"temperature": 3.0, "top_k": 6},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.8},
]


def chances_of(logits, temperature, top_k=0, top_p=1.0):
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    return transformers.LogitsProcessorList(warpers)(None, logits[None])[0].softmax(0).numpy()


def assert_drawn_from(chances, tokens):
    """Pearson's test, with rare tokens pooled. Chance passes five deviations once in 10^4."""
    counts, expected = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any()
    is_rare = expected < 10
    counts = np.append(counts[~is_rare], counts[is_rare].sum())
    expected = np.append(expected[~is_rare], expected[is_rare].sum() + 1e-9)
    freedom = len(counts) - 1
    assert freedom >= 4
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_sampled_tokens_have_the_distribution_of_transformers(module, model, sampling):
    (prompt,) = prompts_of([3])
    pairs = np.array(model.generate([prompt] * 20000, max_new_tokens=2, seed=7, **sampling))

    def chances_after(tokens):
        return chances_of(module(torch.tensor([tokens])).logits[0, -1].detach(), **sampling)

    assert_drawn_from(chances_after(prompt), pairs[:, 0])
    # The second draw must not follow from the first.
    first = np.bincount(pairs[:, 0]).argmax()
    assert_drawn_from(chances_after([*prompt, first]), pairs[pairs[:, 0] == first, 1])


@pytest.mark.cuda
def test_both_targets_draw_the_same_tokens(module, model):
    prompts = prompts_of([3, 8, 1])
    with gpipe.compile(module, example_for(module), generate=True, target="cuda-emulated") as gpu:
        for sampling in SAMPLINGS:
            options = {"max_new_tokens": 6, "seed": 3, **sampling}
            assert gpu.generate(prompts, **options) == model.generate(prompts, **options)


def test_draws_depend_on_the_seed_alone(model, program, tmp_path):
    prompts, options = prompts_of([5] * 9), {"max_new_tokens": NEW, "temperature": 1.5}
    together = model.generate(prompts, seed=11, **options)
    alone = [model.generate([x], seed=11 + (n << 32), **options)[0] for n, x in enumerate(prompts)]
    assert together == alone
    np.savez(data := tmp_path / "data.npz", input_ids=prompts)
    assert program.generate(data, seed=11, **options).tolist() == together
    assert model.generate(prompts, seed=12, **options) != together
    assert model.generate(prompts, **options) != model.generate(prompts, **options)


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-9}])
def test_the_narrowest_sampling_is_greedy(model, narrowest):
    prompts = prompts_of([2, 6])
    sampled = model.generate(prompts, max_new_tokens=NEW, temperature=1e6, **narrowest)
    assert sampled == model.generate(prompts, max_new_tokens=NEW)


def test_a_stop_token_is_the_last(module, program, tmp_path):
    prompts = prompts_of([4] * 5)
    expected = np.array([greedy(module, x, NEW) for x in prompts])
    stops = [expected[0, 3], expected[2, 0]]
    is_stop = np.isin(expected, stops)
    expected[is_stop.cumsum(1) > is_stop] = -1
    assert (expected[:, -1] >= 0).any()
    np.savez(data := tmp_path / "data.npz", input_ids=prompts)
    np.testing.assert_array_equal(
        program.generate(data, max_new_tokens=NEW, stop_token=stops), expected
    )


def test_a_request_ends_with_its_context(module, model):
    prompts = prompts_of([CONTEXT, CONTEXT - 2])
    with pytest.warns(UserWarning, match="end of the context"):
        tokens = model.generate(prompts, max_new_tokens=NEW)
    assert tokens == [greedy(module, prompts[0], 1), greedy(module, prompts[1], 3)]


def test_streams_join_and_leave(module, model):
    prompts = prompts_of([3, 7, 2, 9, 4, 6, 5])
    expected = [greedy(module, x, 30) for x in prompts]
    first = model.generate(prompts[:2], max_new_tokens=30, stream=True)
    left = model.generate(prompts[2:6], max_new_tokens=30, stream=True)
    pairs = [next(first) for _ in range(5)]
    assert next(left) == (0, expected[2][0])
    left.close()
    assert model.generate(prompts[6:], max_new_tokens=4) == [expected[6][:4]]
    pairs += first
    assert [[token for own, token in pairs if own == n] for n in range(2)] == expected[:2]
    assert not list(left)


C_PROGRAM = r"""
#include <gpipe/gpipe.h>
#include <stdio.h>

int main(int count, char **words) {
  int32_t prompts[3][2] = {{5, 6}, {7, 8}, {9, 10}};
  gpipe_array input = {"input_ids", GPIPE_INT32, 2, (int64_t[]){3, 2}, prompts};
  gpipe_model *model;
  gpipe_requests requests;
  if (gpipe_load(words[1], NULL, &model) ||
      gpipe_submit(model, &input, 1, &(gpipe_sampling){.max_new_tokens = 4}, &requests) ||
      gpipe_cancel(model, requests.first + 3) != GPIPE_INVALID_ARGUMENT)
    return 1;
  gpipe_token token;
  for (size_t got; gpipe_poll(model, &token, 1, &got) == GPIPE_OK && got > 0;) {
    printf("%d %d %d\n", (int)(token.request - requests.first), (int)token.token, token.ending);
    if (token.request == requests.first + 1 && gpipe_cancel(model, token.request))
      return 1;
  }
  gpipe_free(model);
}
"""


def test_submit_poll_and_cancel_from_c(module, tmp_path):
    library, source, libraries = tmp_path / "model.so", tmp_path / "main.c", BIN.parent / "lib"
    gpipe.compile(module, example_for(module), generate=True, batch=2, output=library).close()
    source.write_text(C_PROGRAM)
    flags = [f"-I{ROOT}/runtime/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lgpipe"]
    run(configured("CMAKE_C_COMPILER"), source, *flags, "-o", tmp_path / "main")
    lines = np.loadtxt(run(tmp_path / "main", library).splitlines(), int)
    for number, count in enumerate([4, 1, 4]):
        _, tokens, endings = lines[lines[:, 0] == number].T.tolist()
        assert tokens == greedy(module, [5 + 2 * number, 6 + 2 * number], count)
        assert endings == [0, 0, 0, 2][:count]


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        ({"input_ids": [[1] * (CONTEXT + 1)]}, {}, f"prompt 0 .* 49 tokens.* holds {CONTEXT}"),
        ({"input_ids": [[1, 2], [3, WORDS]]}, {}, f"prompt 1 .* token {WORDS}, which is out of"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, 0]]}, {}, "prompt 0 .* has no tokens"),
        ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 0, 1]]}, {}, "one run of ones"),
        ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 1]]}, {}, "has shape"),
        ({"input_ids": [1, 2, 3]}, {}, r"prompts are \[samples, tokens\]"),
        ({"input_ids": [[1.5]]}, {}, "input_ids"),
        ({"input_ids": [[1]]}, {"temperature": -1}, "temperature"),
        ({"input_ids": [[1]]}, {"temperature": float("nan")}, "temperature"),
        ({"input_ids": [[1]]}, {"top_p": 0}, "top.p"),
        ({"input_ids": [[1]]}, {"top_k": -1}, "top.k"),
        ({"input_ids": [[1]]}, {"max_new_tokens": 0}, "max.new.tokens"),
    ],
)
def test_bad_requests_are_refused(model, program, tmp_path, arrays, options, words):
    options = {"max_new_tokens": 2} | options
    with pytest.raises(gpipe.ArgumentError, match=words):
        model.generate(arrays, **options)
    np.savez(data := tmp_path / "data.npz", **arrays)
    with pytest.raises(RuntimeError, match=words):
        program.call("generate", data=data, output=tmp_path / "out.npz", **options)
    assert list(tmp_path.iterdir()) == [data]


def test_logits_that_are_not_finite_are_an_error(module, model):
    name = next(x for x in model.weights if "wpe" in x)
    good = model.get_weights(name)
    model.set_weights(
        {name: np.where(np.arange(len(good[name]))[:, None] == 5, np.nan, good[name])}
    )
    try:
        with pytest.raises(gpipe.Error, match="logits of prompt 1 are not finite"):
            model.generate(prompts_of([1, 5]), max_new_tokens=3)
    finally:
        model.set_weights(good)
    # The pages that held NaN serve again.
    (prompt,) = prompts_of([2])
    assert model.generate([prompt], max_new_tokens=3) == [greedy(module, prompt, 3)]


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.table, self.mixer = nn.Embedding(WORDS, 8), mix
        self.head = nn.Linear(8, WORDS)

    def forward(self, input_ids):
        return self.head(self.mixer(self.table(input_ids)))


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


class Roll(nn.Module):
    def forward(self, x):
        return x.roll(-1, 1)


class Centred(nn.Conv1d):
    def __init__(self):
        super().__init__(8, 8, 3, padding=1)

    def forward(self, x):
        return super().forward(x.mT).mT


class LookingBack(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 3, dilation=2)

    def forward(self, x):
        shifted = torch.cat([torch.ones_like(x[:, :2]), x[:, :-2]], 1)
        return self.conv(nn.functional.pad(x.mT, (4, 0))).mT + shifted + x.cumsum(1) / 4


def test_shifts_sums_and_convolutions_may_look_back():
    torch.manual_seed(0)
    module, prompts = Mixing(LookingBack()).eval(), prompts_of([1, 2, 20])
    with gpipe.compile(module, torch.randint(WORDS, (2, 32)), generate=True, batch=2) as model:
        results = model.generate(prompts, max_new_tokens=NEW)
    for prompt, tokens in zip(prompts, results, strict=True):
        logits = module(torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1]
        assert logits.argmax(1).tolist() == tokens


def config_of(kind):
    return transformers.AutoConfig.for_model(kind, intermediate_size=8, **TEXT)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: transformers.AutoModelForMaskedLM.from_config(config_of("bert")),
            r"attention at node '.*' lets a position see later ones\n.*layer\.0",
        ),
        (lambda: Mixing(Centre()), r"node '.*' mixes them.*\n.*module 'mixer'"),
        (
            lambda: Mixing(Roll()),
            r"node '.*' (mixes them|lets a position see later).*\n.*module 'mixer'",
        ),
        (lambda: Mixing(Centred()), r"node '.*' lets a position see later ones\n.*module 'mixer"),
        (lambda: transformers.AutoModel.from_config(config_of("llama")), "with its head"),
    ],
)
def test_a_model_that_is_not_a_causal_decoder_is_refused(make, words):
    with pytest.raises(gpipe.CompileError, match=words):
        gpipe.compile(make().eval(), {"input_ids": torch.randint(WORDS, (2, 16))}, generate=True)


def test_the_command_needs_the_flag(program, tmp_path):
    plain = Program.compile(program.path.with_name("model.onnx"), tmp_path / "plain")
    result = attempt(plain.path, "generate", data="x", output="y", max_new_tokens=1)
    assert "compile the model with --generate" in result.stderr
