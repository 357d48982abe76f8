"""Compares the real server on the GPU backend with PEFT, over HTTP.

`make verify-gpu` runs these on a GPU. `make test-all` runs them in Triton's interpreter, on fewer
tokens.
"""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor
from transformers import AutoModelForSequenceClassification as Classifier

from harness import pooling, quantized
from harness.adapters import adapt, make_adapter
from harness.families import family_model, random_prompt
from harness.gpu import assert_on_triton, on_triton
from harness.kernels import IS_INTERPRETED
from harness.models import tiny_config, tiny_model, tiny_tokenizer
from harness.reference import TOLERANCE, all_logprobs, load_peft, logprob_errors
from harness.server import concurrently, response_of_stream
from harness.vision import image_chat_error, picture, png, tiny_vision_model, user_message

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# On a GPU, the longest prompt is too long for a graph, and a second one takes a large graph.
PROMPT_LENGTHS = (3, 5) if IS_INTERPRETED else (5, 300, 1500)
NEW_TOKENS = 2 if IS_INTERPRETED else 24
LAYERS = {"num_hidden_layers": 1 if IS_INTERPRETED else 2}
SMALL_SERVER = ("--dtype", "float32", "--device-memory", "2GiB", "--max-batch-prefill-tokens", 1100)
WIDTHS_OF_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32768,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def serve(launch):
    """Works like `launch`, and fails unless the server runs on the GPU backend and stays up."""
    servers = []

    def serve(model, *flags, kills=0):
        device = "cpu" if IS_INTERPRETED else "cuda"
        server = launch(model, "--device", device, *flags, env=on_triton({}, IS_INTERPRETED))
        servers.append((server, kills))
        assert_on_triton(server, IS_INTERPRETED)
        assert "Sampling runs in PyTorch" not in server.log
        return server

    yield serve
    for server, kills in servers:
        print(server.log)  # which pytest shows if the test has failed
        if server.process.poll() is None:  # after a crash, the router would replay the requests
            assert server.metric("lorabay_shard_restarts_total") == kills


def complete(server, prompt, adapter=None, **body):
    """Returns the ids of the prompt and the output, and the logprob of each but the first."""
    options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "return_token_ids": True}
    [choice] = server.complete(prompt, adapter, echo=True, logprobs=0, **options | body)["choices"]
    return prompt + choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"][1:])


def assert_matches(completion, prompt, reference, top_k=1):
    """Each logprob must be PEFT's, and each output token among those that PEFT ranks highest."""
    ids, served = completion
    expected = all_logprobs(reference, ids[:-1])
    chosen = expected[range(len(expected)), ids[1:]]
    assert (served - chosen).abs().max() < TOLERANCE
    shortfalls = expected.topk(top_k).values[:, -1] - chosen
    assert shortfalls[len(prompt) - 1 :].max() < TOLERANCE


def assert_batch_matches(server, model, adapters):
    """Sends prompts of several lengths for the adapters and the base model, all at once."""
    adapters = [*adapters, None]
    work = [(adapter, random_prompt(length)) for adapter in adapters for length in PROMPT_LENGTHS]
    work = work[:: 2 if IS_INTERPRETED else 1]
    completions = concurrently(lambda job: complete(server, job[1], job[0]), work)
    references = {adapter: load_peft(model, adapter) for adapter in adapters}
    for (adapter, prompt), completion in zip(work, completions, strict=True):
        assert_matches(completion, prompt, references[adapter])
    with pytest.raises(AssertionError):
        assert_matches(completions[0], work[0][1], references[None])


def test_default_flags_take_the_whole_card_and_are_as_accurate_as_peft(serve, tmp_path):
    """Two layers of an 8B model. The short requests decode beside the long one's chunks."""
    device, dtype = ("cpu", torch.float16) if IS_INTERPRETED else ("cuda", torch.bfloat16)
    model = tmp_path / "model"
    if IS_INTERPRETED:
        tiny_model(model, **LAYERS)
    else:
        torch.manual_seed(0)
        with torch.device(device):
            config = tiny_config(**WIDTHS_OF_8B)
            AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(model)
        tiny_tokenizer().save_pretrained(model)
        torch.cuda.empty_cache()
    torch.set_num_threads(8)
    low_rank = make_adapter(model, tmp_path / "low_rank", strength=0.02, r=16)
    high_rank = make_adapter(model, tmp_path / "high_rank", strength=0.01, r=100, use_dora=True)
    torch.set_num_threads(1)
    work = [(high_rank, 3, 90), (None, 700, 40), (low_rank, 9000, 20)]
    if IS_INTERPRETED:
        work = [(low_rank, 40, 2)]

    server = serve(model, *(["--dtype", "float16"] if IS_INTERPRETED else []))
    if not IS_INTERPRETED:
        free_bytes, card_bytes = torch.cuda.mem_get_info()
        assert free_bytes < card_bytes / 10

    def send(job):
        adapter, length, new_tokens = job
        return complete(server, random_prompt(length), adapter, max_tokens=new_tokens)

    completions = concurrently(send, work)
    assert server.metric("lorabay_shard_restarts_total") == 0
    server.stop()
    for (adapter, _, _), (ids, served) in zip(work, completions, strict=True):
        error, peft_error = logprob_errors(ids, served, model, adapter, dtype, device)
        assert error.mean() < 1.25 * peft_error.mean()
        assert error.max() < 2 * peft_error.max()


