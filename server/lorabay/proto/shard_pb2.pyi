from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ShardSettings(_message.Message):
    __slots__ = ("rank", "num_shard", "scratch", "socket_path", "model_id", "revision", "is_on_s3", "download_only", "dtype", "model_impl", "quantize", "generation_config", "skip_checks", "weight_cache_dir", "weight_cache_size", "device", "threads", "device_memory", "gpu_memory_utilization", "adapter_dirs", "adapter_buckets", "allows_any_bucket", "private_dirs", "adapter_memory_fraction", "adapter_host_memory", "max_active_adapters", "max_adapter_size", "max_adapter_config_size", "max_total_tokens", "max_batch_prefill_tokens", "max_batch_total_tokens", "max_images", "max_image_size", "max_image_pixels", "allowed_media_domains", "mm_processor_kwargs")
    RANK_FIELD_NUMBER: _ClassVar[int]
    NUM_SHARD_FIELD_NUMBER: _ClassVar[int]
    SCRATCH_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PATH_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    IS_ON_S3_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_ONLY_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MODEL_IMPL_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_CONFIG_FIELD_NUMBER: _ClassVar[int]
    SKIP_CHECKS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_CACHE_DIR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_CACHE_SIZE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    GPU_MEMORY_UTILIZATION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIRS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_ANY_BUCKET_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_DIRS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_MEMORY_FRACTION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_HOST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    MAX_ACTIVE_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTER_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTER_CONFIG_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGE_PIXELS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_MEDIA_DOMAINS_FIELD_NUMBER: _ClassVar[int]
    MM_PROCESSOR_KWARGS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    num_shard: int
    scratch: str
    socket_path: str
    model_id: str
    revision: str
    is_on_s3: bool
    download_only: bool
    dtype: str
    model_impl: str
    quantize: str
    generation_config: str
    skip_checks: _containers.RepeatedScalarFieldContainer[str]
    weight_cache_dir: str
    weight_cache_size: int
    device: str
    threads: int
    device_memory: int
    gpu_memory_utilization: float
    adapter_dirs: _containers.RepeatedScalarFieldContainer[str]
    adapter_buckets: _containers.RepeatedScalarFieldContainer[str]
    allows_any_bucket: bool
    private_dirs: _containers.RepeatedScalarFieldContainer[str]
    adapter_memory_fraction: float
    adapter_host_memory: int
    max_active_adapters: int
    max_adapter_size: int
    max_adapter_config_size: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_images: int
    max_image_size: int
    max_image_pixels: int
    allowed_media_domains: _containers.RepeatedScalarFieldContainer[str]
    mm_processor_kwargs: str
    def __init__(self, rank: _Optional[int] = ..., num_shard: _Optional[int] = ..., scratch: _Optional[str] = ..., socket_path: _Optional[str] = ..., model_id: _Optional[str] = ..., revision: _Optional[str] = ..., is_on_s3: bool = ..., download_only: bool = ..., dtype: _Optional[str] = ..., model_impl: _Optional[str] = ..., quantize: _Optional[str] = ..., generation_config: _Optional[str] = ..., skip_checks: _Optional[_Iterable[str]] = ..., weight_cache_dir: _Optional[str] = ..., weight_cache_size: _Optional[int] = ..., device: _Optional[str] = ..., threads: _Optional[int] = ..., device_memory: _Optional[int] = ..., gpu_memory_utilization: _Optional[float] = ..., adapter_dirs: _Optional[_Iterable[str]] = ..., adapter_buckets: _Optional[_Iterable[str]] = ..., allows_any_bucket: bool = ..., private_dirs: _Optional[_Iterable[str]] = ..., adapter_memory_fraction: _Optional[float] = ..., adapter_host_memory: _Optional[int] = ..., max_active_adapters: _Optional[int] = ..., max_adapter_size: _Optional[int] = ..., max_adapter_config_size: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., max_batch_prefill_tokens: _Optional[int] = ..., max_batch_total_tokens: _Optional[int] = ..., max_images: _Optional[int] = ..., max_image_size: _Optional[int] = ..., max_image_pixels: _Optional[int] = ..., allowed_media_domains: _Optional[_Iterable[str]] = ..., mm_processor_kwargs: _Optional[str] = ...) -> None: ...

class PingRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PingResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ("device", "dtype", "model_sha", "tokenizer_files", "max_total_tokens", "block_size", "cache_groups", "pool_bytes", "host_bytes", "kernels", "threads", "max_num_batched_tokens", "steps_in_flight", "adapter_files", "model_impl", "has_per_request_caches", "longrope_threshold", "quantization", "weight_bytes", "tasks", "is_encoder", "max_bidirectional_span", "vision", "step_overhead_tokens", "model_digest")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MODEL_SHA_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FILES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEPS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FILES_FIELD_NUMBER: _ClassVar[int]
    MODEL_IMPL_FIELD_NUMBER: _ClassVar[int]
    HAS_PER_REQUEST_CACHES_FIELD_NUMBER: _ClassVar[int]
    LONGROPE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    IS_ENCODER_FIELD_NUMBER: _ClassVar[int]
    MAX_BIDIRECTIONAL_SPAN_FIELD_NUMBER: _ClassVar[int]
    VISION_FIELD_NUMBER: _ClassVar[int]
    STEP_OVERHEAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    device: str
    dtype: str
    model_sha: str
    tokenizer_files: TokenizerFiles
    max_total_tokens: int
    block_size: int
    cache_groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    pool_bytes: int
    host_bytes: int
    kernels: str
    threads: int
    max_num_batched_tokens: int
    steps_in_flight: int
    adapter_files: _containers.RepeatedScalarFieldContainer[str]
    model_impl: str
    has_per_request_caches: bool
    longrope_threshold: int
    quantization: str
    weight_bytes: int
    tasks: Tasks
    is_encoder: bool
    max_bidirectional_span: int
    vision: VisionInfo
    step_overhead_tokens: int
    model_digest: str
    def __init__(self, device: _Optional[str] = ..., dtype: _Optional[str] = ..., model_sha: _Optional[str] = ..., tokenizer_files: _Optional[_Union[TokenizerFiles, _Mapping]] = ..., max_total_tokens: _Optional[int] = ..., block_size: _Optional[int] = ..., cache_groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., pool_bytes: _Optional[int] = ..., host_bytes: _Optional[int] = ..., kernels: _Optional[str] = ..., threads: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., steps_in_flight: _Optional[int] = ..., adapter_files: _Optional[_Iterable[str]] = ..., model_impl: _Optional[str] = ..., has_per_request_caches: bool = ..., longrope_threshold: _Optional[int] = ..., quantization: _Optional[str] = ..., weight_bytes: _Optional[int] = ..., tasks: _Optional[_Union[Tasks, _Mapping]] = ..., is_encoder: bool = ..., max_bidirectional_span: _Optional[int] = ..., vision: _Optional[_Union[VisionInfo, _Mapping]] = ..., step_overhead_tokens: _Optional[int] = ..., model_digest: _Optional[str] = ...) -> None: ...

class VisionInfo(_message.Message):
    __slots__ = ("placeholder", "token_id", "is_bidirectional")
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    IS_BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
    placeholder: str
    token_id: int
    is_bidirectional: bool
    def __init__(self, placeholder: _Optional[str] = ..., token_id: _Optional[int] = ..., is_bidirectional: bool = ...) -> None: ...

class Tasks(_message.Message):
    __slots__ = ("generates", "embedder", "classifier", "pooling_refusal", "text", "invocation_tokens", "image_refusal")
    GENERATES_FIELD_NUMBER: _ClassVar[int]
    EMBEDDER_FIELD_NUMBER: _ClassVar[int]
    CLASSIFIER_FIELD_NUMBER: _ClassVar[int]
    POOLING_REFUSAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    INVOCATION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_REFUSAL_FIELD_NUMBER: _ClassVar[int]
    generates: bool
    embedder: Embedder
    classifier: Classifier
    pooling_refusal: str
    text: TextSettings
    invocation_tokens: _containers.RepeatedScalarFieldContainer[int]
    image_refusal: str
    def __init__(self, generates: bool = ..., embedder: _Optional[_Union[Embedder, _Mapping]] = ..., classifier: _Optional[_Union[Classifier, _Mapping]] = ..., pooling_refusal: _Optional[str] = ..., text: _Optional[_Union[TextSettings, _Mapping]] = ..., invocation_tokens: _Optional[_Iterable[int]] = ..., image_refusal: _Optional[str] = ...) -> None: ...

