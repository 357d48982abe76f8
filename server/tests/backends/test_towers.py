"""Images in each family that has a vision tower, against transformers and PEFT."""

import pytest
import torch

from harness.adapters import edit_tensors, make_adapter
from harness.driver import Request
from harness.families import ONLY_ON_A_GPU, SCORED
from harness.models import edit_json
from harness.reference import TOLERANCE, driven_difference, load_peft
from harness.vision import MODELS, data_url, picture, png, tiny_vision_model, token_types
from lorabay.adapters.sources import operator_source
from lorabay.proto import shard_pb2 as pb

PICTURES = [picture(1, 56, 24), picture(2, 32, 64)]
TOWER = r".*\.(vision_\w+|visual|connector)\..*(qkv|q_proj|fc2|mlp\.2|\.proj)(?<!embed\.proj)"


def ask(driver, tokenizer, handle):
    """As the router would."""
    vision, ids, images = driver.info.vision, [], []
    for each in PICTURES:
        request = pb.ImageRequest(url=data_url(png(each)), adapter=handle, max_tokens=999)
        reply = driver.shard.encode_image(request, lambda: True)
        assert reply.HasField("encoded"), reply
        own = tokenizer.encode("the quick brown fox" + reply.encoded.text)
        places = [len(ids) + index for index, id in enumerate(own) if id == vision.token_id]
        images.append(image := reply.encoded.image)
        image.start, image.end, ids = places[0], places[-1] + 1, ids + own
    units = [range(image.start, image.end) for image in images if vision.is_bidirectional]
    sampling = {"allowed_token_bitmask": b"\xff" * 32}  # never an image's token
    return Request([*ids, 5, 6], 3, handle, sampling, SCORED, images=images, units=units)


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *((family, "rust") for family in MODELS),
        ("gemma3", "reference"),
        *(pytest.param(name, "triton", marks=ONLY_ON_A_GPU) for name in ("qwen3_vl", "gemma3")),
    ],
)
def test_images_match_peft_with_lora_on_the_tower(drive, tmp_path, family, kernels):
    tokenizer, processor = tiny_vision_model(model := tmp_path / "model", family)
    adapter = make_adapter(model, tmp_path / "tower", target_modules=TOWER, strength=0.3)
    driver, adapters = drive(model, kernels), [adapter] if kernels == "triton" else [adapter, None]
    requests = [ask(driver, tokenizer, folder and driver.download(folder)) for folder in adapters]
    *_, text = driver.run([*requests, Request([4, 5, 6], 3, None, requests[0].sampling, SCORED)])

    pixels, base = processor([PICTURES], return_tensors="pt"), load_peft(model)
    pixels.pop("num_crops", None)

    def difference(request, reference):
        ids = request.prompt + [token.id for token in request.output]
        return driven_difference(request, reference, **pixels, **token_types(base.config, ids))

    for request, folder in zip(requests, adapters, strict=True):
        assert difference(request, load_peft(model, folder)) < TOLERANCE
    assert difference(requests[0], base) > 10 * TOLERANCE
    assert driven_difference(text, base) < TOLERANCE


def test_an_adapter_whose_tower_cannot_be_served_takes_no_images(drive, tmp_path):
    tiny_vision_model(model := tmp_path / "model", "qwen2_vl")
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=["q_proj"])
    with edit_tensors(adapter) as tensors:
        tensors["base_model.model.model.visual.patch_embed.proj.weight"] = torch.ones(
            16, 3, 2, 4, 4
        )
    request = pb.DownloadRequest(adapter=operator_source(str(adapter)))
    tasks = drive(model, "rust").shard.download(request).downloaded.tasks
    assert tasks.generates and "patch_embed.proj" in tasks.image_refusal


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2_5_vl", {"max_pixels": 512}),
        ("smolvlm", {"do_image_splitting": False}),
    ],
    ids=["qwen2_5_vl", "smolvlm"],
)
def test_an_adapter_has_its_own_image_processor(drive, tmp_path, family, changes):
    tokenizer, base_processor = tiny_vision_model(model := tmp_path / "model", family)
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    base_processor.save_pretrained(adapter)
    edit_json(adapter / "preprocessor_config.json", **changes)
    driver = drive(model, "rust")
    # The base model's features are cached first.
    plain = ask(driver, tokenizer, None)
    [tuned] = driver.run([ask(driver, tokenizer, driver.download(adapter))])

    assert len(tuned.prompt) < len(plain.prompt)
    processor = type(base_processor).from_pretrained(adapter)
    pixels, reference = processor([PICTURES], return_tensors="pt"), load_peft(model, adapter)
    types = token_types(reference.config, tuned.prompt + [token.id for token in tuned.output])
    assert driven_difference(tuned, reference, **pixels, **types) < TOLERANCE
