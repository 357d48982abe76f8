"""Mistral, a Llama with a sliding window, and its relatives Mixtral, Ministral and Mistral 3."""

from torch import Tensor

from lorabay.layers.attention import TokenMixer
from lorabay.layers.mlp import FeedForward
from lorabay.model_loader.hf_config import HFConfig, read_text_config, refuse, require, unsupported
from lorabay.models.layer_builder import DecoderSpec, LayerBuilder
from lorabay.models.llama import SLIDING_ATTENTION, LlamaAttention, LlamaDecoderLayer, LlamaFamily
from lorabay.ops import Ops, T


class MistralFamily(LlamaFamily):
    """This also runs Ministral, which is a Mistral whose config has `layer_types`."""

    default_layer_type = SLIDING_ATTENTION

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        return DecoderSpec()


class MixtralDecoderLayer(LlamaDecoderLayer):
    def build_mlp(self, layer: LayerBuilder) -> FeedForward:
        return layer.moe(
            num_experts=layer.config.num_local_experts,
            top_k=layer.config.num_experts_per_tok,
            intermediate_size=layer.config.intermediate_size,
        )


class MixtralFamily(MistralFamily):
    layer_class = MixtralDecoderLayer

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        refuse(config, "layer_types")
        return super().read_spec(config)


class Ministral3Attention(LlamaAttention):
    """Scales the queries up a little with each multiple of the trained length, as Llama 4 does."""

    def __init__(self, layer: LayerBuilder) -> None:
        super().__init__(layer)
        self.beta = layer.config.rope_parameters["llama_4_scaling_beta"]
        self.trained_length = layer.config.rope_parameters["original_max_position_embeddings"]

    def transform_qkv(self, ops: Ops[T], qkv: T) -> None:
        ops.eager(self._scale_queries, qkv, ops.positions())

    def _scale_queries(self, qkv: Tensor, positions: Tensor) -> None:
        heads = self.cache_spec.heads
        factors = 1 + self.beta * (positions / self.trained_length).floor().log1p()
        qkv[:, : heads.num_heads * heads.head_dim].mul_(factors)


class Ministral3DecoderLayer(LlamaDecoderLayer):
    def build_attention(self, layer: LayerBuilder) -> TokenMixer:
        return Ministral3Attention(layer)


class Ministral3Family(MistralFamily):
    layer_class = Ministral3DecoderLayer

    def read_spec(self, config: HFConfig) -> DecoderSpec:
        refuse(config, "layer_types")
        rope = config.rope_parameters
        has_beta = rope.get("llama_4_scaling_beta") is not None
        if not has_beta or not rope.get("original_max_position_embeddings"):
            raise unsupported("rope_parameters", rope)
        return super().read_spec(config)


def mistral3_family(config: HFConfig) -> MistralFamily:
    """Returns the family of Mistral 3's text model, which is a Mistral or a Ministral 3."""
    text_config = read_text_config(config)
    require(text_config, "model_type", "mistral", "ministral3")
    refuse(text_config, "layer_types")
    family_class = Ministral3Family if text_config.model_type == "ministral3" else MistralFamily
    return family_class(
        text_config,
        prefix="model.language_model",
        unused_modules=("vision_tower.", "multi_modal_projector."),
    )
