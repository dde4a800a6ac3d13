"""Tracing never changes the program: each test runs it both ways and compares."""

import contextlib
import copy
import gc
import pickle
import subprocess
import sys
import traceback
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import both_ways, fingerprint
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import workbench


def train(model, make_input, optimizer=torch.optim.AdamW, call=None, **options):
    opt = optimizer(model.parameters(), lr=0.1, **options)
    for _ in range(2):
        opt.zero_grad()
        loss = (model if call is None else call)(make_input()).square().mean()
        loss.backward()
        opt.step()
    return [loss, *model.parameters(), *(p.grad for p in model.parameters()), torch.rand(1)]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 2))


def batch():
    return torch.randn(3, 4, requires_grad=True)


def convolutional():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2))
    return train(net.to(memory_format=torch.channels_last), lambda: torch.randn(2, 3, 6, 6))


def foreach_optimizer():
    return train(mlp(), batch, foreach=True)


def fused_optimizer():
    return train(mlp(), batch, fused=True)


def closure_optimizer():
    model, x = mlp(), batch()
    opt = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        opt.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return [opt.step(closure), *model.parameters()]


def autocast():
    model = mlp()
    return train(model, batch, call=torch.autocast("cpu", torch.bfloat16)(model))


def checkpointing():
    model = mlp()
    return [
        train(model, batch, call=lambda x, way=way: checkpoint(model, x, use_reentrant=way))
        for way in (True, False)
    ]


def second_order():
    x = batch()
    (slope,) = torch.autograd.grad(mlp()(x).tanh().sum(), x, create_graph=True)
    return [
        torch.autograd.grad(slope.square().sum(), x),
        torch.autograd.functional.jacobian(torch.sin, x, vectorize=True),
    ]


def gradient_edges():
    x = batch()
    y = x.exp()
    edge = torch.autograd.graph.get_gradient_edge
    return torch.autograd.grad([edge(y)], [edge(x)], [torch.ones(3, 4)])


def transforms():
    def f(x):
        return (x.sin() * 2).add_(1).sum()

    x = torch.randn(3, 4)
    func = torch.func
    return [func.vmap(func.grad(f))(x), func.hessian(f)(x[0]), func.functionalize(f)(x)]


def forward_mode():
    with forward_ad.dual_level():
        return list(forward_ad.unpack_dual(forward_ad.make_dual(batch(), torch.ones(3, 4)).sin()))


def inference():
    with torch.inference_mode():
        y = mlp()(batch()).add_(1)
    return [y, y[0] * 2]


def unusual_tensors():
    weight = batch()
    torch.sparse.mm(torch.eye(3).to_sparse(), weight).sum().backward()
    table = nn.Embedding(5, 2, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    ragged = [torch.ones(2, 3), torch.ones(1, 3)]
    return [
        *(weight.grad, table.weight.grad, torch.eye(2).to_sparse_csr() * 2),
        torch.nested.nested_tensor(ragged) * 2,
        torch.nested.nested_tensor(ragged, layout=torch.jagged).sin(),
        torch.ones(2, device="meta").exp(),
        torch.randn(2, dtype=torch.cfloat).conj().resolve_conj(),
        torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8).dequantize(),
    ]


def lazy_module():
    model = nn.LazyLinear(2)
    return [model(batch()), model.weight]


def attention_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        attended = encoder.layers[0].self_attn(x, x, x, key_padding_mask=padding)
        unrecorded = [encoder(x, src_key_padding_mask=padding), *attended]
    return [*unrecorded, encoder(x), encoder.requires_grad_(False)(x, src_key_padding_mask=padding)]


def torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    return [train(torch.jit.script(mlp()), batch), torch.jit.script(layer)(batch())]


def traced_graphs():
    model, x = mlp(), torch.ones(3, 4)
    graphs = [
        torch.fx.symbolic_trace(model).code,
        torch.export.export(model, (x,)).graph_module.code,
    ]
    if hasattr(torch.jit, "trace"):
        graphs.append(torch.jit.trace(lambda x: x.view(x.shape[0], -1).relu() + 1, x).code)
    return graphs


def copies():
    model = mlp()
    clones = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    return [[*clone.parameters(), sorted(vars(clone[0].weight))] for clone in clones]


def swapped_tensors():
    a, b = torch.ones(2) * 2, torch.zeros(3) + 1
    torch.utils.swap_tensors(a, b)
    return [a, b, a.resize_(8).fill_(1)]


