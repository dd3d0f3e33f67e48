"""Downloads files from the Hugging Face hub, through the hub's cache."""

from collections.abc import Sequence
from pathlib import Path

from data_pipelines.errors import UserError

_MAX_TIMEOUT_SECONDS = 86_400
MODEL_PREFIX = "hf://"


def clamp_timeouts() -> None:
    """Clamps the hub's timeouts, since its HTTP client overflows on one of more than 24 days."""
    from huggingface_hub import constants  # late, as local models do not need it

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def download_file(repository: str, file: str) -> Path:
    """Returns the local path of `file` in `user/name[@revision]`, downloading it unless cached.

    Raises:
        UserError: The download failed. The message is a clause for the caller to complete.
    """
    import huggingface_hub  # late, as local models do not need it

    name, _, revision = repository.partition("@")
    revision = revision or "main"
    cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    clamp_timeouts()
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # errors of the hub, the HTTP client and the disk
        raise UserError(
            f"{name} could not be downloaded ({type(error).__name__}). Check the network, or fetch "
            f"{get_file_url(repository, file)} elsewhere"
        ) from error


def get_file_url(repository: str, file: str) -> str:
    name, _, revision = repository.partition("@")
    return f"https://huggingface.co/{name}/resolve/{revision or 'main'}/{file}"


def download_model(model: str, files: Sequence[str]) -> Path:
    """Downloads `files` of `hf://user/name[@revision]`, and returns their cached directory."""
    import huggingface_hub  # late, as local models do not need it

    name, _, revision = model.removeprefix(MODEL_PREFIX).rstrip("/").partition("@")
    clamp_timeouts()
    try:
        for file in files:
            path = huggingface_hub.hf_hub_download(name, file, revision=revision or None)
            directory = Path(path).parent
            revision = directory.name  # the commit, so that all files are of one version
    except Exception as error:  # errors of the hub, the HTTP client and the disk
        raise UserError(
            f"{model} could not be downloaded ({type(error).__name__}). Check the network, that "
            f"https://huggingface.co/{name} has a {files[0]} and, if it is private, `hf auth "
            "login`."
        ) from error
    return directory
