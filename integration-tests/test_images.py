"""Image inputs in chat, compared with transformers' processors and PEFT."""

import base64
import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from PIL import ImageDraw
from transformers import AutoProcessor

from harness.adapters import adapt, make_adapter
from harness.models import SMOLVLM, real_model
from harness.reference import TOLERANCE, load_base, load_peft
from harness.server import concurrently
from harness.vision import (
    image_chat_error,
    picture,
    png,
    tiny_vision_model,
    user_message,
)

CHAT = "/v1/chat/completions"
# Its first frame has 65,535 by 65,535 pixels, and the disposal method "restore to background".
HUGE_GIF = bytes.fromhex(
    "474946383961 01000100800100 000000ffffff 21f9040800000000 2c00000000ffffffff00 0202440100 3b"
)


def create_chat(server, messages, model=None, **body):
    return server.openai.chat.completions.create(
        model=str(model or ""),
        messages=messages,
        max_tokens=4,
        temperature=0,
        logprobs=True,
        extra_body={"return_token_ids": True} | body,
    )


def max_logprob_error(response, *arguments):
    return image_chat_error(response.model_dump(), *arguments)


@pytest.mark.real_model
def test_smolvlm_matches_peft_with_lora_on_its_vision_tower_and_connector(launch, tmp_path):
    # As published, its processor makes 17 tiles of a picture. Here it makes one.
    model = tmp_path / "model"
    model.mkdir()
    for file in real_model(SMOLVLM).iterdir():
        (model / file.name).symlink_to(file)
    path = model / "preprocessor_config.json"
    fields = json.loads(path.read_text())
    path.unlink()
    path.write_text(json.dumps(fields | {"size": {"longest_edge": 512}}))
    server = launch(model, "--dtype", "float32")
    torch.manual_seed(0)
    reference = adapt(
        load_base(model), tmp_path / "adapter", 0.01, target_modules=["q_proj", "proj"]
    )

    image = picture(0, 300, 200)
    ImageDraw.Draw(image).ellipse((90, 40, 210, 160), "red")
    messages = user_message(png(image), "What colour is the circle?")
    model_ids = [tmp_path / "adapter", None]
    tuned, plain = concurrently(lambda model_id: create_chat(server, messages, model_id), model_ids)
    assert "red" in plain.choices[0].message.content.lower()
    processor = AutoProcessor.from_pretrained(model)
    assert max_logprob_error(tuned, messages, processor, reference) < TOLERANCE
    with reference.disable_adapter():
        assert max_logprob_error(plain, messages, processor, reference) < TOLERANCE


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gemma")
    tiny_vision_model(directory, "gemma3")
    return directory


@pytest.fixture(scope="module")
def server(start, gemma):
    limits = "--max-images", 2, "--max-image-size", "20kB", "--max-image-pixels", 10000
    flags = "--max-batch-prefill-tokens", 48, "--allowed-media-domains", "127.0.0.1"
    with start(gemma, *limits, *flags) as server:
        yield server


def test_anthropics_image_blocks_give_the_output_of_the_equivalent_chat(server):
    def blocks(seed):
        data = base64.b64encode(png(picture(seed))).decode()
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return [{"type": "text", "text": "Look:"}, {"type": "image", "source": source}]

    def assert_same(messages, chat):
        # Only a prompt with the same image finds the chat's tokens in the prefix cache.
        options = {"cache_salt": "anthropic", "temperature": 0}
        expected = server.chat(chat, max_tokens=4, **options)
        length = expected["usage"]["prompt_tokens"]
        request = {"model": "", "messages": messages, "extra_body": options}
        message = server.anthropic.messages.create(max_tokens=4, **request)
        assert message.content[0].text == expected["choices"][0]["message"]["content"]
        assert message.usage.cache_read_input_tokens == (length - 1) // 64 * 64
        assert server.anthropic.messages.count_tokens(**request).input_tokens == length

    tail = {"type": "text", "text": "so " * 40}
    chat = user_message("Look:", png(picture(3)), tail["text"])
    assert_same([{"role": "user", "content": [*blocks(3), tail]}], chat)

    call = {"type": "tool_use", "id": "1", "name": "photo", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [*blocks(3), tail]}
    question = {"role": "user", "content": "Hi"}
    chat_call = {"id": "1", "type": "function", "function": {"name": "photo", "arguments": "{}"}}
    assert_same(
        [question, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}],
        [question, {"role": "assistant", "tool_calls": [chat_call]}, chat[0] | {"role": "tool"}],
    )


