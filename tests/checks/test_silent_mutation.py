import ctypes
import itertools
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_located, collected, findings_of, leaf, silent_finding_of, tracing_with
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack, to_dlpack

import workbench
from workbench.recorder.mode import recorder_in_use, unrecorded
from workbench.recorder.probes.unversioned import UnversionedWriteProbe
from workbench.torchapi.graph import edges_reading, saved_slots

KIND = "silent-mutation"
BUGS, bug = collected()
UNSEEN, unseen = collected()
CORRECT, correct = collected()


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.mask, ctx.x = mask, x
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask + torch.zeros_like(ctx.x), None


@bug
def through_data():
    y = leaf().exp()  # @node
    y.data.mul_(2)  # @cause
    y.sum().backward()


@bug
def after_a_write_that_changes_nothing():
    y = leaf().exp()  # @node
    y.data.clamp_(min=0)
    y.data[1] = 7  # @cause
    y.data[2] = 7
    y.sum().backward()


@bug
def by_an_initialiser():
    y = leaf().exp()  # @node
    nn.init.normal_(y.data)  # @cause
    y.sum().backward()


@bug
def given_by_name():
    y = leaf().exp()  # @node
    torch.clamp_(max=0, input=y.data)  # @cause
    y.sum().backward()


@bug
def data_replaced():
    w = leaf()
    y = leaf() * w  # @node
    w.data = w.data - 1  # @cause
    y.sum().backward()


@bug
def through_a_capsule():
    y = leaf(8).exp()  # @node
    from_dlpack(to_dlpack(y.detach()[4:])).neg_()  # @cause
    y.sum().backward()


@bug
def second_tensor_over_the_storage():
    y = leaf().exp()  # @node
    torch.empty(0).set_(y.untyped_storage(), 0, (4,)).zero_()  # @cause
    y.sum().backward()


@bug
def elements_swapped():
    x = torch.arange(4.0)
    y = leaf() * x  # @node
    x.data.copy_(x.flip(0))  # @cause
    y.sum().backward()


@bug
def fused_optimizer():
    layer, x = nn.Linear(4, 4), leaf(2, 4)
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    y = layer(x)  # @node
    y.sum().backward(retain_graph=True)
    optimizer.step()  # @cause
    y.mean().backward()


@bug
def running_statistics():
    norm, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    y = norm.eval()(x)  # @node
    norm.train()(x + 1)  # @cause
    y.sum().backward()


@bug
def stashed_on_ctx():
    mask = torch.ones(4)
    y = Stashing.apply(leaf(), mask)  # @node
    mask.zero_()  # @cause
    y.sum().backward()


@bug
def under_the_users_hooks():
    with saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        y = leaf().exp()  # @node
    y += 1  # @cause
    y.sum().backward()


@bug
def packed_in_an_object():
    with saved_tensors_hooks(lambda t: SimpleNamespace(value=t.detach()), lambda box: box.value):
        y = leaf().exp()  # @node
    y += 1  # @cause
    y.sum().backward()


@bug
def packed_into_a_store():
    store, keys = {}, itertools.count()

    def pack(tensor):
        store[key := next(keys)] = tensor.detach()
        return key

    with saved_tensors_hooks(pack, lambda key: store.pop(key)):
        y = leaf().exp()  # @node
    y += 1  # @cause
    y.sum().backward()


@bug
def under_save_on_cpu():
    x = leaf() * 1
    with torch.autograd.graph.save_on_cpu():
        y = x.sin()  # @node
    x.mul_(2)  # @cause
    y.sum().backward()


@bug
def labels_reused():
    labels = torch.tensor([0, 1])
    loss = F.cross_entropy(leaf(2, 3), labels)  # @node
    labels.data.fill_(2)  # @cause
    loss.backward()


@bug
def input_of_a_reentrant_checkpoint():
    x = leaf() * 1
    y = checkpoint(torch.sin, x, use_reentrant=True)  # @node
    x.data.add_(1)  # @cause
    y.sum().backward()


@pytest.mark.parametrize("program", BUGS)
def test_the_write_is_named(program, readings):
    assert_located(silent_finding_of(program), KIND, node=True)


@unseen
def numpy_owns_the_memory():
    batch = np.ones(4, dtype="float32")
    y = leaf() * torch.from_numpy(batch)  # @node
    total = batch.sum()
    batch /= total  # @cause
    total += 1
    y.sum().backward()


