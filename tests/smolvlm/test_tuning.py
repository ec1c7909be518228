"""Fine-tuning the small random SmolVLM."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from huggingface_hub import constants

import mams
from mams.trained import RunModel
from mams_core import Batch
from mams_patches import ranks
from mams_patches.data.manifest import Clip, write_manifest
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.launch import run_on_ranks
from mams_patches.models import glance as reading
from mams_patches.models import kernels
from mams_patches.models import precision as precisions
from mams_patches.models.decoder_only import packed
from mams_patches.models.options import Loading
from mams_patches.smolvlm.model import FrameEncoder
from mams_patches.smolvlm.tuning import attention
from mams_patches.training.checkpoints import chosen_checkpoint
from mams_patches.training.run_trainer import RunTrainer
from mams_tools.export.folder import export
from support import faults, runs
from support.backbones import Micro
from support.engine_cases import run_case, run_cases

IN_FP32 = {"precision": "fp32", "encoder_precision": "fp32"}
MICRO = Micro("smolvlm", "videos", {"glance": "thumbnail", "prompt": "?", "frames": 8, **IN_FP32}, {})
FOUR_MODULES = {"small_frames": (1, 2, 4)}
CAPTIONS = {"still": "Hi. <image>", "two": "a man's T-shirt", "four": "sóng 3.5", "busy": "ok"}


def write_dino(folder, seed):
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(folder)
    return folder


def change_weights(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\2\3\4")


def edit_json(file, edit):
    edit(values := json.loads(file.read_text()))
    file.write_text(json.dumps(values))


@pytest.fixture(scope="module")
def data(videos, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuning") / "manifest.jsonl"
    clips = [Clip(name, "train", (CAPTIONS[name],) * 2, video=video) for name, video in videos.items()]
    write_manifest(path, [*clips, *(replace(clip, id=f"{clip.id} again", split="test") for clip in clips)])
    return path


@pytest.fixture
def train(folder, data, tmp_path):
    def train(method="mams-glance", name="run", weights=folder, **settings):
        settings = (FOUR_MODULES if method == "mams-glance" else {}) | settings
        return runs.train(MICRO, data, tmp_path / name, method, str(weights), **settings)

    return train


@pytest.fixture
def encodings(tmp_path, monkeypatch):
    """The tokens of each frame that is encoded from here on, starting with an empty cache."""
    monkeypatch.setenv("MAMS_CACHE_DIR", str(tmp_path / "cache"))
    made = []

    def counted(encode, *arguments):
        made.extend(tokens := encode(*arguments))
        return tokens

    with Hooks() as hooks:
        hooks.wrap(FrameEncoder, "__call__", counted)
        yield made


@pytest.fixture(scope="module")
def learnt(folder, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("learnt") / "run"
    settings = {"batch_size": 4, "micro_batch": 4, "learning_rate": 0.02, "lora_rank": 16, "captions_per_sample": 1}
    return runs.train_long(MICRO, data, out, "mams-glance", str(folder), steps=80, **FOUR_MODULES, **settings)


@pytest.fixture
def captioner(learnt):
    with RunModel(learnt).open() as opened, torch.no_grad():
        yield opened


def test_captions_come_back_as_they_were_written(learnt, videos):
    found = mams.load(learnt.folder).caption(list(videos.values()))
    assert [each.text for each in found] == list(CAPTIONS.values())
    assert [each.module for each in found] == ["small-1", "small-2", "small-4", "large"]
    assert found[3].times == [0, 2, 4, 6, 8, 10, 12, 14]


@pytest.mark.parametrize("method", ["baseline", "mams", "mams-adaptive", "mams-learned"])
def test_a_run_stores_an_adapter_for_each_module_and_nothing_frozen(train, method):
    run = train(method)
    stored = {name: each for name, each in runs.weights_of(run).items() if not name.endswith("_extra_state")}
    assert all(".lora_" in name or name.startswith("mams.routers.") for name in stored)
    assert any(name.startswith("mams.small.0.") for name in stored) == (method in ("mams", "mams-adaptive"))
    assert all(each.any() for each in stored.values())  # Half of them start at zero.
    assert runs.evaluate(run, metrics=["rouge_l"], tokenizer="python")["videos"] == 4
    with RunModel(run).open() as opened:
        *small, large = (each.language.layers[0].mlp.up_proj.weight for each in opened.generators())
        assert all(each is large for each in small)


def test_packed_captions_get_the_loss_that_transformers_gives_each_alone(captioner):
    adapter, prompter = captioner.adapter, captioner.adapter.prompter
    captions = [[prompter.answer(text) for text in texts] for texts in (("a dog", "two cats", ""), ("x",))]
    tokens, valid = torch.randn(2, 3, 4, 32), torch.tensor([[1, 0, 0], [1, 1, 1]])
    times = {"times": torch.tensor([[3, 0, 0], [1, 70, 90]]), "duration": torch.tensor([5, 99])}
    ours = adapter.loss(adapter.large, Batch.of(tokens, valid, **times, **packed(captions)))
    for row, count in enumerate(valid.sum(1).tolist()):
        prompt, expected = prompter.ids(times["times"][row, :count].tolist(), [5, 99][row], "?", 4), 0
        for caption in captions[row]:
            ids = torch.tensor([prompt + caption])
            inputs = captioner.parts.model.get_input_embeddings()(ids)
            inputs[ids == adapter.config.image_token_id] = tokens[row, :count].flatten(0, 1)
            labels = torch.tensor([[-100] * len(prompt) + caption])
            expected += captioner.parts.model(inputs_embeds=inputs, labels=labels).loss * len(caption)
        assert ours.sums[row].item() == pytest.approx(expected.item(), rel=1e-4)
    assert ours.counts.tolist() == [sum(map(len, each)) for each in captions]


@pytest.mark.parametrize("cached", [0, 295])
def test_attention_in_blocks_is_torch_s(cached):
    query, key, value = torch.randn(2, 6, 300 - cached, 8), torch.randn(2, 2, 300, 8), torch.randn(2, 2, 300, 8)
    mask = (torch.rand(2, 1, 300, 300) > 0.5).tril() | torch.eye(300, dtype=torch.bool)
    ours, _ = attention.in_blocks(None, query, key, value, mask[:, :, cached:], scaling=0.3)
    attend = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(
        ours.transpose(1, 2), attend(query, key, value, mask[:, :, cached:], scale=0.3, enable_gqa=True)
    )


def test_a_run_trains_and_captions_in_bf16(learnt, train, videos):
    further = train(weights=learnt.folder, precision="bf16", steps=2, learning_rate=1e-6, lora_rank=16)
    with RunModel(further, Loading(precision="bf16")).open() as opened:
        assert {each.dtype for each in opened.adapter.large.parameters()} == {torch.bfloat16}
        assert {each.dtype for each in opened.adapter.large.buffers()} == {torch.float32}
    assert mams.load(further.folder, precision="bf16").caption(videos["busy"]).text == CAPTIONS["busy"]


def test_a_frame_s_attention_does_not_depend_on_its_place(captioner):
    tokens, order = torch.randn(1, 8, 4, 32), torch.tensor([7, 2, 0, 5, 1, 6, 4, 3])
    straight, shuffled = (captioner.adapter.probe(Batch.of(each)).attention for each in (tokens, tokens[:, order]))
    torch.testing.assert_close(straight[:, order], shuffled)
    assert straight.sum().item() == pytest.approx(1)
    assert straight.sum(-1).std() > 0.01


def test_a_frame_is_encoded_once_for_all_epochs_methods_and_seeds(train, encodings, videos):
    run = train(epochs=2)
    assert len(encodings) == 1 + 2 + 4 + 8
    train("baseline", "all")
    assert len(encodings) == 4 * 8
    with Hooks() as hooks:
        hooks.replace(reading, "sample_frames", None)
        train("mams-learned", "learned")
        result = runs.evaluate(run, metrics=["rouge_l"], tokenizer="python")
    assert len(encodings) == 4 * 8
    with open(result["predictions"]) as rows:  # noqa: PTH123
        cached = [json.loads(row)["caption"] for row in rows]
    assert [each.text for each in mams.load(run.folder).caption(list(videos.values()))] == cached


@pytest.mark.skipif(not kernels.has_packed_int8(), reason="needs an x86 CPU with AVX2")
def test_a_cpu_without_vnni_packs_int8_and_caches_it_apart(train, encodings, videos, monkeypatch, caplog):
    def encoded(name, precision):
        encodings.clear()
        train("baseline", name, encoder_precision=precision)
        return torch.stack(encodings)

    exact = encoded("exact", "fp32")
    for module in (kernels, precisions):
        monkeypatch.setattr(module, "cpu_has_int8", lambda: True)
    in_8_bits = encoded("with VNNI", "auto")
    for module in (kernels, precisions):
        monkeypatch.setattr(module, "cpu_has_int8", lambda: False)
    kernels._warn_of_slow_int8.cache_clear()
    in_7_bits = encoded("without VNNI", "auto")
    assert 0 < (in_7_bits - exact).norm() < 2.5 * (in_8_bits - exact).norm()  # Its steps are twice as wide.
    run = train("baseline", "asked for", encoder_precision="int8")
    assert len(encodings) == len(exact)
    mams.load(run.folder, precision="int8").caption(videos["two"])
    assert "slower" not in caplog.text
    kernels.Int8Linear(torch.ones(2, 2), None)
    assert "slower" in caplog.text


def test_a_damaged_or_unwritable_cache_changes_nothing(train, encodings, tmp_path, caplog):
    expected = runs.weights_of(train())
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-3])
    runs.assert_same_weights(runs.weights_of(train(name="damaged")), expected)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    runs.assert_same_weights(runs.weights_of(train(name="unwritable")), expected)
    assert caplog.text.count("cannot write to") == 1


def test_the_learned_router_encodes_only_what_it_reads_and_a_small_module_may_read_it_smaller(train, encodings, videos):
    model = mams.load(train("mams-learned", small_frames=2, small_image_size=16).folder)
    for module, tokens in (("small", [1, 1]), ("large", [4] * 8)):
        encodings.clear()
        model.caption(videos["busy"], module=module)
        assert [len(each) for each in encodings] == tokens


def test_the_encoder_can_be_tuned_too(train):
    stored = runs.weights_of(train(tune_encoder=True))
    assert [each.any() for name, each in stored.items() if name.startswith("encoder.") and "lora_B" in name] == [
        True
    ] * 12


def test_a_stopped_run_resumes_to_the_same_weights_and_another_can_start_from_it(train):
    def crash(original, trainer, stop_signal):
        original(trainer, stop_signal)
        if trainer.update == 3:
            raise KeyboardInterrupt

    settings = {"method": "mams-learned", "epochs": 2, "save_every": 3, "captions_per_sample": 1}
    whole = train(name="whole", **settings)
    with Hooks() as hooks, pytest.raises(KeyboardInterrupt):
        hooks.wrap(RunTrainer, "_after_update", crash)
        train(**settings)
    runs.assert_same_weights(runs.weights_of(train(resume=True, **settings)), runs.weights_of(whole))
    further = runs.weights_of(train("baseline", "base"))
    added = runs.weights_of(train("mams", "added", whole.folder.with_name("base"), steps=1, learning_rate=1e-12))
    for name, weight in further.items():
        torch.testing.assert_close(added[name], weight)
        torch.testing.assert_close(added[name.replace("generator.", "mams.small.0.")], weight)


def test_a_run_names_a_base_model_that_has_changed_or_gone(train, folder, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base")
    run = train(weights=base, steps=1)
    change_weights(base)
    with pytest.raises(UserError, match="no longer has the weights"):
        mams.load(run.folder)
    with pytest.raises(UserError, match="no longer has the weights"):
        export(run, tmp_path / "exported")
    assert not (tmp_path / "exported").exists()
    shutil.rmtree(base)
    with pytest.raises(UserError, match="needs the model that was in"):
        mams.load(run.folder)
    assert chosen_checkpoint(run).weights.stat().st_size < (folder / "model.safetensors").stat().st_size / 3


def test_an_export_carries_a_base_model_that_came_from_a_folder(learnt, folder, data, videos, train, tmp_path):
    export(learnt, out := tmp_path / "exported")
    assert runs.files_that_name(tmp_path.parent, out) == []
    with runs.hidden(folder), runs.hidden(learnt.folder), runs.hidden(data.parent):
        assert [each.text for each in mams.load(out).caption(list(videos.values()))] == list(CAPTIONS.values())
    further = train(weights=out, steps=1, learning_rate=1e-12, lora_rank=16)
    assert mams.load(further.folder).caption(videos["two"]).text == CAPTIONS["two"]


@pytest.mark.parametrize("weights", ["whole", "sharded", "pickled"])
def test_an_export_takes_only_what_the_models_need(train, folder, videos, tmp_path, weights):
    base, glance = shutil.copytree(folder, tmp_path / "base"), write_dino(tmp_path / "dino", 0)
    if weights != "whole":
        model = transformers.SmolVLMForConditionalGeneration.from_pretrained(folder)
        (base / "model.safetensors").unlink()
        if weights == "sharded":
            model.save_pretrained(base, max_shard_size="200KB")
        else:
            torch.save(model.state_dict(), base / "pytorch_model.bin")
    for each in (base, glance):
        for name in ("notes.json", "secret_processor_config.json", "private.safetensors"):
            (each / name).write_text('{"key": "hunter2"}')
        edit_json(each / "config.json", lambda config: config.update(_name_or_path="/home/hunter2"))
    run = train(weights=base, glance=str(glance), steps=1)
    assert export(run, out := tmp_path / "exported")["from_captions"] == []
    assert [file for file in out.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []
    expected = mams.load(run.folder).caption(videos["two"], max_tokens=3)
    with runs.hidden(base), runs.hidden(glance):
        assert mams.load(out).caption(videos["two"], max_tokens=3) == expected


def test_a_run_keeps_the_revisions_that_it_was_trained_on(train, folder, videos, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub := tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(name, commit, source):
        snapshot = shutil.copytree(source, hub / f"models--some--{name}" / "snapshots" / (commit * 40))
        (snapshot.parents[1] / "refs").mkdir(exist_ok=True)
        (snapshot.parents[1] / "refs" / "main").write_text(commit * 40)
        return snapshot

    first = publish("base", "a", folder)
    publish("glance", "a", write_dino(tmp_path / "old", 0))
    run = train(weights="some/base", glance="some/glance", steps=1)
    expected = mams.load(run.folder).caption(videos["four"], max_tokens=3)
    change_weights(publish("base", "b", folder))
    publish("glance", "b", write_dino(tmp_path / "new", 1))
    export(run, tmp_path / "exported")
    for model in (run.folder, tmp_path / "exported"):
        assert mams.load(model).caption(videos["four"], max_tokens=3) == expected

    shutil.rmtree(first)
    with pytest.raises(UserError, match=f"hf download some/base --revision {'a' * 40}"):
        mams.load(run.folder)
    publish("base", "c", folder)  # the same weights under another commit
    assert mams.load(run.folder).caption(videos["four"], max_tokens=3) == expected


@pytest.mark.parametrize("changed", ["glance", "processor", "config"])
def test_the_cache_gives_nothing_that_a_changed_model_would_not(train, folder, tmp_path, changed):
    base, glance = shutil.copytree(folder, tmp_path / "base"), write_dino(tmp_path / "dino", 0)

    def weights(name, **settings):
        settings |= {"glance": str(glance), "steps": 1, "warmup": 0, "frames": 2, "batch_size": 2, "micro_batch": 2}
        return runs.weights_of(train("mams-learned", name, base, **settings))

    before = weights("before")
    if changed == "glance":
        write_dino(glance, 1)
    elif changed == "processor":
        edit_json(base / "processor_config.json", lambda each: each["image_processor"].update(image_mean=[0.1] * 3))
    else:
        edit_json(base / "config.json", lambda each: each["vision_config"].update(hidden_act="silu"))
    after = weights("after")
    runs.assert_same_weights(after, weights("uncached", cache_frames=False))
    assert any(not torch.equal(before[name], after[name]) for name in before)


def test_a_setting_stays_text_on_the_card(learnt, tmp_path):
    export(replace(learnt, settings=learnt.settings | {"prompt": "a\n# <b>"}), tmp_path / "out")
    assert '     "prompt": "a\\n# <b>",' in (tmp_path / "out" / "README.md").read_text().splitlines()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "mams", "small_image_size": 16}, "use mams-glance or mams-learned"),
        ({"small_image_size": 20}, "multiple of 16 up to 32"),
        ({"frames": 0}, "frames=0 is refused"),
        ({"from_scratch": True}, "from_scratch=True is refused"),
        ({"batch_size": 8}, "only 4 clips"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, settings, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        train(**settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_ranks_that_route_differently_match_one_process_under_each_engine(folder, data, tmp_path):
    settings = {"steps": 3, "batch_size": 4, "micro_batch": 2}
    run, clips, *_ = runs.untrained(MICRO, data, tmp_path / "run", "mams", str(folder), **settings)
    ranks.start_process_group()
    expected = run_case(run, clips, None, {})["update"]
    engines = {"torch": {}, "fairscale": {"engine": "fairscale"}, "zero-2": {"engine": "deepspeed", "zero_stage": 2}}
    cases = {name: {"settings": {"nproc": 2, **engine}} for name, engine in engines.items()}
    run_on_ranks(2, run_cases, run, clips, None, cases, tmp_path)
    for name in engines:
        found = torch.load(tmp_path / name, weights_only=False)["update"]
        assert (found - expected).norm() <= 1e-4 * expected.norm(), name


@pytest.mark.parametrize(
    "needed", [faults.is_needed_to_caption, pytest.param(faults.is_needed_to_resume, marks=pytest.mark.slow)]
)
def test_each_damaged_file_of_a_run_is_named(command, folder, data, videos, tmp_path, needed):
    run = runs.killed(1, MICRO, data, tmp_path / "run", "mams-glance", str(folder), steps=2, save_every=1).folder

    def use():
        if needed is faults.is_needed_to_resume:
            command("train", "--resume", "--out", run)
        return command("caption", run, videos["two"], "--max-tokens", 3)

    faults.assert_each_file_is_named_or_not_needed(run, use, needed)
