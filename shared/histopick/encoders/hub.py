"""Models on the Hugging Face hub."""

from pathlib import Path

from histopick.encoders.parts import LIBRARY_CONFIGS
from histopick.errors import InputError

HUB_PREFIX = "hf:"
HUB_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def download(repository: str) -> Path:
    for weights in HUB_WEIGHTS:
        shards = weights.removesuffix(".index.json").replace(".", "-*-of-*.")
        patterns = [weights, shards] if weights.endswith(".json") else [weights]
        folder = _snapshot(repository, *patterns)
        if (folder / weights).is_file():
            return folder / weights
    raise InputError(f"{HUB_PREFIX}{repository} has no model.safetensors or pytorch_model.bin.")


def download_configs(repository: str) -> Path:
    """Download a model's configs, and return the place of its `config.json`."""
    return _snapshot(repository) / LIBRARY_CONFIGS[0]


def _snapshot(repository: str, *patterns: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    name = HUB_PREFIX + repository
    try:
        return Path(snapshot_download(repository, allow_patterns=[*LIBRARY_CONFIGS, *patterns]))
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Request access on its Hugging Face page, then set HF_TOKEN."
        ) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise InputError(
            f"{name} is not on the Hugging Face hub. Check the spelling (hf:OWNER/NAME), "
            "and set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # each of the hub's transports has its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{name} could not be downloaded ({cause}). "
            "Check the network and the space for HF_HOME, or give a folder that holds it."
        ) from None
