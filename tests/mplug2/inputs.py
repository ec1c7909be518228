"""The files that upstream's README asks for, as small as they can be."""

import importlib.util
import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from ruamel.yaml import YAML
from torch import nn

from mams_patches.data.manifest import read_manifest
from mams_patches.data.video import read_frames, write_video
from mams_patches.files import write_json, write_json_lines
from mams_patches.models.text import FROM_CAPTIONS, write_vocabulary

SCRIPT = "video_caption_mplug2.py"
WIDTH, TEXT_LAYERS = 32, 3


@dataclass(frozen=True)
class Inputs:
    folder: Path
    checkout: Path

    @property
    def bert(self):
        return self.folder / "bert"

    @property
    def archive(self):
        return self.folder / "ViT-L-14.tar"

    def config(self, name, dataset="msvd", *, rate=None, epochs=1, **changes):
        """Upstream's file for `dataset`, with our paths and sizes."""
        yaml = YAML(typ="safe")
        config = yaml.load(self.checkout / "configs_video" / f"VideoCaption_{dataset}_large.yaml")
        config |= {f"{split}_file": str(self.folder / f"{split}.jsonl") for split in ("train", "test")}
        config |= {"video_root": str(self.folder / "videos"), "bert_config": str(self.folder / "sizes.json")}
        config |= {"image_res": 28, "model_num_frames": 4, "vision_width": 64, **changes}
        config["schedular"]["epochs"] = epochs
        if rate is not None:
            config["optimizer"] |= {"lr1": rate, "lr2": rate}
            config["schedular"]["warmup_epochs"] = 4
        yaml.dump(config, target := self.folder / name)
        return target

    def arguments(self, config, out):
        berts = (f"--text_{part}={self.bert}" for part in ("encoder", "decoder"))
        return [f"--config={config}", f"--output_dir={out}", *berts, "--do_two_optim", "--min_length=2"]


def make_inputs(folder, checkout, manifest):
    """Four videos with two captions each for training, and three of other topics each for testing."""
    clips = read_manifest(manifest)
    training, test = clips[:4], clips[-3:]
    (folder / "videos").mkdir(parents=True)
    for clip in (*training, *test):
        write_video(folder / "videos" / f"{clip.id}.mp4", read_frames(clip.video, 12).pixels, 6)
    rows = [{"video_id": clip.id, "caption": caption} for clip in training for caption in clip.captions]
    write_json_lines(folder / "train.jsonl", rows * 2)
    write_json_lines(folder / "long.jsonl", rows * 30)
    write_json_lines(folder / "test.jsonl", [{"video_id": clip.id, "golden_captions": clip.captions} for clip in test])

    texts = (f"a video of {row['caption']}" for row in rows)
    words = write_vocabulary(folder / "bert" / "vocab.txt", FROM_CAPTIONS, texts, 100)
    sizes = {"vocab_size": words, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": TEXT_LAYERS, "max_position_embeddings": 32}
    layers = {"encoder_width": WIDTH, "text_encoder_layers": TEXT_LAYERS, "fusion_layers": 1, "text_decode_layers": 2}
    published = json.loads((checkout / "configs" / "config_bert_large_text.json").read_text())
    write_json(folder / "sizes.json", published | sizes | layers)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        _write_bert(folder / "bert", sizes)
        _write_clip_archive(folder / "ViT-L-14.tar", checkout)
    return Inputs(folder, checkout)


def _write_bert(folder, sizes):
    """As the first BERTs were published, with `gamma` and `beta`."""
    from transformers import BertConfig, BertForPreTraining

    state = BertForPreTraining(BertConfig(**sizes)).state_dict()
    state = {name: tensor + 0.02 * torch.randn_like(tensor) for name, tensor in state.items()}
    state["cls.predictions.decoder.weight"] = state["bert.embeddings.word_embeddings.weight"]
    state["cls.predictions.decoder.bias"] = state["cls.predictions.bias"]
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for name, t in state.items()}
    torch.save(old, folder / "pytorch_model.bin")


def _write_clip_archive(target, checkout):
    """Half-precision TorchScript, with the three numbers that OpenAI's archives keep among their weights."""
    source = {"__name__": "clip_model"}
    exec(importlib.util.decode_source((checkout / "models" / "clip" / "model.py").read_bytes()), source)
    state = source["CLIP"](8, 28, 1, 64, 14, 4, 8, 64, 1, 1).half().state_dict()
    state |= {name: torch.tensor(1) for name in ("input_resolution", "context_length", "vocab_size")}
    root = nn.Module()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        holder = root
        for step in path:
            if not hasattr(holder, step):
                holder.add_module(step, nn.Module())
            holder = getattr(holder, step)
        holder.register_buffer(leaf, tensor)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(root).save(str(target))