def test_prefix_caching_and_chunked_prefill_are_correct_with_images(server, gemma, tmp_path):
    processor = AutoProcessor.from_pretrained(gemma)
    one = png(picture(1))
    other = png(picture(2))
    adapter = make_adapter(gemma, tmp_path / "adapter", target_modules=["q_proj"])
    reference = load_peft(gemma, adapter)
    image_pairs = [(one, one), (one, other), (other, one)]
    chats = [user_message("Look:", first, "and", second, "which?") for first, second in image_pairs]
    responses = [create_chat(server, messages, adapter) for messages in [*chats, chats[0]]]
    # The second image begins in the second block.
    cached = [response.usage.prompt_tokens_details.cached_tokens for response in responses]
    assert cached == [0, 64, 0, 128]
    responses += concurrently(
        lambda messages: create_chat(server, messages, adapter, cache_salt="a"), chats
    )
    for response, messages in zip(responses, [*chats, chats[0], *chats], strict=True):
        assert max_logprob_error(response, messages, processor, reference) < TOLERANCE
    tokenized = server.post("/tokenize", messages=chats[0]).json()
    assert tokenized["tokens"] == responses[0].prompt_token_ids


def test_caches_are_not_shared_between_different_image_processors(server, gemma, tmp_path):
    """Before its invocation an aLoRA shares the base model's blocks, unless their pixels differ."""
    base_processor = AutoProcessor.from_pretrained(gemma)
    custom_processor = AutoProcessor.from_pretrained(gemma)
    custom_processor.image_processor.image_mean = [0.1, 0.9, 0.3]
    invocation = base_processor.tokenizer.encode("assistant:")
    lora = {"target_modules": ["o_proj"], "alora_invocation_tokens": invocation}
    messages = user_message(png(picture(3)), "the quick brown fox")
    create_chat(server, messages)
    for name, processor, cached in (("same", base_processor, 64), ("own", custom_processor, 0)):
        adapter = make_adapter(gemma, tmp_path / name, **lora)
        processor.save_pretrained(adapter)
        response = create_chat(server, messages, adapter)
        assert response.usage.prompt_tokens_details.cached_tokens == cached
        assert (
            max_logprob_error(response, messages, processor, load_peft(gemma, adapter)) < TOLERANCE
        )


@pytest.mark.slow
def test_the_operator_and_the_caller_can_bound_an_images_size(launch, tmp_path):
    tiny_vision_model(tmp_path, "smolvlm")
    server = launch(tmp_path, "--mm-processor-kwargs", '{"size": {"longest_edge": 96}}')
    reference = load_base(tmp_path)
    messages = user_message(png(picture(4)), "the quick brown fox")
    low_detail = copy.deepcopy(messages)
    low_detail[0]["content"][0]["image_url"]["detail"] = "low"

    def edge(pixels):
        return {"size": {"longest_edge": pixels}}

    prompt_lengths = []
    for response, settings in (
        (create_chat(server, messages), edge(96)),
        (create_chat(server, messages, mm_processor_kwargs=edge(64)), edge(64)),
        (create_chat(server, low_detail), edge(96) | {"do_image_splitting": False}),
    ):
        processor = AutoProcessor.from_pretrained(tmp_path, **settings)
        assert max_logprob_error(response, messages, processor, reference) < TOLERANCE
        prompt_lengths.append(len(response.prompt_token_ids))
    assert prompt_lengths[0] > prompt_lengths[1] > prompt_lengths[2]
    for kwargs, cause in ((edge(128), "the limit is 96"), ({"do_resize": False}, "do_resize")):
        response = server.post(CHAT, messages=messages, mm_processor_kwargs=kwargs)
        assert response.status_code == 400
        assert cause in response.text


def test_an_adapter_with_an_incompatible_image_processor_serves_only_text(server, gemma, tmp_path):
    adapter = make_adapter(gemma, tmp_path / "adapter", target_modules=["o_proj"])
    (adapter / "preprocessor_config.json").write_text('{"size": {"height": 64, "width": 64}}')
    response = server.post(CHAT, model=str(adapter), messages=user_message(png(picture(1))))
    assert response.status_code == 400 and "size in its image processor" in response.text
    assert create_chat(server, user_message("a fox"), adapter).choices[0].token_ids


@pytest.fixture(scope="module")
def image_host():
    """Serves images on loopback. Yields the port and the list of requested paths."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            redirects = {"/moved": "/a.png", "/away": f"http://localhost:{port}/unlisted"}
            if self.path in redirects:
                self.send_response(302)
            else:
                self.send_response(404 if self.path == "/no" else 200)
            self.send_header("Location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(bytes(30000) if self.path == "/large" else png(picture(1)))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        port = http_server.server_port
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield port, requested_paths
        http_server.shutdown()


def test_invalid_images_are_rejected_without_disturbing_a_running_stream(server, image_host):
    port, requested_paths = image_host
    good = png(picture(1))
    invalid_parts = {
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
        for expected_error, parts in invalid_parts.items():
            response = server.post(CHAT, messages=user_message(*parts))
            assert response.status_code == 400 and expected_error in response.text, response.text
        assert list(events)[-1]["generated_text"] == expected
    assert "/unlisted" not in requested_paths
    fetched = create_chat(server, user_message(f"http://127.0.0.1:{port}/moved"))
    inline = create_chat(server, user_message(good))
    assert fetched.choices[0].token_ids == inline.choices[0].token_ids
    # The image placeholder in a user's text is tokenized as plain text.
    assert (
        create_chat(server, user_message(good, "<boi>")).usage.prompt_tokens
        > inline.usage.prompt_tokens + 3
    )