@unseen
def numpy_is_given_it_later():
    def darken(pixels):
        level = pixels.max()
        pixels -= level  # @cause

    y = leaf().exp()  # @node
    darken(y.detach().numpy())
    y.sum().backward()


@unseen
def a_library_writes():
    order = np.arange(16, dtype="float32")
    y = leaf(16) * torch.from_numpy(order)  # @node
    np.random.default_rng(0).shuffle(order)  # @cause
    y.sum().backward()


@unseen
def a_pack_hook_reuses_its_buffer():
    buffer = torch.empty(4)

    def pack(tensor):
        return buffer.copy_(tensor.detach())  # @cause

    with saved_tensors_hooks(pack, lambda t: t):
        y = leaf().exp()  # @node
        y = y.tanh()
    y.sum().backward()


@unseen
def found_on_the_second_step():
    for _ in range(2):
        y = leaf().exp()  # @node
        y.untyped_storage().fill_(0)  # @cause
        y.sum().backward()


@pytest.mark.parametrize("program", UNSEEN)
def test_a_write_that_torch_never_sees_is_narrowed_to_its_line(program):
    assert_located(silent_finding_of(program), KIND, node=True)
    assert sys.gettrace() is None


def test_a_debugger_keeps_its_place_and_the_finding_names_no_line():
    def debugger(*_):
        return None

    with tracing_with(debugger):
        finding = silent_finding_of(numpy_owns_the_memory)
        assert sys.gettrace() is debugger
    assert (finding.kind, finding.cause, finding.certain) == (KIND, None, False)


@correct
def put_back_in_time():
    w = leaf()
    y = leaf() * w
    before = w.detach().clone()
    w.data.add_(1)
    w.data.copy_(before)
    y.sum().backward()


@correct
def another_part_of_the_memory():
    buffer = torch.ones(4, 2)
    y = leaf() * buffer[:, 0]
    buffer.data[:, 1] = 5
    y.sum().backward()


@correct
def batch_norm_twice_in_training():
    norm = nn.BatchNorm1d(4)
    (norm(leaf(8, 4)).exp() + norm(leaf(8, 4)).exp()).sum().backward()


@correct
def a_weight_that_no_gradient_needs():
    conv = nn.Conv1d(1, 1, 1)
    y = conv(torch.ones(1, 1, 3))
    conv.weight.data.add_(1)
    y.sum().backward()


@correct
def only_the_signs_are_read():
    y = leaf(16).relu()
    y.data.mul_(3)
    y.sum().backward()


@correct
def stashed_only_for_its_shape():
    x = leaf() * 1
    y = Stashing.apply(x, torch.ones(4))
    x += 1
    y.sum().backward()


@correct
def a_branch_that_backward_skips():
    w = leaf()
    unused = w.exp()
    unused.data.zero_()
    w.sum().backward()


@correct
def a_pack_hook_that_copies():
    store = []
    with saved_tensors_hooks(lambda t: store.append(t.detach().clone()) or 0, store.__getitem__):
        y = leaf().exp()
    y += 1
    y.sum().backward()


@correct
def restored_by_a_hook():
    x = leaf() * 1
    original, y = x.detach().clone(), x.sin()
    x.data.zero_()
    y.register_hook(lambda _: x.data.copy_(original) is None or None)
    y.sum().backward()


@correct
def storage_freed_and_refilled():
    w = leaf() * 1
    original, y = w.detach().clone(), w.sin()
    w.untyped_storage().resize_(0)

    def refill(_):
        w.untyped_storage().resize_(16)
        w.data.copy_(original)

    y.register_hook(refill)
    y.sum().backward()


@correct
def gradcheck_perturbs_its_inputs():
    torch.autograd.gradcheck(torch.sin, (leaf().double(),))


@correct
def an_lstm_backward_twice():
    y = nn.LSTM(3, 3)(leaf(4, 2, 3))[0].sum()
    y.backward(retain_graph=True)
    y.backward()


@pytest.mark.parametrize("program", CORRECT)
def test_correct_code_draws_nothing(program, readings):
    assert findings_of(program) == []


def test_only_the_spoiled_parameters_are_named_and_repeats_are_counted():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))

    def program():
        for _ in range(3):
            loss = model(torch.ones(4, 4)).sum()
            model[1].weight.data.add_(1)
            loss.backward()

    finding = silent_finding_of(program)
    assert finding.count == 3 and "(3 times)" in str(finding)
    assert finding.notes[0] == "It spoiled the gradient of 0.weight and 0.bias."


