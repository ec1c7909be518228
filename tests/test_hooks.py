import sys

import pytest
from torch import nn

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks


class Upstream:
    def method(self):
        return 1

    @classmethod
    def factory(cls):
        return 2


def test_hooks_wrap_and_come_off_without_trace():
    instance, script, model = Upstream(), {"main": lambda: 3}, nn.Sequential(nn.ReLU())
    before = dict(vars(Upstream)), dict(script), model[0]
    with Hooks() as hooks:
        for target, name in ((instance, "method"), (Upstream, "factory"), (script, "main")):
            hooks.wrap(target, name, lambda original: -original())
        hooks.replace(model, "0", nn.Tanh())
        assert (instance.method(), Upstream().method(), instance.factory(), script["main"]()) == (-1, 1, -2, -3)
    assert (dict(vars(Upstream)), script, model[0]) == before
    assert vars(instance) == {}


def test_a_missing_target_raises():
    with pytest.raises(AttributeError, match="cannot hook 'renamed'"):
        Hooks().wrap(Upstream, "renamed", print)


def test_an_unused_package_imports_but_refuses_to_work():
    with Hooks() as hooks:
        hooks.provide_unused("no_such_cloud")
        hooks.provide_unused("no_such_cloud.storage")
        from no_such_cloud.storage import upload

        with pytest.raises(UserError, match="install the package no_such_cloud"):
            upload()
    assert not [name for name in sys.modules if name.startswith("no_such_cloud")]
