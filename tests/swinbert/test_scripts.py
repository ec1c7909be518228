"""Upstream's training script when it is started directly: its bugs, their switches, its weights and bad input."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mams_patches.data.video import read_frames, write_video
from mams_patches.errors import UserError, exit_status
from mams_patches.files import write_json
from mams_patches.hooks import Hooks
from mams_patches.swinbert import data
from mams_patches.swinbert.data import write_tsv
from mams_patches.swinbert.weights import MASK
from mams_patches.upstream.script import HOOKS_NAME, loaded_script
from swinbert import layout

# The script sets its own filters when it is loaded, and pytest resets them for each test.
pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid", "ignore:'pin_memory'")
WORD = "trans_encoder.bert.embeddings.word_embeddings.weight"


@pytest.fixture(scope="module")
def flags(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return [
        f"--train_yaml={layout.write_data_set(folder / 'train.yaml', clips[:4])}",
        f"--val_yaml={layout.write_data_set(folder / 'val.yaml', clips[16:19])}",
        f"--model_name_or_path={layout.write_bert(folder / 'bert', clips)}",
        *(*layout.SMALL_BERT, *layout.SMALL_INPUT, *layout.SMALL_SWIN, "--mams-swin-weights=none"),
        *("--max_num_frames=4", "--max_seq_length=12", "--max_seq_a_length=12", "--learn_mask_enabled"),
        *("--do_train", "--num_train_epochs=1", "--per_gpu_train_batch_size=4", "--learning_rate=1e-9"),
    ]


@pytest.fixture(scope="module")
def loaded(checkout):
    """Imported once, which takes longer than a run at this size."""
    with loaded_script(checkout, layout.TRAINING_SCRIPT, [], main=False) as script, Hooks() as hooks:
        for name, value in layout.WITHOUT_JAVA.items():
            hooks.set(os.environ, name, value)
        script.shared_configs.shared_video_captioning_config(cbs=True, scst=True)
        script.get_custom_args(script.shared_configs)
        yield script


@pytest.fixture(scope="module")
def main(loaded):
    def run(*arguments):
        with Hooks() as hooks:
            hooks.replace(sys, "argv", ["script", *map(str, arguments)])
            loaded.main(loaded.shared_configs.parse_args())
        script_hooks = getattr(loaded, HOOKS_NAME)
        return SimpleNamespace(weights=script_hooks.captioner.model.state_dict(), trainer=script_hooks.trainer)

    return run


@pytest.fixture
def train(main, flags, tmp_path):
    return lambda *more: main(*flags, f"--output_dir={tmp_path / 'out'}", *more)


@pytest.fixture(scope="module")
def saved(main, flags, tmp_path_factory):
    """A baseline's checkpoint folder, from another seed."""
    out = tmp_path_factory.mktemp("saved") / "with a space"
    main(*flags, f"--output_dir={out}", "--seed=1")
    return out / "checkpoint-1-2"


def same(first, second):
    return torch.allclose(first, second, atol=1e-6)


def test_the_stand_ins_are_gone_once_the_script_has_its_imports(loaded):
    assert not {"apex", "azureml", "ete3", "tensorboardX"} & sys.modules.keys()


def test_accumulated_gradients_are_summed_unless_scaled(train, loaded):
    norms = []

    def step(original, optimizer):
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        norms.append(torch.cat([each.flatten() for each in gradients if each is not None]).norm().item())
        return original(optimizer)

    with Hooks() as hooks:
        hooks.wrap(loaded.AdamW, "step", step)
        for switch in ([], ["--mams-gradient-scale=1"]):
            train("--gradient_accumulation_steps=2", "--max_grad_norm=-1", *switch)
    summed, averaged = norms
    assert summed == pytest.approx(2 * averaged)


def test_zero_needs_its_switch_and_a_frozen_swin_keeps_berts_rate(train):
    deepspeed = ("--mixed_precision_method=deepspeed", "--zero_opt_stage=1", "--deepspeed_fp16")
    assert train(*deepspeed).trainer.engine.name == "DeepSpeed ZeRO-0"
    trainer = train(*deepspeed, "--mams-zero-stage=1", "--freeze_backbone", "--learning_rate=0.01").trainer
    assert trainer.engine.name == "DeepSpeed ZeRO-1"
    assert trainer.schedules[0].base_lrs == [0.01, 0.01]


def test_a_second_run_in_one_folder_does_not_crash_the_restorer(train):
    train()
    assert train().trainer.update == 2


