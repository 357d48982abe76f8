"""LoRA on experts as each trainer saves it, and transformers' model with the same terms added."""

import json
import zlib

import torch
from safetensors.torch import save_file

from harness.reference import load_base

ALPHA = 6
FUSED, APART = ("gate_up_proj", "down_proj"), ("gate_proj", "up_proj", "down_proj")
NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Trained:
    """Random factors. `terms[layer, projection][expert]` is A, B and their scale."""

    def __init__(self, model, folder, projections=FUSED, r=3, is_shared=False):
        """With `is_shared`, experts share the factor on the side of the hidden states."""
        torch.manual_seed(zlib.crc32(folder.name.encode()))
        self.model, self.folder, self.r, self.terms = model, folder, r, {}
        for layer, experts in load_base(model).named_modules():
            for projection in projections if layer.endswith(".experts") else ():
                count, outputs, inputs = _weights(experts, projection).shape
                a, b = torch.randn(count, r, inputs) / 8, torch.randn(count, outputs, r) / 8
                if is_shared:
                    shared = b if projection == "down_proj" else a
                    shared[1:] = shared[0]
                self.terms[layer, projection] = {e: (a[e], b[e], ALPHA / r) for e in range(count)}

    def reference(self):
        base = load_base(self.model, attn_implementation="eager")
        for (layer, projection), terms in self.terms.items():
            for expert, (a, b, scale) in terms.items():
                _weights(base.get_submodule(layer), projection)[expert] += scale * b @ a
        return base

    def save_fused(self, is_reversed=False, is_grouped=False, **config):
        tensors, names = {}, sorted({projection for _, projection in self.terms})
        for (layer, projection), terms in self.terms.items():
            pairs = [(b.T, a.T) if is_reversed else (a, b) for a, b, _ in terms.values()]
            places = [(e, i) for e in terms for i in range(self.r)]
            is_own_grouped = projection == is_grouped or is_grouped is True
            columns = places if is_own_grouped else sorted(places, key=lambda place: place[::-1])
            inner = ".base_layer" * (projection != "down_proj" and len(names) > 1)
            tensors[layer + inner] = (
                torch.stack([pairs[e][0][i] for e, i in places]),
                torch.stack([pairs[e][1][:, i] for e, i in columns], dim=1),
            )
        targets = [f"experts.{name}" for name in names]
        return self._save(
            tensors, {"target_parameters": targets, "peft_version": "0.22.0"} | config
        )

    def save_stacked(self):
        def stacked(factors):
            return torch.stack(factors[:1] if factors[0].equal(factors[1]) else factors)

        tensors = {
            f"{layer}.{NUMBERED[projection]}": [
                stacked([term[i] for term in terms.values()]) for i in (0, 1)
            ]
            for (layer, projection), terms in self.terms.items()
        }
        return self._save(tensors, {"target_modules": "all-linear"})

    def save_as_megatron(self):
        """Megatron holds the gate's rows above those of up, also where transformers alternates."""
        is_interleaved = load_base(self.model).config.model_type == "gpt_oss"
        tensors = {}
        for (layer, projection), terms in self.terms.items():
            a, b = (torch.stack([term[i] for term in terms.values()]) for i in (0, 1))
            if is_interleaved and projection == "gate_up_proj":
                b = torch.cat([b[:, ::2], b[:, 1::2]], dim=1)
            tensors[f"{layer}.{projection}"] = a, b
        return self._save(tensors, {"target_modules": list(FUSED)})

    def save_apart(self, name="{layer}.{expert}.{projection}", **config):
        tensors = {
            name.format(layer=layer, expert=e, projection=projection, w=NUMBERED.get(projection)): t
            for (layer, projection), terms in self.terms.items()
            for e, t in terms.items()
        }
        return self._save(tensors, {"target_modules": list(APART)} | config)

    def _save(self, factors, config):
        self.folder.mkdir()
        tensors = {
            f"base_model.model.{module}.lora_{letter}.weight": pair[i].contiguous().clone()
            for module, pair in factors.items()
            for i, letter in enumerate("AB")
        }
        save_file(tensors, self.folder / "adapter_model.safetensors")
        usual = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": self.r, "lora_alpha": ALPHA}
        (self.folder / "adapter_config.json").write_text(json.dumps(usual | config))
        return self


def _weights(experts, projection):
    """A view, as [experts, outputs, inputs]."""
    is_gpt_oss = type(experts).__name__ == "GptOssExperts"
    weights = (experts.down_proj if projection == "down_proj" else experts.gate_up_proj).data
    weights = weights.mT if is_gpt_oss else weights
    if projection in FUSED:
        return weights
    gate, up = (weights[:, ::2], weights[:, 1::2]) if is_gpt_oss else weights.chunk(2, dim=1)
    return gate if projection == "gate_proj" else up
