from lorabay.models import modern
from lorabay.models.builder import Build
from lorabay.models.config import Config


def describe_2(config: Config) -> Build:
    return modern.describe(config, modern.Traits(qkv_bias=True))


def describe_3(config: Config) -> Build:
    bias = config.attention_bias
    return modern.describe(
        config, modern.Traits(qkv_bias=bias, out_bias=bias, qk_transform=modern.head_norms)
    )
