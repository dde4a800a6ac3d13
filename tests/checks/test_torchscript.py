"""A call into TorchScript is one op, and no finding claims to know its inside."""

import inspect
from functools import partial

import pytest
import torch
from support import (
    assert_located,
    both_ways,
    finding_of,
    findings_of,
    fingerprint,
    leaf,
    silent_finding_of,
    train,
)
from torch import nn
from torch.jit import script

import workbench

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.(script|trace)")


def bump(x):
    return x.add_(1).sum()


def square(x):
    return x * x


def cut(x):
    return x.detach() * 2


def overwrite_its_own(x):
    return x.exp().add_(1)


def by_name(given: dict[str, torch.Tensor]):
    return {"doubled": given["x"] * 2}


class WithASpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.used, self.spare = nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return nn.functional.dropout(self.used(self.norm(x)))


def train_through(*layers):
    def loss():
        x = torch.randn(4, 3)
        for layer in layers:
            x = layer(x)
        return x.square().mean()

    modules = nn.ModuleList(each for each in layers if isinstance(each, nn.Module))
    train(loss, modules.parameters(), steps=12)
    return fingerprint(list(modules.state_dict().values()))


@pytest.mark.parametrize("make", [script, lambda m: torch.jit.trace(m.eval(), torch.ones(4, 3))])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_it_trains_as_it_does_untraced(make, level):
    untraced, traced = both_ways(
        lambda: train_through(nn.Linear(3, 3), make(WithASpare())), level, is_healthy=True
    )
    assert traced == untraced


def test_its_signature_and_its_class_are_left_alone():
    method, before = script(nn.Linear(3, 3)).forward, dict(vars(torch.ScriptMethod))
    with workbench.trace():
        signature = inspect.signature(method)
    assert (signature, dict(vars(torch.ScriptMethod))) == (inspect.signature(method), before)


def test_a_subclass_sees_no_call_of_ours(level):
    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(getattr(func, "__name__", ""))
            return super().__torch_function__(func, types, args, kwargs)

    def program():
        x = leaf().as_subclass(Counting)
        seen.clear()
        function(x)
        return list(seen)

    function, seen = script(square), []
    untraced, traced = both_ways(program, level)
    assert traced == untraced


def test_a_write_inside_it_is_put_down_to_the_call(level):
    def program():
        y = leaf().exp()  # @node
        script(bump)(y).backward()  # @cause

    finding = finding_of(program, level)
    assert_located(finding, "inplace-mutation", node=True)
    assert "PYTORCH_JIT=0" in finding.notes[-1]


def test_what_it_saves_has_the_line_of_the_call(level):
    def program():
        y = leaf() * 2
        z = script(square)(y)  # @node
        y += 1  # @cause
        z.sum().backward()

    assert_located(finding_of(program, level), "inplace-mutation", node=True)


def test_its_argument_is_not_blamed_for_a_tensor_of_its_own(level):
    given = leaf()
    finding = finding_of(lambda: script(overwrite_its_own)(given).sum().backward(), level)
    assert finding.message.startswith("`script(overwrite_its_own)(given)`") and not finding.certain


def test_an_error_inside_it_is_told_in_torchs_words(level):
    def program():
        script(nn.Linear(3, 3))(torch.ones(4, 5))  # @cause

    finding = finding_of(program, level)
    assert_located(finding, "op-error")
    assert "shapes cannot be multiplied" in finding.message


def test_a_cut_inside_it(level):
    function = script(cut)
    layers = nn.Linear(3, 3), lambda x: function(x), nn.Linear(3, 3)  # @cause
    finding = silent_finding_of(partial(train_through, *layers), level)
    assert_located(finding, "detached-graph")
    assert "Look in it" in finding.fix.message


def test_its_own_weights_are_cut_off(level):
    layers = script(nn.Linear(3, 3)), lambda x: x.detach(), nn.Linear(3, 3)  # @cause
    assert_located(silent_finding_of(partial(train_through, *layers), level), "detached-graph")


def test_tensors_are_followed_through_dicts(level):
    def through(x):
        return function({"x": x})["doubled"]

    function = script(by_name)
    assert findings_of(partial(train_through, nn.Linear(3, 3), through), level) == []
    layers = nn.Linear(3, 3), through, lambda x: x.detach(), nn.Linear(3, 3)  # @cause
    assert_located(silent_finding_of(partial(train_through, *layers), level), "detached-graph")


def test_a_weight_that_it_skips_is_not_called_used(level):
    model = script(WithASpare())
    with workbench.trace(level) as trace:
        train_through(model)
    answer = trace.why(model.spare.weight)
    assert (answer.verdict, answer.certain) == ("unused", False) and "is used" not in repr(answer)
