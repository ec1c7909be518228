import torch

from mams_patches.models.weights import read_weights
from mams_patches.training.checkpoints import chosen_checkpoint
from mams_patches.training.run import open_run
from mams_tools.train.planning import Request
from mams_tools.train.training import train
from support.backbones import micro


def test_probe_text_changes_training_and_checkpointing_does_not(manifests, tmp_path):
    def weights(name, **changes):
        settings = micro("mplug2").settings | {"steps": 2, **changes}
        train(Request(tmp_path / name, manifests("videos"), "mplug2", "mams", "tiny", settings=settings))
        return read_weights(chosen_checkpoint(open_run(tmp_path / name)).weights)

    def same(first, second):
        return all(torch.equal(tensor, second[name]) for name, tensor in first.items())

    default = weights("default")
    assert same(default, weights("checkpointed", probe_text="prompt", gradient_checkpointing=True))
    assert not same(default, weights("literal", probe_text="caption"))