SHOWN_BY_A_CALL = [
    through_data,
    after_a_write_that_changes_nothing,
    data_replaced,
    elements_swapped,
    fused_optimizer,
    stashed_on_ctx,
    labels_reused,
    input_of_a_reentrant_checkpoint,
]


@pytest.mark.parametrize("program", SHOWN_BY_A_CALL)
def test_a_step_that_is_not_watched_closely_names_the_write_too(program, routine, readings):
    finding = silent_finding_of(program, "light")
    assert_located(finding, KIND, node=True)
    assert str(finding) == str(silent_finding_of(program, "full"))


@pytest.mark.parametrize("program", CORRECT)
def test_nor_does_correct_code_draw_anything_in_such_a_step(program, routine, readings):
    assert findings_of(program, "light") == []


def clamped_in_place(layer):
    layer.weight.data.clamp_(-1, 1)  # @cause


def clamped_by_assignment(layer):
    layer.weight.data = layer.weight.data.clamp(-1, 1)  # @cause


def clamped_row_by_row(layer):
    for row in range(4):
        layer.weight.data[row].clamp_(-1, 1)  # @cause


def clamped_through_an_old_alias(layer):
    layer.alias.clamp_(-1, 1)  # @cause


@pytest.mark.parametrize("use", [F.linear, lambda x, weight: x[:, 0, None] * weight])
@pytest.mark.parametrize("passes_between", [0, 1])
@pytest.mark.parametrize("bad_step", [None, 45])
@pytest.mark.parametrize(
    "clamp",
    [clamped_in_place, clamped_by_assignment, clamped_row_by_row, clamped_through_an_old_alias],
)
def test_a_write_that_first_changes_a_value_late_in_a_run(
    clamp, bad_step, passes_between, use, readings
):
    wrong = []

    def program():
        layer = nn.Linear(4, 4)
        layer.alias = layer.weight.data
        for step in range(50):
            with torch.no_grad():
                layer.weight[2, 2] = 3 if step == bad_step else 0.5
            x, weight = leaf(2, 3, 4), layer.weight.detach().clone()
            y = use(x, layer.weight)
            for _ in range(passes_between):
                leaf().sum().backward()
            clamp(layer)
            y.sum().backward()
            with unrecorded():
                if not x.grad.equal(torch.autograd.grad(use(x, weight).sum(), x)[0]):
                    wrong.append(step)

    findings = findings_of(program, "light")
    # `linear` has saved a view, which keeps the old memory.
    is_harmless = bad_step is None or (use, clamp) == (F.linear, clamped_by_assignment)
    assert len(findings) == len(wrong) == (not is_harmless)
    for finding in findings:
        assert_located(finding, KIND)
        assert finding.count == 1 and not finding.message.startswith("`layer`")


@pytest.mark.parametrize(("rows", "count"), [(slice(0, 2), 1), (slice(2, 4), 0)])
def test_a_weight_of_which_only_a_part_is_saved(rows, count, readings):
    def program():
        attention, keys = nn.MultiheadAttention(2, 1), torch.randn(3, 2)
        for step in range(50):
            y = attention(leaf(3, 2), keys, keys)[0]
            attention.in_proj_weight.data[rows].add_(0.01 * (step > 44))
            y.sum().backward()

    assert [each.kind for each in findings_of(program, "light")] == [KIND] * count


def test_a_line_that_runs_once_late_in_a_run(readings):
    def program():
        teacher, x = nn.Linear(4, 4).requires_grad_(False), leaf(2, 4)
        for step in range(50):
            y = teacher(x)  # @node
            if step == 45:
                teacher.weight.data.mul_(0.9)  # @cause
            y.sum().backward()

    assert_located(silent_finding_of(program, "light"), KIND, node=True)


def in_place(w):
    w.data.add_(1)


def by_assignment(w):
    w.data = w.data + 1


@pytest.mark.parametrize("change", [in_place, by_assignment])
def test_a_new_line_that_undoes_the_write_of_an_old_one_draws_nothing(change):
    def program():
        w = leaf()
        for step in range(46):
            y, before = (leaf() * w).sum(), w.detach().clone()
            if step < 45:
                y.backward()
            change(w)
        used = w.sin().sum()
        w.data.copy_(before)
        del used
        y.backward()

    assert findings_of(program, "light") == []


