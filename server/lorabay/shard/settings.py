from dataclasses import dataclass


@dataclass(frozen=True)
class ShardSettings:
    """From the launcher, as JSON. Most are the flags of `lorabay serve` by the same names."""

    scratch: str  # a private directory for the socket, downloads and the disk cache
    model_id: str
    revision: str | None
    is_on_s3: bool
    download_only: bool
    rank: int  # of this shard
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
    adapter_dirs: list[str]
    adapter_buckets: list[str] | None  # the S3 prefixes that requests may name; None allows any
    private_dirs: list[str]  # adapter registries, which no request may name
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
