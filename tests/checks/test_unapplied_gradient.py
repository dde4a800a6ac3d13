import copy

import pytest
import torch
from support import Loop, assert_located, collected, findings_of, silent_finding_of, weights_after
from torch import nn
from torch.optim import SGD

import workbench
from workbench.analysis.gradient_history import GradientHistory

KIND = "unapplied-gradient"
BUGS, bug = collected()
CORRECT, correct = collected()


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def fit(model, optimizer, steps=6):
    loop = Loop(model)
    loop.optimizer = optimizer
    return loop.run(steps)


@bug
def a_layer_added_after_the_optimizer():
    model = layers()
    optimizer = SGD(model.parameters(), lr=0.1)  # @cause
    fit(model, optimizer, 40)
    model.append(nn.Linear(2, 2))
    fit(model, optimizer)


@bug
def a_new_head_on_a_frozen_model():
    model = layers().requires_grad_(False)
    model[0].requires_grad_(True)
    optimizer = SGD(model.parameters(), lr=0.1)  # @cause
    model[2] = nn.Linear(4, 2)
    fit(model, optimizer)


@bug
def a_part_left_out():
    model = layers()
    fit(model, SGD(model[2].parameters(), lr=0.1))  # @cause


@bug
def a_bare_parameter_left_out():
    model, temperature = layers(), nn.Parameter(torch.tensor(0.5))
    optimizer = SGD(model.parameters(), lr=0.1)  # @cause
    for _ in range(6):
        optimizer.zero_grad()
        (model(torch.ones(4)) / temperature).sum().backward()
        optimizer.step()


@bug
def loaded_weights_unfrozen_later():
    model = layers()
    model.load_state_dict(layers().state_dict())
    model[0].requires_grad_(False)
    optimizer = SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    fit(model, optimizer, 70)
    for parameter in model[0].parameters():
        parameter.requires_grad = True  # @cause
    fit(model, optimizer)


@bug
def layers_in_a_plain_dict():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = {"a": nn.Linear(4, 2)}  # @cause
            self.body = nn.Linear(4, 4)

        def forward(self, x):
            return self.heads["a"](self.body(x))

    Loop(Model()).run()


@bug
def a_tensor_that_its_module_does_not_register():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.randn(4, requires_grad=True)  # @cause
            self.head = nn.Linear(4, 2)

        def forward(self, x):
            return self.head(x + self.gain)

    Loop(Model()).run()


@bug
def a_layer_made_in_forward():
    class Model(nn.Linear):
        def forward(self, x):
            return nn.Linear(4, 2)(super().forward(x))  # @cause

    Loop(Model(4, 4)).run()


@pytest.mark.parametrize("to_none", [True, False])
def test_cleared_before_the_step(to_none, level):
    def program(is_fixed=False):
        loop = Loop()
        for _ in range(4):
            loop.loss().backward()
            if not is_fixed:
                loop.optimizer.zero_grad(to_none)  # @cause
            loop.optimizer.step()
            if is_fixed:
                loop.optimizer.zero_grad(to_none)
        return loop.model

    finding = silent_finding_of(program, level)
    assert_located(finding, KIND)
    assert finding.fix.message.startswith("Clear them after the step")
    assert weights_after(program) == weights_after(layers)
    assert weights_after(lambda: program(True)) == weights_after(lambda: Loop().run(4).model)


@bug
def cleared_between_two_optimizers_steps():
    model = layers()
    first, second = (SGD(model[index].parameters(), lr=0.1) for index in (0, 2))
    for _ in range(4):
        model(torch.ones(4)).sum().backward()
        first.step()
        model.zero_grad()  # @cause
        second.step()


@bug
def cleared_for_each_micro_batch():
    loop = Loop()
    for index in range(1, 13):
        loop.optimizer.zero_grad()  # @cause
        loop.loss().backward()
        if index % 3 == 0:
            loop.optimizer.step()


@bug
def cleared_for_each_micro_batch_after_a_clip():
    loop = Loop()
    for index in range(1, 13):
        loop.optimizer.zero_grad()  # @cause
        loop.loss().backward()
        nn.utils.clip_grad_norm_(loop.model.parameters(), 1)
        if index % 3 == 0:
            loop.optimizer.step()


