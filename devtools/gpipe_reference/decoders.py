"""Small models of Transformers that generate, and the tokens that Transformers gives with them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import transformers

WORDS, CONTEXT, SOURCE = 97, 48, 21
TEXT: dict[str, Any] = {
    "vocab_size": WORDS,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
TEXT |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
GROUPED = TEXT | {"intermediate_size": 64, "num_key_value_heads": 2}
SEQ2SEQ: dict[str, Any] = {"vocab_size": WORDS, "d_model": 32, "decoder_start_token_id": 1}
SEQ2SEQ |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SIDES = {
    f"{side}_{name}": size
    for side in ["encoder", "decoder"]
    for name, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 40)]
}

CONFIGS = {
    "gpt2": TEXT,
    "llama": GROUPED,
    "bloom": TEXT,
    "mistral": GROUPED | {"sliding_window": 7},
    "gemma2": GROUPED | {"head_dim": 10, "sliding_window": 5, "attn_logit_softcapping": 3.0},
    "opt": TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 24},
    "gpt_neox": TEXT | {"intermediate_size": 64, "rotary_pct": 0.5},
    "falcon": TEXT | {"multi_query": True},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention", "conv"]},
    "xglm": TEXT | {"ffn_dim": 64},
    "m2m_100": SEQ2SEQ | SIDES,
    "t5": SEQ2SEQ | {"d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4},
    "whisper": SEQ2SEQ | SIDES | {"num_mel_bins": 8, "max_source_positions": SOURCE},
}


def build(kind: str, **changes: object) -> Any:
    """Large weights make each token depend on its whole context."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, GROUPED) | changes)
    auto: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        speaks = kind == "whisper"
        auto = (
            transformers.AutoModelForSpeechSeq2Seq if speaks else transformers.AutoModelForSeq2SeqLM
        )
    module = auto.from_config(config).eval()
    if kind != "gpt2":  # A tied head mostly repeats the last token.
        head = module.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.clone())
    for layer in module.modules():
        if isinstance(layer, torch.nn.Embedding):
            layer.weight.data.normal_(0, 0.1 if kind == "gpt2" else 1)
        elif isinstance(layer, torch.nn.Linear | transformers.Conv1D | torch.nn.Conv1d):
            layer.weight.data.normal_(0, 1.3 / layer.weight[0].numel() ** 0.5)
    module.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return module


def example_for(module: Any, context: int = CONTEXT) -> dict[str, torch.Tensor]:
    def text(length: int) -> torch.Tensor:
        return torch.randint(2, WORDS, (2, length))

    if not module.config.is_encoder_decoder:
        return {"input_ids": text(context), "attention_mask": torch.ones(2, context).long()}
    if module.main_input_name == "input_features":
        return {"input_features": torch.randn(2, 8, 2 * SOURCE), "decoder_input_ids": text(context)}
    source = {"input_ids": text(SOURCE), "attention_mask": torch.ones(2, SOURCE).long()}
    return source | {"decoder_input_ids": text(context)}


def prompts_of(lengths: list[int]) -> list[list[int]]:
    random = np.random.default_rng(1)
    return [random.integers(2, WORDS, length).tolist() for length in lengths]


def greedy(module: Any, prompt: list[int], count: int, **encoder_inputs: Any) -> list[int]:
    """Transformers' own loop, without what Whisper's adds to it."""
    name = "decoder_input_ids" if module.config.is_encoder_decoder else "input_ids"
    inputs = {key: torch.as_tensor(x)[None] for key, x in (encoder_inputs | {name: prompt}).items()}
    config = transformers.GenerationConfig(max_new_tokens=count, decoder_start_token_id=prompt[0])
    config.update(pad_token_id=0, eos_token_id=WORDS)
    all_tokens = transformers.GenerationMixin.generate(module, generation_config=config, **inputs)
    tokens: list[int] = all_tokens[0, len(prompt) :].tolist()
    return tokens


def requests_for(module: Any, count: int) -> tuple[dict[str, Any], list[list[int]]]:
    """Uneven inputs of `generate`, and Transformers' tokens for them."""
    if not module.config.is_encoder_decoder:
        prompts = prompts_of([5, 1, 17, 33, 2, 16, 9])
        return {"input_ids": prompts}, [greedy(module, x, count) for x in prompts]
    name, starts = module.main_input_name, prompts_of([1, 3, 1, 20, 2])
    sources: list[Any] = prompts_of([SOURCE, 4, 17, 1, 9])
    if name == "input_features":
        sources = list(torch.randn(len(starts), 8, 2 * SOURCE).numpy())
    pairs = zip(starts, sources, strict=True)
    expected = [greedy(module, start, count, **{name: source}) for start, source in pairs]
    return {name: sources, "decoder_input_ids": starts}, expected
