from lorabay.models import modern
from lorabay.models.builder import Builder
from lorabay.models.config import Config
from lorabay.models.decoder import Decoder


def build(config: Config, make: Builder) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    config.require("hidden_act", "silu")
    # Its first releases call LongRoPE by other names.
    if (scaling := config.get("rope_scaling", {})).get("type") in ("su", "yarn"):
        config = config.changed(rope_scaling=scaling | {"rope_type": "longrope"})
    traits = modern.Traits(is_saved_fused=True, rotates_part=True, is_sliding=lambda layer: True)
    return modern.build(config, make, traits)
