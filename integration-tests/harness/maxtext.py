"""Saves a PEFT adapter in MaxText's layout, with Orbax itself."""

import shutil

import torch
from safetensors.torch import load_file

MODULES = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}


def kernels_of(directory, head_dim):
    """Returns the LoRA factors by module, as MaxText's converter lays them out."""
    tensors = load_file(directory / "adapter_model.safetensors")
    kernels = {}
    for module, name in MODULES.items():
        a = [tensors[key] for key in sorted(tensors) if f"{name}.lora_A" in key]
        b = [tensors[key] for key in sorted(tensors) if f"{name}.lora_B" in key]
        if not a:
            kernels[module] = {"lora_a.kernel": None, "lora_b.kernel": None}
            continue
        a = torch.stack(a)
        b = torch.stack(b)
        if module == "out":
            a = torch.einsum("lrhd->hldr", a.unflatten(2, (-1, head_dim)))
            b = torch.einsum("lor->olr", b)
        else:
            a = torch.einsum("lri->ilr", a)
            b = torch.einsum("lhdr->rlhd", b.unflatten(1, (-1, head_dim)))
        kernels[module] = {"lora_a.kernel": a, "lora_b.kernel": b}
    return kernels


def save_orbax(kernels, peft_directory, directory, mlp=None, **storage):
    """Saves a checkpoint in bfloat16. `storage` is Orbax's `use_ocdbt` and `use_zarr3`."""
    import jax
    import orbax.checkpoint as ocp

    jax.config.update("jax_platforms", "cpu")
    layers = {"self_attention": kernels, "mlp": {"wo": {"lora_a.kernel": mlp}}}
    layers = jax.tree.map(lambda tensor: jax.numpy.array(tensor.numpy(), "bfloat16"), layers)
    state = {"step": 0, "params": {"params": {"decoder": {"layers": layers}}}, "opt_state": {}}
    handler = ocp.PyTreeCheckpointHandler(**{"use_ocdbt": True, "use_zarr3": True} | storage)
    with ocp.CheckpointManager(directory, item_handlers={"items": handler}) as manager:
        manager.save(0, args=ocp.args.Composite(items=ocp.args.PyTreeSave(state)))
    shutil.copy(peft_directory / "adapter_config.json", directory)
    return directory
