"""Incremental detokenization on GPT-2, with a byte-level and a byte-fallback tokenizer."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from harness.adapters import make_adapter
from harness.models import GPT2, real_model
from harness.parrot import byte_fallback_tokenizer

pytestmark = pytest.mark.real_model

STORY = "Once upon a time, there was a little"


def with_byte_fallback(tokenizer):
    """Converts a byte-level tokenizer to Llama 2's byte-fallback kind, keeping its token ids.

    That kind has no token for several bytes that are not whole characters, so those go unused.
    """
    bpe = json.loads(tokenizer.to_str())["model"]
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    texts = {}  # of the tokens that are valid UTF-8
    vocabulary = {}
    for token, token_id in bpe["vocab"].items():
        token_bytes = bytes(byte_of[character] for character in token)
        try:
            texts[token] = token_bytes.decode().replace(" ", "▁")
            name = texts[token]
        except UnicodeDecodeError:
            name = f"<0x{token_bytes[0]:02X}>" if len(token_bytes) == 1 else f"<unused{token_id}>"
        vocabulary[name] = token_id
    merges = [
        (texts[left], texts[right])
        for left, right in bpe["merges"]
        if {left, right, left + right} <= texts.keys()
    ]
    converted = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    converted.add_special_tokens(["<|endoftext|>"])
    converted.normalizer = normalizers.Replace(" ", "▁")
    converted.decoder = byte_fallback_tokenizer().backend_tokenizer.decoder
    return converted


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def model(request, tmp_path_factory):
    if request.param == "byte-level":
        return real_model(GPT2)
    directory = tmp_path_factory.mktemp("byte-fallback")
    for name in ("config.json", "model.safetensors"):
        (directory / name).symlink_to(real_model(GPT2) / name)
    tokenizer = Tokenizer.from_file(str(real_model(GPT2) / "tokenizer.json"))
    with_byte_fallback(tokenizer).save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    return directory


@pytest.fixture(scope="module")
def server(start, model):
    with start(model) as server:
        yield server


def expected_text(model, token_ids):
    """Decodes token ids as a stream must.

    A byte-fallback decoder replaces a whole run of bytes if its last character is incomplete. A
    stream has already sent the complete characters, so the incomplete end is decoded separately.
    """
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    if tokenizer.model.byte_fallback:
        for end in range(len(token_ids), 0, -1):
            complete = tokenizer.decode(token_ids[:end])
            if "\ufffd" not in complete:
                return complete + tokenizer.decode(token_ids[end:])
    return tokenizer.decode(token_ids)


def streamed_completion(server, prompt, **body):
    lines = server.post("/v1/completions", prompt=prompt, temperature=0, stream=True, **body).text
    *events, done = [line.removeprefix("data: ") for line in lines.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(event)["choices"][0] for event in events]


@pytest.mark.parametrize("prompt", ["😀" * 12, "你好世界" * 8])
@pytest.mark.parametrize("count", [10, 11, 12])
def test_streamed_deltas_concatenate_to_the_decoded_text(server, model, prompt, count):
    with server.stream(prompt, max_new_tokens=count) as events:
        events = list(events)
    text = expected_text(model, [event["token"]["id"] for event in events])
    deltas = [event["token"]["text"] for event in events]
    assert "" in deltas and "\ufffd" not in "".join(deltas[:-1])
    assert "".join(deltas) == text == events[-1]["generated_text"]
    assert [event["details"] for event in events[:-1]] == [None] * (count - 1)
    choices = streamed_completion(server, prompt, max_tokens=count)
    assert "".join(choice["text"] for choice in choices) == text


def test_openai_routes_never_stream_part_of_a_stop_string(server):
    texts = [token["text"] for token in server.generate(STORY)["details"]["tokens"]]
    # The stop string starts inside the fourth token and ends inside the sixth.
    stop = "".join(texts[3:6])[1:-1]
    before = "".join(texts[:3]) + texts[3][:1]
    choices = streamed_completion(server, STORY, stop=stop)
    assert "".join(choice["text"] for choice in choices) == before
    assert choices[-1]["finish_reason"] == "stop"

    unmatched = streamed_completion(server, STORY, stop="".join(texts[3:]) + "!", max_tokens=8)
    assert "".join(choice["text"] for choice in unmatched) == "".join(texts)
    assert [choice["text"] for choice in unmatched[3:-1]] == [""] * 4

    native = server.generate(STORY, stop=[stop])
    assert native["generated_text"] == before + stop
    assert native["details"]["finish_reason"] == "stop_sequence"


@pytest.mark.parametrize("prompt", ["😀😃" * 6, "你好世界" * 8])
def test_streamed_and_non_streamed_chats_match_on_multi_byte_characters(server, tmp_path, prompt):
    directory = make_adapter(real_model(GPT2), tmp_path, r=1, strength=0, target_modules=["c_attn"])
    (directory / "chat_template.jinja").write_text("{{ messages[0].content }}")
    messages = [{"role": "user", "content": prompt}]
    request = {"model": str(directory), "messages": messages, "temperature": 0, "max_tokens": 31}
    create = server.openai.chat.completions.create
    text = create(**request).choices[0].message.content
    # The stop string is two characters, each of several tokens.
    for stop, expected in ((None, text), (text[1:3], text[0])):
        chunks = list(create(stream=True, stop=stop, **request))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
        assert create(stop=stop, **request).choices[0].message.content == expected
    assert text[:3] == prompt[:3]


def test_the_eos_token_ends_a_stream_and_is_not_in_its_text(server):
    prompt = "Follow him on Twitter."
    with server.stream(prompt, ignore_eos_token=False) as events:
        [event] = events
    assert (event["token"]["text"], event["token"]["special"]) == ("<|endoftext|>", True)
    assert (event["generated_text"], event["details"]["finish_reason"]) == ("", "eos_token")
    [choice] = streamed_completion(server, prompt)
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert "<|" not in server.generate(prompt)["generated_text"]


def test_unicode_line_separators_do_not_split_a_server_sent_event(server):
    text = "a\x85b\u2028c\u2029d\x1ce"
    forced = {"grammar": {"type": "regex", "value": text}, "ignore_eos_token": False}
    with server.stream("x", max_new_tokens=40, **forced) as events:
        assert list(events)[-1]["generated_text"] == text
