"""Images in chats, against transformers' processors and PEFT."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from PIL import ImageDraw
from transformers import AutoProcessor

from harness.adapters import adapt, make_adapter
from harness.models import SMOLVLM, real_model
from harness.reference import TOLERANCE, load_base, load_peft, logprobs
from harness.server import concurrently
from harness.vision import data_url, picture, png, tiny_vision_model, token_types

CHAT = "/v1/chat/completions"
# Its first frame has 65,535 by 65,535 pixels, and is to be cleared afterwards.
HUGE_GIF = bytes.fromhex(
    "474946383961 01000100800100 000000ffffff 21f9040800000000 2c00000000ffffffff00 0202440100 3b"
)


def chat(*parts):
    """Of texts, and of images' files or URLs."""

    def part(each):
        if isinstance(each, str) and "://" not in each:
            return {"type": "text", "text": each}
        url = each if isinstance(each, str) else data_url(each)
        return {"type": "image_url", "image_url": {"url": url}}

    return [{"role": "user", "content": [*map(part, parts)]}]


def ask(server, messages, model=None, **body):
    return server.openai.chat.completions.create(
        model=str(model or ""),
        messages=messages,
        max_tokens=4,
        temperature=0,
        logprobs=True,
        extra_body={"return_token_ids": True} | body,
    )


def difference(reply, messages, processor, reference):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    inputs = processor.apply_chat_template(messages, return_tensors="pt", **options)
    assert inputs["input_ids"][0].tolist() == reply.prompt_token_ids
    [choice] = reply.choices
    ids = reply.prompt_token_ids + choice.token_ids
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel")}
    expected = logprobs(reference, ids, **pixels, **token_types(reference.config, ids))
    served = torch.tensor([token.logprob for token in choice.logprobs.content])
    return float((served - expected[-len(served) :]).abs().max())


