"""Loads transformers' module, and chooses the fastest way of running it that proves exact."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from lorabay.models.cache import PagedSpec
from lorabay.models.generic.adapted import layer_of, takes_any_rows
from lorabay.models.generic.batched import Batched, take_weights
from lorabay.models.generic.comparison import (
    Trial,
    choose_stepping,
    in_float32,
    take_turns,
    whole_passes,
)
from lorabay.models.generic.loading import context_length, describe, load_module, refusing
from lorabay.models.generic.longrope import follow_requests
from lorabay.models.generic.one_by_one import OneByOne
from lorabay.models.generic.packing import ATTENTION, CannotPack
from lorabay.models.generic.rehearsal import Rehearsal
from lorabay.models.generic.stepping import UNCACHED_CONTEXT
from lorabay.models.generic.survey import survey
from lorabay.models.protocol import Model
from lorabay.models.sites import Sites
from lorabay.models.tensors import Tensors
from lorabay.ops.matrix import Format


@torch.no_grad()
def load(config: Any, files: Sequence[Path], tensors: Tensors, format: Format) -> Model:
    module = load_module(config, files, tensors, format.dtype).to(format.device)
    with refusing("transformers cannot run the model"):
        whole_passes(module, [[1, 2]])  # RWKV rescales its weights in its first pass
    with in_float32(module):
        trial = Trial.of(module)
        stepping = choose_stepping(module, trial)
    with refusing(f"transformers cannot run the model in {format.dtype}"):
        sites = survey(module, lambda: take_turns(stepping, trial.texts), trial.logits[0].shape[1])
        specs = stepping.cache_specs()
    reason = "that needs a native family, and transformers runs this model"
    sites = replace(sites, task=sites.task.refusing(reason).telling(image_refusal=reason))
    short_context = follow_requests(module)
    context = min([context_length(config, short_context), *_positions(module)])
    try:
        batched = _batched(Rehearsal(module, trial), sites, context, format)
        return replace(batched, short_context=short_context)
    except CannotPack as reason:
        logger.info(
            "transformers runs one request at a time, {}. They cannot share a pass: {}",
            stepping.goes_on,
            reason,
        )
    if stepping.goes_on == "from the start":
        context = min(context, UNCACHED_CONTEXT)
        sites = replace(sites, can_start_midway=False)
    return OneByOne(stepping, sites, context, specs, short_context)


def _positions(module: Any) -> Iterator[int]:
    """RoBERTa's begin after the id of its padding."""
    for name, layer in module.named_modules():
        padding = getattr(layer, "padding_idx", None)
        if name.endswith("position_embeddings") and padding is not None:
            yield len(layer.weight) - padding - 1


def _batched(rehearsal: Rehearsal, sites: Sites, context: int, format: Format) -> Batched:
    if not (module := rehearsal.module)._can_set_attn_implementation():
        raise CannotPack("it has no attention that can be replaced")
    try:
        module.set_attn_implementation(ATTENTION)
        with in_float32(module):
            rehearsal.compare()
            aligned = rehearsal.aligned(sites)
    except Exception as error:
        module.set_attn_implementation("eager")
        raise CannotPack(error if isinstance(error, CannotPack) else describe(error)) from error
    logger.info("transformers runs requests in batches, which gave the same as one at a time")
    mixable = {site.index for site in aligned if takes_any_rows(layer_of(module, site))}
    plain = [site for site in aligned if site.index not in mixable]
    sites, weights = take_weights(module, sites, plain, format)
    specs = [PagedSpec(heads) for heads in rehearsal.heads]
    return Batched(module, sites, context, specs, weights, mixable)
