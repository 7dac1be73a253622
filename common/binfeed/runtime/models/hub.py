"""A model's files from the Hugging Face Hub, or a quick answer that they can't be had."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from binfeed.core.errors import BinfeedError, describe_os_error, first_line
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden


class WeightsUnavailableError(BinfeedError):
    """A model's published weights can't be downloaded."""

    def __init__(
        self, model: str, reason: str, cache: str = "a Hugging Face cache that has them to $HF_HOME"
    ) -> None:
        super().__init__(
            f"The weights of {model} can't be downloaded: {reason}.\n"
            f"To supply them, pass --checkpoint FILE, copy {cache}, "
            "or export the model elsewhere and use its ONNX file. --untrained needs no weights."
        )


def fetch_weights(model: str, hub_id: str, file_names: Sequence[str]) -> Path:
    """Fetch the first of `file_names` that the repository has. A cached copy needs no network."""
    return _fetch(hub_id, file_names, f"the weights of {model}", partial(WeightsUnavailableError, model))


def fetch_settings(model: str, hub_id: str, file_names: Sequence[str]) -> Path:
    """Fetch a file that no checkpoint can replace, such as config.json, as `fetch_weights` does."""
    what = f"{file_names[0]} of {model}"
    way_out = "Check the name, or copy a Hugging Face cache that has it to $HF_HOME."
    return _fetch(
        hub_id, file_names, what, lambda why: BinfeedError(f"Cannot download {what}: {why}. {way_out}")
    )


def same_revision(hub_id: str, fetched: Path) -> str:
    """Give the hub id of the commit that a fetched file is of, so that all a model's files lie together."""
    return f"{hub_id.partition('@')[0]}@{fetched.parent.name}"


def _fetch(hub_id: str, file_names: Sequence[str], what: str, failure: Callable[[str], BinfeedError]) -> Path:
    import huggingface_hub as hub

    repository, _, revision = hub_id.partition("@")
    where = {"repo_id": repository, "revision": revision or None}
    try:
        for file_name in file_names:
            if isinstance(cached := hub.try_to_load_from_cache(filename=file_name, **where), str):
                return Path(cached)
    except ValueError as error:
        raise failure(f"{repository!r} is not the name of a repository") from error
    if hub.constants.HF_HUB_OFFLINE:
        raise failure("HF_HUB_OFFLINE is set, and the cache has no copy")
    for file_name in file_names:
        try:
            with library_logs_hidden():
                note(f"Downloading {what}.")
                # The download itself would retry a refusal for minutes.
                url = hub.hf_hub_url(filename=file_name, **where)
                hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
                return Path(hub.hf_hub_download(filename=file_name, **where))
        except Exception as error:  # the Hub's HTTP library, and so its errors, change between versions
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status != 404 or file_name == file_names[-1]:
                raise failure(_reason(error, status, repository)) from error
    raise failure("no file is named for them")


def _reason(error: Exception, status: int | None, repository: str) -> str:
    from huggingface_hub import constants

    if status is not None:
        return f"{constants.ENDPOINT} answered {status} for {repository}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {describe_os_error(error).rstrip('.')}"
    if "Timeout" in type(error).__name__:
        return f"{constants.ENDPOINT} gave no answer in time (HF_HUB_ETAG_TIMEOUT allows more seconds)"
    return f"the request to {constants.ENDPOINT} failed ({first_line(error)})"
