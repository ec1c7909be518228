"""The release's commands, flags, JSON keys, names and signatures still work. Anything may be added to them."""

import shutil

import pytest

from mams_core import Adapter
from mams_patches.errors import UserError
from release import interface
from release.recorded import INTERFACE, LATER_INTERFACE
from support.backbones import checkout_or_skip

RELEASES = {"0.1": INTERFACE, "07df5d4": LATER_INTERFACE}
MOVED = {
    "mams_patches.runtime.errors": "mams_patches.errors",
    "mams_patches.runtime.scoring": "mams_patches.scoring",
    "mams_patches.runtime.video": "mams_patches.data.video",
}


def pinned(part):
    cases = (
        pytest.param(key, old, id=f"{name}-{key}") for name, each in RELEASES.items() for key, old in each[part].items()
    )
    return pytest.mark.parametrize(("name", "old"), list(cases))


def assert_still_accepted(new, old):
    assert old.keys() <= new.keys()
    for spelling, option in new.items():
        was = old.get(spelling, {"required": False, "takes_value": option["takes_value"], "choices": []})
        assert option["takes_value"] == was["takes_value"], spelling
        assert was["required"] or not option["required"], spelling
        if option["choices"] is not None:
            assert was["choices"] is not None and set(was["choices"]) <= set(option["choices"]), spelling


def assert_keys_are_printed(need):
    with interface.without_java():
        for line, keys in INTERFACE["json_keys"][need].items():
            assert set(keys) - interface.keys(interface.mams(line)) == set(), line


@pinned("options")
def test_options(name, old):
    assert_still_accepted(interface.options()[name], old)


@pinned("script_flags")
def test_the_flags_of_a_patched_script(name, old):
    assert_still_accepted(interface.script_flags(name), old)


@pinned("signatures")
def test_public_names_take_the_calls_that_they_took(name, old):
    module = MOVED.get(name, name)
    names = [name for name in old if "." not in name]
    assert set(names) <= set(interface.public_names(module))
    new = interface.signatures(module, names)
    assert old.keys() <= new.keys()
    for name, was in old.items():
        if was is not None and name != "Model":  # Only `load` makes one, from what was never public.
            assert new[name]["positional"][: len(was["positional"])] == was["positional"], name
            assert set(was["accepted"]) <= set(new[name]["accepted"]), name
            assert set(new[name]["required"]) <= set(was["required"]), name


@pytest.mark.parametrize("release", RELEASES)
def test_an_adapter_need_give_nothing_more(release):
    assert Adapter.__abstractmethods__ <= set(RELEASES[release]["adapter_must_give"])


def test_the_public_user_error_catches_what_commands_raise(stored):
    with pytest.raises(UserError, match="data"):
        interface.mams("evaluate data")


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_json_keys_of_the_commands_that_need_no_checkout(stored):
    interface.write_clip_archive("scratch/clip.tar")
    assert_keys_are_printed("nothing")


def test_json_keys_of_the_commands_that_came_after_the_first_release(stored_later):
    for line, keys in LATER_INTERFACE["json_keys"].items():
        assert set(keys) - interface.keys(interface.mams(line)) == set(), line


def test_json_keys_of_check_baseline(stored):
    checkout_or_skip("swinbert")
    assert_keys_are_printed("swinbert")


def test_json_keys_of_the_commands_on_a_checkout(stored):
    source = checkout_or_skip("univl")
    if not (source / ".git").is_dir():
        pytest.skip("regenerate-patches needs a copy of UniVL's history")
    shutil.copytree(source, "scratch/univl")
    assert_keys_are_printed("univl")


@pytest.mark.slow
def test_json_keys_of_the_demo(stored):
    with interface.short_demo():
        assert_keys_are_printed("time")
