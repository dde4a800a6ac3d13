"""The rows of models, optimizers, their steps, and what happens to each `.grad`."""

import gc

import pytest
import torch
from support import leaf
from torch import nn

import workbench


def history_of(recording, tensor, skipping=("read",)):
    """What happened to its gradient, each with the source of the line that did it."""
    return [
        (event.action, event.place.source if event.place else None)
        for event in recording.grad_events
        if id(tensor) in event.leaves and event.action not in skipping
    ]


def recordings_of(trace, folder):
    trace.save(folder / "trace", whole_source=True)
    return trace._tracing.recording(), workbench.load(folder / "trace")._tracing.recording()


def test_the_life_of_a_gradient(level, tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with workbench.trace(level) as trace:
        model(torch.ones(2)).sum().backward()
        model(torch.ones(2)).mean().backward()
        model.weight.grad /= 2
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        model.weight.grad.data.add_(1)
        model.weight.grad.numpy()
        model.weight.grad = torch.ones(2, 2)
        model.zero_grad()
    for recording in recordings_of(trace, tmp_path):
        assert history_of(recording, model.weight) == [
            ("filled", "model(torch.ones(2)).sum().backward()"),
            ("filled", "model(torch.ones(2)).mean().backward()"),
            ("scaled", "model.weight.grad /= 2"),
            ("clipped", "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"),
            ("applied", "optimizer.step()"),
            ("cleared", "optimizer.zero_grad(set_to_none=False)"),
            ("changed", "model.weight.grad.data.add_(1)"),
            ("exported", "model.weight.grad.numpy()"),
            ("replaced", "model.weight.grad = torch.ones(2, 2)"),
            ("cleared", "model.zero_grad()"),
        ]
        fills = [event.by for event in recording.grad_events if event.action == "filled"]
        assert fills == list(recording.backwards)
        assert ("read", "model.weight.grad /= 2") in history_of(recording, model.weight, ())
        assert "scaled" not in dict(history_of(recording, model.bias))


def test_a_leaf_in_no_model_and_a_hand_written_update(level):
    w = leaf()
    with workbench.trace(level) as trace:
        for _ in range(2):
            (w * w).sum().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
            w.grad.zero_()
    actions = [action for action, _ in history_of(trace._tracing.recording(), w, ())]
    assert actions == ["filled", "read", "applied", "read", "cleared"] * 2


def test_only_the_pass_that_reaches_a_parameter_fills_it(level):
    generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    with workbench.trace(level) as trace:
        fake = generator(torch.ones(2))
        critic(fake.detach()).sum().backward()
        torch.autograd.grad(critic(fake).sum(), generator.weight, retain_graph=True)
        critic(fake).mean().backward()
    recording = trace._tracing.recording()
    assert history_of(recording, generator.weight) == [("filled", "critic(fake).mean().backward()")]
    assert len(history_of(recording, critic.weight)) == 2


def test_a_write_that_no_call_shows_has_no_place(level):
    model = nn.Linear(2, 2)
    with workbench.trace(level) as trace:
        model(torch.ones(2)).sum().backward()
        with torch._C.DisableTorchFunction():
            model.weight.grad.mul_(2)
            model.bias.grad = None
        model(torch.ones(2)).sum().backward()
    recording = trace._tracing.recording()
    assert history_of(recording, model.weight)[1] == ("changed", None)
    assert history_of(recording, model.bias)[1] == ("cleared", None)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(2, 2, bias=False).requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(1))
        self.in_a_plain_list = [nn.PReLU()]

    def forward(self, x):
        return self.in_a_plain_list[0](self.frozen(x))


def test_every_parameter_of_every_called_module(level, tmp_path):
    model = Model()
    with workbench.trace(level) as trace:
        model(torch.ones(2)).sum().backward()
        model.requires_grad_(True)
        model(torch.ones(2)).sum().backward()
    for recording in recordings_of(trace, tmp_path):
        assert [
            (row.type_name, [(p.path, p.attribute, p.tensor.requires_grad) for p in row.parameters])
            for row in recording.models
        ] == [
            ("Model", [("", "unused", True), ("frozen", "weight", False)]),
            ("PReLU", [("", "weight", True)]),
            ("Model", [("", "unused", True), ("frozen", "weight", True)]),
        ]


def test_optimizers_with_their_groups_rates_and_steps(level, tmp_path):
    a, b = leaf(2), leaf(3)
    with workbench.trace(level) as trace:
        optimizer = torch.optim.Adam([a], lr=0.5)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
        for step in range(2):
            optimizer.zero_grad()
            a.sum().backward()
            optimizer.step()
            schedule.step()
            if step == 0:
                optimizer.add_param_group({"params": [b], "lr": 2})
    for recording in recordings_of(trace, tmp_path):
        assert [step.rates for step in recording.steps] == [(0.5,), (0.25, 2.0)]
        assert [step.applied for step in recording.steps] == [(id(a),)] * 2
        last = recording.steps[-1].optimizer
        assert [[p.shape for p in group] for group in last.groups] == [[(2,)], [(3,)]]
        assert (last.type_name, last.built.place.source[:28]) == (
            "Adam",
            "optimizer = torch.optim.Adam",
        )


def test_a_model_outlasts_the_buffer_and_is_not_kept_alive(level):
    workbench.configure(buffer_mb=1)
    with workbench.trace(level) as trace:
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(200):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        recording = trace._tracing.recording()
        assert len(recording.steps) < 200
        (row,) = recording.models
        del model, optimizer
        gc.collect()
        assert [parameter.tensor.live_storage() for parameter in row.parameters] == [None, None]


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_a_later_step_is_one_op_and_the_users_mode_still_sees_all_of_it(level, make):
    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    def train():
        weight = nn.Parameter(torch.ones(2))
        optimizer = make([weight], lr=0.01)
        for _ in range(6):
            optimizer.zero_grad()
            weight.sum().backward()
            calls.clear()
            with Calls():
                optimizer.step()
        return calls.count(torch.Tensor.grad.__get__), weight.tolist()

    calls = []
    untraced = train()
    assert untraced[0] > 0
    with workbench.trace(level) as trace:
        assert train() == untraced
    assert [op.name for op in trace.ops][-4:] == ["sum", "backward", "update", "tolist"]


def test_a_state_that_is_made_late_gets_its_line():
    early, late = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(1000))
    optimizer = torch.optim.Adam([early, late])
    with workbench.trace() as trace:
        for step in range(8):
            (early.sum() + (late.sum() if step == 7 else 0)).backward()
            optimizer.step()
    blocks = trace._tracing.recording().memory.blocks
    states = [block for block in blocks if block.nbytes == 4000 and block.parameter]
    assert [block.op.name for block in states] == ["zeros_like"] * 2