def test_statistics_that_are_put_back_in_time_draw_nothing(level):
    def program():
        norm, x = nn.BatchNorm1d(4), torch.randn(8, 4)
        y = norm.eval()(x)
        mean, variance = norm.running_mean.clone(), norm.running_var.clone()
        norm.train()(x + 1)
        norm.running_mean.data.copy_(mean)
        norm.running_var.data.copy_(variance)
        y.sum().backward()

    assert findings_of(program, level) == []


@pytest.mark.parametrize("has_a_graph", [False, True])
def test_writes_with_no_backward_pass_do_not_pile_up(has_a_graph):
    workbench.configure(buffer_mb=1)
    x, sizes = torch.ones(4, requires_grad=has_a_graph), []
    with workbench.trace("light"):
        probe = recorder_in_use().probes.get(UnversionedWriteProbe)
        for _ in range(2000):
            x.exp().data.mul_(2)
            sizes.append(len(probe._writes) + len(probe._used))
    assert 100 < max(sizes) < 500


def test_an_update_between_steps_takes_no_digest(routine, monkeypatch):
    def program():
        layer = nn.Linear(4, 4)
        for _ in range(10):
            layer(leaf(2, 4)).sum().backward()
            layer.weight.data.sub_(0.1 * layer.weight.grad.data)
            layer.zero_grad()

    taken = []
    monkeypatch.setattr(UnversionedWriteProbe, "_digest", lambda *args: taken.append(args) or [])
    findings_of(program, "light")
    assert not taken
    findings_of(data_replaced, "light")
    assert taken


def test_the_light_level_lets_an_update_between_steps_pass(routine):
    def program():
        w = leaf()
        for _ in range(3):
            (w * w).sum().backward()
            w.data.sub_(w.grad.data)
            w.grad = None

    assert findings_of(program, "light") == []


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [(3, 3), (3, 3)]),
        (torch.bmm, [(2, 3, 3), (2, 3, 3)]),
        (torch.mv, [(3, 3), (3,)]),
        (torch.dot, [(3,), (3,)]),
        (torch.mul, [(3,), (3,)]),
        (torch.div, [(3,), (3,)]),
        (torch.addmm, [(3,), (3, 3), (3, 3)]),
        (torch.baddbmm, [(3,), (2, 3, 3), (2, 3, 3)]),
        (F.conv1d, [(1, 2, 5), (2, 2, 3), (2,)]),
        (lambda x, w, b: F.layer_norm(x, (3,), w, b), [(2, 3), (3,), (3,)]),
        (lambda x, w, b: F.group_norm(x, 1, w, b), [(2, 3), (3,), (3,)]),
        (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [(4, 3), (3,), (3,)]),
        (lambda x: F.max_pool2d(x, 2), [(1, 1, 4, 4)]),
        (lambda x: F.avg_pool2d(x, 2), [(1, 1, 4, 4)]),
        (lambda x: F.pad(x, (1, 1), "reflect"), [(1, 1, 4)]),
        (lambda x: F.nll_loss(x, torch.tensor([0, 1])), [(2, 3)]),
        (lambda x: x.gather(0, torch.tensor([1])), [(3,)]),
    ],
)
def test_the_table_of_reads_is_what_torch_does(function, shapes):
    inputs = [leaf(*shape) for shape in shapes]
    y = function(*inputs)
    seed = torch.randn_like(y)
    before = torch.autograd.grad(y, inputs, seed, retain_graph=True)
    saved = [(n, s.data) for n, s in saved_slots(y.grad_fn) if any(s.data is x for x in inputs)]
    assert saved
    for name, tensor in saved:
        original = tensor.detach().clone()
        tensor.data.add_(torch.rand_like(tensor))
        after = torch.autograd.grad(y, inputs, seed, retain_graph=True)
        tensor.data.copy_(original)
        changed = tuple(i for i in range(len(inputs)) if not torch.equal(before[i], after[i]))
        claimed = edges_reading(y.grad_fn, name)
        assert changed == (tuple(range(len(inputs))) if claimed is None else claimed), name


def through_data(tensor):
    tensor.data.add_(1)


def through_numpy(tensor):
    tensor.numpy()[0] += 1


def through_an_address(tensor):
    ctypes.c_float.from_address(tensor.data_ptr()).value += 1


