import copy
import json

import pytest
import torch
from transformers import GitConfig, GitForCausalLM

from mams_core import ConfigError, MamsConfig
from mams_patches import git
from mams_patches.errors import UserError

FRAMES = 4
ALL_LARGE = MamsConfig(epsilon=1, within_weight=0, cross_weight=0)


def tiny_git(frames=FRAMES, words=40, **options):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.5}
    vision = {**shape, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    ids = {"vocab_size": words, "bos_token_id": 1, "eos_token_id": 2}
    config = GitConfig(
        vision_config=vision, num_hidden_layers=2, num_image_with_embedding=frames, **ids, **shape, **options
    )
    model = GitForCausalLM(config).eval()
    for embedding in getattr(model.git, "img_temporal_embedding", ()):
        torch.nn.init.normal_(embedding)
    return model


@pytest.fixture
def inputs():
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(3, 40, (6, 5), generator=random).index_fill(1, torch.tensor([0]), 1)
    mask = (torch.arange(5) < torch.tensor([5, 3, 4, 5, 2, 5])[:, None]).long()
    pixels = torch.randn(6, FRAMES, 3, 8, 8, generator=random)
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "pixel_values": pixels,
        "labels": ids.masked_fill(mask == 0, -100),
    }


def test_removing_mams_gives_back_the_original(inputs):
    original, model = tiny_git(), tiny_git()
    members = {name: set(vars(module)) for name, module in model.named_modules()}
    git.attach(model, MamsConfig(epsilon=0.1, small_layers=1))
    assert model(**inputs).loss != original(**inputs).loss
    model.generate(inputs["pixel_values"], max_new_tokens=3, num_beams=2)
    git.remove(model)

    assert type(model) is GitForCausalLM
    assert {name: set(vars(module)) for name, module in model.named_modules()} == members
    assert model.config.to_dict() == original.config.to_dict()
    assert list(model.state_dict()) == list(original.state_dict())
    assert all(
        torch.equal(ours, theirs) for ours, theirs in zip(model.parameters(), original.parameters(), strict=True)
    )
    assert torch.equal(model(**inputs).logits, original(**inputs).logits)
    options = {"pixel_values": inputs["pixel_values"], "max_new_tokens": 5}
    assert torch.equal(model.generate(**options), original.generate(**options))


def test_all_large_gives_the_original_loss_and_gradients(inputs):
    original, model = tiny_git(), git.attach(tiny_git(), ALL_LARGE)
    expected, ours = original(**inputs), model(**inputs)
    torch.testing.assert_close(ours.loss, expected.loss)
    torch.testing.assert_close(ours.logits, expected.logits[:, -5:], atol=1e-4, rtol=1e-4)
    (expected.loss + ours.loss).backward()
    for name, parameter in original.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, parameter.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}])
def test_each_module_generates_as_a_plain_git_on_its_frames(inputs, options):
    pixels, model = inputs["pixel_values"], git.attach(tiny_git())
    git.calibrate(model, [pixels])
    ids, routes = model.generate(pixels, max_new_tokens=6, return_routes=True, **options)
    assert sorted(route.module for route in routes) == ["large"] * 3 + ["small"] * 3
    for video, (ours, route) in enumerate(zip(ids.unflatten(0, (6, -1)), routes, strict=True)):
        plain, state = tiny_git(len(route.frames)), tiny_git().state_dict()
        times = {
            f"git.img_temporal_embedding.{i}": state[f"git.img_temporal_embedding.{t}"]
            for i, t in enumerate(route.frames)
        }
        plain.load_state_dict(state | times, strict=False)
        expected = plain.generate(pixel_values=pixels[video, route.frames][None], max_new_tokens=6, **options)
        assert torch.equal(ours[:, : expected.shape[1]], expected)