def test_smolvlm_matches_peft_with_lora_on_its_tower_and_connector(launch, tmp_path):
    # As published, its processor makes 17 tiles of a picture. Here it makes one.
    (model := tmp_path / "model").mkdir()
    for file in real_model(SMOLVLM).iterdir():
        (model / file.name).symlink_to(file)
    fields = json.loads((path := model / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(fields | {"size": {"longest_edge": 512}}))
    server = launch(model, "--dtype", "float32")
    torch.manual_seed(0)
    reference = adapt(
        load_base(model), tmp_path / "adapter", 0.01, target_modules=["q_proj", "proj"]
    )

    image = picture(0, 300, 200)
    ImageDraw.Draw(image).ellipse((90, 40, 210, 160), "red")
    messages, ids = chat(png(image), "What colour is the circle?"), [tmp_path / "adapter", None]
    tuned, plain = concurrently(lambda id: ask(server, messages, id), ids)
    assert "red" in plain.choices[0].message.content.lower()
    processor = AutoProcessor.from_pretrained(model)
    assert difference(tuned, messages, processor, reference) < TOLERANCE
    with reference.disable_adapter():
        assert difference(plain, messages, processor, reference) < TOLERANCE


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    tiny_vision_model(folder := tmp_path_factory.mktemp("gemma"), "gemma3")
    return folder


@pytest.fixture(scope="module")
def server(start, gemma):
    limits = "--max-images", 2, "--max-image-size", "20kB", "--max-image-pixels", 10000
    flags = "--max-batch-prefill-tokens", 48, "--allowed-media-domains", "127.0.0.1"
    with start(gemma, *limits, *flags) as server:
        yield server


def test_the_prefix_cache_tells_images_apart_and_no_step_splits_one(server, gemma, tmp_path):
    processor, (one, other) = (
        AutoProcessor.from_pretrained(gemma),
        (png(picture(n)) for n in (1, 2)),
    )
    adapter = make_adapter(gemma, tmp_path / "adapter", target_modules=["q_proj"])
    reference = load_peft(gemma, adapter)
    chats = [
        chat("Look:", a, "and", b, "which?") for a, b in ((one, one), (one, other), (other, one))
    ]
    replies = [ask(server, messages, adapter) for messages in [*chats, chats[0]]]
    # The second image begins in the second block.
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert cached == [0, 64, 0, 128]
    replies += concurrently(lambda messages: ask(server, messages, adapter, cache_salt="a"), chats)
    for reply, messages in zip(replies, [*chats, chats[0], *chats], strict=True):
        assert difference(reply, messages, processor, reference) < TOLERANCE
    assert (
        server.post("/tokenize", messages=chats[0]).json()["tokens"] == replies[0].prompt_token_ids
    )


def test_no_cache_mixes_up_image_processors(server, gemma, tmp_path):
    """Before its invocation an aLoRA shares the base model's blocks, unless their pixels differ."""
    base_processor, own_processor = (AutoProcessor.from_pretrained(gemma) for _ in range(2))
    own_processor.image_processor.image_mean = [0.1, 0.9, 0.3]
    invocation = base_processor.tokenizer.encode("assistant:")
    lora = {"target_modules": ["o_proj"], "alora_invocation_tokens": invocation}
    messages = chat(png(picture(3)), "the quick brown fox")
    ask(server, messages)
    for name, processor, cached in (("same", base_processor, 64), ("own", own_processor, 0)):
        adapter = make_adapter(gemma, tmp_path / name, **lora)
        processor.save_pretrained(adapter)
        reply = ask(server, messages, adapter)
        assert reply.usage.prompt_tokens_details.cached_tokens == cached
        assert difference(reply, messages, processor, load_peft(gemma, adapter)) < TOLERANCE


def test_an_adapter_whose_processor_does_not_fit_serves_only_text(server, gemma, tmp_path):
    adapter = make_adapter(gemma, tmp_path / "adapter", target_modules=["o_proj"])
    (adapter / "preprocessor_config.json").write_text('{"size": {"height": 64, "width": 64}}')
    response = server.post(CHAT, model=str(adapter), messages=chat(png(picture(1))))
    assert response.status_code == 400 and "size in its image processor" in response.text
    assert ask(server, chat("a fox"), adapter).choices[0].token_ids


@pytest.fixture(scope="module")
def site():
    """Its port, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            places = {"/moved": "/a.png", "/away": f"http://localhost:{port}/unlisted"}
            self.send_response(302 if self.path in places else 404 if self.path == "/no" else 200)
            self.send_header("Location", places.get(self.path, ""))
            self.end_headers()
            self.wfile.write(bytes(30000) if self.path == "/large" else png(picture(1)))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        port = site.server_port
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield port, asked
        site.shutdown()


def test_a_bad_image_is_refused_by_its_cause_and_harms_no_stream(server, site):
    (port, asked), good = site, png(picture(1))
    refusals = {
        "no PNG, JPEG": [b"text"],
        "damaged": [good[:200]],
        "--max-image-pixels": [png(picture(1, 200, 51))],
        "over 20000 pixels": [HUGE_GIF],
        "--max-image-size": [good + bytes(20000)],
        "more than 20000 bytes": [f"http://127.0.0.1:{port}/large"],
        "--max-images is 2": [good] * 3,
        "--allowed-media-domains": [f"http://localhost:{port}/unlisted"],
        "'localhost' is not": [f"http://127.0.0.1:{port}/away"],
        "cannot spell that token": [good, "<image>"],
        "status 404": [f"http://127.0.0.1:{port}/no"],
        "must begin with": ["file:///picture.png"],
    }
    expected = server.generate("a fox", max_new_tokens=200)["generated_text"]
    with server.stream("a fox", max_new_tokens=200) as events:
        for cause, parts in refusals.items():
            response = server.post(CHAT, messages=chat(*parts))
            assert response.status_code == 400 and cause in response.text, response.text
        assert list(events)[-1]["generated_text"] == expected
    assert "/unlisted" not in asked
    fetched, sent = (ask(server, chat(each)) for each in (f"http://127.0.0.1:{port}/moved", good))
    assert fetched.choices[0].token_ids == sent.choices[0].token_ids
    # A text that spells the placeholder stays text.
    assert ask(server, chat(good, "<boi>")).usage.prompt_tokens > sent.usage.prompt_tokens + 3
