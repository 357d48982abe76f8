from lorabay.models import modern
from lorabay.models.builder import Build
from lorabay.models.config import Config


def describe(config: Config) -> Build:
    """Ministral is a Mistral that has `layer_types`."""
    return modern.describe(config, modern.Traits(layer_type=modern.SLIDING))
