"""Tests the options that bound an image's size, against transformers' image processors."""

import json

import numpy as np
import pytest
import transformers

from harness.vision import picture
from lorabay.multimodal.image_processor import GEMMA_3, QWEN, SMOLVLM, ImageProcessor
from lorabay.multimodal.processor_kwargs import ImageProcessorResolver
from lorabay.utils.errors import ImageError, StartupError

FAMILIES = {"Qwen2VL": QWEN, "Gemma3": GEMMA_3, "Idefics3": SMOLVLM, "SmolVLM": SMOLVLM}
PHOTO = picture(0, 900, 600)
ICON = picture(1, 60, 60)
UNSPLIT = {"do_image_splitting": False}


def edge(length):
    return {"size": {"longest_edge": length}}


def reference(name, **settings):
    return getattr(transformers, f"{name}ImageProcessorPil")(**settings)


def pixels(processor, image):
    return processor([[image]], return_tensors="np")["pixel_values"]


@pytest.fixture
def resolve(tmp_path):
    """Returns a function that gives the processor for an image, after all four sources."""

    def read(name, settings):
        saved = reference(name, **settings)
        saved.save_pretrained(tmp_path)
        return ImageProcessor(FAMILIES[name], type(saved), None).with_files_of(tmp_path)

    def resolve(name, flag=None, adapter=None, request=None, is_low_detail=False, image=PHOTO):
        resolver = ImageProcessorResolver(read(name, {}), json.dumps(flag or {}), 900_000)
        adapter_processor = None if adapter is None else read(name, adapter)
        kwargs = json.dumps(request or {})
        return resolver.resolve(adapter_processor, kwargs, is_low_detail, image.size)

    return resolve


@pytest.mark.parametrize("source", ["flag", "request"])
@pytest.mark.parametrize(
    ("name", "kwargs", "image"),
    [
        ("Qwen2VL", {"max_pixels": 50_000}, PHOTO),
        ("Qwen2VL", {"min_pixels": 50_000, "max_pixels": 90_000}, ICON),
        ("Qwen2VL", {"size": {"shortest_edge": 1000, "longest_edge": 70_000}}, PHOTO),
        ("Qwen2VL", {"size": {"shortest_edge": 9, "longest_edge": 9}, "max_pixels": 8000}, PHOTO),
        ("Idefics3", edge(728), PHOTO),
        ("Idefics3", UNSPLIT, PHOTO),
        ("SmolVLM", edge(364), ICON),
    ],
)
def test_kwargs_give_the_pixels_that_transformers_does(resolve, source, name, kwargs, image):
    served = resolve(name, image=image, **{source: kwargs})
    expected = pixels(reference(name, **json.loads(json.dumps(kwargs))), image)
    np.testing.assert_array_equal(pixels(served.create(), image), expected)
    assert served.settings != resolve(name).settings
    assert resolve(name, image=image, **{source: {"images_kwargs": kwargs}}) == served


@pytest.mark.parametrize(
    ("name", "settings"), [("Qwen2VL", {"max_pixels": 512 * 512}), ("SmolVLM", edge(512) | UNSPLIT)]
)
def test_low_detail_shrinks_an_image(resolve, name, settings):
    served = pixels(resolve(name, is_low_detail=True).create(), PHOTO)
    np.testing.assert_array_equal(served, pixels(reference(name, **settings), PHOTO))