@bug
def cleared_between_two_losses():
    loop = Loop()
    for _ in range(4):
        loop.optimizer.zero_grad()
        loop.loss().backward()
        loop.optimizer.zero_grad()  # @cause
        loop.loss().square().backward()
        loop.optimizer.step()


@bug
def no_backward():
    loop = Loop()
    for _ in range(4):
        loop.optimizer.zero_grad()
        loop.loss()
        loop.optimizer.step()  # @cause


@bug
def no_step():
    loop = Loop()
    for _ in range(5):
        loop.optimizer.zero_grad()
        loop.loss().backward()  # @cause


@bug
def one_of_two_optimizers_never_steps():
    model = layers()
    first, _second = (SGD(model[index].parameters(), lr=0.1) for index in (0, 2))
    for _ in range(6):
        model.zero_grad()
        model(torch.ones(4)).sum().backward()  # @cause
        first.step()


@bug
def a_warm_up_that_is_never_stepped():
    loop = Loop()
    torch.optim.lr_scheduler.LambdaLR(loop.optimizer, lambda step: step / 10)
    for _ in range(4):
        loop.optimizer.zero_grad()
        loop.loss().backward()
        loop.optimizer.step()  # @cause


@pytest.mark.parametrize("program", BUGS)
def test_bugs(program, level):
    assert_located(silent_finding_of(program, level), KIND)


@correct
def a_probe_on_loaded_weights():
    model = layers()
    model.load_state_dict(layers().state_dict())
    fit(model, SGD(model[2].parameters(), lr=0.1))


@correct
def a_probe_on_trained_weights():
    model = Loop().run().model
    fit(model, SGD(model[2].parameters(), lr=0.1))


@correct
def a_fixed_network_in_eval_mode():
    model = layers()
    model[2].eval()
    fit(model, SGD(model[0].parameters(), lr=0.1))


@correct
def a_part_that_an_optimizer_takes_later():
    model = layers()
    optimizer = SGD(model[2].parameters(), lr=0.1)
    fit(model, optimizer)
    optimizer.add_param_group({"params": model[0].parameters()})
    fit(model, optimizer)


@correct
def a_part_that_is_updated_by_hand():
    model = layers()
    loop = Loop(model, list(model[2].parameters()))
    for _ in range(6):
        loop.run(1)
        for parameter in model[0].parameters():
            parameter.data -= 0.1 * parameter.grad


@correct
def an_optimizer_that_only_clears():
    loop = Loop()
    for _ in range(6):
        loop.optimizer.zero_grad()
        loop.loss().backward()
        with torch.no_grad():
            for parameter in loop.model.parameters():
                parameter -= 0.1 * parameter.grad


@correct
def gradients_handed_to_a_copy():
    shared = Loop()
    local = Loop(copy.deepcopy(shared.model))
    for _ in range(6):
        local.model.zero_grad()
        local.loss().backward()
        for mine, theirs in zip(local.model.parameters(), shared.model.parameters(), strict=True):
            theirs.grad = mine.grad.clone()
        shared.optimizer.step()


