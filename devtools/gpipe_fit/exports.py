"""Exports the measured transformers to ONNX, with a few layers and without weights."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from onnxscript import ir
from transformers.initialization import no_init_weights
from transformers.models.switch_transformers import modeling_switch_transformers as switch


class FullExperts(torch.nn.Module):
    """A sparse layer whose experts are all at their capacity, since ONNX needs static shapes."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.capacity = config.expert_capacity
        self.router = torch.nn.Linear(config.d_model, config.num_experts, bias=False)
        experts = (
            switch.SwitchTransformersDenseActDense(config) for _ in range(config.num_experts)
        )
        self.experts = torch.nn.ModuleList(experts)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        parts = [
            expert(tokens[:, number * self.capacity : (number + 1) * self.capacity])
            for number, expert in enumerate(self.experts)
        ]
        dropped = tokens[:, len(parts) * self.capacity :]
        return self.router(tokens).softmax(-1).amax(-1, True) * torch.cat([*parts, dropped], 1)


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        if self.model.config.is_encoder_decoder:
            return self.model(input_ids, torch.ones_like(input_ids), decoder_input_ids=input_ids)[0]
        return self.model(input_ids)[0]


def period_of(settings: dict[str, Any]) -> int:
    """How many layers repeat."""
    return int(settings.get("encoder_sparse_step", 1))


def build(settings: dict[str, Any], layers: int, pretrains: bool) -> torch.nn.Module:
    depths = ("n_layer", "num_hidden_layers", "num_layers", "num_decoder_layers")
    sparse = ("num_sparse_encoder_layers", "num_sparse_decoder_layers")
    settings = settings | {key: layers for key in depths if key in settings}
    settings |= {key: layers // period_of(settings) for key in sparse if key in settings}
    settings |= {"use_cache": False, "torch_dtype": "float32", "attn_implementation": "eager"}
    config = transformers.AutoConfig.for_model(**settings)
    kind = getattr(transformers, config.architectures[0])
    if config.model_type == "bert":
        heads = transformers.BertForSequenceClassification, transformers.BertForPreTraining
        kind = heads[pretrains]
    # Memory that is never written costs nothing.
    with no_init_weights():
        model = kind(config)
        for layer in list(model.modules()):
            if isinstance(layer, switch.SwitchTransformersLayerFF) and layer.is_sparse:
                layer.mlp = FullExperts(config)
    model.tie_weights()
    exported = FirstOutput(model).train()
    if config.model_type == "opt":
        # In training it draws a number for each layer, to skip it with a probability of 0.
        model.model.decoder.training = False
    return exported


def export(config: Path, layers: int, pretrains: bool, tokens: int, path: Path) -> None:
    """The batch is symbolic, and dropout is on. The weights' file is named but not made."""
    logging.disable(logging.WARNING)
    model = build(json.loads(config.read_text()), layers, pretrains)
    ids = torch.zeros(2, tokens, dtype=torch.int64)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model, (ids,), dynamic_shapes=[{0: "batch"}], optimize=False, verbose=False
        )
    offset, parameters = 0, dict(model.named_parameters(remove_duplicate=False))
    for name, value in program.model.graph.initializers.items():
        tensor = value.const_value
        if name in parameters:
            value.const_value = ir.ExternalTensor(
                "weights", offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name
            )
            offset += tensor.nbytes
    ir.save(program.model, path)
