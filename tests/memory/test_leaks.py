import atexit
import collections
import functools
import gc
import operator
import re
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_located,
    collected,
    evidence,
    findings_of,
    silent_finding_of,
    tracing_with,
)
from torch import nn

import workbench

STEPS = range(20)
SQUARE = 256 * 256 * 4


class Run:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 8))
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def loss(self):
        return F.cross_entropy(self.model(torch.randn(128, 64)), torch.randint(8, (128,)))

    def train(self):
        loss = self.loss()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


@pytest.fixture(autouse=True)
def _collector_as_it_was():
    yield
    gc.enable()
    gc.collect()


LEAKS = []


def leak(holder, chain, levels=("light", "full")):
    def add(program):
        for level in levels:
            LEAKS.append(
                pytest.param(program, level, holder, chain, id=f"{program.__name__}-{level}")
            )
        return program

    return add


@leak("graphs that are kept", r"history\[\d+\] -> grad_fn -> 5 saved tensors")
def validation_losses(run):
    history = []
    for _ in STEPS:
        run.train()
        loss = run.loss()
        history.append(loss)  # @cause
    torch.stack(history).mean().item()


@leak("graphs that are kept", r"total -> grad_fn -> \d+ saved tensors")
def a_total_in_each_evaluation(run):
    for _ in range(2):
        total = 0
        for _ in STEPS:
            loss = run.loss()
            total = total + loss  # @cause
        total = total.item()
        run.train()


@leak("graphs that are kept", r"state -> grad_fn")
def a_state_that_is_never_detached(_run):
    cell, state = nn.GRUCell(64, 256), None
    for _ in STEPS:
        state = cell(torch.randn(128, 64), state)  # @cause
        loss = state.square().mean()
        loss.backward(retain_graph=True)


@leak("graphs that are kept", r"run\.model\.\d\.\w+\.grad -> grad_fn")
def gradients_that_carry_their_graph(run):
    for _ in STEPS:
        run.loss().backward(create_graph=True)  # @cause


@leak(r"a hook on layer 1 \(ReLU\)", r"seen\['relu'\]\[\d+\]")
def a_hook_that_hoards(run):
    seen = collections.defaultdict(list)

    def watch(_module, _inputs, output):
        seen["calls"].append(1)
        seen["relu"].append(output.detach())  # @cause

    run.model[1].register_forward_hook(watch)
    for _ in STEPS:
        run.train()
        seen["relu"][-1].mean()


@leak("a hook", r"gradients\[\d+\]", levels=["full"])
def a_tensor_hook_that_hoards(run):
    gradients = []
    for _ in STEPS:
        hidden = run.model[0](torch.randn(128, 64))
        hidden.register_hook(gradients.append)  # @cause
        hidden.square().sum().backward()


@leak("hooks that pile up", r"run\.model\.0\.weight\._backward_hooks\[\d+\] -> default mask")
def a_new_hook_at_each_step(run):
    for _ in STEPS:
        mask = torch.rand(512, 64)
        run.model[0].weight.register_hook(lambda grad, mask=mask: grad * mask)  # @cause
        run.train()


class Batch:
    def __init__(self, values):
        self.total = lambda: values.sum() + len(vars(self))  # @cause


@leak("reference cycles", r"<Batch>\.total -> closure values")
def cycles(run):
    gc.disable()
    for _ in STEPS:
        Batch(torch.randn(256, 256)).total()
        run.train()


@leak("an owner outside torch, through NumPy", r"arrays\[\d+\] -> NumPy")
def numpy_arrays(run):
    arrays = []
    for _ in STEPS:
        run.train()
        arrays.append(torch.randn(256, 256).numpy())  # @cause


@leak("an owner outside torch, through DLPack", r"consumers\[\d+\] -> DLPack")
def numpy_as_the_only_dlpack_consumer(run):
    consumers = []
    for _ in STEPS:
        run.train()
        consumers.append(np.from_dlpack(torch.randn(256, 256)))  # @cause


@leak("an owner outside torch, through DLPack", r"twins\[\d+\] -> DLPack")
def torch_as_the_only_dlpack_consumer(run):
    twins = []
    for _ in STEPS:
        run.train()
        twins.append(torch.from_dlpack(torch.randn(256, 256)[1:]))  # @cause


