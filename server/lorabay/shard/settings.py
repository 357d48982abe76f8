"""Reads the settings that the launcher sends to a shard."""

from dataclasses import dataclass
from typing import Any, Self

from lorabay.proto import shard_pb2 as pb


@dataclass(frozen=True)
class ShardSettings:
    """Holds a `ShardSettings` message of proto/shard.proto, with `None` for unset fields."""

    scratch: str
    socket_path: str
    model_id: str
    revision: str | None
    is_on_s3: bool
    download_only: bool
    rank: int
    num_shard: int
    device: str
    threads: int | None
    dtype: str
    model_impl: str
    quantize: str | None
    device_memory: int | None
    gpu_memory_utilization: float | None
    generation_config: str | None
    skip_checks: list[str]
    weight_cache_dir: str | None
    weight_cache_size: int
    adapter_dirs: list[str]
    adapter_buckets: list[str] | None  # None allows any
    private_dirs: list[str]
    adapter_memory_fraction: float
    adapter_host_memory: int | None
    max_active_adapters: int
    max_adapter_size: int
    max_adapter_config_size: int
    max_total_tokens: int | None
    max_batch_prefill_tokens: int | None
    max_batch_total_tokens: int | None
    max_images: int
    max_image_size: int
    max_image_pixels: int
    allowed_media_domains: list[str]
    mm_processor_kwargs: str | None  # a JSON object

    @classmethod
    def from_proto(cls, message: pb.ShardSettings) -> Self:
        values: dict[str, Any] = {}
        for field in message.DESCRIPTOR.fields:
            value = getattr(message, field.name)
            if field.has_presence and not message.HasField(field.name):
                value = None
            elif not isinstance(value, str | int | float):  # a repeated field
                value = list(value)
            values[field.name] = value
        if values.pop("allows_any_bucket"):
            values["adapter_buckets"] = None
        return cls(**values)