def refilled_as_it_was(tensor):
    values, storage = tensor.clone(), tensor.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    tensor.data.zero_().copy_(values)


@pytest.mark.parametrize(
    ("write", "steps", "count"),
    [
        (through_data, [21], 1),
        (through_numpy, [21], 1),
        (through_an_address, [7], 1),
        (through_an_address, range(21, 36), 1),
        (refilled_as_it_was, range(21, 36), 0),
    ],
)
def test_a_write_that_starts_late_in_a_run(write, steps, count, readings):
    def program():
        x = leaf()
        for step in range(36):
            scale = torch.ones(4)
            y = x * scale
            if step in steps:
                write(scale)
            y.sum().backward()

    findings = findings_of(program)
    assert [finding.kind for finding in findings] == ["silent-mutation"] * count


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_gradcheck_draws_no_note(check, fast_mode, level):
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert findings_of(lambda: check(lambda x: x * x.sin(), x, fast_mode=fast_mode), level) == []


@pytest.mark.parametrize("is_undone", [True, False])
def test_a_write_that_is_undone_from_a_clone_draws_nothing(is_undone, level):
    def program():
        w = leaf()
        loss = (w * w).sum()
        original = w.data.clone()
        w.data.add_(0.01)
        w.data.copy_(original if is_undone else w.data.clone())
        loss.backward()

    assert len(findings_of(program, level)) == (0 if is_undone else 1)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, partial(nn.InstanceNorm1d, affine=True)])
def test_running_statistics_under_second_derivatives(norm, level):
    def maml(keeps_statistics=True):
        torch.manual_seed(0)
        layer = norm(4, track_running_stats=keeps_statistics)
        x, weights = torch.randn(8, 4, 3), dict(layer.named_parameters())
        for _ in range(3):
            loss = torch.func.functional_call(layer, weights, x).sin().sum()
            steps = torch.autograd.grad(loss, [*weights.values()], create_graph=True)
            weights = {name: weights[name] - 0.1 * step for name, step in zip(weights, steps)}  # noqa: B905
        torch.func.functional_call(layer, weights, x).sin().sum().backward()
        return layer.weight.grad

    assert torch.equal(maml(), maml(keeps_statistics=False))
    assert not findings_of(maml, level)


INDEX = torch.tensor([1, 0])
OF_MATRICES = {
    "addcmul": lambda a, b: torch.addcmul(torch.ones(2), a, b),
    "addmv": lambda a, b: torch.addmv(torch.ones(2), a, b[0]),
    "addr": lambda a, b: torch.addr(torch.ones(2), a[0], b[0]),
    "vdot": lambda a, b: torch.vdot(a[0], b[0]),
    "bilinear": lambda a, b: torch.bilinear(a, b, torch.ones(1, 2, 2)),
    "lerp": lambda a, b: torch.lerp(a, torch.ones(2, 2), b),
    "embedding_bag": lambda a, b: nn.functional.embedding_bag(
        INDEX[None], a, mode="sum", per_sample_weights=b[:1]
    ),
    "grid_sample": lambda a, b: torch.grid_sampler(a[None, None], b[None, None] / 9, 0, 0, False),
    "index_add": lambda a, b: a.index_add(0, INDEX, b),
    "index_copy": lambda a, b: a.index_copy(0, INDEX, b),
    "put": lambda a, b: a.put(INDEX, b[0]),
    "complex": lambda a, b: torch.view_as_real(torch.complex(a, b)),
    "masked_select": lambda a, b: a.masked_select(INDEX > 0) + b[0],
    "rfft": lambda a, b: torch.fft.rfft(a).real + b,
    "cummax": lambda a, b: a.cummax(0).values + b,
}


@pytest.mark.parametrize("name", OF_MATRICES)
def test_a_finding_comes_just_where_the_gradient_changes(name):
    def gradient(trained, changed):
        torch.manual_seed(0)
        operands = [torch.randn(2, 2).requires_grad_(index == trained) for index in range(2)]
        loss = OF_MATRICES[name](*operands).sum()
        if changed is not None:
            operands[changed].data.mul_(3)
        loss.backward()
        return operands[trained].grad

    for trained, changed in itertools.product(range(2), repeat=2):
        is_wrong = not torch.equal(gradient(trained, changed), gradient(trained, None))
        assert bool(findings_of(partial(gradient, trained, changed))) == is_wrong, (
            trained,
            changed,
        )
