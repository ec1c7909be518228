"""The int8 model against transformers'. With exact layers in place of the packed ones, only rounding may differ."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mams
from mams_patches.models import glance, kernels
from mams_patches.models.kernels import PackedLinear, has_packed_int8
from mams_patches.models.options import Wording
from mams_patches.smolvlm import model, packed
from mams_patches.smolvlm.model import FrameEncoder, Parts, processor_settings, resized
from mams_patches.smolvlm.packed import PackedParts, SharedPromptDecoder, on_all_cores

needs_int8 = pytest.mark.skipif(not has_packed_int8(), reason="needs an x86 CPU with AVX2")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def unrounded(monkeypatch):
    monkeypatch.setattr(packed, "_packed", packed._exact)
    monkeypatch.setattr(packed, "float_type", lambda *_: torch.float32)


@pytest.fixture(scope="module", params=["as it is", "grouped, tied and sharded"])
def source(request, folder, tmp_path_factory):
    if request.param == "as it is":
        return folder
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("other") / "model")
    (copy / "model.safetensors").unlink()
    config = transformers.AutoConfig.from_pretrained(folder)
    config.tie_word_embeddings = True
    config.text_config.update({"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "hidden_size": 36})
    config.text_config.rope_parameters["rope_theta"] = 100.0
    torch.manual_seed(1)
    network = transformers.SmolVLMForConditionalGeneration(config)
    for weight in (each for each in network.parameters() if each.ndim == 1):  # Norms and biases start out alike.
        weight.data += torch.randn_like(weight) / 4
    network.save_pretrained(copy, max_shard_size="50KB")
    return copy


def prepared(parts, frames):
    """Videos whose prompts differ in length."""
    chosen = [frames["busy"], frames["four"][::3], frames["two"][:1]]
    return [parts.prepare(mams.ChosenFrames(each, [9.5 * n for n in range(len(each))], 90.5)) for each in chosen]


@pytest.mark.parametrize("by_head", [False, True])
def test_the_encoder_is_transformers_own(source, frames, unrounded, by_head, monkeypatch):
    monkeypatch.setattr(packed, "attends_by_head", lambda: by_head)
    reference, pictures = Parts.load(source, "fp32", torch.device("cpu")), list(frames["busy"])
    for layer in reference.encoder.vision.encoder.layers:
        layer.mlp.activation_fn = torch.nn.GELU()
    for side in (24, 32):
        theirs = FrameEncoder(reference.model, processor_settings(source), side)
        theirs.longest_edge = side  # A picture of this size is not resized at all.
        small = [resized(picture, (side, side)) for picture in pictures]
        torch.testing.assert_close(PackedParts(source, side).encoder(small), theirs(small), atol=5e-3, rtol=0)


def test_transformers_encoder_gives_the_same_tokens_head_by_head(folder, frames, monkeypatch):
    calls = []
    monkeypatch.setattr(model, "quantize_linear_layers", lambda _: None)
    monkeypatch.setattr(model, "attention_by_head", lambda *qkv: calls.append(1) or kernels.attention_by_head(*qkv))

    def tokens(by_head):
        monkeypatch.setattr(model, "attends_by_head", lambda: by_head)
        encoder = Parts.load(folder, "fp32", torch.device("cpu")).encoder
        encoder.quantize()
        return encoder(frames["busy"])

    fused = tokens(False)
    assert not calls
    torch.testing.assert_close(tokens(True), fused, atol=1e-4, rtol=1e-4)
    assert calls


@pytest.mark.parametrize("wording", [Wording("full", max_tokens=40, beams=3), Wording(beams=1), Wording(beams=4)])
def test_the_captions_are_transformers_own(source, frames, unrounded, wording, monkeypatch):
    monkeypatch.setattr(packed, "_MOST_AT_ONCE", 100)
    reference, ours = Parts.load(source, "fp32", torch.device("cpu"), resolution=24), PackedParts(source, 24)
    ours.encoder = reference.encoder
    # With many ends, the videos leave the batch at different steps.
    ours.ends = reference.adapter.ends = [*ours.ends, *range(20, 30)]
    expected = reference.captions(prepared(reference, frames), wording)
    assert ours.captions(prepared(ours, frames), wording) == expected and len(set(expected)) > 1


@needs_int8
@pytest.mark.parametrize("shape", [(1, 30, 7), (3, 576, 960), (300, 768, 200)])
def test_a_packed_layer_does_not_saturate_and_keeps_each_tokens_range(shape):
    count, inputs, outputs = shape
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).sign(), torch.randn(outputs)  # Each weight is at its row's limit.
    tokens = (torch.randn(count, inputs).sign() + torch.rand(count, 1)) * torch.logspace(0, 4, count)[:, None]
    exact, layer = torch.nn.functional.linear(tokens, weight, bias), PackedLinear(weight.split(5), bias)
    assert ((layer(tokens) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1e-3
    assert torch.equal(layer(torch.zeros(1, inputs))[0], bias)


@needs_int8
@pytest.mark.parametrize("has_vnni", [False, True])
def test_quantised_layers_take_the_place_of_linear_ones(has_vnni, monkeypatch):
    monkeypatch.setattr(kernels, "packs_linear_layers", lambda: not has_vnni)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(40, 24), torch.nn.Linear(24, 16, bias=False))
    exact = layers(tokens := torch.randn(2, 40, 5).mT)
    kernels.quantize_linear_layers(layers)
    assert 0 < (layers(tokens) - exact).norm() / exact.norm() < 0.02


@needs_int8
def test_a_cpu_that_claims_vnni_gets_the_eighth_bit_only_if_its_sums_are_exact(monkeypatch):
    monkeypatch.setattr(kernels, "cpu_has_int8", lambda: True)
    layer = PackedLinear([torch.ones(200, 512)], levels=kernels._weight_levels.__wrapped__())
    tokens = torch.ones(300, 512).index_fill_(1, torch.tensor(0), 0)
    torch.testing.assert_close(layer(tokens), torch.full((300, 200), 511.0))


@needs_int8
def test_the_logits_of_a_video_do_not_depend_on_its_batch(folder, frames):
    parts = PackedParts(folder, None)
    prompts = parts.prompts(prepared(parts, frames), "Why?")

    def second_logits(chosen):
        decoder = SharedPromptDecoder(parts.language, chosen)
        decoder.select(None, torch.arange(len(chosen)).repeat_interleave(2))
        return decoder(torch.tensor([[40], [41]]).repeat(len(chosen), 1))

    assert torch.equal(second_logits(prompts), torch.cat([second_logits([each]) for each in prompts]))


@needs_int8
@pytest.mark.parametrize(
    "change", [{"hidden_act": "relu"}, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}]
)
def test_an_unusual_model_is_left_to_transformers(folder, tmp_path, change):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert isinstance(mams.load(copy, device="cpu", glance="thumbnail").writer.parts, PackedParts)
    config = json.loads((copy / "config.json").read_text())
    config["text_config"] |= change
    (copy / "config.json").write_text(json.dumps(config))
    assert isinstance(mams.load(copy, device="cpu", glance="thumbnail").writer.parts, Parts)


def test_workers_take_one_thread_each_and_leave_torch_as_it_was(set_threads):
    set_threads(2)
    found = on_all_cores(lambda item: (item, torch.get_num_threads()), "abcde")
    assert found == [("a", 1), ("b", 1), ("c", 1), ("d", 1), ("e", 2)]
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    torch.manual_seed(0)
    network = transformers.Dinov2Model(
        transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    )
    network.save_pretrained(folder := tmp_path_factory.mktemp("dino"))
    weights = load_file(folder / "model.safetensors")
    save_file({name: each + torch.randn_like(each) / 9 for name, each in weights.items()}, folder / "model.safetensors")
    return folder


def test_our_dino_is_transformers_own(dino):
    ours, pictures = glance.DinoGlance(str(dino), torch.device("cpu")).class_token, torch.randn(3, 3, 112, 112)
    assert isinstance(ours, glance._Dino)
    torch.testing.assert_close(ours(pictures), transformers.Dinov2Model.from_pretrained(dino)(pictures).pooler_output)


@needs_int8
def test_a_default_caption_imports_no_transformers(folder, dino, videos):
    program = "import atexit, sys, mams_tools.cli as cli; atexit.register(lambda: print(*sys.modules)); cli.main()"
    line = [
        sys.executable,
        "-c",
        program,
        "caption",
        videos["two"],
        "--model",
        folder,
        "--glance",
        dino,
        "--device",
        "cpu",
    ]
    imported = subprocess.run(line, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    assert "mams_patches.smolvlm.packed" in imported and not {"transformers", "torch._dynamo", "sympy"} & set(imported)
