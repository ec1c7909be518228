"""A Hugging Face BERT in the layout that UniVL reads, in place of its download from S3."""

import hashlib
import shutil
from pathlib import Path

from mams_patches.files import atomic_path, cache_dir
from mams_patches.injection.stand_ins.downloads import bert_file, bert_weights
from mams_patches.models.weights import read_weights, save_with_torch
from mams_patches.series.locking import hold_cache


def bert_folder(name: str, modules: Path, *, with_weights: bool) -> str:
    """What to pass for `--bert_model name`. UniVL looks in its `modules` folder first, then at the name itself."""
    source = next((str(place.resolve()) for place in (modules / name, Path(name)) if place.exists()), name)
    if Path(source).is_file() or (Path(source) / "bert_config.json").is_file():
        return name
    files = {"vocab.txt": bert_file(source, "vocab.txt"), "bert_config.json": bert_file(source, "config.json")}
    if with_weights:
        files["pytorch_model.bin"] = bert_weights(source)
    identity = [(str(file.resolve()), file.stat().st_mtime_ns) for file in files.values()]
    folder = cache_dir() / "univl-bert" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    hold_cache()
    for target, file in files.items():
        if (folder / target).is_file():
            continue
        if file.suffix == ".safetensors":
            save_with_torch(read_weights(file), folder / target)
        else:
            with atomic_path(folder / target) as partial:
                shutil.copyfile(file, partial)
    return str(folder.resolve())
