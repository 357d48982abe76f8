"""Tests image inputs, in each family that has a vision tower, against transformers and PEFT."""

import json

import pytest
import torch

from harness.adapters import edit_tensors, make_adapter
from harness.driver import Request
from harness.families import RAW_LOGPROBS, REQUIRES_GPU
from harness.models import edit_json
from harness.reference import TOLERANCE, driven_difference, load_peft
from harness.vision import MODELS, data_url, picture, png, tiny_vision_model, token_types
from lorabay.adapters.sources import operator_source
from lorabay.proto import shard_pb2 as pb

IMAGES = [picture(1, 56, 24), picture(2, 32, 64)]
TOWER_MODULES = (
    r".*\.(vision_\w+|visual|connector)\..*(qkv|q_proj|fc2|mlp\.2|\.proj)(?<!embed\.proj)"
)


def image_request(driver, tokenizer, handle, **options):
    """Encodes the images and builds a request with them, as the router does."""
    vision = driver.info.vision
    prompt = []
    images = []
    for image_file in map(png, IMAGES):
        request = pb.ImageRequest(
            url=data_url(image_file), adapter=handle, max_tokens=999, **options
        )
        response = driver.shard.encode_image(request, lambda: True)
        assert response.HasField("encoded"), response
        token_ids = tokenizer.encode("the quick brown fox" + response.encoded.text)
        positions = [
            position
            for position, token_id in enumerate(token_ids, start=len(prompt))
            if token_id == vision.token_id
        ]
        image = response.encoded.image
        image.start = positions[0]
        image.end = positions[-1] + 1
        images.append(image)
        prompt += token_ids
    spans = [range(image.start, image.end) for image in images if vision.is_bidirectional]
    sampling = {"allowed_token_bitmask": b"\xff" * 32}  # never an image token
    return Request(
        [*prompt, 5, 6], 3, handle, sampling, RAW_LOGPROBS, images=images, bidirectional_spans=spans
    )


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *((family, "rust") for family in MODELS),
        ("gemma3", "reference"),
        *(pytest.param(name, "triton", marks=REQUIRES_GPU) for name in ("qwen3_vl", "gemma3")),
    ],
)
def test_images_match_peft_with_lora_on_the_tower(make_driver, tmp_path, family, kernels):
    model = tmp_path / "model"
    tokenizer, processor = tiny_vision_model(model, family)
    adapter = make_adapter(model, tmp_path / "tower", target_modules=TOWER_MODULES, strength=0.3)
    driver = make_driver(model, kernels)
    adapters = [adapter] if kernels == "triton" else [adapter, None]
    requests = [
        image_request(driver, tokenizer, handle) for handle in driver.download_all(adapters)
    ]
    text = Request([4, 5, 6], 3, None, requests[0].sampling, RAW_LOGPROBS)
    driver.run([*requests, text])

    base = load_peft(model)
    pixels = processor([IMAGES], return_tensors="pt")
    pixels.pop("num_crops", None)

    def difference(request, reference):
        ids = request.prompt + [token.id for token in request.output]
        return driven_difference(request, reference, **pixels, **token_types(base.config, ids))

    for request, directory in zip(requests, adapters, strict=True):
        assert difference(request, load_peft(model, directory)) < TOLERANCE
    assert difference(requests[0], base) > 10 * TOLERANCE
    assert driven_difference(text, base) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "kernels"), [*((family, "rust") for family in MODELS), ("smolvlm", "reference")]
)
def test_features_in_fixed_point_match_peft(make_driver, tmp_path, family, kernels):
    """DoRA reads the packed weights, and PyTorch applies the saved norms."""
    model = tmp_path / "model"
    _, processor = tiny_vision_model(model, family)
    options = {"use_dora": True, "modules_to_save": ["norm1", "layer_norm1"], "strength": 0.3}
    adapter = make_adapter(model, tmp_path / "tower", target_modules=TOWER_MODULES, **options)
    driver = make_driver(model, kernels, dtype="bfloat16", threads=2)
    pixels = processor([IMAGES[:1]], return_tensors="pt")
    pixels.pop("num_crops", None)

    expected_features = []
    for directory, handle in ((adapter, driver.download(adapter)), (None, None)):
        request = pb.ImageRequest(url=data_url(png(IMAGES[0])), adapter=handle, max_tokens=999)
        encoded = driver.shard.encode_image(request, lambda: True).encoded
        served = torch.frombuffer(bytearray(encoded.image.features), dtype=torch.float32)
        with torch.no_grad():
            output = load_peft(model, directory).get_image_features(**pixels, return_dict=True)
        levels = output.pooler_output, *(output.get("deepstack_features") or ())
        rows = [torch.cat([*level]).view(encoded.num_tokens, -1) for level in levels]
        expected = torch.cat(rows, dim=1).flatten()
        # Rounding the exact features to bfloat16 alone would change them by more.
        assert (served - expected).norm() < 1e-3 * expected.norm()
        expected_features.append(expected)
    tuned, plain = expected_features
    assert (tuned - plain).norm() > 0.05 * plain.norm()


