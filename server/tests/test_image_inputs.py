"""Tests image decoding, and the settings of image processors."""

import inspect
import io
import json

import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image

from harness.vision import picture, tiny_vision_model
from lorabay.multimodal.image_io import decode
from lorabay.multimodal.image_processor import GEMMA_3, PROCESSOR, QWEN, SMOLVLM, ImageProcessor
from lorabay.utils import checks
from lorabay.utils.errors import TaskError

FAMILIES = {"Qwen2VL": QWEN, "Gemma3": GEMMA_3, "Idefics3": SMOLVLM, "SmolVLM": SMOLVLM}
IS_INK = np.random.default_rng(0).random((40, 48)) < 0.3
PREPROCESSOR = "preprocessor_config.json"


def processor_class(name):
    return getattr(transformers, f"{name}ImageProcessorPil")


def pixels(processor, image):
    return processor([[image]], return_tensors="np")["pixel_values"]


def save_and_open(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return Image.open(file)


def ink(level):
    """Returns an image of one grey level, whose content is only in its alpha channel."""
    image = Image.new("LA", IS_INK.shape[::-1], (level, 0))
    image.putalpha(Image.fromarray(IS_INK))
    return image


def paletted_ink():
    image = Image.fromarray(IS_INK.astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 10, 0, 0])
    return image


def translucent():
    image = picture(0)
    image.putalpha(picture(1).convert("L"))
    return image


FILES = {
    "rgba": lambda: save_and_open(ink(0).convert("RGBA")),
    "grey and alpha": lambda: save_and_open(ink(0)),
    "translucent": lambda: save_and_open(translucent()),
    "webp": lambda: save_and_open(translucent(), "WEBP"),
    "palette": lambda: save_and_open(paletted_ink(), transparency=0),
    "palette with alphas": lambda: save_and_open(paletted_ink(), transparency=bytes([30, 200])),
    "gif": lambda: save_and_open(paletted_ink(), "GIF", transparency=0),
    "colour key": lambda: save_and_open(paletted_ink().convert("RGB"), transparency=(0, 0, 0)),
    "one bit": lambda: save_and_open(Image.fromarray(IS_INK)),
    "cmyk": lambda: save_and_open(picture(0).convert("CMYK"), "JPEG"),
}


@pytest.mark.parametrize("kind", FILES)
def test_decoding_gives_the_pixel_values_that_transformers_does(kind):
    decoded = decode(FILES[kind]())
    assert np.asarray(decoded.convert("L")).std() > 10
    for name in FAMILIES:
        options = {"do_image_splitting": False} if FAMILIES[name] is SMOLVLM else {}
        processor = processor_class(name)(**options)
        np.testing.assert_array_equal(pixels(processor, decoded), pixels(processor, FILES[kind]()))


def test_white_on_transparent_gets_a_black_background_unless_it_is_blank():
    np.testing.assert_array_equal(np.asarray(decode(save_and_open(ink(255))))[..., 0], 255 * IS_INK)
    for alpha in (0, 255):
        page = save_and_open(Image.new("RGBA", (4, 4), (255, 255, 255, alpha)))
        assert np.asarray(decode(page)).min() == 255


def test_16_bit_greys_are_scaled_and_not_clipped():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    image = Image.fromarray(levels * 257)
    np.testing.assert_array_equal(np.asarray(decode(save_and_open(image)))[..., 1], levels)
    keyed = decode(save_and_open(image, transparency=9 * 257))
    np.testing.assert_array_equal(np.asarray(keyed)[..., 1], np.where(levels == 9, 255, levels))


