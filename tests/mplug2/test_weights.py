import json
from types import SimpleNamespace

import pytest
import torch

from mams_patches.errors import UserError
from mams_patches.models.weights import read_weights
from mams_patches.mplug2.clip import convert_archive
from mams_patches.training.checkpoints import chosen_checkpoint
from mams_patches.training.run import open_run
from mams_tools.train.planning import Request
from mams_tools.train.training import train
from support.backbones import micro

POSITIONS = "visual.positional_embedding"


@pytest.fixture
def edited(checkpoint, tmp_path):
    def save(change, key="model", **more):
        torch.save({key: change(torch.load(checkpoint)["model"]), **more}, tmp_path / "edited.pth")
        return f"--checkpoint={tmp_path / 'edited.pth'}"

    return save


def test_bert_and_clip_arrive_whole(script, inputs, tmp_path):
    model = script(tmp_path, "--evaluate", "--mams-method=mams").model
    bert, clip = (
        read_weights(path) for path in (inputs.bert / "pytorch_model.bin", inputs.checkout / "ViT-L-14.safetensors")
    )
    for generator in (model, model.mams.small[0]):
        decoder, universal = generator.text_decoder, generator.text_encoder.encoder.layer
        assert decoder.cls.predictions.decoder.weight is decoder.bert.embeddings.word_embeddings.weight
        assert torch.equal(decoder.cls.predictions.decoder.weight, bert["bert.embeddings.word_embeddings.weight"])
        assert torch.equal(universal[2].output.LayerNorm.weight, bert["bert.encoder.layer.2.output.LayerNorm.gamma"])
        assert decoder.bert.embeddings.position_ids.tolist() == [list(range(32))]
        assert 0.9 < universal[1].latents.std() < 1.1
    assert model.mams.small[0].text_decoder.cls.predictions.bias is not model.text_decoder.cls.predictions.bias
    assert torch.equal(model.visual_encoder.visual.conv1.weight[:, :, 0], clip["visual.conv1.weight"].float())
    assert not model.visual_encoder.get_parameter(POSITIONS).any()

    fixed = script(tmp_path, "--evaluate", "--mams-fix-clip-positions").model
    assert torch.equal(fixed.visual_encoder.get_parameter(POSITIONS), clip[POSITIONS].float())


def test_a_pretraining_checkpoint_is_renamed_and_reaches_the_small_module(script, checkpoint, edited, tmp_path):
    def as_pretrained(state):
        state = {name.replace("text_encoder.", "text_encoder.bert."): tensor for name, tensor in state.items()}
        extra = ("fusion_encoder.fusion.encoder.x", "text_encoder.bert.encoder.layer.0.x", "visual_encoder_m.x")
        return state | dict.fromkeys(extra, torch.zeros(1))

    model = script(tmp_path, edited(as_pretrained, "module"), "--mams-method=mams", epochs=0).model
    saved = torch.load(checkpoint)["model"]
    assert all(torch.equal(tensor, saved[name]) for name, tensor in model.mams.small[0].state_dict().items())
    with pytest.raises(UserError, match=r"missing \(text_encoder.encoder"):  # Upstream renames only for training.
        script(tmp_path, edited(as_pretrained, "module"), "--evaluate")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"surprise": torch.zeros(1)}, r"1 unexpected \(surprise\)"),
        (lambda state: {n: t for n, t in state.items() if "latents" not in n}, r"1 missing \(\S+latents\)"),
        (lambda state: state | {"visn_fc.bias": torch.zeros(1)}, r"1 mis-shaped \(visn_fc.bias \[1\] for \[32\]\)"),
        (lambda state: {"other": torch.zeros(1)}, "is not an mPLUG-2 checkpoint"),
    ],
)
def test_a_tensor_that_is_not_accounted_for_stops_the_script(script, edited, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        script(tmp_path, "--evaluate", edited(change))


def test_a_user_can_account_for_a_tensor(script, edited, tmp_path):
    flag = edited(lambda state: state | {"surprise.weight": torch.zeros(1)})
    script(tmp_path, "--evaluate", flag, "--mams-ignore-weights=other,surprise.*")
    assert "val_CIDEr" in (tmp_path / "log.txt").read_text()


def test_a_checkpoint_may_hold_no_objects(script, edited, tmp_path):
    with pytest.raises(UserError, match=r"holds more than tensors: a types\.SimpleNamespace"):
        script(tmp_path, "--evaluate", edited(dict, args=SimpleNamespace()))


def test_evaluating_weights_without_mams_needs_the_flag(script, checkpoint, tmp_path):
    flags = ("--evaluate", f"--checkpoint={checkpoint}", "--mams-method=mams-learned")
    with pytest.raises(UserError, match="has no MAMS weights"):
        script(tmp_path, *flags)
    script(tmp_path, *flags, "--mams-from-baseline")
    assert len(json.loads((tmp_path / "result" / "caption_result_zeroshot.json").read_text())) == 3


def test_only_the_command_opens_the_archive(mams, script, inputs, tmp_path):
    for flag in ("--mams-clip", "--checkpoint"):
        with pytest.raises(UserError, match="mams convert-clip"):
            script(tmp_path, f"{flag}={inputs.archive}")
    done = mams("convert-clip", inputs.archive, "--out", tmp_path / "a.safetensors", "--json", forked=True)
    printed = json.loads(done.stdout)
    assert len(read_weights(tmp_path / "a.safetensors")) == printed["tensors"] > 30


def test_converting_refuses_other_files(checkpoint, tmp_path):
    with pytest.raises(UserError, match="is not a whole TorchScript archive"):
        convert_archive(checkpoint, tmp_path / "a.safetensors")
    with pytest.raises(UserError, match=r"is not a file; upstream publishes it at https://\S+ViT-L-14.tar"):
        convert_archive(tmp_path / "absent.tar", tmp_path / "a.safetensors")


@pytest.mark.parametrize("weights", [None, "absent.pth"])
def test_paper_size_names_its_weights_before_it_starts(inputs, manifests, tmp_path, weights):
    request = Request(
        tmp_path / "run", manifests("videos"), "mplug2", size="paper", weights=weights, settings={"batch_size": 8}
    )
    with pytest.raises(UserError, match=r"http://\S+mPLUG2_Pretrain.pth"):
        train(request)
    assert not request.out.exists()


def test_mams_train_starts_from_clip_and_then_from_that_run(inputs, manifests, tmp_path):
    def trained(name, weights, method, **settings):
        settings = micro("mplug2").settings | {"steps": 1, "learning_rate": 1e-9, **settings}
        train(
            Request(
                tmp_path / name, manifests("videos"), "mplug2", method, "tiny", None, str(weights), settings=settings
            )
        )
        return read_weights(chosen_checkpoint(open_run(tmp_path / name)).weights)

    clip = inputs.checkout / "ViT-L-14.safetensors"
    first = trained("first", clip, "baseline", cache_frames=False, randaug=True)
    wanted = read_weights(clip)["visual.class_embedding"].float()
    torch.testing.assert_close(first["visual_encoder.visual.class_embedding"], wanted)
    second = trained("second", tmp_path / "first", "mams")
    torch.testing.assert_close(
        second["mams.small.0.text_encoder.encoder.layer.0.latents"], first["text_encoder.encoder.layer.0.latents"]
    )
    with pytest.raises(UserError, match=r"does not fit the model: \d+ mis-shaped"):
        trained("third", clip, "baseline", bert=str(inputs.bert))
