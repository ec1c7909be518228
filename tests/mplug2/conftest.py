import pytest

from mams_patches.mplug2.clip import convert_archive
from mams_patches.upstream.patching import apply_series
from mams_patches.upstream.script import loaded_script
from mplug2.inputs import SCRIPT, make_inputs
from support.backbones import pristine_copy


@pytest.fixture(scope="session")
def inputs(tmp_path_factory, manifests):
    """With a patched checkout, into which CLIP has been converted."""
    folder = tmp_path_factory.mktemp("mplug2")
    apply_series("mplug2", checkout := pristine_copy("mplug2", folder / "patched"))
    made = make_inputs(folder, checkout, manifests("videos"))
    convert_archive(made.archive, checkout / "ViT-L-14.safetensors")
    return made


@pytest.fixture(scope="session")
def script(inputs):
    """`script(out, *flags, **config)` runs the patched script in this process, and returns its captioner."""

    def run(out, *flags, **config):
        arguments = [*inputs.arguments(inputs.config("config.yaml", **config), out), "--mams-workers=0", *flags]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", "")  # Without Java, METEOR does not spend ten seconds starting.
            with loaded_script(inputs.checkout, SCRIPT, arguments, main=True) as module:
                return module._mams_hooks.captioner

    return run


@pytest.fixture(scope="session")
def checkpoint(script, tmp_path_factory):
    """Saved by the patched script, without MAMS."""
    out = tmp_path_factory.mktemp("out")
    script(out, "--no_prompt")
    return out / "checkpoint_00.pth"
