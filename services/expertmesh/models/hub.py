"""Finds a model's files: in a folder, in the hub's cache, or on the hub."""

from contextlib import suppress
from pathlib import Path

from expertmesh.core.errors import ModelError, first_line
from expertmesh.models.checkpoint import Checkpoint, read_json
from expertmesh.models.families import family_of

SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
WEIGHT_FILES = ["model*.safetensors"]


def open_checkpoint(model: str) -> Checkpoint:
    """A model that is already in the cache is opened without contacting the hub."""
    path = Path(model).expanduser()
    if path.is_dir():
        return Checkpoint(path)
    if path.exists():
        raise ModelError(
            f"{model} is a file; give the folder that holds config.json and the safetensors files"
        )
    if model.startswith((".", "/", "~")):
        raise ModelError(f"the folder {model} does not exist")
    with suppress(ModelError):
        return Checkpoint(_snapshot(model, SMALL_FILES + WEIGHT_FILES, cached=True))
    config = read_json(_snapshot(model, ["config.json"]) / "config.json")
    family_of(config).spec(config)  # refuses a model before its weights are downloaded
    return Checkpoint(_snapshot(model, SMALL_FILES + WEIGHT_FILES))


def _snapshot(model: str, files: list[str], cached: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=files, local_files_only=cached))
    except errors.GatedRepoError:
        raise ModelError(f"{model} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(f"{model} is neither a folder nor a model on the hub; check the name") from None
    except errors.LocalEntryNotFoundError:
        raise ModelError(
            f"{model} is neither a folder nor in the hub's cache, and the hub did not provide it; "
            "check the name and the connection"
        ) from None
    except Exception as error:  # the disk's errors, and those of whichever HTTP client the library uses
        raise ModelError(f"could not download {model}: {first_line(error)}") from None
