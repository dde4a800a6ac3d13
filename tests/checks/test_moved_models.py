"""`model.to(device)` gives each weight new memory. What happened to it before that still counts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_located, evidence, finding_of, findings_of, silent_finding_of, train
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

import workbench


@pytest.fixture(params=["dtype", "swapped", pytest.param("device", marks=pytest.mark.gpu)])
def there(request):
    """The stand-in device will not do, since a move to it makes new parameters."""
    if request.param == "swapped":
        request.getfixturevalue("swapping_tensors")
    return workbench.device() if request.param == "device" else torch.float64


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def test_a_part_that_is_left_out_of_the_optimizer(there, level):
    def program():
        model, x = layers().to(there), torch.randn(8, 4).to(there)
        optimizer = torch.optim.SGD(model[2].parameters(), lr=0.01)  # @cause
        for _ in range(4):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

    assert_located(silent_finding_of(program, level), "unapplied-gradient")


def test_a_layer_that_is_made_in_forward(there, level):
    class Late(nn.Linear):
        def forward(self, x):
            return nn.Linear(4, 2).to(there)(super().forward(x))  # @cause

    def program():
        model, x = Late(4, 4).to(there), torch.randn(8, 4).to(there)
        train(lambda: model(x).sum(), model.parameters(), steps=4)

    assert_located(silent_finding_of(program, level), "unapplied-gradient")


def test_a_head_that_is_replaced_after_the_optimizer_was_built(there, level):
    def program():
        model, x = layers(), torch.randn(8, 4).to(there)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        model[2] = nn.Linear(4, 3)  # @cause
        model.to(there)
        for _ in range(4):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

    assert_located(silent_finding_of(program, level), "detached-graph")


def test_a_model_that_was_frozen_first(there, level):
    def program():
        model = layers()
        model.requires_grad_(False)  # @cause
        model.to(there)
        model(torch.randn(8, 4).to(there)).sum().backward()

    assert_located(finding_of(program, level), "detached-graph")


def test_a_write_to_a_view_of_a_weight(there, level):
    def program():
        layer = nn.Linear(3, 4).to(there)
        gates = layer.bias.view(2, 2)  # @origin
        gates[0].fill_(1)  # @cause

    finding = finding_of(program, level)
    assert_located(finding, "inplace-mutation")
    assert "@origin" in evidence(finding, "viewed").place.source


def test_a_target_network_in_the_same_optimizer_draws_nothing(there, level):
    def program():
        online, x = nn.Linear(4, 4), torch.randn(8, 4).to(there)
        agent = nn.ModuleList([online, copy.deepcopy(online)]).to(there)
        train(lambda: F.mse_loss(online(x), agent[1](x + 1).detach()), agent.parameters(), 4)

    assert findings_of(program, level) == []


def test_a_target_network_that_gets_gradients_draws_nothing(there, level):
    def program():
        online, x = nn.Linear(4, 4), torch.randn(8, 4).to(there)
        agent = nn.ModuleList([online, copy.deepcopy(online)]).to(there)
        train(lambda: F.mse_loss(online(x), agent[1](x + 1)), online.parameters(), 4)

    assert findings_of(program, level) == []


def test_a_move_after_the_optimizer_was_built_makes_no_new_parameters(there, level):
    def program():
        trunk, first, second = (nn.Linear(4, 4) for _ in range(3))
        heads = torch.optim.SGD([*first.parameters(), *second.parameters()])
        nn.ModuleList([trunk, first, second]).to(there)
        first(trunk(torch.randn(8, 4).to(there))).sum().backward()
        heads.step()

    assert findings_of(program, level) == []


def test_a_move_is_no_use_of_a_weight(there, level):
    with workbench.trace(level) as trace:
        model, x = layers(), torch.randn(8, 4).to(there)
        model[0].spare = nn.Parameter(torch.ones(2))
        model.to(there).to(there)
        train(lambda: model(x).sum(), model.parameters())
    assert "takes part in no recorded call" in trace.why("0.spare").message


@pytest.mark.parametrize("by_way_of", [[], [torch.float64]], ids=["stays", "comes back"])
@pytest.mark.parametrize("clears", [False, True])
def test_a_move_at_each_step_clears_no_gradient(clears, by_way_of, level):
    def program():
        model, x = layers(), torch.randn(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(6):
            for dtype in (*by_way_of, x.dtype):
                model.to(dtype)
            if clears:
                optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

    assert [each.kind for each in findings_of(program, level)] == ["stale-gradient"] * (not clears)


@pytest.mark.parametrize("level", ["light", "full"])  # A close watch gives the healthy sizes.
@pytest.mark.parametrize("by_way_of", [[], [torch.float64]], ids=["stays", "comes back"])
@pytest.mark.parametrize(
    ("setting", "kind"), [({"lr": 1e6}, "exploding-gradient"), ({"eps": 0}, "nonfinite")]
)
def test_a_move_at_each_step_is_not_blamed_for_what_the_step_did(setting, kind, by_way_of, level):
    def program():
        model, x = layers(), torch.randn(8, 4) * torch.tensor([0, 1, 1, 1])
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(28):
            for dtype in (*by_way_of, x.dtype):
                model.to(dtype)
            optimizer.param_groups[0].update(setting if step == 26 else {})
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()  # @cause

    assert_located(silent_finding_of(program, level), kind, certain=kind != "nonfinite")


@pytest.mark.filterwarnings("error")
def test_a_move_to_where_the_model_is_changes_no_value(level):
    model, x = nn.Sequential(nn.BatchNorm1d(4), *layers()), torch.randn(8, 4)
    with workbench.trace(level) as trace:
        result = model.to("cpu")(x)
        model.to("cpu")
    assert torch.equal(trace.value([op for op in trace.ops if op.name == "linear"][-1]), result)


def _cudnn_rnn_flatten_weight(weights):
    """As torch's own, it returns one buffer, and makes each weight a part of that from C++."""
    if has_torch_function(weights):
        return handle_torch_function(_cudnn_rnn_flatten_weight, weights, weights)
    flat = torch.cat([each.flatten() for each in weights])
    for each, part in zip(weights, flat.split([each.numel() for each in weights]), strict=True):
        each.set_(part.view_as(each))
    return flat


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(4, 4, num_layers=2), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.cell(x)[0])


