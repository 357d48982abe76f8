"""Encodes images for a native decoder, with transformers' image processor, tower and connector."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.weights import WeightLoader
from lorabay.models.base import TowerAdapter
from lorabay.models.transformers.backend_layers import parameters_in_pytorch
from lorabay.models.transformers.find_targets import plain_target_modules
from lorabay.models.transformers.loading import as_startup_error, describe_error, parse_config
from lorabay.models.transformers.patching import patched_forward, replace_forwards
from lorabay.models.transformers.tower_ops import redirect_to_backend, running_on
from lorabay.multimodal.image_processor import ImageProcessor
from lorabay.multimodal.inputs import ProcessedImage
from lorabay.multimodal.towers import VisionTowerSpec
from lorabay.ops import Backend
from lorabay.ops.fixed_point import FixedPointMatrix
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import Patch
from lorabay.ops.quantized import dequantize
from lorabay.proto.shard_pb2 import VisionInfo
from lorabay.utils.errors import ImageError
from lorabay.utils.memory import CPU

_PREFIX = "model"


class TransformersVisionTower:
    """Implements `VisionTower`."""

    def __init__(
        self,
        spec: VisionTowerSpec,
        checkpoint: Checkpoint,
        weights: WeightLoader,
        format: WeightFormat,
        first_module_index: int,
    ) -> None:
        config = parse_config(checkpoint.config_dict)
        self._spec = spec
        self._format = format
        self._device = format.device
        # PyTorch multiplies bfloat16 slowly on most processors.
        self._dtype = torch.float32 if format.device == CPU else format.dtype
        with as_startup_error("transformers cannot load the image processor"):
            self._processor = _load_processor(spec.processor, str(checkpoint.directory))
            self._image_token = self._processor.tokenizer.convert_ids_to_tokens(
                config.image_token_id
            )
            self.info = VisionInfo(
                placeholder=self._processor.image_token,
                token_id=config.image_token_id,
                is_bidirectional=spec.is_bidirectional,
            )
            self._processor.tokenizer = None  # it is large, and the router has its own
        self.image_processor = _read_image_processor(spec, self._processor, checkpoint.directory)
        with as_startup_error("transformers cannot load the vision tower"):
            self._module = _load_module(config, spec.modules, weights, self._dtype).to(self._device)
        self.target_modules = plain_target_modules(self._module, _PREFIX, first_module_index)
        self._layers = {
            target.index: self._module.get_submodule(target.name.removeprefix(f"{_PREFIX}."))
            for target in self.target_modules
        }
        self._packed_weights: dict[int, FixedPointMatrix] = {}
        if format.is_fixed_point:
            self.target_modules, self._packed_weights = redirect_to_backend(
                self._module, self._layers, self.target_modules
            )
        self.module_prefixes = tuple(f"{name}." for name in spec.modules)
        packed = [weight.data for weight in self._packed_weights.values()]
        tensors = [*packed, *parameters_in_pytorch(self._module)]
        self.weight_bytes = sum(tensor.nbytes for tensor in tensors)
        deepstack_layers = getattr(config.vision_config, "deepstack_visual_indexes", None) or ()
        self.levels = 1 + len(deepstack_layers)
        self.max_bidirectional_span: int = (
            self._processor.image_seq_length if spec.is_bidirectional else 0
        )

    def process(self, image: Image, image_processor: ImageProcessor) -> ProcessedImage:
        """Makes the tower's inputs, with the base model's image processor or an adapter's."""
        processor = self._processor
        try:
            outputs = image_processor.create()([[image]], return_tensors="pt", **self._spec.options)
            text = processor.replace_image_token(outputs, image_idx=0)
        except Exception as error:  # such as for a shape that is too narrow
            raise ImageError(
                f"the model's processor refuses it: {describe_error(error)}"
            ) from error
        inputs = {name: outputs[name] for name in self._spec.inputs if name in outputs}
        grid = outputs.get("image_grid_thw")
        width = 0 if grid is None else int(grid[0, 2]) // processor.image_processor.merge_size
        return ProcessedImage(inputs, text, text.count(self._image_token), width)

    @torch.inference_mode()
    def encode(
        self, image: ProcessedImage, adapter: TowerAdapter | None, backend: Backend
    ) -> Tensor:
        """Returns a row for each token, with its levels side by side. It is not thread-safe."""
        inputs = {name: tensor.to(self._device) for name, tensor in image.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        forwards = self._patched_forwards(adapter) if adapter else {}
        with replace_forwards(forwards), running_on(backend, adapter):
            features = [self._features(part) for part in self._split(inputs)]
        return torch.cat(features).view(image.num_tokens, -1).to("cpu", torch.float32)

    def _split(self, inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        """Gives the kernels one tile at a time, which also keeps the activations small."""
        if not (self._spec.has_tiles and self._format.is_fixed_point):
            return [inputs]
        num_tiles = inputs["pixel_values"].shape[1]
        return [
            {name: tensor.narrow(1, tile, 1) for name, tensor in inputs.items()}
            for tile in range(num_tiles)
        ]

    def _features(self, inputs: dict[str, Tensor]) -> Tensor:
        output = self._module.get_image_features(**inputs, return_dict=True)
        levels = output.pooler_output, *(output.get("deepstack_features") or ())
        rows = [torch.cat([*level]) for level in levels]
        return torch.cat([level.view(-1, level.shape[-1]) for level in rows], dim=1)

    def _patched_forwards(self, adapter: TowerAdapter) -> dict[Any, Callable[..., Any]]:
        """Returns a `forward` for each layer that the adapter changes and PyTorch runs."""
        forwards = {}
        for target in self.target_modules:
            entry = adapter.entries[target.index].tolist()
            if any(entry) and target.index not in self._packed_weights:
                patch = Patch.read(entry, adapter.memory, self._format, target.patch_inputs)
                layer = self._layers[target.index]
                forwards[layer] = patched_forward(layer, target, patch.to(self._device))
        return forwards


def _load_processor(name: str, directory: str) -> Any:
    """Loads the processor without its part for videos, which needs torchvision."""
    parts = {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])}
    processor_class: Any = type(name, (getattr(transformers, name),), parts)
    return processor_class.from_pretrained(
        directory, trust_remote_code=False, local_files_only=True
    )