def test_exif_orientation_is_applied_before_the_background():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    decoded = decode(save_and_open(ink(0), exif=exif))
    np.testing.assert_array_equal(np.asarray(decoded)[..., 0] == 0, np.rot90(IS_INK, -1))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_setting_of_a_processor_has_a_verdict(name):
    kind = processor_class(name)
    verdicts = FAMILIES[name].verdicts
    keys = {*kind.valid_kwargs.__annotations__, *kind().to_dict()}
    assert "size" in keys and not {key for key in keys if key not in verdicts}
    arguments = inspect.signature(getattr(transformers, f"{name}Processor").__init__).parameters
    keys = arguments.keys() - {"self", "tokenizer", "kwargs"}
    assert "image_processor" in keys and not {key for key in keys if key not in PROCESSOR}


@pytest.mark.parametrize("name", FAMILIES)
def test_settings_that_count_as_harmless_change_no_pixel(name):
    size = {"height": 20, "width": 20}
    harmless = {"do_center_crop": True, "crop_size": size, "do_pad": True, "pad_size": size}
    harmless |= {"data_format": "channels_last", "input_data_format": "channels_last"}
    harmless |= {"do_convert_rgb": False, "disable_grouping": True, "image_seq_length": 3}
    options = {"do_image_splitting": False} if FAMILIES[name] is SMOLVLM else {}
    plain = processor_class(name)(**options)
    changed = processor_class(name)(**options, **harmless)
    np.testing.assert_array_equal(pixels(plain, picture(0)), pixels(changed, picture(0)))


@pytest.fixture
def qwen(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qwen")
    processor_class("Qwen2VL")().save_pretrained(directory)
    return ImageProcessor(QWEN, processor_class("Qwen2VL"), None).with_files_of(directory)


def test_equivalent_settings_equal_the_base_models_processor(qwen, tmp_path):
    assert qwen.for_adapter(tmp_path) == qwen
    fields = {"image_processor_type": "Qwen2VLImageProcessorFast", "default_to_square": True}
    fields |= {"min_pixels": 56 * 56, "crop_size": None, "data_format": "channels_first"}
    (tmp_path / PREPROCESSOR).write_text(json.dumps(fields))
    assert qwen.for_adapter(tmp_path) == qwen


def test_config_files_have_the_precedence_that_transformers_gives_them(tmp_path):
    tiny_vision_model(tmp_path, "gemma3")
    blank = ImageProcessor(GEMMA_3, processor_class("Gemma3"), 64)
    nested = json.loads((tmp_path / "processor_config.json").read_text())["image_processor"]
    (tmp_path / PREPROCESSOR).write_text(json.dumps(nested | {"image_mean": [0, 0, 0]}))
    path = tmp_path / "tokenizer_config.json"
    tokenizer = json.loads(path.read_text())
    path.write_text(json.dumps(tokenizer | {"image_std": [2.0, 2.0, 2.0]}))
    expected = transformers.AutoProcessor.from_pretrained(tmp_path)(picture(0), "<boi>")
    served = pixels(blank.with_files_of(tmp_path).create(), picture(0))
    np.testing.assert_array_equal(served, expected["pixel_values"])


@pytest.mark.parametrize(
    ("fields", "cause", "check"),
    [
        ({"do_sharpen": True}, "do_sharpen", "unknown-settings"),
        ({"image_processor_type": "CLIPImageProcessor"}, "CLIP", "unknown-settings"),
        ({"auto_map": {"AutoImageProcessor": "custom.Processor"}}, "auto_map", "custom-code"),
        ({"patch_size": 16}, "patch_size.*base model's is 14", None),
        ({"min_pixels": 10**12}, "shortest_edge.*limit", None),
        ({"size": {"depth": 1}}, "transformers cannot use", None),
    ],
    ids=["unknown", "class", "code", "patch", "enlarging", "malformed"],
)
def test_unsupported_processor_settings_are_refused(qwen, tmp_path, fields, cause, check):
    (tmp_path / PREPROCESSOR).write_text(json.dumps(fields))
    with pytest.raises(TaskError, match=cause):
        qwen.for_adapter(tmp_path)
    if check:
        with checks.skipping(check):
            assert qwen.for_adapter(tmp_path) == qwen
