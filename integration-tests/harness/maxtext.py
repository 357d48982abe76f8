"""A PEFT adapter in MaxText's layout, written by Orbax itself."""

import shutil

import torch
from safetensors.torch import load_file

MODULES = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}


def kernels_of(folder, head_dim):
    """By module and factor, as MaxText's converter lays them out."""
    tensors, kernels = load_file(folder / "adapter_model.safetensors"), {}
    for module, name in MODULES.items():
        a, b = (
            [tensors[key] for key in sorted(tensors) if f"{name}.lora_{factor}" in key]
            for factor in "AB"
        )
        if not a:
            kernels[module] = {"lora_a.kernel": None, "lora_b.kernel": None}
            continue
        a, b = torch.stack(a), torch.stack(b)
        if module == "out":
            a = torch.einsum("lrhd->hldr", a.unflatten(2, (-1, head_dim)))
            b = torch.einsum("lor->olr", b)
        else:
            a = torch.einsum("lri->ilr", a)
            b = torch.einsum("lhdr->rlhd", b.unflatten(1, (-1, head_dim)))
        kernels[module] = {"lora_a.kernel": a, "lora_b.kernel": b}
    return kernels


def save_orbax(kernels, peft_folder, folder, mlp=None, **storage):
    """In bfloat16. `storage` is Orbax's `use_ocdbt` and `use_zarr3`."""
    import jax
    import orbax.checkpoint as ocp

    jax.config.update("jax_platforms", "cpu")
    layers = {"self_attention": kernels, "mlp": {"wo": {"lora_a.kernel": mlp}}}
    layers = jax.tree.map(lambda own: jax.numpy.array(own.numpy(), "bfloat16"), layers)
    state = {"step": 0, "params": {"params": {"decoder": {"layers": layers}}}, "opt_state": {}}
    handler = ocp.PyTreeCheckpointHandler(**{"use_ocdbt": True, "use_zarr3": True} | storage)
    with ocp.CheckpointManager(folder, item_handlers={"items": handler}) as manager:
        manager.save(0, args=ocp.args.Composite(items=ocp.args.PyTreeSave(state)))
    shutil.copy(peft_folder / "adapter_config.json", folder)
    return folder