class Embedder(_message.Message):
    __slots__ = ("dimensions", "normalizes", "truncate_dim", "is_last_token", "include_prompt", "similarity")
    class Similarity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COSINE: _ClassVar[Embedder.Similarity]
        DOT: _ClassVar[Embedder.Similarity]
        EUCLIDEAN: _ClassVar[Embedder.Similarity]
        MANHATTAN: _ClassVar[Embedder.Similarity]
    COSINE: Embedder.Similarity
    DOT: Embedder.Similarity
    EUCLIDEAN: Embedder.Similarity
    MANHATTAN: Embedder.Similarity
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZES_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_DIM_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_PROMPT_FIELD_NUMBER: _ClassVar[int]
    SIMILARITY_FIELD_NUMBER: _ClassVar[int]
    dimensions: int
    normalizes: bool
    truncate_dim: int
    is_last_token: bool
    include_prompt: bool
    similarity: Embedder.Similarity
    def __init__(self, dimensions: _Optional[int] = ..., normalizes: bool = ..., truncate_dim: _Optional[int] = ..., is_last_token: bool = ..., include_prompt: bool = ..., similarity: _Optional[_Union[Embedder.Similarity, str]] = ...) -> None: ...

class Classifier(_message.Message):
    __slots__ = ("labels", "activation", "is_per_token", "pad_token_id", "pad_token")
    class Activation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        IDENTITY: _ClassVar[Classifier.Activation]
        SIGMOID: _ClassVar[Classifier.Activation]
        SOFTMAX: _ClassVar[Classifier.Activation]
    IDENTITY: Classifier.Activation
    SIGMOID: Classifier.Activation
    SOFTMAX: Classifier.Activation
    LABELS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    IS_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PAD_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    PAD_TOKEN_FIELD_NUMBER: _ClassVar[int]
    labels: _containers.RepeatedScalarFieldContainer[str]
    activation: Classifier.Activation
    is_per_token: bool
    pad_token_id: int
    pad_token: str
    def __init__(self, labels: _Optional[_Iterable[str]] = ..., activation: _Optional[_Union[Classifier.Activation, str]] = ..., is_per_token: bool = ..., pad_token_id: _Optional[int] = ..., pad_token: _Optional[str] = ...) -> None: ...

