"""Pretrained models, from a folder or the Hugging Face hub."""

import contextlib
import json
import logging
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download
from safetensors import SafetensorError

from mams_patches.errors import UserError

log = logging.getLogger(__name__)
TRANSFORMERS = "transformers>=5.27"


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
        if needed:
            log.info("downloading %s; this happens once", source)
        return Path(snapshot_download(source, allow_patterns=files))
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise UserError(
            f"{source} is no folder, and no model that the Hugging Face hub gives you. "
            "Check the name; a private or gated model needs `hf auth login`"
        ) from None
    except Exception as error:  # The hub raises its own, its HTTP client's and built-in errors.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0]
        raise UserError(
            f"{source} is not on this machine, and could not be downloaded ({cause}). Where there is a network, run "
            f"`hf download {source} --local-dir FOLDER`; then copy FOLDER here and give it as {option}"
        ) from error


def model_file(source: str, name: str) -> Path:
    """The file `name` of a model in a folder or on the Hugging Face hub."""
    if Path(source).is_dir():
        if not (Path(source) / name).is_file():
            raise UserError(f"{source} has no {name}")
        return Path(source) / name
    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # The hub raises its own, its HTTP client's and built-in errors.
        reason = type(error).__name__
        raise UserError(f"{source} is no folder, and the hub did not give its {name} ({reason})") from error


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
            raise UserError(f"cannot load the weights in {folder}: {str(error).splitlines()[0]}") from error
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False)
