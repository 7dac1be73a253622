"""timm's weights from the Hugging Face Hub, or a quick answer that they can't be had."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path

from binfeed.core.errors import BinfeedError, describe_os_error, first_line
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import byte_size

_PROMPT_ANSWER_S = 1.0
_SIGN_OF_LIFE_S = 4.0


class WeightsUnavailableError(BinfeedError):
    """A timm model's published weights can't be downloaded."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(
            f"The weights of {model} can't be downloaded: {reason}.\n"
            "To supply them, pass --checkpoint FILE, copy a Hugging Face cache that has them to $HF_HOME, "
            "or export the model elsewhere and use its ONNX file. --untrained needs no weights."
        )


def fetch_weights(model: str, hub_id: str, file_names: Sequence[str]) -> Path:
    """Fetch the first of `file_names` that the repository has. A cached copy needs no network."""
    import huggingface_hub as hub

    repository, _, revision = hub_id.partition("@")
    where = {"repo_id": repository, "revision": revision or None}
    for file_name in file_names:
        if isinstance(cached := hub.try_to_load_from_cache(filename=file_name, **where), str):
            return Path(cached)
    if hub.constants.HF_HUB_OFFLINE:
        raise WeightsUnavailableError(model, "HF_HUB_OFFLINE is set, and they are not in the cache")
    for file_name in file_names:
        try:
            with library_logs_hidden():
                size = _size_on_hub(hub.hf_hub_url(filename=file_name, **where))
                note(f"Downloading the weights of {model}" + (f" ({byte_size(size)})." if size else "."))
                return Path(hub.hf_hub_download(filename=file_name, **where))
        except Exception as error:  # the Hub's HTTP library, and so its errors, change between versions
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status != 404 or file_name == file_names[-1]:
                raise WeightsUnavailableError(model, _reason(error, status, repository)) from error
    raise WeightsUnavailableError(model, "timm names no file for them")


def _reason(error: Exception, status: int | None, repository: str) -> str:
    from huggingface_hub import constants

    if status is not None:
        return f"{constants.ENDPOINT} answered {status} for {repository}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {describe_os_error(error).rstrip('.')}"
    return f"the request to {constants.ENDPOINT} failed ({first_line(error)})"


def _size_on_hub(url: str) -> int | None:
    """Ask for a file's size, and give up within seconds where nothing answers.

    The Hub's own download retries for minutes. A plain short timeout would not do either: a mirror
    may fetch the whole file before it answers. So a slow server gets its time once it shows any life.
    """
    from huggingface_hub import constants, get_hf_file_metadata, get_session

    session = get_session()  # slow to make on a busy machine, so made before the clock starts
    answer = _in_background(lambda: get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size)
    if not wait([answer], _PROMPT_ANSWER_S).done:
        life = _in_background(
            lambda: session.head(constants.ENDPOINT, timeout=2 * _SIGN_OF_LIFE_S).status_code
        )
        wait([answer, life], _SIGN_OF_LIFE_S, return_when="FIRST_COMPLETED")
        if not answer.done():
            if not life.done():
                raise TimeoutError(f"no answer in {_PROMPT_ANSWER_S + _SIGN_OF_LIFE_S:g} s")
            life.result()  # raises if the connection failed
            if not wait([answer], _SIGN_OF_LIFE_S).done:
                note(f"Waiting for {constants.ENDPOINT}, which is up but slow.")
    return answer.result()


def _in_background(request: Callable[[], int | None]) -> Future[int | None]:
    """No timeout covers a DNS look-up, so the request gets a thread that can be left behind."""
    outcome: Future[int | None] = Future()

    def serve() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=serve, daemon=True).start()
    return outcome
