"""Text in pieces, on GPT-2, whose tokens split characters, with each kind of tokenizer."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from harness.adapters import make_adapter
from harness.models import GPT2, real_model
from harness.parrot import byte_fallback_tokenizer

STORY = "Once upon a time, there was a little"


def with_byte_fallback(tokenizer):
    """The same ids in Llama 2's kind of tokenizer, which has no token for a part of a character."""
    fields = json.loads(tokenizer.to_str())
    model, values = fields["model"], {letter: byte for byte, letter in bytes_to_unicode().items()}
    texts, vocabulary = {}, {}
    for token, id in model["vocab"].items():
        spelled = bytes(values[letter] for letter in token)
        try:
            vocabulary[texts.setdefault(token, spelled.decode().replace(" ", "▁"))] = id
        except UnicodeDecodeError:
            vocabulary[f"<0x{spelled[0]:02X}>" if len(spelled) == 1 else f"<unused{id}>"] = id
    merges = [(texts[a], texts[b]) for a, b in model["merges"] if {a, b, a + b} <= texts.keys()]
    converted = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    converted.add_special_tokens(["<|endoftext|>"])
    converted.normalizer = normalizers.Replace(" ", "▁")
    converted.decoder = byte_fallback_tokenizer().backend_tokenizer.decoder
    return converted


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def model(request, tmp_path_factory):
    if request.param == "byte-level":
        return real_model(GPT2)
    folder = tmp_path_factory.mktemp("byte-fallback")
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(real_model(GPT2) / name)
    tokenizer = Tokenizer.from_file(str(real_model(GPT2) / "tokenizer.json"))
    with_byte_fallback(tokenizer).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


@pytest.fixture(scope="module")
def server(start, model):
    with start(model) as server:
        yield server


def decoded(model, ids):
    """A byte fallback spoils a whole run of bytes for its cut-off end, but a stream has sent it."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ends = range(len(ids), 0, -1) if tokenizer.model.byte_fallback else []
    end = next((end for end in ends if "\ufffd" not in tokenizer.decode(ids[:end])), len(ids))
    return tokenizer.decode(ids[:end]) + tokenizer.decode(ids[end:])


def streamed_completion(server, prompt, **body):
    lines = server.post("/v1/completions", prompt=prompt, temperature=0, stream=True, **body).text
    *events, done = [line.removeprefix("data: ") for line in lines.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(event)["choices"][0] for event in events]


@pytest.mark.parametrize("prompt", ["😀" * 12, "你好世界" * 8])
@pytest.mark.parametrize("count", [10, 11, 12])
def test_pieces_join_up_to_the_full_decoding(server, model, prompt, count):
    with server.stream(prompt, max_new_tokens=count) as events:
        events = list(events)
    whole = decoded(model, [event["token"]["id"] for event in events])
    pieces = [event["token"]["text"] for event in events]
    assert "" in pieces and "\ufffd" not in "".join(pieces[:-1])
    assert "".join(pieces) == whole == events[-1]["generated_text"]
    assert [event["details"] for event in events[:-1]] == [None] * (count - 1)
    choices = streamed_completion(server, prompt, max_tokens=count)
    assert "".join(choice["text"] for choice in choices) == whole


def test_no_part_of_a_stop_string_is_streamed_under_v1(server):
    texts = [token["text"] for token in server.generate(STORY)["details"]["tokens"]]
    before, stop = "".join(texts[:3]) + texts[3][:1], "".join(texts[3:6])[1:-1]
    choices = streamed_completion(server, STORY, stop=stop)
    assert "".join(choice["text"] for choice in choices) == before
    assert choices[-1]["finish_reason"] == "stop"

    never = streamed_completion(server, STORY, stop="".join(texts[3:]) + "!", max_tokens=8)
    assert "".join(choice["text"] for choice in never) == "".join(texts)
    assert [choice["text"] for choice in never[3:-1]] == [""] * 4

    native = server.generate(STORY, stop=[stop])
    assert native["generated_text"] == before + stop
    assert native["details"]["finish_reason"] == "stop_sequence"


@pytest.mark.parametrize("prompt", ["😀😃" * 6, "你好世界" * 8])
def test_a_streamed_chat_equals_the_whole_one(server, tmp_path, prompt):
    folder = make_adapter(real_model(GPT2), tmp_path, r=1, strength=0, target_modules=["c_attn"])
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    messages = [{"role": "user", "content": prompt}]
    request = {"model": str(folder), "messages": messages, "temperature": 0, "max_tokens": 31}
    create = server.openai.chat.completions.create
    text = create(**request).choices[0].message.content
    # Two whole characters, each of several tokens.
    for stop, expected in ((None, text), (text[1:3], text[0])):
        chunks = list(create(stream=True, stop=stop, **request))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
        assert create(stop=stop, **request).choices[0].message.content == expected
    assert text[:3] == prompt[:3]


def test_the_end_of_text_token_ends_a_stream_and_stays_out_of_it(server):
    prompt = "Follow him on Twitter."
    with server.stream(prompt, ignore_eos_token=False) as events:
        [event] = events
    assert (event["token"]["text"], event["token"]["special"]) == ("<|endoftext|>", True)
    assert (event["generated_text"], event["details"]["finish_reason"]) == ("", "eos_token")
    [choice] = streamed_completion(server, prompt)
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert "<|" not in server.generate(prompt)["generated_text"]


def test_unicodes_line_breaks_do_not_end_an_event(server):
    text = "a\x85b\u2028c\u2029d\x1ce"
    dictated = {"grammar": {"type": "regex", "value": text}, "ignore_eos_token": False}
    with server.stream("x", max_new_tokens=40, **dictated) as events:
        assert list(events)[-1]["generated_text"] == text
