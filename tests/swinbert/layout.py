"""Generated clips and weights in the places and formats that upstream's commands expect."""

import base64
import io
import json
import os
import subprocess
import sys

from PIL import Image

from mams_patches.data.video import read_frames
from mams_patches.files import write_json, write_text
from mams_patches.models.text import FROM_CAPTIONS, write_vocabulary
from mams_patches.swinbert.data import write_tsv
from support import processes

TRAINING_SCRIPT = "src/tasks/run_caption_VidSwinBert.py"
INFERENCE_SCRIPT = "src/tasks/run_caption_VidSwinBert_inference.py"
SMALL_BERT = ("--hidden_size=32", "--intermediate_size=64", "--num_attention_heads=2", "--num_hidden_layers=2")
SMALL_INPUT = ("--img_res=32", "--img_feature_dim=16", "--num_workers=0", "--max_gen_length=12")
SMALL_SWIN = (
    *("--mams-swin-width=4", "--mams-swin-heads=1"),
    *("--mams-swin-depths", "2", "1", "1", "1", "--mams-swin-window", "2", "4", "4"),
)
# Without Java on the path, METEOR does not spend ten seconds starting.
WITHOUT_JAVA = {"PATH": "", "JAVA_HOME": ""}


def write_data_set(yaml_file, clips, stored_frames=None):
    """Rows hold the video's path, for upstream's online decoding, or else `stored_frames` JPEG images."""
    keys = [str(clip.video) for clip in clips]
    columns = [[key] for key in keys] if stored_frames is None else [_jpegs(clip, stored_frames) for clip in clips]
    captions = [json.dumps([{"caption": caption} for caption in clip.captions]) for clip in clips]
    rows = {
        "img": [(key, *cells) for key, cells in zip(keys, columns, strict=True)],
        "caption": list(zip(keys, captions, strict=True)),
        "caption_linelist": [(row, n) for row, clip in enumerate(clips) for n in range(len(clip.captions))],
    }
    files = {name: f"{yaml_file.stem}.{name}.tsv" for name in rows} | {"caption_coco_format": f"{yaml_file.stem}.json"}
    for name, content in rows.items():
        write_tsv(yaml_file.with_name(files[name]), content)
    notes = [
        {"image_id": keys[row], "caption": clips[row].captions[n], "id": index}
        for index, (row, n) in enumerate(rows["caption_linelist"])
    ]
    write_json(yaml_file.with_suffix(".json"), {"annotations": notes, "images": [{"id": key} for key in keys]})
    write_text(yaml_file, "".join(f"{name}: {file}\n" for name, file in files.items()))
    return yaml_file


def _jpegs(clip, count):
    cells = ["{}"]
    for pixels in read_frames(clip.video, count).pixels:
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG")
        cells.append(base64.b64encode(encoded.getvalue()).decode())
    return cells


def write_bert(folder, clips):
    """A configuration and a vocabulary of the captions' words."""
    texts = (caption for clip in clips for caption in clip.captions)
    words = write_vocabulary(folder / "vocab.txt", FROM_CAPTIONS, texts, 100)
    write_json(folder / "config.json", {"vocab_size": words})
    return folder


def run_python(checkout, *arguments, status=0, forked=False):
    command, place = [sys.executable, *map(str, arguments)], {"cwd": checkout, "env": os.environ | WITHOUT_JAVA}
    if forked:
        done = processes.run_python(*arguments, **place)
    else:
        done = subprocess.run(command, capture_output=True, text=True, timeout=900, **place)
    assert done.returncode == status, done.stderr[-6000:]
    return done


def predictions(checkpoint):
    """Each video's hypotheses, from the file that upstream's evaluation wrote last."""
    file = max(checkpoint.glob("pred.*.tsv"), key=lambda each: each.stat().st_mtime_ns)
    return [json.loads(line.split("\t")[1]) for line in file.read_text().splitlines()]
