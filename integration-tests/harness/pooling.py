"""Saves tiny embedders and classifiers, and sends pooling requests to a `Driver`."""

import numpy as np
import torch

from harness.driver import Request
from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from lorabay.proto.shard_pb2 import PoolingParams

SIZES = {"vocab_size": VOCABULARY_SIZE, "hidden_size": 72, "intermediate_size": 100}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 100}
MODERNBERT_SIZES = SIZES | {"num_hidden_layers": 3, "local_attention": 20, "pad_token_id": 0}
MODERNBERT_SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "cls_token_id": 0, "sep_token_id": 0}
IDS = [0, *range(40, 70), 1, *range(90, 130), 2]  # RoBERTa's padding is 1


def save_model(model_class, config, directory):
    torch.manual_seed(0)
    model = model_class.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(directory)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(directory)
    return model


def run_pooling(driver, adapters, ids=IDS, start=0, pair_start=None):
    """Runs the adapters in one batch, and returns the pooler's output for each."""
    pooling = PoolingParams(start=start, end=len(ids), pair_start=pair_start)
    spans = [range(len(ids))] if driver.info.is_encoder else []
    requests = [
        Request(ids, 1, handle, pooling=pooling, bidirectional_spans=spans)
        for handle in driver.download_all(adapters)
    ]
    driver.run(requests)
    return [torch.tensor(np.frombuffer(request.pooler_output, np.float32)) for request in requests]


def assert_close(served, expected):
    torch.testing.assert_close(served, expected.detach().flatten(), atol=1e-4, rtol=1e-4)