class TextSettings(_message.Message):
    __slots__ = ("max_seq_length", "prompts", "default_prompt_name", "do_lower_case", "is_message", "add_generation_prompt", "has_content_parts", "truncates_left")
    class PromptsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MAX_SEQ_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_PROMPT_NAME_FIELD_NUMBER: _ClassVar[int]
    DO_LOWER_CASE_FIELD_NUMBER: _ClassVar[int]
    IS_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ADD_GENERATION_PROMPT_FIELD_NUMBER: _ClassVar[int]
    HAS_CONTENT_PARTS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATES_LEFT_FIELD_NUMBER: _ClassVar[int]
    max_seq_length: int
    prompts: _containers.ScalarMap[str, str]
    default_prompt_name: str
    do_lower_case: bool
    is_message: bool
    add_generation_prompt: bool
    has_content_parts: bool
    truncates_left: bool
    def __init__(self, max_seq_length: _Optional[int] = ..., prompts: _Optional[_Mapping[str, str]] = ..., default_prompt_name: _Optional[str] = ..., do_lower_case: bool = ..., is_message: bool = ..., add_generation_prompt: bool = ..., has_content_parts: bool = ..., truncates_left: bool = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("sliding_window", "is_recurrent", "num_blocks", "max_blocks_per_request")
    SLIDING_WINDOW_FIELD_NUMBER: _ClassVar[int]
    IS_RECURRENT_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_BLOCKS_PER_REQUEST_FIELD_NUMBER: _ClassVar[int]
    sliding_window: int
    is_recurrent: bool
    num_blocks: int
    max_blocks_per_request: int
    def __init__(self, sliding_window: _Optional[int] = ..., is_recurrent: bool = ..., num_blocks: _Optional[int] = ..., max_blocks_per_request: _Optional[int] = ...) -> None: ...

class TokenizerFiles(_message.Message):
    __slots__ = ("vocab_size", "tokenizer", "tokenizer_config", "chat_template", "tool_use_template", "eos_token_ids", "suppress_token_ids", "begin_suppress_token_ids", "sampling_defaults", "has_fixed_sampling_defaults")
    class SamplingDefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_CONFIG_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    TOOL_USE_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SUPPRESS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BEGIN_SUPPRESS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    HAS_FIXED_SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    vocab_size: int
    tokenizer: bytes
    tokenizer_config: bytes
    chat_template: bytes
    tool_use_template: bytes
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    suppress_token_ids: _containers.RepeatedScalarFieldContainer[int]
    begin_suppress_token_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling_defaults: _containers.ScalarMap[str, float]
    has_fixed_sampling_defaults: bool
    def __init__(self, vocab_size: _Optional[int] = ..., tokenizer: _Optional[bytes] = ..., tokenizer_config: _Optional[bytes] = ..., chat_template: _Optional[bytes] = ..., tool_use_template: _Optional[bytes] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., suppress_token_ids: _Optional[_Iterable[int]] = ..., begin_suppress_token_ids: _Optional[_Iterable[int]] = ..., sampling_defaults: _Optional[_Mapping[str, float]] = ..., has_fixed_sampling_defaults: bool = ...) -> None: ...

class AdapterSource(_message.Message):
    __slots__ = ("id", "source", "token", "use_server_token", "is_unconfined", "tenant_dir", "skipped_files", "is_stored", "private_dirs")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    USE_SERVER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    IS_UNCONFINED_FIELD_NUMBER: _ClassVar[int]
    TENANT_DIR_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FILES_FIELD_NUMBER: _ClassVar[int]
    IS_STORED_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_DIRS_FIELD_NUMBER: _ClassVar[int]
    id: str
    source: str
    token: str
    use_server_token: bool
    is_unconfined: bool
    tenant_dir: str
    skipped_files: _containers.RepeatedScalarFieldContainer[str]
    is_stored: bool
    private_dirs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., source: _Optional[str] = ..., token: _Optional[str] = ..., use_server_token: bool = ..., is_unconfined: bool = ..., tenant_dir: _Optional[str] = ..., skipped_files: _Optional[_Iterable[str]] = ..., is_stored: bool = ..., private_dirs: _Optional[_Iterable[str]] = ...) -> None: ...

class SourceVersion(_message.Message):
    __slots__ = ("files", "commit", "directory")
    FILES_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    files: str
    commit: str
    directory: str
    def __init__(self, files: _Optional[str] = ..., commit: _Optional[str] = ..., directory: _Optional[str] = ...) -> None: ...

class SourceCheck(_message.Message):
    __slots__ = ("adapter", "cached")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    adapter: AdapterSource
    cached: SourceVersion
    def __init__(self, adapter: _Optional[_Union[AdapterSource, _Mapping]] = ..., cached: _Optional[_Union[SourceVersion, _Mapping]] = ...) -> None: ...