def test_the_probe_is_the_first_layers_attention_from_the_start_token(inputs):
    model = git.attach(tiny_git(), ALL_LARGE)
    expected = tiny_git()(**inputs, output_attentions=True).attentions[0].mean(1)[:, FRAMES * 5, : FRAMES * 5]
    probe = model.mams.adapter.probe(model.read_videos(inputs))
    torch.testing.assert_close(probe.attention.flatten(1), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_save_and_load(inputs, tmp_path, tied):
    pixels, model = (
        inputs["pixel_values"],
        git.attach(tiny_git(tie_word_embeddings=tied), MamsConfig.for_method("mams-learned")),
    )
    small = model.mams.small[0]
    assert (small.output.weight is small.embeddings.word_embeddings.weight) == tied
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    model(**inputs).loss.backward()
    optimizer.step()
    git.calibrate(model.eval(), [pixels])
    git.save(model, tmp_path)

    loaded = git.load(tmp_path)
    assert loaded.mams.config == model.mams.config
    assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in loaded.state_dict().items())
    for each in (model, loaded):
        each.mams.configure_inference(inference_share=0.5)
    ours, expected = (each.generate(pixels, max_new_tokens=4, return_routes=True) for each in (loaded, model))
    assert torch.equal(ours[0], expected[0])
    assert ours[1] == expected[1]
    _, report = GitForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]

    (tmp_path / "mams_config.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="newer release"):
        git.load(tmp_path)


def test_a_deep_copy_uses_its_own_weights(inputs):
    model = git.attach(tiny_git(), MamsConfig(epsilon=0.1))
    twin = copy.deepcopy(model)
    twin(**inputs).loss.backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert twin.output.weight.grad is not None


def test_mistakes_are_named(inputs, tmp_path):
    with pytest.raises(UserError, match="num_image_with_embedding"):
        git.attach(tiny_git(None))
    with pytest.raises(UserError, match="not a Linear"):
        git.attach(torch.nn.Linear(1, 1))
    model = tiny_git()
    with pytest.raises(ConfigError, match="small_frames"):
        git.attach(model, MamsConfig(small_frames=FRAMES))
    with pytest.raises(UserError, match="has no MAMS"):
        git.remove(model)
    with pytest.raises(UserError, match="already has MAMS"):
        git.attach(git.attach(model))
    with pytest.raises(UserError, match=f"{FRAMES} frames"):
        model.generate(inputs["pixel_values"][:, :2])
    with pytest.raises(UserError, match="use attach"):
        git.load(tmp_path)


@pytest.mark.parametrize(
    "more",
    [
        lambda inputs: {"position_ids": torch.arange(3, 8)[None]},
        lambda inputs: {"input_ids": None, "inputs_embeds": torch.linspace(-1, 1, 480).view(6, 5, 16).sin()},
        lambda inputs: {"shift_labels": inputs["labels"].flip(0)},
        lambda inputs: {"num_items_in_batch": 100},
    ],
)
def test_keyword_arguments_change_the_loss_as_in_a_plain_git(inputs, more):
    original, model = tiny_git(), git.attach(tiny_git(), ALL_LARGE)
    expected = original(**inputs | more(inputs)).loss
    assert not torch.isclose(expected, original(**inputs).loss)
    torch.testing.assert_close(model(**inputs | more(inputs)).loss, expected)


def test_other_arguments_are_used_or_named(inputs):
    original, model = tiny_git(), git.attach(tiny_git(), ALL_LARGE)
    whole = model(**inputs)
    by_place = (inputs["input_ids"], inputs["attention_mask"], None, inputs["pixel_values"], None, inputs["labels"])
    loss, logits = model(*by_place, return_dict=False, logits_to_keep=2)
    assert torch.equal(loss, whole.loss) and torch.equal(logits, whole.logits[:, -2:])
    larger = inputs | {"pixel_values": torch.randn(6, FRAMES, 3, 12, 12), "interpolate_pos_encoding": True}
    expected = original(**larger | {"labels": None}).logits[:, -5:]
    torch.testing.assert_close(model(**larger).logits, expected, atol=1e-4, rtol=1e-4)
    with pytest.warns(UserWarning, match="ignores output_attentions"):
        model(**inputs, output_attentions=True)