def test_transfer_across_frame_counts_loads_everything_only_with_the_switch(train, saved, caplog):
    trained = torch.load(saved / "model.bin")
    transfer = (f"--pretrained_checkpoint={saved}", "--transfer_method=0", "--max_num_frames=8")
    interpolated = torch.nn.Upsample(scale_factor=2, mode="bilinear")(trained[MASK].view(1, 1, 2, 2)).view(-1, 1)

    published = train(*transfer, "--att_mask_expansion=1").weights
    assert "upstream loads 1 of the" in caplog.text
    assert not same(published[WORD], trained[WORD])
    assert not same(published[MASK], interpolated)

    mended = train(*transfer, "--att_mask_expansion=1", "--mams-mend-transfer", "--mams-method=mams").weights
    assert all(same(mended[name], tensor) for name, tensor in trained.items() if name != MASK)
    assert same(mended[MASK], interpolated)
    assert same(mended[WORD.replace("trans_encoder", "mams.small.0")], trained[WORD])


def test_image_swin_and_bert_weights_are_loaded(train, saved, flags, tmp_path):
    trained = torch.load(saved / "model.bin")
    image = {name.removeprefix("swin.backbone."): each for name, each in trained.items() if name.startswith("swin.")}
    image["patch_embed.proj.weight"] = image["patch_embed.proj.weight"][:, :, 0]
    image |= {name: each[:49] for name, each in image.items() if name.endswith("bias_table")}
    torch.save({"model": image | {"head.bias": torch.zeros(9)}}, tmp_path / "image.pth")
    bert = shutil.copytree(flags[2].partition("=")[2], tmp_path / "bert")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    write_json(bert / "config.json", json.loads((bert / "config.json").read_text()) | sizes)
    state = {name.removeprefix("trans_encoder."): each for name, each in trained.items() if ".img_" not in name}
    torch.save(state, bert / "pytorch_model.bin")
    arguments = ("--pretrained_2d", f"--mams-swin-weights={tmp_path / 'image.pth'}", "--load_partial_weights")

    weights = train(*arguments, f"--model_name_or_path={bert}").weights
    assert all(same(weights[name], trained[name]) for name in (WORD, "swin.backbone.layers.0.blocks.0.attn.qkv.weight"))
    del state["bert.pooler.dense.bias"]
    torch.save(state, bert / "pytorch_model.bin")
    with pytest.raises(UserError, match="lacks 1 of BERT's tensors"):
        train(*arguments, f"--model_name_or_path={bert}")


def test_loading_only_the_mask_is_reported(train, saved, caplog, tmp_path):
    weights, trained = train(f"--pretrained_checkpoint={saved}").weights, torch.load(saved / "model.bin")
    assert "only the mask" in caplog.text
    assert json.loads((tmp_path / "out/log/args.json").read_text())["model_name_or_path"].endswith("bert")
    assert same(weights[MASK], trained[MASK])
    assert not same(weights[WORD], trained[WORD])


def test_evaluation_keeps_mams_flags_and_names_those_that_it_ignores(main, flags, saved, caplog):
    evaluate = (flags[1], "--do_eval", f"--eval_model_dir={saved}")
    with pytest.raises(UserError, match=r"has no MAMS weights.*--mams-from-baseline"):
        main(*evaluate, "--mams-method=mams")
    weights = main(*evaluate, "--mams-method=mams", "--mams-from-baseline", "--num_beams=3").weights
    assert same(weights[WORD.replace("trans_encoder", "mams.small.0")], torch.load(saved / "model.bin")[WORD])
    assert "--num_beams is ignored" in caplog.text
    assert len(layout.predictions(saved)) == 3  # The line list has six rows.


