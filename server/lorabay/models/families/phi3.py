from lorabay.models import modern
from lorabay.models.builder import Build
from lorabay.models.config import Config, require


def describe(config: Config) -> Build:
    require(config, "layer_types")
    traits = modern.Traits(is_saved_fused=True, rotates_part=True, layer_type=modern.SLIDING)
    return modern.describe(config, traits)