@leak("an owner outside torch, through DLPack", r"capsules\[\d+\] -> DLPack")
def capsules_that_nobody_consumes(run):
    capsules = []
    for _ in STEPS:
        run.train()
        capsules.append(torch.utils.dlpack.to_dlpack(torch.randn(256, 256)))  # @cause


@leak("small views of large tensors", r"firsts\[\d+\]")
def slices(run):
    firsts = []
    with torch.no_grad():
        for _ in STEPS:
            firsts.append(run.model[0](torch.randn(128, 64))[:, 0])  # @cause
    torch.cat(firsts)


@leak("results whose storage is far larger", r"losses\[\d+\]")
def reduced_losses(run):
    losses = []
    for _ in STEPS:
        run.train()
        loss = F.mse_loss(run.model[0](torch.randn(128, 64)), torch.zeros(128, 512))
        losses.append(loss.detach())  # @cause
    torch.stack(losses).mean().item()


@leak("a collection", r"errors\[\d+\]\.__traceback__ -> check\(\) -> scratch")
def errors_and_their_frames(run):
    def check():
        scratch = torch.randn(256, 256)
        raise ValueError(len(scratch))

    errors = []
    for _ in STEPS:
        run.train()
        try:
            check()
        except ValueError as error:
            errors.append(error)  # @cause


@leak("a collection", r"norm -> cache\[<key>\]")
def a_cache_with_tensors_for_keys(run):
    norm = functools.cache(lambda tensor: tensor.norm().item())
    for _ in STEPS:
        run.train()
        norm(torch.randn(256, 256))  # @cause


@leak("a collection", r"seen\['step \d+'\]", levels=["full"])
def batches_that_no_call_made(run):
    seen = {}
    for step in range(30):
        batch = torch.from_numpy(np.zeros((1024, 64), "float32"))
        run.model(batch).sum().backward()
        seen[f"step {step}"] = batch  # @cause


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(("program", "level", "holder", "chain"), LEAKS)
def test_the_line_the_holder_and_the_chain(program, level, holder, chain):
    finding = silent_finding_of(lambda: program(Run()), level)
    assert_located(finding, "memory-leak")
    assert finding.severity == "warning" and re.search(f"held by {holder}", finding.message)
    assert re.match(chain, evidence(finding, "held by").detail), finding


@pytest.mark.parametrize("criterion", [F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy])
@pytest.mark.parametrize("runs_backward", [False, True])
def test_the_advice_for_a_kept_loss_ends_the_leak_though_detach_does_not(criterion, runs_backward):
    def findings_with(method):
        def program():
            run, losses, keep = Run(), [], eval(f"lambda loss: loss{method}")
            for _ in STEPS:
                run.train()
                scores = run.model[0](torch.randn(128, 64)).sigmoid()
                loss = criterion(scores, torch.zeros(128, 512))
                if runs_backward:
                    loss.backward()
                    run.optimizer.zero_grad()
                losses.append(keep(loss))

        return findings_of(program)

    (finding,) = findings_with("")
    assert "view" not in str(finding)
    advised = re.findall(r"`(\.\w[^`]*)`", finding.fix.message)
    assert [findings_with(method) for method in advised] == [[], []]
    assert [each.kind for each in findings_with(".detach()")] == ["memory-leak"]


def test_the_bytes_per_step_and_the_line_that_made_them(level):
    def program():
        run, kept = Run(), []
        for _ in STEPS:
            run.train()
            large = torch.randn(256, 256)  # @made
            kept.append((large, torch.randn(100)))

    finding = silent_finding_of(program, level)
    assert f"grows by {(SQUARE + 400) / 1000:.1f} kB a step" in finding.message
    assert "@made" in evidence(finding, "made").place.source


def test_a_cycle_is_spelled_out_and_left_uncollected():
    finding = silent_finding_of(lambda: cycles(Run()))
    assert "`<Batch>.total -> closure self`" in " ".join(finding.notes)
    assert sum(type(item) is Batch for item in gc.get_objects()) == len(STEPS)
    assert not gc.isenabled()


