"""Models on the Hugging Face hub."""

from pathlib import Path

from histopick.errors import InputError

HUB_PREFIX = "hf:"
HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CONFIG_FILES = ("config.json", "preprocessor_config.json")


def download(repository: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    name = HUB_PREFIX + repository
    try:
        for weights in HUB_WEIGHTS:
            folder = Path(snapshot_download(repository, allow_patterns=[*CONFIG_FILES, weights]))
            if (folder / weights).is_file():
                return folder / weights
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
    raise InputError(f"{name} has no {' or '.join(HUB_WEIGHTS)}.")
