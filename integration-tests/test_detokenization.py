"""Stop strings, byte fallback and token bytes, on a model whose output each test scripts."""

import json

import pytest

from harness.models import tiny_tokenizer
from harness.parrot import byte_fallback_tokenizer
from harness.weather import QUESTION, TOOLS, ask

pytest_plugins = ["harness.parrot"]

EMOJI_BYTES = [f"<0x{byte:02X}>" for byte in "😀".encode()]


@pytest.fixture
def server(parrot_server):
    return parrot_server


def test_stop_strings_may_contain_special_tokens(server, client, parrot):
    request = parrot.script(["One", "<|a|>", " two", "<|b|>", "three"], special=["<|a|>", "<|b|>"])
    for stop, text in [("<|b|>", "One two"), ("o<|b|>th", "One tw"), ("<|a|>x", "One twothree")]:
        assert server.complete("x", stop=stop, **request)["choices"][0]["text"] == text
        assert ask(client, request, stop=stop).content == text
        assert ask(client, request, stop=stop, tools=TOOLS).content == text
    # All logits are equal, so greedy decoding picks token 0, which is <eos>.
    native = server.generate("x", stop=["<eos><eos>"])
    assert native["generated_text"] == "<eos><eos>"
    assert native["details"]["finish_reason"] == "stop_sequence"


@pytest.mark.parametrize("prompt", ["a 😀\n", "a 龘", "a", "<eos>"])
def test_byte_fallback_completion_text_continues_the_decoded_prompt(server, parrot, prompt):
    tokenizer = byte_fallback_tokenizer()
    request = parrot.script(["▁Hi", *EMOJI_BYTES, "▁there"], tokenizer=tokenizer)
    for count in range(1, 7):
        request |= {"max_tokens": count, "return_token_ids": True}
        [choice] = server.complete(prompt, **request)["choices"]
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        decoded = tokenizer.backend_tokenizer.decode(ids)
        assert prompt.replace("<eos>", "") + choice["text"] == decoded
        lines = server.post("/v1/completions", prompt=prompt, stream=True, **request).iter_lines()
        chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
        texts = [chunk["choices"][0]["text"] for chunk in chunks]
        assert "".join(texts) == choice["text"] and "\ufffd" not in "".join(texts[:-1])


def test_byte_fallback_chat_content_is_decoded_without_the_prompt(client, parrot):
    request = parrot.script(["▁Hi", *EMOJI_BYTES, "▁there"], tokenizer=byte_fallback_tokenizer())
    assert ask(client, request).content == ask(client, request, tools=TOOLS).content == "Hi😀 there"
    assert ask(client, request, stop="😀 t").content == "Hi"
    assert ask(client, request, extra_body={"guided_regex": " Hi"}).content == " Hi"
    prefilled = [*QUESTION, {"role": "assistant", "content": "😀\n"}]
    continued = {"messages": prefilled, "extra_body": {"continue_final_message": True}}
    assert ask(client, request, **continued).content == " Hi😀 there"


@pytest.mark.parametrize("make_tokenizer", [byte_fallback_tokenizer, tiny_tokenizer])
def test_logprobs_have_the_raw_bytes_of_each_token(client, parrot, make_tokenizer):
    tokenizer = make_tokenizer()
    text = "𝄞"
    request = parrot.script(tokenizer.tokenize(text)[-4:], tokenizer=tokenizer)
    request |= {"messages": QUESTION, "max_tokens": 4, "logprobs": True, "top_logprobs": 20}
    entries = client.chat.completions.create(**request).choices[0].logprobs.content
    assert [entry.bytes for entry in entries] == [[byte] for byte in text.encode()]
    # All tokens are equally likely, so the top logprobs must not depend on the preceding bytes.
    first, *others = ([top.bytes for top in entry.top_logprobs] for entry in entries)
    assert any(first) and others[0] == others[1] == others[2]
    assert not any("\ufffd".encode() in bytes(token) for token in others[0])


def test_a_grammar_sees_the_spaces_in_an_added_token(server, parrot):
    request = parrot.script(["a", "▁▁", "b"], tokenizer=byte_fallback_tokenizer())
    for regex, text in [("[^ ]+", "ab"), ("a  b", "a  b")]:
        assert server.complete("c", guided_regex=regex, **request)["choices"][0]["text"] == text