def test_a_holder_that_python_cannot_see_is_said_to_be_unknown(level):
    def keep(_tensor):
        pass

    def program():
        run = Run()
        for _ in STEPS:
            run.train()
            atexit.register(keep, torch.randn(256, 256))  # @cause

    finding = silent_finding_of(program, level)
    atexit.unregister(keep)
    assert_located(finding, "memory-leak", certain=False)


def test_a_tensor_that_is_made_longer_at_each_step(level):
    def program(is_read):
        run, log = Run(), torch.empty(0, 256)
        for _ in STEPS:
            run.train()
            log = torch.cat([log, torch.randn(256, 256)])  # @cause
        return is_read and log.mean()

    finding = silent_finding_of(lambda: program(False), level)
    assert_located(finding, "memory-leak")
    assert finding.message == "`log` grows by 262.1 kB a step"
    assert findings_of(lambda: program(True), level) == []


def test_losses_that_are_kept_after_backward_draw_a_note(level):
    def program():
        model, losses = nn.Sequential(*(nn.Linear(2, 2) for _ in range(50))), []
        for _ in range(40):
            loss = model(torch.ones(1, 2)).sum()
            loss.backward()
            losses.append(loss)  # @cause

    finding = silent_finding_of(program, level)
    assert_located(finding, "memory-leak")
    assert finding.severity == "note"


HEALTHY, healthy = collected()


@healthy
def detached_losses(run):
    return [run.train().detach() for _ in range(60)]


@healthy
def a_deque_that_is_not_yet_full(run):
    recent = collections.deque(maxlen=50)
    for _ in STEPS:
        run.train()
        recent.append(torch.randn(256, 256))
    return recent


@healthy
def a_list_that_is_not_yet_full(run):
    window = []
    for _ in STEPS:
        run.train()
        window.append(torch.randn(256, 256))
        if len(window) > 50:
            window.pop(0)
    return window


@healthy
def a_ring(run):
    ring = {}
    for step in range(40):
        run.train()
        ring[step % 16] = torch.randn(256, 256)
    return ring


@healthy
def warm_up(run):
    calibration = []
    for step in range(30):
        run.train()
        sample = torch.randn(256, 256)
        if step < 12:
            calibration.append(sample)
    return calibration


@healthy
def emptied_at_each_epoch(run):
    for _ in range(3):
        outputs = []
        for _ in range(12):
            run.train()
            outputs.append(torch.randn(256, 256))
    return outputs


@healthy
def predictions_that_numpy_joins(run):
    predictions = []
    for _ in STEPS:
        run.train()
        predictions.append(torch.randn(256, 256).numpy())
    return np.concatenate(predictions)


@healthy
def features_for_a_later_cell(run):
    with torch.no_grad():
        return [run.model[0](torch.randn(128, 64)) for _ in STEPS]