class Merge(_message.Message):
    __slots__ = ("handles", "names", "weights", "strategy", "density", "majority_sign_method")
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    DENSITY_FIELD_NUMBER: _ClassVar[int]
    MAJORITY_SIGN_METHOD_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    weights: _containers.RepeatedScalarFieldContainer[float]
    strategy: str
    density: float
    majority_sign_method: str
    def __init__(self, handles: _Optional[_Iterable[int]] = ..., names: _Optional[_Iterable[str]] = ..., weights: _Optional[_Iterable[float]] = ..., strategy: _Optional[str] = ..., density: _Optional[float] = ..., majority_sign_method: _Optional[str] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("sha256", "commit")
    SHA256_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    sha256: str
    commit: str
    def __init__(self, sha256: _Optional[str] = ..., commit: _Optional[str] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("handle", "adapter", "merge", "download_queue", "fingerprint", "requester")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    MERGE_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_QUEUE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REQUESTER_FIELD_NUMBER: _ClassVar[int]
    handle: int
    adapter: AdapterSource
    merge: Merge
    download_queue: str
    fingerprint: Fingerprint
    requester: Requester
    def __init__(self, handle: _Optional[int] = ..., adapter: _Optional[_Union[AdapterSource, _Mapping]] = ..., merge: _Optional[_Union[Merge, _Mapping]] = ..., download_queue: _Optional[str] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., requester: _Optional[_Union[Requester, _Mapping]] = ...) -> None: ...

class Requester(_message.Message):
    __slots__ = ("tenant", "weight", "priority")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    weight: float
    priority: int
    def __init__(self, tenant: _Optional[str] = ..., weight: _Optional[float] = ..., priority: _Optional[int] = ...) -> None: ...

class DownloadResponse(_message.Message):
    __slots__ = ("downloaded", "not_found", "unusable", "unavailable", "too_large", "half_written", "disk_full", "retry_after_s", "source_version")
    DOWNLOADED_FIELD_NUMBER: _ClassVar[int]
    NOT_FOUND_FIELD_NUMBER: _ClassVar[int]
    UNUSABLE_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    TOO_LARGE_FIELD_NUMBER: _ClassVar[int]
    HALF_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    DISK_FULL_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_S_FIELD_NUMBER: _ClassVar[int]
    SOURCE_VERSION_FIELD_NUMBER: _ClassVar[int]
    downloaded: AdapterCost
    not_found: str
    unusable: str
    unavailable: str
    too_large: int
    half_written: str
    disk_full: str
    retry_after_s: int
    source_version: SourceVersion
    def __init__(self, downloaded: _Optional[_Union[AdapterCost, _Mapping]] = ..., not_found: _Optional[str] = ..., unusable: _Optional[str] = ..., unavailable: _Optional[str] = ..., too_large: _Optional[int] = ..., half_written: _Optional[str] = ..., disk_full: _Optional[str] = ..., retry_after_s: _Optional[int] = ..., source_version: _Optional[_Union[SourceVersion, _Mapping]] = ...) -> None: ...

class AdapterCost(_message.Message):
    __slots__ = ("digest", "bytes", "memory_fraction", "rank", "tokenizer_files", "source", "fingerprint", "tasks", "source_version")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FRACTION_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FILES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_VERSION_FIELD_NUMBER: _ClassVar[int]
    digest: str
    bytes: int
    memory_fraction: float
    rank: int
    tokenizer_files: TokenizerFiles
    source: str
    fingerprint: Fingerprint
    tasks: Tasks
    source_version: SourceVersion
    def __init__(self, digest: _Optional[str] = ..., bytes: _Optional[int] = ..., memory_fraction: _Optional[float] = ..., rank: _Optional[int] = ..., tokenizer_files: _Optional[_Union[TokenizerFiles, _Mapping]] = ..., source: _Optional[str] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., tasks: _Optional[_Union[Tasks, _Mapping]] = ..., source_version: _Optional[_Union[SourceVersion, _Mapping]] = ...) -> None: ...

class ImageRequest(_message.Message):
    __slots__ = ("url", "adapter", "max_tokens", "scope", "skips_features", "mm_processor_kwargs", "is_low_detail", "requester")
    URL_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SKIPS_FEATURES_FIELD_NUMBER: _ClassVar[int]
    MM_PROCESSOR_KWARGS_FIELD_NUMBER: _ClassVar[int]
    IS_LOW_DETAIL_FIELD_NUMBER: _ClassVar[int]
    REQUESTER_FIELD_NUMBER: _ClassVar[int]
    url: str
    adapter: int
    max_tokens: int
    scope: str
    skips_features: bool
    mm_processor_kwargs: str
    is_low_detail: bool
    requester: Requester
    def __init__(self, url: _Optional[str] = ..., adapter: _Optional[int] = ..., max_tokens: _Optional[int] = ..., scope: _Optional[str] = ..., skips_features: bool = ..., mm_processor_kwargs: _Optional[str] = ..., is_low_detail: bool = ..., requester: _Optional[_Union[Requester, _Mapping]] = ...) -> None: ...

class ImageResponse(_message.Message):
    __slots__ = ("encoded", "invalid", "unavailable")
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    encoded: EncodedImage
    invalid: str
    unavailable: str
    def __init__(self, encoded: _Optional[_Union[EncodedImage, _Mapping]] = ..., invalid: _Optional[str] = ..., unavailable: _Optional[str] = ...) -> None: ...

class EncodedImage(_message.Message):
    __slots__ = ("text", "num_tokens", "image")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    text: str
    num_tokens: int
    image: Image
    def __init__(self, text: _Optional[str] = ..., num_tokens: _Optional[int] = ..., image: _Optional[_Union[Image, _Mapping]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("digest", "features", "width", "start", "end")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    digest: str
    features: bytes
    width: int
    start: int
    end: int
    def __init__(self, digest: _Optional[str] = ..., features: _Optional[bytes] = ..., width: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class MoveRequest(_message.Message):
    __slots__ = ("handle", "to")
    class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NOWHERE: _ClassVar[MoveRequest.Tier]
        HOST: _ClassVar[MoveRequest.Tier]
        DEVICE: _ClassVar[MoveRequest.Tier]
        DISK: _ClassVar[MoveRequest.Tier]
    NOWHERE: MoveRequest.Tier
    HOST: MoveRequest.Tier
    DEVICE: MoveRequest.Tier
    DISK: MoveRequest.Tier
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    handle: int
    to: MoveRequest.Tier
    def __init__(self, handle: _Optional[int] = ..., to: _Optional[_Union[MoveRequest.Tier, str]] = ...) -> None: ...

class MoveResult(_message.Message):
    __slots__ = ("request", "error")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    request: MoveRequest
    error: str
    def __init__(self, request: _Optional[_Union[MoveRequest, _Mapping]] = ..., error: _Optional[str] = ...) -> None: ...

class StepMessage(_message.Message):
    __slots__ = ("step", "grammar_bitmasks")
    STEP_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_BITMASKS_FIELD_NUMBER: _ClassVar[int]
    step: Step
    grammar_bitmasks: GrammarBitmasks
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., grammar_bitmasks: _Optional[_Union[GrammarBitmasks, _Mapping]] = ...) -> None: ...

class GrammarBitmasks(_message.Message):
    __slots__ = ("by_request_id",)
    class ByRequestIdEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    BY_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    by_request_id: _containers.ScalarMap[int, bytes]
    def __init__(self, by_request_id: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("finished_request_ids", "new_requests", "scheduled_requests", "state_restores", "state_snapshots")
    FINISHED_REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    NEW_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    STATE_RESTORES_FIELD_NUMBER: _ClassVar[int]
    STATE_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    finished_request_ids: _containers.RepeatedScalarFieldContainer[int]
    new_requests: _containers.RepeatedCompositeFieldContainer[NewRequest]
    scheduled_requests: _containers.RepeatedCompositeFieldContainer[ScheduledRequest]
    state_restores: _containers.RepeatedCompositeFieldContainer[BlockCopy]
    state_snapshots: _containers.RepeatedCompositeFieldContainer[BlockCopy]
    def __init__(self, finished_request_ids: _Optional[_Iterable[int]] = ..., new_requests: _Optional[_Iterable[_Union[NewRequest, _Mapping]]] = ..., scheduled_requests: _Optional[_Iterable[_Union[ScheduledRequest, _Mapping]]] = ..., state_restores: _Optional[_Iterable[_Union[BlockCopy, _Mapping]]] = ..., state_snapshots: _Optional[_Iterable[_Union[BlockCopy, _Mapping]]] = ...) -> None: ...

class BlockCopy(_message.Message):
    __slots__ = ("group", "source", "target")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    group: int
    source: int
    target: int
    def __init__(self, group: _Optional[int] = ..., source: _Optional[int] = ..., target: _Optional[int] = ...) -> None: ...

class NewRequest(_message.Message):
    __slots__ = ("id", "adapter", "token_ids", "sampling_params", "logprobs_params", "num_cached_tokens", "adapter_start", "pooling_params", "images")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_PARAMS_FIELD_NUMBER: _ClassVar[int]
    NUM_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_START_FIELD_NUMBER: _ClassVar[int]
    POOLING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    id: int
    adapter: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling_params: SamplingParams
    logprobs_params: LogprobsParams
    num_cached_tokens: int
    adapter_start: int
    pooling_params: PoolingParams
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, id: _Optional[int] = ..., adapter: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., sampling_params: _Optional[_Union[SamplingParams, _Mapping]] = ..., logprobs_params: _Optional[_Union[LogprobsParams, _Mapping]] = ..., num_cached_tokens: _Optional[int] = ..., adapter_start: _Optional[int] = ..., pooling_params: _Optional[_Union[PoolingParams, _Mapping]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class PoolingParams(_message.Message):
    __slots__ = ("start", "end", "pair_start")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    PAIR_START_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    pair_start: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., pair_start: _Optional[int] = ...) -> None: ...

class SamplingParams(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "repetition_penalty", "seed", "min_p", "typical_p", "frequency_penalty", "presence_penalty", "penalises_prompt", "num_prompt_tokens", "logit_bias", "allowed_token_bitmask", "stop_token_ids", "min_tokens", "suppress_token_ids", "begin_suppress_token_ids")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PENALISES_PROMPT_FIELD_NUMBER: _ClassVar[int]
    NUM_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_BITMASK_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SUPPRESS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BEGIN_SUPPRESS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    seed: int
    min_p: float
    typical_p: float
    frequency_penalty: float
    presence_penalty: float
    penalises_prompt: bool
    num_prompt_tokens: int
    logit_bias: bytes
    allowed_token_bitmask: bytes
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    suppress_token_ids: _containers.RepeatedScalarFieldContainer[int]
    begin_suppress_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., seed: _Optional[int] = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., penalises_prompt: bool = ..., num_prompt_tokens: _Optional[int] = ..., logit_bias: _Optional[bytes] = ..., allowed_token_bitmask: _Optional[bytes] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ..., suppress_token_ids: _Optional[_Iterable[int]] = ..., begin_suppress_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class LogprobsParams(_message.Message):
    __slots__ = ("mode", "prompt_logprobs", "num_top_logprobs", "returns_sampling_mask")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[LogprobsParams.Mode]
        RAW: _ClassVar[LogprobsParams.Mode]
        PROCESSED: _ClassVar[LogprobsParams.Mode]
    NONE: LogprobsParams.Mode
    RAW: LogprobsParams.Mode
    PROCESSED: LogprobsParams.Mode
    MODE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    NUM_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_SAMPLING_MASK_FIELD_NUMBER: _ClassVar[int]
    mode: LogprobsParams.Mode
    prompt_logprobs: bool
    num_top_logprobs: int
    returns_sampling_mask: bool
    def __init__(self, mode: _Optional[_Union[LogprobsParams.Mode, str]] = ..., prompt_logprobs: bool = ..., num_top_logprobs: _Optional[int] = ..., returns_sampling_mask: bool = ...) -> None: ...

class ScheduledRequest(_message.Message):
    __slots__ = ("id", "num_tokens", "new_block_ids", "grammar_bitmask", "draft_token_ids", "draft_grammar_bitmasks", "awaits_bitmask")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEW_BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_BITMASK_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_GRAMMAR_BITMASKS_FIELD_NUMBER: _ClassVar[int]
    AWAITS_BITMASK_FIELD_NUMBER: _ClassVar[int]
    id: int
    num_tokens: int
    new_block_ids: _containers.RepeatedCompositeFieldContainer[BlockIds]
    grammar_bitmask: bytes
    draft_token_ids: _containers.RepeatedScalarFieldContainer[int]
    draft_grammar_bitmasks: _containers.RepeatedScalarFieldContainer[bytes]
    awaits_bitmask: bool
    def __init__(self, id: _Optional[int] = ..., num_tokens: _Optional[int] = ..., new_block_ids: _Optional[_Iterable[_Union[BlockIds, _Mapping]]] = ..., grammar_bitmask: _Optional[bytes] = ..., draft_token_ids: _Optional[_Iterable[int]] = ..., draft_grammar_bitmasks: _Optional[_Iterable[bytes]] = ..., awaits_bitmask: bool = ...) -> None: ...

class BlockIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[RequestOutput]
    def __init__(self, outputs: _Optional[_Iterable[_Union[RequestOutput, _Mapping]]] = ...) -> None: ...

class RequestOutput(_message.Message):
    __slots__ = ("prompt_logprobs", "sampled", "error", "pooler_output", "accepted")
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    POOLER_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[Token]
    sampled: Token
    error: str
    pooler_output: bytes
    accepted: _containers.RepeatedCompositeFieldContainer[Token]
    def __init__(self, prompt_logprobs: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., sampled: _Optional[_Union[Token, _Mapping]] = ..., error: _Optional[str] = ..., pooler_output: _Optional[bytes] = ..., accepted: _Optional[_Iterable[_Union[Token, _Mapping]]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprob", "top_logprobs", "rank", "sampling_mask")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_MASK_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    top_logprobs: _containers.RepeatedCompositeFieldContainer[Token]
    rank: int
    sampling_mask: bytes
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_logprobs: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., rank: _Optional[int] = ..., sampling_mask: _Optional[bytes] = ...) -> None: ...