def test_the_switch_to_upstreams_decoder_gives_the_same_file(main, flags, saved, loaded):
    found = {}
    for decoder in ("fast", "upstream"):
        main(flags[1], "--do_eval", f"--eval_model_dir={saved}", f"--mams-decoder={decoder}")
        assert getattr(loaded, HOOKS_NAME).captioner.fast == (decoder == "fast")
        found[decoder] = [best for (best,) in layout.predictions(saved)]
    assert found["fast"] == [row | {"conf": pytest.approx(row["conf"], rel=1e-4)} for row in found["upstream"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("fc.bias"), r"1 missing \(fc.bias\)"),
        (lambda state: state.update(extra=torch.zeros(1)), r"1 unexpected \(extra\)"),
        (lambda state: state.update({"fc.bias": torch.zeros(3)}), r"1 mis-shaped \(fc.bias"),
        (lambda state: state.update(code=SimpleNamespace()), "holds more than tensors"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(main, flags, saved, tmp_path, change, message):
    copy = shutil.copytree(saved.parent, tmp_path / "copy") / saved.name
    change(state := torch.load(saved / "model.bin"))
    torch.save(state, copy / "model.bin")
    with pytest.raises(UserError, match=message):
        main(flags[1], "--do_eval", f"--eval_model_dir={copy}")


def test_video_swin_weights_are_named_and_accounted_for(main, flags, train, tmp_path):
    usual = [flag for flag in flags if "swin-weights" not in flag]
    with pytest.raises(UserError, match=r"kinetics400_22k.pth is missing; download it from https://github.com/Swin"):
        main(*usual, f"--output_dir={tmp_path}")
    torch.save({"state_dict": {"backbone.norm.bias": torch.zeros(32)}}, tmp_path / "part.pth")
    with pytest.raises(UserError, match=r"part.pth does not fit the model: \d+ missing"):
        train(f"--mams-swin-weights={tmp_path / 'part.pth'}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max_num_frames=8", "--mams-method=mams", "--mams-small-frames=3"], "multiple of 2"),
        (["--max_num_frames=5"], "even number"),
        (["--img_res=48"], "multiple of 32"),
        (["--mams-method=mams", "--drop_worst_ratio=0.1"], "drop_worst_ratio"),
        (["--model_name_or_path=bert-base-uncased"], "has no config.json"),
        (["--train_yaml=absent.yaml"], "there is no datasets/absent.yaml"),
        (["--per_gpu_train_batch_size=9"], "do not fill one update"),
        (["--pretrained_checkpoint=absent"], "not a folder with a model.bin"),
        (["--mixed_precision_method=fairscale"], "needs a launcher"),
        (
            ["--load_partial_weights", "--hidden_size=-1", "--intermediate_size=-1", "--num_attention_heads=-1"],
            "no pyt",
        ),
        (["--pretrained_2d", "--mams-swin-weights=absent.pth"], "absent.pth is missing"),
        (["--do_eval", "--eval_model_dir=absent"], "args.json"),
    ],
)
def test_mistakes_get_one_line(train, arguments, message):
    with pytest.raises(Exception, match=message) as raised:
        train(*arguments)
    assert exit_status(raised.value) == 2


def test_an_unreadable_video_is_an_error_even_in_a_worker(train, clips, tmp_path):
    (tmp_path / "bad.mp4").write_text("not a video")
    data_set = layout.write_data_set(tmp_path / "bad.yaml", [*clips[:3], replace(clips[3], video=tmp_path / "bad.mp4")])
    with pytest.raises(UserError, match=r"^\S*bad.mp4 [^\n]*$"):
        train(f"--train_yaml={data_set}", "--num_workers=1")


def test_a_damaged_frame_or_a_missing_index_is_an_error(train, clips, tmp_path):
    data_set = layout.write_data_set(tmp_path / "bad.yaml", clips[:4], stored_frames=4)
    rows = [line.split("\t") for line in (tmp_path / "bad.img.tsv").read_text().splitlines()]
    rows[2][3] = rows[2][3][:40]
    write_tsv(tmp_path / "bad.img.tsv", rows)
    with pytest.raises(UserError, match=r"damaged frame for \S*train-2"):
        train(f"--train_yaml={data_set}")
    (tmp_path / "bad.caption.lineidx").unlink()
    with pytest.raises(UserError, match=r"cannot open \S*bad.caption.lineidx"):
        train(f"--train_yaml={data_set}")


@pytest.mark.parametrize("count", [4, 8, 16])
def test_online_decoding_takes_the_frames_that_upstreams_decoder_takes(loaded, clips, tmp_path, count):
    from src.datasets.data_utils.video_ops import extract_frames_from_video_path

    write_video(tmp_path / "clip.mp4", read_frames(clips[0].video, 12).pixels, 6)
    arguments = (str(tmp_path / "clip.mp4"), 3, count, False, "uniform", False, None, None)
    assert torch.equal(data.extract_frames(*arguments)[0], extract_frames_from_video_path(*arguments)[0])


@pytest.mark.slow
def test_fairscale_trains_and_evaluates_on_two_ranks(checkout, flags, tmp_path):
    command = [sys.executable, layout.TRAINING_SCRIPT, *flags, f"--output_dir={tmp_path}", "--mams-method=mams"]
    command += ["--mixed_precision_method=fairscale", "--per_gpu_train_batch_size=2", "--evaluate_during_training"]
    group = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MAMS_RENDEZVOUS": str(tmp_path / "rendezvous")}
    with ExitStack() as cleanup:
        ranks = []
        for rank in ("0", "1"):
            environment = os.environ | layout.WITHOUT_JAVA | group | {"RANK": rank, "LOCAL_RANK": rank}
            log = cleanup.enter_context((tmp_path / f"rank-{rank}").open("w"))
            ranks.append(subprocess.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=log))
            cleanup.callback(ranks[-1].kill)
        assert [rank.wait(300) for rank in ranks] == [0, 0], (tmp_path / "rank-0").read_text()[-3000:]
    assert "fairscale sharded DDP" in (tmp_path / "rank-0").read_text()
    assert len(layout.predictions(tmp_path / "checkpoint-1-2")) == 3
    assert json.loads((tmp_path / "log/args.json").read_text())["mixed_precision_method"] == "fairscale"