@healthy
def a_replay_buffer(run):
    buffer = []
    for step in range(30):
        buffer.append(torch.randn(1024, 64))
        run.model(buffer[step // 2]).mean().backward()
    return buffer


@healthy
def a_generation_cache(_run):
    layer, cache, x = nn.Linear(512, 512), [], torch.randn(64, 512)
    with torch.no_grad():
        for _ in range(30):
            cache.append(layer(x))
            x = torch.stack(cache).mean(0)
    return cache


@healthy
def losses_that_one_backward_call_takes(run):
    for _ in range(2):
        losses = [run.loss() for _ in STEPS]
        torch.stack(losses).sum().backward()
    return losses


@healthy
def an_unrolled_cell(_run, ends=("frees", "keeps", "awaits a later cell")):
    cell, kept = nn.GRUCell(64, 256), []
    for end in ends:
        state = None
        for _ in STEPS:
            state = cell(torch.randn(128, 64), state)
        if end in ("frees", "keeps"):
            state.sum().backward(retain_graph=end == "keeps")
        kept.append(state)
    return kept


@healthy
def an_inner_loop_that_is_differentiated(run):
    weights, x = dict(run.model.named_parameters()), torch.randn(128, 64)
    for _ in range(12):
        loss = torch.func.functional_call(run.model, weights, x).square().mean()
        steps = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = {k: w - 0.1 * s for (k, w), s in zip(weights.items(), steps, strict=True)}
    torch.func.functional_call(run.model, weights, x).square().mean().backward()


@healthy
def optimizer_state_that_comes_late(_run):
    experts = nn.ModuleList(nn.Linear(256, 256) for _ in STEPS)
    optimizer = torch.optim.Adam(experts.parameters())
    for expert in experts:
        optimizer.zero_grad(set_to_none=False)
        expert(torch.randn(8, 256)).sum().backward()
        optimizer.step()
    return experts, optimizer


@healthy
def the_history_of_lbfgs(run):
    optimizer, x = torch.optim.LBFGS(run.model.parameters(), max_iter=30), torch.randn(128, 64)

    def closure():
        optimizer.zero_grad()
        loss = (run.model(x) - x[:, :8]).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)


@healthy
def a_sweep_that_keeps_its_models(_run):
    runs = [Run() for _ in range(12)]
    return [(run, run.train().item()) for run in runs]


@healthy
def batches_that_were_there_before(run):
    batches = [torch.from_numpy(np.zeros((1024, 64), "float32")) for _ in range(30)]
    for step in range(30):
        run.model(batches[step]).mean().backward()
    return batches


@healthy
def slices_of_one_array(run):
    data, used = np.zeros((30, 1024, 64), "float32"), []
    for rows in data:
        used.append(torch.from_numpy(rows))
        run.model(used[-1]).mean().backward()
    return used


@pytest.mark.parametrize("program", HEALTHY)
def test_what_is_no_leak(program, level):
    with workbench.trace(level) as trace:
        kept = program(Run())  # noqa: F841
    assert trace.findings == []


def test_a_graph_that_grows_with_no_backward_is_a_leak_once_the_script_has_ended(tmp_path):
    (tmp_path / "rollout.py").write_text(
        "import torch\n"
        "layer, state = torch.nn.Linear(256, 256), torch.ones(128, 256)\n"
        "for _ in range(20):\n"
        "    state = layer(state)\n"
    )
    command = [sys.executable, "-m", "workbench", "run", "rollout.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "warning[memory-leak]" in done.stderr
    assert "rollout.py:4" in done.stderr and "state -> grad_fn -> 20 saved tensors" in done.stderr


def served_and_kept(layer, kept):
    for _ in STEPS:
        kept.append(layer(torch.ones(128, 256)))


def a_trajectory(layer, kept):
    state = torch.ones(128, 256)
    for _ in STEPS:
        state = layer(state)
        kept.append(state)


def a_librarys_results(layer, kept):
    for _ in STEPS:
        operator.iadd(kept, [layer(torch.ones(128, 256))])


@pytest.mark.parametrize(
    ("program", "count"), [(served_and_kept, 1), (a_trajectory, 0), (a_librarys_results, 0)]
)
def test_what_was_collected_outside_training_and_never_read(program, count, level):
    with workbench.trace(level) as trace, torch.no_grad():
        program(nn.Linear(256, 256), [])
        trace._tracing.look_for_leaks(None, is_final=True)
    assert len(trace.findings) == count


def test_it_can_be_silenced():
    workbench.configure(ignore=["memory-leak"])
    assert findings_of(lambda: validation_losses(Run())) == []


@pytest.mark.parametrize("is_debugged", [False, True])
def test_the_search_changes_no_variable_and_prolongs_no_life(is_debugged, level):
    def program():
        gc.disable()
        run, kept, doomed = Run(), [], torch.ones(1)
        storage = weakref.ref(doomed.untyped_storage())
        for _ in STEPS:
            run.train()
            kept.append(torch.randn(256, 256))
            if not is_debugged:  # The far search is slow under a trace function.
                Batch(torch.randn(256, 256))
        assert len(kept) == len(STEPS)
        del doomed
        assert storage() is None

    def tracer(*_):
        return tracer

    with tracing_with(tracer if is_debugged else sys.gettrace()):
        assert len(findings_of(program, level)) == 2 - is_debugged