@pytest.mark.parametrize(
    ("name", "sources", "expected"),
    [
        # The flag may enlarge. A request's keys replace only the same keys.
        ("Qwen2VL", {"flag": {"max_pixels": 10**7}}, {"max_pixels": 10**7}),
        (
            "Qwen2VL",
            {"flag": {"min_pixels": 900, "max_pixels": 8000}, "request": edge(7000)},
            {"min_pixels": 900, "max_pixels": 7000},
        ),
        # An adapter keeps its own settings, but not beyond the flag's.
        ("SmolVLM", {"adapter": edge(2000)}, edge(2000)),
        ("SmolVLM", {"adapter": edge(400), "flag": edge(800)}, edge(400)),
        ("SmolVLM", {"adapter": edge(2000), "flag": edge(800) | UNSPLIT}, edge(800) | UNSPLIT),
        ("SmolVLM", {"adapter": {}, "flag": edge(2000)}, edge(2000)),
        ("SmolVLM", {"adapter": {"resample": 0}, "request": edge(9)}, edge(9) | {"resample": 0}),
        (
            "Qwen2VL",
            {"adapter": {"do_resize": False, "min_pixels": 10**6}, "flag": {"max_pixels": 8000}},
            {"min_pixels": 8000, "max_pixels": 8000},
        ),
        # Low detail never enlarges.
        ("Qwen2VL", {"flag": {"max_pixels": 8000}, "is_low_detail": True}, {"max_pixels": 8000}),
        ("Gemma3", {"is_low_detail": True}, {}),
        # These change nothing.
        ("Qwen2VL", {"request": {"fps": 2, "patch_size": 14, "resample": None}}, {}),
        ("Gemma3", {"request": {"do_pan_and_scan": False, "pan_and_scan_max_num_crops": 2}}, {}),
    ],
)
def test_the_sources_of_settings_have_their_precedence(resolve, name, sources, expected):
    assert resolve(name, **sources).create().to_dict() == reference(name, **expected).to_dict()


@pytest.mark.parametrize(
    ("name", "sources", "cause"),
    [
        ("Qwen2VL", {"request": {"max_pixels": 10**7}}, "max_pixels.*limit is 1003520"),
        ("Qwen2VL", {"request": edge(9000), "flag": {"max_pixels": 8000}}, "limit is 8000"),
        ("Qwen2VL", {"request": {"min_pixels": 10**9}}, "min_pixels.*limit is 900000"),
        (
            "Qwen2VL",  # Rounding up to whole patches would nearly double a narrow image.
            {
                "request": {"min_pixels": 200_000},
                "flag": {"max_pixels": 200_000},
                "image": picture(0, 2000, 10),
            },
            "min_pixels.*limit is 200000",
        ),
        ("Qwen2VL", {"request": edge(9000), "image": picture(0, 300, 1)}, "aspect ratio"),
        ("SmolVLM", {"request": edge(1457)}, "longest_edge.*limit is 1456"),
        ("SmolVLM", {"request": edge(800), "adapter": edge(400)}, "limit is 400"),
        ("SmolVLM", {"request": {"do_image_splitting": True}, "flag": UNSPLIT}, "cannot turn on"),
    ],
)
def test_a_request_cannot_exceed_the_servers_settings(resolve, name, sources, cause):
    with pytest.raises(ImageError, match=cause):
        resolve(name, **sources)


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("Qwen2VL", {"do_resize": False}, "do_resize"),
        ("Qwen2VL", {"merge_size": 1}, "merge_size"),
        ("Qwen2VL", {"max_pixel": 0}, "max_pixel .*can change min_pixels, max_pixels, size"),
        ("Qwen2VL", {"max_pixels": 0}, "max_pixels"),
        ("Qwen2VL", {"max_pixels": "many"}, "max_pixels"),
        ("Qwen2VL", {"max_pixels": 900, "images_kwargs": {"max_pixels": 800}}, "twice"),
        ("Qwen2VL", {"images_kwargs": {"images_kwargs": {"max_pixels": 800}}}, "images_kwargs"),
        ("SmolVLM", {"max_pixels": 900}, "max_pixels"),
        ("SmolVLM", {"size": 512}, "size"),
        ("SmolVLM", {"size": {"height": 9000, "width": 9000}}, "height"),
        ("SmolVLM", {"max_image_size": {"longest_edge": 8}}, "max_image_size"),
        ("SmolVLM", {"do_image_splitting": "no"}, "do_image_splitting"),
        ("Gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("Gemma3", {"size": {"height": 8, "width": 8}}, "size"),
    ],
)
def test_unsupported_kwargs_are_refused_by_name(resolve, name, kwargs, cause):
    with pytest.raises(ImageError, match=cause):
        resolve(name, request=kwargs)
    with pytest.raises(StartupError, match=cause):
        resolve(name, flag=kwargs)
