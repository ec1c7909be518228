"""What a micro-batch costs beyond the model's own work."""

import pytest
import torch

from mams_core import METHODS, MamsConfig, anchor
from support.counting import Operations, Waits
from support.toy import Captioner, with_mams


def build(**settings):
    torch.manual_seed(0)
    return with_mams(Captioner(6), MamsConfig(**settings))


def batch_for(model):
    return model.encode(torch.randn(8, 6, 2, 8), None, caption=torch.randint(1, 9, (8, 5)))


def cost(model, anchored=True):
    if not anchored:
        model.mams._anchor = lambda: lambda loss: loss
    with Operations() as counted:
        model.mams(batch_for(model)).total.backward()
    return counted.count, counted.zeros


def test_one_rank_that_uses_every_module_builds_no_anchor():
    models = build(), build()
    for model in models:
        torch.manual_seed(0)
        model.cost = cost(model, anchored=model is models[0])
    assert models[0].cost == models[1].cost


def test_one_rank_gives_an_idle_module_its_zeros_once_an_update():
    model, plain = build(epsilon=1), build(epsilon=1)
    idle = sum(parameter.numel() for parameter in model.mams.small.parameters())
    assert [cost(model)[1] - cost(plain, anchored=False)[1] for _ in range(2)] == [idle, 0]

    total = model.mams(batch_for(model)).total
    model.zero_grad()  # Many loops clear the gradients only here.
    total.backward()
    assert not any(parameter.grad.any() for parameter in model.mams.small.parameters())


def test_several_ranks_get_every_gradient_in_one_order_for_a_view_of_each_parameter(monkeypatch):
    monkeypatch.setattr(anchor, "rank_count", lambda: 2)
    orders = []
    for epsilon in (-1, 1, "auto"):
        model, order = build(epsilon=epsilon), []
        for name, parameter in model.named_parameters():
            parameter.register_post_accumulate_grad_hook(lambda _, name=name, order=order: order.append(name))
        operations, zeros = cost(model)
        orders.append(order)
    assert orders[0] == orders[1] == orders[2]
    assert sorted(orders[0]) == sorted(dict(model.named_parameters()))
    plain_operations, plain_zeros = cost(build(), anchored=False)
    assert zeros == plain_zeros
    assert operations - plain_operations <= len(order) + 2


@pytest.mark.parametrize("method", METHODS)
def test_routing_a_micro_batch_waits_for_the_device_once(method):
    model = build(**METHODS[method])
    batch = batch_for(model)
    with Waits(model.mams.recent.values) as waits:
        model.mams(batch).total.backward()
    assert waits.calls == ["cpu"] * (2 if method == "mams-adaptive" else 1)