def test_a_dense_model_with_sampling_drafts_and_a_grammar(serve, tmp_path):
    model = tiny_model(tmp_path / "model", **LAYERS)
    lora = make_adapter(model, tmp_path / "lora", r=5)
    dora = make_adapter(model, tmp_path / "dora", use_dora=True, modules_to_save=["lm_head"])
    server = serve(model, *SMALL_SERVER)
    assert_batch_matches(server, model, [lora, dora])

    # The second run takes its draft tokens from the first one's output.
    reference = load_peft(model, lora)
    prompt = random_prompt(3 if IS_INTERPRETED else 100)
    sampling = {"temperature": 2, "top_k": 3, "seed": 1, "max_tokens": max(NEW_TOKENS, 10)}
    for _ in range(2):
        completion = complete(server, prompt, lora, **sampling)
        assert_matches(completion, prompt, reference, top_k=3)
    with pytest.raises(AssertionError):
        assert_matches(completion, prompt, reference, top_k=1)
    assert server.metric("lorabay_accepted_draft_tokens_total") > 0

    grammar = {"structured_outputs": {"regex": "[0-9]{2}"}, "ignore_eos": False, "max_tokens": 9}
    ids, _ = completion = complete(server, prompt, lora, **grammar)
    assert re.fullmatch("[0-9]{2}(<eos>)?", tiny_tokenizer().decode(ids[len(prompt) :]))
    assert_matches(completion, prompt, reference, top_k=reference.config.vocab_size)


def test_evictions_and_a_killed_shard_change_no_answer(serve, tmp_path):
    model = tiny_model(tmp_path / "model", **LAYERS)
    adapters = [make_adapter(model, tmp_path / f"rank-{rank}", r=rank) for rank in (2, 17, 5)]
    server = serve(
        model, *SMALL_SERVER, "--max-active-adapters", 2, "--speculative-tokens", 0, kills=1
    )
    assert_batch_matches(server, model, adapters)
    assert server.metric("lorabay_adapter_evictions_total", tier="pool") > 0

    new_tokens = 4 if IS_INTERPRETED else 2000
    with server.stream("a", adapters[1], max_new_tokens=new_tokens) as events:
        first_event = next(events)
        server.shard().kill()
        tokens = response_of_stream([first_event, *events])["details"]["tokens"]
    assert len(tokens) == new_tokens
    prompt = tiny_tokenizer().encode("a")
    ids = prompt + [token["id"] for token in tokens]
    served = torch.tensor([token["logprob"] for token in tokens])
    assert_matches((ids, served), prompt, load_peft(model, adapters[1]))


@pytest.mark.parametrize("format", ["w4a16", "unsloth"], ids=["4-bit", "partly-quantised"])
def test_a_quantised_checkpoint(serve, tmp_path, format):
    original = tiny_model(tmp_path / "original", **quantized.SIZES)
    checkpoint, dequantized = quantized.prepared_or_quantize(format, original, tmp_path)
    adapter = make_adapter(dequantized, tmp_path / "adapter", use_dora=True)
    assert_batch_matches(serve(checkpoint, *SMALL_SERVER), dequantized, [adapter])


@pytest.mark.parametrize(
    ("family", "changes", "targets"),
    [
        ("mixtral", LAYERS, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("qwen3.5", {}, {"target_modules": ["in_proj_qkv", "o_proj"]}),
    ],
    ids=["experts", "hybrid"],
)
def test_a_family(serve, tmp_path, family, changes, targets):
    model = family_model(tmp_path / "model", family, **changes)
    adapter = make_adapter(model, tmp_path / "adapter", **targets)
    assert_batch_matches(serve(model, *SMALL_SERVER), model, [adapter])


def test_a_model_that_runs_through_transformers(serve, tmp_path):
    model = tiny_model(tmp_path / "model", "olmo2", pad_token_id=0, **LAYERS)
    server = serve(model, *SMALL_SERVER)
    assert server.http.get("/info").json()["model_impl"] == "transformers"
    assert_batch_matches(server, model, [make_adapter(model, tmp_path / "adapter")])


def test_an_encoder_embeds_and_classifies(serve, tmp_path):
    model = tmp_path / "model"
    base = pooling.save_model(
        AutoModel, AutoConfig.for_model("bert", **pooling.SIZES | LAYERS), model
    )
    classifier = Classifier.from_pretrained(model, num_labels=3)
    classifier = adapt(classifier, tmp_path / "classifier", task_type="SEQ_CLS")
    server = serve(model, *SMALL_SERVER)
    # On a GPU, these are more prompts than the usual graphs of their size hold.
    texts = ["the lazy dog " * (1 + index % 3) for index in range(2 if IS_INTERPRETED else 40)]
    embeddings = server.pool("/v1/embeddings", input=texts)["data"]
    classes = server.pool("/classify", tmp_path / "classifier", input=texts)["data"]
    for text, embedding, labels in zip(texts, embeddings, classes, strict=True):
        ids = tiny_tokenizer().encode(text, return_tensors="pt")
        expected = torch.nn.functional.normalize(base(ids).last_hidden_state.mean(dim=1))
        pooling.assert_close(torch.tensor(embedding["embedding"]), expected)
        pooling.assert_close(torch.tensor(labels["probs"]), classifier(ids).logits.softmax(dim=1))


def test_an_image_with_lora_on_the_vision_tower(serve, tmp_path):
    model = tmp_path / "model"
    tiny_vision_model(model, "smolvlm")
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "fc1"])
    server = serve(model, *SMALL_SERVER)
    processor = AutoProcessor.from_pretrained(model)
    processor.image_processor.do_image_splitting = not IS_INTERPRETED
    messages = user_message(png(picture(1)))
    body = {"mm_processor_kwargs": {"do_image_splitting": not IS_INTERPRETED}}
    response = server.chat(
        messages, adapter, max_tokens=2, logprobs=True, return_token_ids=True, **body
    )
    assert image_chat_error(response, messages, processor, load_peft(model, adapter)) < TOLERANCE
    assert image_chat_error(response, messages, processor, load_peft(model)) > TOLERANCE
