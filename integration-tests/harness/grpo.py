"""Trains with TRL's `AsyncGRPOTrainer`, and compares its log-probabilities with a server's.

Only what needs a GPU is replaced. Usage: MODEL OUTPUT_DIR CONFIG_AS_JSON"""

import json
import sys
from itertools import pairwise

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.func import functional_call
from trl.trainer import async_grpo_trainer as grpo

FIELDS = ("token_index", "old_log_probs", "segment_id")
SNAPSHOTS = {}  # The trainable weights at each step.


def tree_attention(module, query, key, value, _, *, tree_kv_index, scaling=None, **segments):
    """Replaces TRL's GPU kernel: each segment attends causally to its path in the prefix tree."""
    outputs = []
    query_bounds = pairwise(segments["tree_cu_seqlens_q"].tolist())
    key_bounds = pairwise(segments["tree_cu_seqlens_k"].tolist())
    for (q_start, q_end), (k_start, k_end) in zip(query_bounds, key_bounds, strict=True):
        path = tree_kv_index[k_start:k_end]
        num_queries = q_end - q_start
        mask = torch.ones(num_queries, len(path), dtype=torch.bool).tril(len(path) - num_queries)
        output = torch.nn.functional.scaled_dot_product_attention(
            query[:, :, q_start:q_end],
            key[:, :, path],
            value[:, :, path],
            mask,
            scale=scaling,
            enable_gqa=True,
        )
        outputs.append(output)
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def reward(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


class Trainer(grpo.AsyncGRPOTrainer):
    """A sample may be some steps old, so it is scored with the weights of each step so far."""

    def compute_loss(self, model, inputs, *arguments, **options):
        trained = {
            name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad
        }
        SNAPSHOTS[self.state.global_step] = trained
        calls = []
        with model.register_forward_pre_hook(
            lambda _, __, call: calls.append(call), with_kwargs=True
        ):
            loss = super().compute_loss(model, inputs, *arguments, **options)
        is_trained = inputs["token_index"] >= 0
        positions, served, samples = (inputs[key][is_trained] for key in FIELDS)
        with torch.no_grad():
            outputs = [
                functional_call(model, weights, (), calls[0]) for weights in SNAPSHOTS.values()
            ]
        differences = torch.stack(
            [output.log_probs.flatten()[positions] - served for output in outputs]
        )
        for sample in samples.unique():
            smallest, step = differences[:, samples == sample].abs().amax(dim=1).min(dim=0)
            print("RESULT", json.dumps([self.state.global_step, int(step), float(smallest)]))
        return loss


if __name__ == "__main__":
    grpo.tree_attention = tree_attention
    grpo.get_peak_flops_per_device = lambda *_: None
    model, output, fields = sys.argv[1:]
    config = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    prompts = [[{"role": "user", "content": f"the quick fox {number}"}] for number in range(64)]
    Trainer(
        model,
        reward,
        grpo.AsyncGRPOConfig(output, **config | json.loads(fields)),
        Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"]),
    ).train()
