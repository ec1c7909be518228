"""Pretrained models, from a folder or the Hugging Face hub."""

import contextlib
import errno
import json
import logging
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError

from mams_patches.errors import UserError

log = logging.getLogger(__name__)
TRANSFORMERS = "transformers>=5.27"
_may_download = ContextVar("may_download", default=True)


class Unreachable(UserError):
    """The hub gave no answer, so it will give no other model either."""


class NotDownloaded(Exception):
    """Under `without_downloads`, the model that it names was needed."""


@contextlib.contextmanager
def without_downloads() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_may_download.reset, _may_download.set(False))
        yield


def require_transformers() -> None:
    """An image may come with an older one than pip would install. Under 5.17, GIT's cached captions are wrong."""
    from transformers.utils.versions import require_version

    try:
        require_version(TRANSFORMERS)
    except ImportError:
        found = metadata.version("transformers")
        raise UserError(f"transformers {found} can give wrong captions; run: pip install '{TRANSFORMERS}'") from None


def model_folder(source: str, needed: Sequence[str] = ("*.safetensors",), option: str = "--model") -> Path:
    """The folder `source`, or the cached copy of that hub model, with its config.json and the `needed` patterns.

    The hub is asked only if one of them is missing. `option` is how the user would name a folder instead.
    """
    if Path(source).is_dir():
        return Path(source)
    files = ["*.json", *needed] if needed else ["config.json"]
    with contextlib.suppress(OSError, ValueError):
        cached = Path(snapshot_download(source, allow_patterns=files, local_files_only=True))
        if all(any(cached.glob(pattern)) for pattern in ("config.json", *needed)):
            return cached
    try:
        validate_repo_id(source)
    except errors.HFValidationError as error:
        raise _explained(error, source, f"as {option}") from None
    if not _may_download.get():
        raise NotDownloaded(source)
    try:
        if needed:
            log.info("downloading %s; this happens once", source)
        return Path(snapshot_download(source, allow_patterns=files))
    except Exception as error:  # The hub raises its own, its HTTP client's and built-in errors.
        raise _explained(error, source, f"as {option}") from error


def model_file(source: str, name: str) -> Path:
    """The file `name` of a model in a folder or on the Hugging Face hub."""
    if Path(source).is_dir():
        if not (Path(source) / name).is_file():
            raise UserError(f"{source} has no {name}")
        return Path(source) / name
    try:
        return Path(hf_hub_download(source, name, local_files_only=not _may_download.get()))
    except errors.RemoteEntryNotFoundError as error:
        raise UserError(f"{source} has no {name} on the Hugging Face hub; choose a model that has one") from error
    except Exception as error:
        if isinstance(error, errors.LocalEntryNotFoundError) and not _may_download.get():
            raise NotDownloaded(source) from None
        raise _explained(error, source) from error


def raise_if_refused(error: Exception, source: str) -> None:
    """transformers reports weights that the hub refuses as missing, so ask the hub for its reason."""
    if not isinstance(error, OSError) or Path(source).is_dir():
        return
    try:
        get_hf_file_metadata(hf_hub_url(source, "model.safetensors"))
    except errors.RemoteEntryNotFoundError:
        return
    except Exception as reason:
        raise _explained(reason, source) from error


def _explained(error: BaseException, source: str, how: str = "in place of that name") -> UserError:
    """The hub reports most refusals as a missing local file, with the real answer as the cause."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    by_hand = f"run `hf download {source} --local-dir FOLDER`; then copy FOLDER here and give it {how}"
    if isinstance(error, errors.HFValidationError):
        return UserError(f"{source} is no folder, and not of the form of a hub name, OWNER/MODEL; check the path")
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{source}"
        return UserError(f"{source} is a gated model; ask for access at {page}, then run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return UserError(
            f"{source} is no folder, and the Hugging Face hub shows no model of that name. "
            "Check the spelling; a private model needs `hf auth login`"
        )
    if status == 401:
        return UserError(f"the hub refused your token for {source} (401); run `hf auth login`, or mend HF_TOKEN")
    if status == 403:
        return UserError(
            f"{constants.ENDPOINT} forbids the download of {source} (403): your token may not read it, or a proxy or "
            f"mirror does not allow it. Check the token with `hf auth whoami`. Or, where it is allowed, {by_hand}"
        )
    if status is not None:
        return UserError(f"the hub answered {status} for {source}, so it is busy or failing; try again later")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return UserError(
            f"cannot store {source} in {constants.HF_HUB_CACHE}: {error.strerror}. Set HF_HUB_CACHE to another folder"
        )
    cause = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    return Unreachable(
        f"{source} is not on this machine, and the hub cannot be reached ({cause}). Where there is a network, {by_hand}"
    )


def read_model_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}; give a model's whole folder") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from None


def load_pretrained(kind: Any, folder: Path | str, **options: Any) -> Any:
    """`kind.from_pretrained` without its chatter, and an error where it would leave a tensor random."""
    from transformers.utils import logging as display

    require_transformers()
    with contextlib.ExitStack() as quiet:
        quiet.callback(display.set_verbosity, display.get_verbosity())
        display.set_verbosity_error()
        without_bar = display.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        quiet.callback(display.set_tqdm_hook, without_bar)
        try:
            model, loading = kind.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **options)
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise_if_refused(error, str(folder))
            raise UserError(f"cannot load the weights in {folder}: {str(error).splitlines()[0]}") from error
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False)