def _read_image_processor(spec: VisionTowerSpec, processor: Any, directory: Path) -> ImageProcessor:
    tokens_per_tile = getattr(processor, "image_seq_len", None)
    unconfigured = ImageProcessor(
        family=spec.family,
        implementation=type(processor.image_processor),
        tokens_per_tile=getattr(processor, "image_seq_length", tokens_per_tile),
    )
    return unconfigured.with_files_of(directory)


def _load_module(
    config: Any, kept_modules: tuple[str, ...], weights: WeightLoader, dtype: torch.dtype
) -> Any:
    """Builds transformers' model without its decoder, and reads the weights of what is left."""
    with torch.device("meta"):
        module = transformers.AutoModel.from_config(config, trust_remote_code=False)
    for name in [name for name, _ in module.named_children() if name not in kept_modules]:
        delattr(module, name)
    # Checkpoints have no buffers, so transformers initialises those. That is quick while the
    # weights are still on the meta device.
    for layer in module.modules():
        vars(layer).pop("_is_hf_initialized", None)
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, torch.zeros_like(buffer, device="cpu"))
    module.initialize_weights()
    for path, layer in module.named_modules():
        for name, meta_parameter in list(layer.named_parameters(recurse=False)):
            if isinstance(layer, nn.Linear) and name == "weight":
                shape = layer.out_features, layer.in_features
                tensor = dequantize(*weights.read(f"{_PREFIX}.{path}", shape, "auxiliary"))
            else:
                tensor = weights.tensors.read(
                    f"{_PREFIX}.{path}.{name}", tuple(meta_parameter.shape)
                )
            setattr(layer, name, nn.Parameter(tensor.to(dtype), requires_grad=False))
    return module.eval()