def default_device():
    with torch.device("meta"):
        inside = nn.Linear(2, 2).weight
    return [inside, torch.ones(1)]


def saved_tensor_hooks():
    calls = []
    hooks = (lambda t: calls.append("pack") or t, lambda t: calls.append("unpack") or t)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        return [train(mlp(), batch), calls]


def users_modes():
    calls = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(str(func))
            return func(*args, **(kwargs or {}))

    model = mlp()
    with Functions(), Dispatches():
        model(batch()).sum().backward()
    return calls


def subclass():
    calls = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    y = torch.cat([batch().as_subclass(Logged)] * 2)
    y[0] = 1
    F.relu(y, inplace=True).sum().backward()
    return [type(y).__name__, list(calls)]


def writes_to_views():
    x = batch()
    whole = x * 1
    part = whole[1:]
    part[0] = x[0].exp()
    whole.mul_(2)
    part.contiguous()
    (part.sum() + whole.sum()).backward()
    return [x.grad, part.grad_fn._sequence_nr() - whole.grad_fn._sequence_nr()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        *(convolutional, foreach_optimizer, fused_optimizer, closure_optimizer, autocast),
        *(checkpointing, second_order, gradient_edges, transforms, forward_mode, inference),
        *(unusual_tensors, lazy_module, attention_fast_path, torchscript, copies, swapped_tensors),
        traced_graphs,
        *(default_device, saved_tensor_hooks, users_modes, subclass, writes_to_views),
    ],
)
def test_results_are_identical(program, level):
    plain, traced = both_ways(program, level)
    assert fingerprint(traced) == fingerprint(plain)


def test_a_mode_entered_before_tracing_sees_no_more_calls(level):
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    def program():
        calls.clear()
        mlp()(batch()).sum().backward()
        return list(calls)

    calls = []
    with Counting():
        plain, traced = both_ways(program, level)
    assert traced == plain


def test_compile_makes_the_same_graphs(level):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.attention = mlp(), nn.MultiheadAttention(4, 2)

        def forward(self, x):
            x = nn.Tanh()(self.attention(x, x, x)[0])
            torch._dynamo.graph_break()
            return self.layers(x)

    def program():
        torch._dynamo.reset()
        graphs = []

        def backend(graph, inputs):
            graphs.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        model = Net()
        return [train(model, batch, call=torch.compile(model, backend=backend)), graphs]

    plain, traced = both_ways(program, level)
    assert len(plain[1]) == 2
    assert fingerprint(traced) == fingerprint(plain)


def warns_from_cpp():
    for _ in range(2):
        torch.tensor(torch.ones(1))
    torch.tensor(torch.ones(1))
    return (torch.ones(1, requires_grad=True) * 2).grad


def warns_from_python():
    F.mse_loss(torch.ones(3, 1), torch.ones(3))
    nn.MSELoss()(torch.ones(3, 1), torch.ones(3))
    F.softmax(torch.ones(2, 2))
    nn.Softmax()(torch.ones(2, 2))


def warns_from_backward():
    x = torch.ones(1, requires_grad=True)

    def warn_at_each_level(_gradient):
        for depth in range(1, 8):
            warnings.warn(f"from {depth} up", stacklevel=depth)

    x.register_hook(warn_at_each_level)
    for _ in range(2):
        (x * 2).backward()


def warns_around_a_nan():
    x = torch.ones(2, requires_grad=True)
    for step in range(40):
        for text in "abc":
            warnings.warn(text, stacklevel=1)
        (x * (step != 35)).sqrt().sum().backward()


@pytest.mark.parametrize("action", ["always", "default"])
@pytest.mark.parametrize(
    "program", [warns_from_cpp, warns_from_python, warns_from_backward, warns_around_a_nan]
)
def test_warnings_name_the_same_lines(program, action, level):
    def warnings_of_program():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            program()
        return [(str(w.message), w.category, w.filename, w.lineno) for w in caught]

    torch.set_warn_always(True)
    try:
        plain, traced = both_ways(warnings_of_program, level)
    finally:
        torch.set_warn_always(False)
    assert len(plain) >= 3
    assert traced == plain


def test_anomaly_mode_keeps_the_same_forward_stack(level):
    def program():
        with torch.autograd.set_detect_anomaly(True):
            return F.relu(batch()).grad_fn.metadata["traceback_"]

    plain, traced = both_ways(program, level)
    assert traced == plain


