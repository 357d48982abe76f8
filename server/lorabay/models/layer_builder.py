"""Builds the modules of a Llama-like decoder layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lorabay.layers.kv_cache import AttentionSpec
from lorabay.layers.linear import Linear
from lorabay.layers.moe import SparseMoE
from lorabay.model_loader.experts import ExpertsLoader
from lorabay.model_loader.hf_config import HFConfig
from lorabay.model_loader.quantization.base import WeightRole
from lorabay.models.builder import FusedModules, ModelBuilder
from lorabay.ops import Activation, Norm
from lorabay.utils.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """Holds the options in which Llama-like families differ without needing a subclass."""

    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    norm_offset: float = 0.0  # RMSNorm multiplies by its saved weight plus this
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None


@dataclass(frozen=True, kw_only=True)
class LayerBuilder:
    """Builds the modules of one decoder layer, as `ModelBuilder` does, by names relative to it."""

    builder: ModelBuilder
    config: HFConfig
    spec: DecoderSpec
    index: int
    prefix: str  # such as "model.layers.0"
    attention_spec: AttentionSpec  # has the heads of all shards together
    activation: Activation

    def rms_norm(self, name: str, size: int | None = None, is_split: bool = False) -> Norm:
        """Loads an RMSNorm, whose size defaults to the hidden size."""
        return self.builder.norm(
            f"{self.prefix}.{name}",
            "rms",
            size or self.config.hidden_size,
            self.config.rms_norm_eps,
            offset=self.spec.norm_offset,
            is_split=is_split,
        )

    def column_parallel(self, inputs: int, modules: FusedModules, bias: bool = False) -> Linear:
        modules = {f"{self.prefix}.{name}": sections for name, sections in modules.items()}
        return self.builder.column_parallel(inputs, modules, bias)

    def row_parallel(self, name: str, inputs: int, outputs: int, bias: bool = False) -> Linear:
        return self.builder.row_parallel(f"{self.prefix}.{name}", inputs, outputs, bias)

    def replicated(self, name: str, inputs: int, outputs: int) -> Linear:
        return self.builder.replicated(f"{self.prefix}.{name}", inputs, outputs)

    def parameter(self, name: str, shape: tuple[int, ...], sections: Sequence[int] = ()) -> Tensor:
        return self.builder.parameter(f"{self.prefix}.{name}", shape, sections)

    def moe(
        self,
        *,
        num_experts: int,
        top_k: int,
        intermediate_size: int,
        renormalize: bool = True,
        router_name: str = "mlp.gate",
        router_role: WeightRole = "sensitive",
        experts_name: str = "mlp.experts",
        has_bias: bool = False,
        transposed: bool = False,
        interleaved: bool = False,
    ) -> SparseMoE:
        """Loads a router and its experts. `ExpertsLoader` explains the last three arguments."""
        if not 0 < top_k <= num_experts:
            raise StartupError(
                f"the model's config.json routes each token to {top_k} of {num_experts} experts"
            )
        hidden_size = self.config.hidden_size
        loader = ExpertsLoader(
            name=f"{self.prefix}.{experts_name}",
            num_experts=num_experts,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            has_bias=has_bias,
            transposed=transposed,
            interleaved=interleaved,
        )
        router = self.builder.replicated(
            f"{self.prefix}.{router_name}", hidden_size, num_experts, has_bias, router_role
        )
        experts = self.builder.experts(loader, self.activation, top_k, renormalize)
        return SparseMoE(router=router, experts=experts, group=self.builder.group)