@correct
def an_input_that_is_the_only_thing_trained():
    model, image = layers().eval(), torch.randn(4, requires_grad=True)
    optimizer = SGD([image], lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        model(image).sum().backward()
        optimizer.step()


@correct
def long_accumulation_with_an_incomplete_group():
    loop = Loop()
    for _ in range(5):
        loop.optimizer.zero_grad()
        for index in range(1, 9):
            loop.loss().backward()
            if index % 7 == 0:
                loop.optimizer.step()
                loop.optimizer.zero_grad()


@correct
def passes_for_the_inputs_gradient():
    loop = Loop()
    for _ in range(6):
        for _ in range(4):
            x = loop.x.clone().requires_grad_()
            loop.model.zero_grad()
            loop.model(x).sum().backward()
            loop.x = x.detach() + 0.01 * x.grad.sign()
        loop.run(1)


@correct
def a_pass_for_a_hook():
    loop, seen = Loop(), []
    for _ in range(6):
        hidden = loop.model[0](loop.x)
        hidden.register_hook(lambda gradient: seen.append(gradient.norm().item()))
        loop.model.zero_grad()
        loop.model[1:](hidden).sum().backward()
        loop.run(1)


@correct
def a_rate_that_starts_and_ends_at_zero():
    loop = Loop()
    rates = [0] * 4 + [1] * 4 + [0] * 6
    schedule = torch.optim.lr_scheduler.LambdaLR(loop.optimizer, lambda step: [*rates, 0][step])
    for _ in rates:
        loop.run(1)
        schedule.step()


@correct
def steps_that_only_move_a_schedule():
    loop = Loop()
    for _ in range(6):
        loop.optimizer.step()


@correct
def an_optimizer_that_clears_in_its_step():
    class Clearing(SGD):
        def step(self):
            super().step()
            self.zero_grad()

    loop = Loop(optimizer=Clearing)
    for _ in range(6):
        loop.loss().backward()
        loop.optimizer.step()


@correct
def a_closure_that_runs_many_times_in_a_step():
    loop = Loop(optimizer=torch.optim.LBFGS, max_iter=4)

    def closure():
        loop.optimizer.zero_grad()
        loss = loop.loss()
        loss.backward()
        return loss

    for _ in range(6):
        loop.optimizer.step(closure)


@correct
def a_step_in_each_parameters_hook():
    loop = Loop()
    optimizers = {each: SGD([each], lr=0.1) for each in loop.model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(6):
        loop.loss().backward()


@correct
def a_target_network_that_is_first_copied_late():
    loop, target = Loop(), layers()
    loop.loss = lambda: (loop.model(loop.x) - target(loop.x)).square().mean()
    loop.run()
    target.load_state_dict(loop.model.state_dict())
    loop.run(1)


@correct
def a_filter_that_is_filled_by_hand():
    model = nn.Sequential(layers(), nn.Linear(2, 2, bias=False))
    model[1].weight.data.fill_(0.5)
    fit(model, SGD(model[0].parameters(), lr=0.1))


@correct
def a_state_and_an_input_that_require_grad():
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.points = torch.rand(8, 4, requires_grad=True)

        def forward(self, _x):
            self.state = torch.zeros(8, 2, requires_grad=True)
            field = (super().forward(self.points) + self.state).tanh()
            return torch.autograd.grad(field.sum(), self.points, create_graph=True)[0][:, :2]

    Loop(Model()).run()


@correct
def fisher_information_after_training():
    loop = Loop().run()
    optimizer, fisher = SGD(loop.model.parameters(), lr=0.1), 0
    for _ in range(6):
        optimizer.zero_grad()
        loop.loss().backward()
        fisher += loop.model[0].weight.grad ** 2


@correct
def an_attack_on_the_weights_in_each_micro_batch():
    loop = Loop()
    weight = loop.model[0].weight
    for _ in range(3):
        loop.loss().backward()
        before = weight.data.clone()
        weight.data.add_(weight.grad / weight.grad.norm())
        loop.loss().backward()
        weight.data.copy_(before)
    loop.optimizer.step()


@pytest.mark.parametrize("program", CORRECT)
def test_correct_programs(program, level):
    assert not findings_of(program, level)


def lazily(model):
    return nn.Sequential(nn.LazyLinear(4), model[1], nn.LazyLinear(2))


REMADE = {
    "moved": lambda model: model.double().float(),
    "copied": copy.deepcopy,
    "copied and moved": lambda model: copy.deepcopy(model).double().float(),
}


@pytest.mark.parametrize("remake", [*REMADE.values(), lazily], ids=[*REMADE, "lazy"])
def test_a_part_left_out_of_a_model_whose_weights_have_new_memory(remake, level):
    def program():
        model = remake(layers())
        fit(model, SGD(model[2].parameters(), lr=0.1))  # @cause

    finding = silent_finding_of(program, level)
    assert_located(finding, KIND)
    assert finding.message.startswith("0.")


@pytest.mark.parametrize("remake", REMADE.values(), ids=REMADE)
def test_such_layers_in_a_plain_list(remake, level):
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = [remake(nn.Linear(4, 4)) for _ in range(2)]  # @cause
            self.head = nn.Linear(4, 2)

        def forward(self, x):
            return self.head(self.blocks[1](self.blocks[0](x)))

    def program():
        model = Listed()
        fit(model, SGD(model.parameters(), lr=0.1))

    finding = silent_finding_of(program, level)
    assert finding.kind == KIND and "ModuleList" in finding.fix.message


@pytest.mark.parametrize("remake", REMADE.values(), ids=REMADE)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_weights_that_were_loaded_or_trained_stay_so_in_new_memory(is_loaded, remake, level):
    state = layers().state_dict()

    def program():
        model = layers()
        if is_loaded:
            model.load_state_dict(state)
        else:
            Loop(model).run()
        model = remake(model)
        fit(model, SGD(model[2].parameters(), lr=0.1))

    assert findings_of(program, level) == []


def test_a_copy_of_a_model_that_is_in_use_is_a_target(level):
    def program():
        model, head, x = layers(), nn.Linear(2, 1), torch.randn(8, 4)
        target, optimizer = copy.deepcopy(model), SGD(head.parameters(), lr=0.1)
        model(x).sum().backward()
        for _ in range(6):
            optimizer.zero_grad()
            head(target(x)).square().mean().backward()
            optimizer.step()

    assert findings_of(program, level) == []


def test_weights_that_are_loaded_by_swapping_are_loaded_too(level, swapping_tensors):
    assert not findings_of(a_probe_on_loaded_weights, level)


def test_a_model_from_before_the_trace_may_have_an_optimizer_from_then_too(level):
    model = layers()
    rare = SGD(model[0].parameters(), lr=0.1)
    with workbench.trace(level) as trace:
        fit(model, SGD(model[2].parameters(), lr=0.1))
    assert rare.param_groups
    assert not trace.findings


@pytest.mark.parametrize(
    ("is_cleared", "is_found"),
    [
        (lambda step: step >= 70, True),
        (lambda step: step >= 86, False),
        (lambda step: 20 <= step < 26 or step >= 70, False),
        (lambda step: 70 <= step < 89, False),
    ],
)
def test_a_clearing_before_the_step_that_starts_late(is_cleared, is_found, level):
    def program():
        loop = Loop()
        for step in range(90):
            loop.optimizer.zero_grad()
            loop.loss().backward()
            if is_cleared(step):
                loop.optimizer.zero_grad()  # @cause
            loop.optimizer.step()

    findings = findings_of(program, level)
    assert ["@cause" in each.cause.source for each in findings] == [True] * is_found


def test_a_discriminator_whose_turns_are_over(level):
    def program():
        generator, critic = Loop(), Loop(nn.Linear(2, 1))
        for step in range(40):
            generator.optimizer.zero_grad()
            critic.model(generator.model(generator.x)).mean().backward()
            generator.optimizer.step()
            critic.optimizer.zero_grad()
            if step < 10:
                critic.model(generator.y).square().mean().backward()
            critic.optimizer.step()

    assert not findings_of(program, level)


def test_a_slip_that_starts_late_does_not_wait_as_long_again():
    def program():
        loop = Loop()
        for step in range(800):
            loop.optimizer.zero_grad()
            for _ in range(2):
                if step > 520:
                    loop.optimizer.zero_grad()  # @cause
                loop.loss().backward()
            loop.optimizer.step()

    assert_located(silent_finding_of(program, "light"), "unapplied-gradient")


def test_a_replaced_layer_is_one_finding(level):
    def program():
        loop = Loop()
        loop.model[2] = nn.Linear(4, 2)
        loop.run()

    assert silent_finding_of(program, level).kind == "detached-graph"


def test_an_optimizer_for_each_layer_does_not_multiply_the_looks(monkeypatch):
    looks, read = [], GradientHistory.__init__
    monkeypatch.setattr(GradientHistory, "__init__", lambda *args: looks.append(read(*args)))

    def program():
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
        optimizers = [SGD(layer.parameters(), lr=0.1) for layer in model]
        for _ in range(6):
            model(torch.ones(2)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    assert not findings_of(program, "light")
    assert len(looks) < 20


def test_an_optimizer_that_finds_its_own_rate():
    class Polyak(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": 0.0})

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.01 * parameter.grad / parameter.grad.norm()

    assert not findings_of(lambda: Loop(optimizer=Polyak).run(40), "light")


@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("takes", ["itself", "a copy", "momentum"])
def test_a_hand_written_update_after_the_clearing(takes, set_to_none, is_logged, level):
    def program():
        model = layers()
        momenta = {each: torch.zeros_like(each) for each in model.parameters()}
        take = {
            "itself": lambda each: each.grad,
            "a copy": lambda each: each.grad.clone(),
            "momentum": lambda each: momenta[each].mul_(0.9).add_(each.grad),
        }[takes]
        for _ in range(6):
            model(torch.ones(4)).square().sum().backward()
            with torch.no_grad():
                if is_logged:
                    model[0].weight.grad.norm().item()
                taken = {each: take(each) for each in model.parameters()}
                model.zero_grad(set_to_none)  # @cause
                for each, gradient in taken.items():
                    each.sub_(0.01 * gradient)

    findings = findings_of(program, level)
    assert len(findings) == (takes == "itself" and not set_to_none)
    for finding in findings:
        assert_located(finding, KIND)


@pytest.mark.parametrize("is_per_batch", [True, False])
def test_a_schedule_for_epochs_that_is_stepped_at_every_batch(is_per_batch, level):
    def program():
        loop = Loop()
        schedule = torch.optim.lr_scheduler.StepLR(loop.optimizer, 1, 0.1)
        for _epoch in range(3):
            for _batch in range(16):
                loop.run(1)
                if is_per_batch:
                    schedule.step()
            if not is_per_batch:
                schedule.step()

    findings = findings_of(program, level)
    assert [each.kind for each in findings] == ["unapplied-gradient"] * is_per_batch
    assert all("has fallen from 0.1 to" in each.message for each in findings)


FACTORS = {
    "the rate itself": (lambda step: 1e-5, 1, True),
    "a decay of the rate itself": (lambda step: 1e-5 * 0.9**step, 1, True),
    "a factor": (lambda step: 1, 1, False),
    "a warm-up": (lambda step: 1e-5 * (step + 1), 1, False),
    "a warm-up by epochs": (lambda step: 1e-5 if step < 12 else 1, 1, False),
    "a rate that suits large gradients": (lambda step: 1e-5, 1e6, False),
}


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("name", FACTORS)
def test_a_rate_that_is_too_small_to_move_a_weight(name, level):
    factor, weight, is_a_bug = FACTORS[name]

    def program():
        loop = Loop(lr=1e-5)
        schedule = torch.optim.lr_scheduler.LambdaLR(loop.optimizer, factor)
        for _ in range(16):
            loop.optimizer.zero_grad()
            (loop.loss() * weight).backward()
            loop.optimizer.step()
            schedule.step()

    findings = findings_of(program, level)
    assert [each.kind for each in findings] == [KIND] * is_a_bug
    assert all("return a factor" in each.fix.message for each in findings)


@pytest.mark.parametrize(("trains", "kinds"), [(False, []), (True, ["detached-graph"])])
def test_a_weight_that_is_wrapped_anew_in_forward(trains, kinds, level):
    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ nn.Parameter(self.weight.T) + self.bias

    def program():
        layer = Transposed(4, 2)
        layer.weight.requires_grad_(trains)
        Loop(layer).run()

    assert [finding.kind for finding in findings_of(program, level)] == kinds


@pytest.mark.parametrize("passes", [3, 16])
def test_a_loop_that_accumulates_and_never_steps(passes, level):
    def program(steps):
        loop = Loop()
        for count in range(1, 4 * passes + 2):
            (loop.loss() / passes).backward()  # @cause
            if count % passes == 0:
                steps and loop.optimizer.step()
                loop.optimizer.zero_grad()

    finding = silent_finding_of(lambda: program(False), level)
    assert_located(finding, KIND)
    assert finding.fix.rewrite is None
    assert not findings_of(lambda: program(True), level)


@pytest.mark.parametrize(("rate", "kinds"), [(0.0, [KIND]), (0.01, [])])
def test_a_rate_that_is_a_tensor(rate, kinds, level):
    loop = Loop(optimizer=torch.optim.Adam, lr=torch.tensor(rate))
    assert [each.kind for each in findings_of(loop.run, level)] == kinds
