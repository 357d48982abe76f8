"""Finds the repository that a model's id names."""

from pathlib import Path

from lorabay.model_loader.gguf.parts import part_names
from lorabay.model_loader.gguf.repository import GGUFRepository
from lorabay.model_loader.repositories import (
    HubRepository,
    LocalRepository,
    Repository,
    S3Repository,
)
from lorabay.utils.errors import StartupError


def open_repository(
    model_id: str, revision: str | None = None, scratch: Path | None = None, is_on_s3: bool = False
) -> Repository:
    """`scratch` takes the files of a model on S3, and those that are derived from a GGUF file."""
    path = Path(model_id)
    is_gguf = model_id.lower().endswith(".gguf")
    if is_on_s3:
        assert scratch
        if not is_gguf:
            return S3Repository(model_id, scratch)
        address, _, name = model_id.rpartition("/")
        return GGUFRepository(S3Repository(address, scratch), part_names(name), scratch)
    if model_id and path.is_dir():
        return LocalRepository(path)
    if not is_gguf:
        return HubRepository(model_id, revision)
    if path.exists():
        return GGUFRepository(LocalRepository(path.parent), part_names(path.name), scratch)

    owner, *others = model_id.split("/", maxsplit=2)
    if len(others) < 2 or not owner[:1].isalnum() or path.parent.is_dir():
        raise StartupError(f"there is no file {model_id!r}; one on the Hub is OWNER/NAME/FILE.gguf")
    repository, name = others
    names = part_names(name)
    source = HubRepository(f"{owner}/{repository}", revision, first_file=names[0])
    return GGUFRepository(source, names, scratch)