def test_a_warning_filter_for_the_users_module_still_applies(level):
    with warnings.catch_warnings(), workbench.trace(level):
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", module=__name__)
        F.mse_loss(torch.ones(3, 1), torch.ones(3))
        with pytest.raises(UserWarning):
            nn.MSELoss()(torch.ones(3, 1), torch.ones(3))


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return F.cross_entropy(grad, grad.sum(0))


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.ones(2).view(3),
        lambda: nn.CrossEntropyLoss()(torch.ones(2, 2), torch.ones(3)),
        lambda: batch().exp().add_(1).sum().backward(),
        lambda: Failing.apply(batch()).sum().backward(),
        lambda: nn.Module(1),
    ],
)
def test_errors_and_tracebacks_are_identical(program, level):
    reports = []
    for context in (contextlib.nullcontext(), workbench.trace(level)):
        with pytest.raises(Exception) as caught, context:
            program()
        reports.append((traceback.format_exception(caught.value), vars(caught.value)))
    assert reports[1] == reports[0]


def test_no_tensor_or_module_is_kept_alive(level):
    class Keeping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            scratch = grad * 1
            watch(scratch)
            return scratch * 1

    def watch(*tensors):
        references.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)

    def program():
        model, x, start = mlp(), batch(), torch.tensor(1)
        y = Keeping.apply(model(x))[start:]
        watch(x, y, start, *model.parameters())
        references.append(weakref.ref(model))
        y.sum().backward()
        with contextlib.suppress(RuntimeError):
            y.view(99)
        with contextlib.suppress(RuntimeError):
            y.sum().backward()

    references = []
    gc.disable()
    try:
        with workbench.trace(level):
            program()
            assert [reference() for reference in references] == [None] * 10
    finally:
        gc.enable()


DEEP_GRAPHS = """
import torch, workbench
weight = torch.ones(1, requires_grad=True)
for step in (lambda h: h + 1 + 1 + 1, lambda h: (h * weight).tanh() + h):
    with workbench.trace("light"):
        h = weight * 1
        for _ in range(35_000):
            h = step(h)
    del h
"""


def test_freeing_a_very_deep_graph_does_not_overflow_the_stack():
    done = subprocess.run([sys.executable, "-c", DEEP_GRAPHS], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_diagnosis_keeps_no_local_alive(level):
    x = torch.ones(3, 4).t()
    reference = weakref.ref(x.untyped_storage())
    with workbench.expect("noncontiguous-view", level):
        x.view(-1)
    del x
    assert reference() is None


def test_a_debugger_sees_the_same_lines(level):
    def program():
        x = torch.ones(2)
        sys._getframe().f_trace = debugger
        sys.settrace(debugger)
        x = x + 1
        x = F.relu(x)
        sys.settrace(previous)
        return x

    def debugger(frame, event, _):
        if frame.f_code.co_filename == __file__:
            seen.append((event, frame.f_lineno))
            return debugger
        return None

    def lines_seen():
        seen.clear()
        program()
        return list(seen)

    previous, seen = sys.gettrace(), []
    plain, traced = both_ways(lines_seen, level)
    assert len(plain) >= 3
    assert traced == plain


def test_a_seeded_share_of_pytorchs_own_samples():
    script = Path(__file__).parent.parent / "databases.py"
    done = subprocess.run([sys.executable, script, "--most", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.splitlines()[-1].split()[0].replace(",", "")) > 1000


@pytest.mark.parametrize("base", [list, tuple])
def test_the_methods_of_a_subclass_of_list_run_no_more_often(base, level):
    def counted(name):
        return lambda *args: calls.append(name) or getattr(base, name)(*args)

    names = ("__getitem__", "__iter__", "__len__")
    Counted = type("Counted", (base,), {name: counted(name) for name in names})

    def program():
        calls.clear()
        x = torch.ones(2, 2, requires_grad=True)
        for _ in range(4):
            y = torch.cat(Counted([x, x * torch.tensor([Counted([1.0, 2.0])])]))
            y = y.view(Counted([2, 4]))[Counted([0, 1])] * torch.tensor(Counted([1.0]))
            torch.nn.functional.pad(y.reshape(1, -1), Counted([1, 1])).sum().backward()
        return list(calls)

    calls = []
    with torch.overrides.BaseTorchFunctionMode():  # Torch itself reads a list more under any mode.
        untraced = program()
    with workbench.trace(level):
        assert program() == untraced