@pytest.mark.parametrize(
    ("family", "kwargs"),
    [("qwen2_5_vl", {"max_pixels": 512}), ("smolvlm", {"size": {"longest_edge": 32}})],
    ids=["qwen2_5_vl", "smolvlm"],
)
def test_processor_kwargs_separate_cached_images(make_driver, tmp_path, family, kwargs):
    tokenizer, processor = tiny_vision_model(tmp_path, family)
    driver = make_driver(tmp_path, "rust")
    plain = image_request(driver, tokenizer, None)
    small = image_request(driver, tokenizer, None, mm_processor_kwargs=json.dumps(kwargs))
    driver.run([small])

    assert len(small.prompt) < len(plain.prompt)
    assert small.images[0].digest != plain.images[0].digest
    pixels = type(processor).from_pretrained(tmp_path, **kwargs)([IMAGES], return_tensors="pt")
    reference = load_peft(tmp_path)
    types = token_types(reference.config, small.prompt + [token.id for token in small.output])
    assert driven_difference(small, reference, **pixels, **types) < TOLERANCE


def test_an_adapter_with_unsupported_vision_weights_serves_only_text(make_driver, tmp_path):
    model = tmp_path / "model"
    tiny_vision_model(model, "qwen2_vl")
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=["q_proj"])
    with edit_tensors(adapter) as tensors:
        key = "base_model.model.model.visual.patch_embed.proj.weight"
        tensors[key] = torch.ones(16, 3, 2, 4, 4)
    request = pb.DownloadRequest(adapter=operator_source(str(adapter)))
    tasks = make_driver(model, "rust").shard.download(request).downloaded.tasks
    assert tasks.generates and "patch_embed.proj" in tasks.image_refusal


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2_5_vl", {"max_pixels": 512}),
        ("smolvlm", {"do_image_splitting": False}),
    ],
    ids=["qwen2_5_vl", "smolvlm"],
)
def test_an_adapter_can_override_the_image_processor(make_driver, tmp_path, family, changes):
    model = tmp_path / "model"
    tokenizer, base_processor = tiny_vision_model(model, family)
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    base_processor.save_pretrained(adapter)
    edit_json(adapter / "preprocessor_config.json", **changes)
    driver = make_driver(model, "rust")
    # The base model's features are cached first.
    plain = image_request(driver, tokenizer, None)
    [tuned] = driver.run([image_request(driver, tokenizer, driver.download(adapter))])

    assert len(tuned.prompt) < len(plain.prompt)
    processor = type(base_processor).from_pretrained(adapter)
    pixels = processor([IMAGES], return_tensors="pt")
    reference = load_peft(model, adapter)
    types = token_types(reference.config, tuned.prompt + [token.id for token in tuned.output])
    assert driven_difference(tuned, reference, **pixels, **types) < TOLERANCE
