"""Optimizers that move no version counter, or that write to their weights by no call at all."""

import functools

import pytest
import torch
from support import Loop, assert_located, finding_of, findings_of

import workbench


class WithItsOwnKernel(torch.optim.Optimizer):
    """NumPy stands in for the C++ of apex, DeepSpeed or bitsandbytes."""

    def __init__(self, parameters, lr, eps=None):
        super().__init__(parameters, {"lr": lr, "eps": eps})

    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is not None:
                move = weight.grad
                if group["eps"] is not None:
                    move = move / (move.abs() + group["eps"])
                weight.detach().numpy()[...] -= group["lr"] * move.numpy()


@pytest.fixture(params=["plain", "foreach", "fused", "own kernel"])
def variant_of(request):
    def variant(optimizer):
        if request.param == "own kernel":
            return WithItsOwnKernel
        options = {} if request.param == "plain" else {request.param: True}
        return functools.partial(optimizer, **options)

    return variant


def test_healthy_training_draws_nothing(variant_of, level):
    loop = Loop(optimizer=variant_of(torch.optim.SGD))
    assert findings_of(lambda: loop.run(40), level) == []


def test_a_nan_that_the_step_makes(variant_of, level):
    def program():
        loop = Loop(optimizer=variant_of(torch.optim.Adam), eps=0)
        loop.x[:, 0] = 0
        for _ in range(3):
            loop.optimizer.zero_grad()
            loop.loss().backward()
            loop.optimizer.step()  # @cause

    (finding,) = findings_of(program, level)
    assert_located(finding, "nonfinite", certain=False)
    assert "`eps`" in finding.fix.message


@pytest.mark.parametrize("level", ["light", "full"])  # A close watch gives the healthy sizes.
def test_a_rate_that_is_too_high_late_in_a_run(variant_of, level):
    def program():
        loop = Loop(optimizer=variant_of(torch.optim.SGD))
        for step in range(28):
            loop.optimizer.param_groups[0]["lr"] = 1e6 if step == 26 else 0.1
            loop.optimizer.zero_grad()
            loop.loss().backward()
            loop.optimizer.step()  # @cause

    (finding,) = findings_of(program, level)
    assert_located(finding, "exploding-gradient")
    assert finding.fix.message.startswith("Lower the learning rate")


def test_retaining_a_graph_over_a_step_is_not_advised(variant_of, level):
    def program():
        loop = Loop(optimizer=variant_of(torch.optim.SGD))
        result = loop.model(loop.x)
        result.square().mean().backward()
        loop.optimizer.step()
        result.abs().mean().backward()

    finding = finding_of(program, level)
    assert finding.kind == "freed-graph" and finding.fix.rewrite is None
    assert "retain_graph" not in finding.fix.message
    assert "changed in between" in " ".join(finding.notes)


def test_a_value_from_before_the_step_comes_with_a_warning(variant_of, level):
    loop = Loop(optimizer=variant_of(torch.optim.SGD))
    with workbench.trace(level) as trace:
        loop.run(1)
    first = next(op for op in trace.ops if op.name == "linear")
    with pytest.warns(RuntimeWarning, match="changed since"):
        trace.value(first)


def test_a_fused_step_is_among_the_writes_to_a_weight(level):
    loop = Loop(fused=True)
    with workbench.trace(level) as trace:
        loop.run(2)
    assert [op.name for op in trace.writes(loop.model[0].weight)] == ["_fused_sgd_"] * 2