def moved_and_flattened(model, there):
    model.to(there)
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and not module.weight_ih_l0.is_cuda:
            with torch.no_grad():
                _cudnn_rnn_flatten_weight(list(module.parameters()))
    return model


def test_an_rnn_that_is_left_out_of_the_optimizer(there, level):
    def program():
        model, x = moved_and_flattened(Recurrent(), there), torch.randn(5, 8, 4).to(there)
        train(lambda: model(x).sum(), model.head.parameters(), steps=4)

    finding = silent_finding_of(program, level)
    assert finding.kind == "unapplied-gradient" and "cell.weight_ih_l0" in finding.message


@pytest.mark.parametrize("is_held", [False, True])
def test_a_recurrent_target_network_draws_nothing(is_held, there, level):
    def program():
        online, x = Recurrent(), torch.randn(5, 8, 4).to(there)
        agent = moved_and_flattened(nn.ModuleList([online, copy.deepcopy(online)]), there)

        def loss():
            target = agent[1](x + 1)
            return F.mse_loss(online(x), target.detach() if is_held else target)

        train(loss, (agent if is_held else online).parameters(), steps=4)

    assert findings_of(program, level) == []


def test_a_weight_keeps_its_name_when_each_step_gives_it_new_memory(level):
    class Rebinding(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data = weight.data - 0.01 * weight.grad

    def program():
        maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
        makers, judges = Rebinding(maker.parameters()), Rebinding(judge.parameters())
        for _ in range(6):
            judge(maker(torch.randn(8, 4)).detach()).mean().backward()
            judges.step()
            judges.zero_grad()
            makers.zero_grad()
            judge(maker(torch.randn(8, 4))).mean().neg().backward()
            makers.step()

    assert "judge.weight and judge.bias" in silent_finding_of(program, level).message
