"""Saves LoRA on MoE experts in each trainer's layout, and builds the reference model for it."""

import json
import zlib
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from harness.reference import load_base

ALPHA = 6
FUSED = ("gate_up_proj", "down_proj")
SEPARATE = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class LoraTerm(NamedTuple):
    """One expert's weight update, which is `scale * b @ a`."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float


class ExpertLora:
    """A random adapter on every expert. `terms[layer, projection][expert]` is a `LoraTerm`."""

    def __init__(self, model, directory, projections=FUSED, r=3, is_shared=False):
        """With `is_shared`, experts share the factor on the side of the hidden states."""
        torch.manual_seed(zlib.crc32(directory.name.encode()))
        self.model = model
        self.directory = directory
        self.r = r
        self.terms = {}
        for layer, experts in load_base(model).named_modules():
            if not layer.endswith(".experts"):
                continue
            for projection in projections:
                num_experts, outputs, inputs = _weights(experts, projection).shape
                a = torch.randn(num_experts, r, inputs) / 8
                b = torch.randn(num_experts, outputs, r) / 8
                if is_shared:
                    shared = b if projection == "down_proj" else a
                    shared[1:] = shared[0]
                self.terms[layer, projection] = {
                    expert: LoraTerm(a[expert], b[expert], ALPHA / r)
                    for expert in range(num_experts)
                }

    def reference(self):
        """Returns transformers' model with the adapter merged into its weights."""
        base = load_base(self.model, attn_implementation="eager")
        for (layer, projection), terms in self.terms.items():
            weights = _weights(base.get_submodule(layer), projection)
            for expert, term in terms.items():
                weights[expert] += term.scale * term.b @ term.a
        return base

    def save_fused(self, is_reversed=False, is_grouped=False, **config):
        """Saves one A and one B for all experts, as PEFT's `target_parameters` does.

        `is_reversed` transposes the weight update. `is_grouped` orders B's columns by expert and
        not by rank: it is True for every projection, or the name of one."""
        projections = sorted({projection for _, projection in self.terms})
        factors = {}
        for (layer, projection), terms in self.terms.items():
            a, b = _stack(terms)
            if is_reversed:
                a, b = b.mT, a.mT
            column_order = (1, 0, 2) if is_grouped in (True, projection) else (1, 2, 0)
            # PEFT wraps the module once for each parameter, with down_proj outermost.
            is_inner = projection != "down_proj" and len(projections) > 1
            module = f"{layer}.base_layer" if is_inner else layer
            factors[module] = a.flatten(0, 1), b.permute(column_order).flatten(1)
        targets = [f"experts.{projection}" for projection in projections]
        defaults = {"target_parameters": targets, "peft_version": "0.22.0"}
        return self._save(factors, defaults | config)

    def save_stacked(self):
        """Saves factors with an expert axis, as Tinker does. A shared factor is saved once."""
        factors = {
            f"{layer}.{MIXTRAL_NAMES[projection]}": [
                stack[:1] if stack[0].equal(stack[1]) else stack for stack in _stack(terms)
            ]
            for (layer, projection), terms in self.terms.items()
        }
        return self._save(factors, {"target_modules": "all-linear"})

    def save_as_megatron(self):
        """Saves the gate's rows above those of up, even where transformers interleaves them."""
        is_interleaved = load_base(self.model).config.model_type == "gpt_oss"
        factors = {}
        for (layer, projection), terms in self.terms.items():
            a, b = _stack(terms)
            if is_interleaved and projection == "gate_up_proj":
                b = torch.cat([b[:, ::2], b[:, 1::2]], dim=1)
            factors[f"{layer}.{projection}"] = a, b
        return self._save(factors, {"target_modules": list(FUSED)})

    def save_per_expert(self, name="{layer}.{expert}.{projection}", **config):
        """Saves each expert as a linear layer. `{w}` in `name` is Mixtral's w1, w2 or w3."""
        factors = {}
        for (layer, projection), terms in self.terms.items():
            for expert, term in terms.items():
                module = name.format(
                    layer=layer,
                    expert=expert,
                    projection=projection,
                    w=MIXTRAL_NAMES.get(projection),
                )
                factors[module] = term.a, term.b
        return self._save(factors, {"target_modules": list(SEPARATE)} | config)

    def _save(self, factors, config):
        self.directory.mkdir()
        tensors = {}
        for module, (a, b) in factors.items():
            tensors[f"base_model.model.{module}.lora_A.weight"] = a.contiguous().clone()
            tensors[f"base_model.model.{module}.lora_B.weight"] = b.contiguous().clone()
        save_file(tensors, self.directory / "adapter_model.safetensors")
        defaults = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": self.r, "lora_alpha": ALPHA}
        (self.directory / "adapter_config.json").write_text(json.dumps(defaults | config))
        return self


def _stack(terms):
    """Returns A as [experts, rank, inputs], and B as [experts, outputs, rank]."""
    a = torch.stack([term.a for term in terms.values()])
    b = torch.stack([term.b for term in terms.values()])
    return a, b


def _weights(experts, projection):
    """Returns a view of a projection's weights, as [experts, outputs, inputs]."""
    is_gpt_oss = type(experts).__name__ == "GptOssExperts"
    weights = (experts.down_proj if projection == "down_proj" else experts.gate_up_proj).data
    weights = weights.mT if is_gpt_oss else weights
    if projection in FUSED:
        return weights
    gate, up = (weights[:, ::2], weights[:, 1::2]) if is_gpt_oss else weights.chunk(2, dim=1)
    return gate if projection == "gate_proj" else up
