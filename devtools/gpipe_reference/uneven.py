"""Small models of text, and batches of uneven lengths for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

WORDS = 300
IGNORED = -100
Batch = dict[str, Tensor]


def long_tail(samples: int, longest: int, share: float = 0.2, seed: int = 0) -> list[int]:
    """Lengths of which one is the longest, and whose mean is about `share` of that."""
    drawn = np.random.default_rng(seed).lognormal(0, 0.8, samples - 1)
    rest = drawn * (share * samples - 1) * longest / drawn.sum()
    lengths = [longest, *np.clip(np.rint(rest), 2, longest).astype(int).tolist()]
    return lengths[samples // 3 :] + lengths[: samples // 3]


def tokens(lengths: Sequence[int], longest: int, side: str = "right", words: int = WORDS) -> Batch:
    """The padding is token 0, and its labels are ignored."""
    mask = torch.arange(longest) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(2, words, mask.shape) * mask
    labels = ids.masked_fill(~mask, IGNORED)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def _transformers(kind: str, **options: Any) -> Callable[..., nn.Module]:
    def make(**more: Any) -> nn.Module:
        import transformers

        model = getattr(transformers, kind)
        module: nn.Module = model(model.config_class(**options | more))
        return module

    return make


_SIZES = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"use_cache": False}
_DECODER = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.2}
_ENCODER = _SIZES | {"intermediate_size": 48, "initializer_range": 0.2}
_ENCODER |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_EAGER = {"attn_implementation": "eager"}
_GPT2 = _SIZES | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "initializer_range": 0.2}
_T5 = {"vocab_size": WORDS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_T5 |= {"use_cache": False, "decoder_start_token_id": 0, "dropout_rate": 0}

# Each takes further options of its configuration.
MODELS = {
    "llama": _transformers("LlamaForCausalLM", **_DECODER),
    "llama-eager": _transformers("LlamaForCausalLM", **_DECODER, **_EAGER),
    "gpt2": _transformers("GPT2LMHeadModel", **_GPT2),
    "gpt2-eager": _transformers("GPT2LMHeadModel", **_GPT2, **_EAGER),
    "mistral": _transformers("MistralForCausalLM", **_DECODER, sliding_window=20),
    "gemma2": _transformers(
        "Gemma2ForCausalLM",
        **_DECODER | _EAGER | {"head_dim": 8, "sliding_window": 20, "attn_logit_softcapping": 0.5},
    ),
    "gpt-neo": _transformers(
        "GPTNeoForCausalLM",
        **_SIZES,
        attention_types=[[["global", "local"], 1]],
        num_layers=2,
        window_size=20,
        max_position_embeddings=128,
    ),
    "bloom": _transformers("BloomForCausalLM", **_SIZES),
    "bert": _transformers("BertForSequenceClassification", **_ENCODER),
    "roberta": _transformers("RobertaForMaskedLM", **_ENCODER, pad_token_id=0),
    "llama-classifier": _transformers("LlamaForSequenceClassification", **_DECODER, pad_token_id=0),
    "t5": _transformers("T5ForConditionalGeneration", **_T5),
}
