"""The two captioning scripts of upstream's README, with only paths, sizes and device settings changed."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def readme(inputs, tmp_path):
    def run(name, dataset, checkpoint, ranks, *flags):
        out = tmp_path / name
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        text = (inputs.checkout / "scripts" / f"{name}_videocaption.sh").read_text()
        for pattern, value in {
            r"(?<=GPU_NUM=)\d+": ranks,
            r"(?<=checkpoint_dir=).*": checkpoint,
            r"(?<=output_dir=).*": out,
            r"(?<=--master_port=)\S+": port,
            r"\S*configs_video/\S+": inputs.config("readme.yaml", dataset, batch_size_train=2),
            "bert-large-uncased": inputs.bert,
            "--do_amp": " ".join(["--do_amp", "--mams-workers 1", *flags]),
        }.items():
            text, found = re.subn(pattern, str(value), text)
            assert found, pattern
        tools = tmp_path / f"{name}-tools"  # a path without Java, which takes ten seconds to start
        tools.mkdir()
        for tool in ("mkdir", "tee"):
            (tools / tool).symlink_to(shutil.which(tool))
        node = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}
        environment = os.environ | node | {"PATH": f"{Path(sys.executable).parent}:{tools}"}
        options = {"cwd": inputs.checkout, "env": environment, "capture_output": True, "text": True, "timeout": 600}
        done = subprocess.run([shutil.which("sh"), "-c", text], **options)
        assert "Training time" in done.stdout, done.stderr + done.stdout[-6000:]  # tee hides the exit status
        return out

    return run


def scored(out, epoch):
    rows = json.loads((out / "result" / f"caption_result_{epoch}.json").read_text())
    return {row["video_id"]: row["pred_caption"] for row in rows}, len(rows)


@pytest.mark.parametrize(
    ("dataset", "flags"),
    [
        ("msrvtt", ()),
        pytest.param("msvd", (), marks=pytest.mark.slow),
        pytest.param("msrvtt", ("--mams-method mams-adaptive",), marks=pytest.mark.slow),
        pytest.param(
            "msvd", ("--mams-method mams", "--mams-engine deepspeed --mams-zero-stage 2"), marks=pytest.mark.slow
        ),
    ],
)
def test_two_ranks_finetune_and_one_evaluates_the_result(readme, checkpoint, dataset, flags):
    trained = readme("run", dataset, checkpoint, 2, *flags)
    captions, count = scored(trained, "epoch0")
    assert len(captions) == count == 3  # The sampler's padding is not scored.
    before, after = (torch.load(path)["model"] for path in (checkpoint, trained / "checkpoint_best.pth"))
    assert not torch.equal(before["visn_emb_norm.weight"], after["visn_emb_norm.weight"])
    assert any(name.startswith("mams.small.") for name in after) == bool(flags)

    evaluated = readme("inference", dataset, trained / "checkpoint_best.pth", 1, *flags[:1])
    assert scored(evaluated, "zeroshot") == (captions, 3)
    assert "val_CIDEr" in json.loads((evaluated / "log.txt").read_text())
