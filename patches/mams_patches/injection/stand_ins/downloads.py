"""For upstreams that fetch BERT through an old Hugging Face `file_utils`, which downloads from S3."""

from pathlib import Path
from types import ModuleType
from typing import NoReturn

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks, is_installed
from mams_patches.models.hub import model_file


def provide_download_clients(hooks: Hooks) -> None:
    for package in ("boto3", "botocore", "requests"):
        if not is_installed(package):
            hooks.provide_unused(package)
            if package == "botocore":
                hooks.provide_unused("botocore.exceptions", ClientError=ConnectionError)


def refuse_downloads(hooks: Hooks, file_utils: ModuleType) -> None:
    def refuse(url: str, cache_dir: object = None) -> NoReturn:
        raise UserError(f"upstream's code would download {url}; download it yourself and give its folder")

    hooks.replace(file_utils, "get_from_cache", refuse)


def bert_file(source: str, name: str) -> Path:
    is_old_hub_name = source.startswith("bert-") and not Path(source).exists()
    return model_file(f"google-bert/{source}" if is_old_hub_name else source, name)


def bert_weights(source: str) -> Path:
    is_pickled = (Path(source) / "pytorch_model.bin").is_file()
    return bert_file(source, "pytorch_model.bin" if is_pickled else "model.safetensors")
