"""Each of these runs on CUDA, and on the stand-in of python_device.py."""

import contextlib
import gc
import json
import math
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checks.programs import Runner, choice
from support import (
    assert_located,
    both_ways,
    finding_of,
    findings_of,
    in_forward,
    silent_finding_of,
    train,
)
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import workbench
from workbench.memory import allocator
from workbench.recorder.values import ValueReader, count_nonzero

pytestmark = pytest.mark.gpu(stand_in=True)
MB = 2**20


@pytest.fixture
def device():
    return torch.device(workbench.device().type, 0)


@pytest.fixture
def stand_in():
    """Its counters. None on CUDA."""
    return getattr(sys.modules.get("python_device"), "state", None)


def keep_busy(device):
    """So that what the current stream is given next is late. On the stand-in it always is."""
    if device.type == "cuda":
        torch.cuda._sleep(200_000_000)


@contextlib.contextmanager
def room_for(size, device, stand_in):
    if stand_in:
        limit, stand_in.limit = stand_in.limit, stand_in.allocated + size
    else:
        torch.cuda.empty_cache()
        capacity = torch.cuda.mem_get_info(device)[1]
        reserved, gaps = torch.cuda.memory_reserved(), []
        torch.cuda.set_per_process_memory_fraction(reserved / capacity)
        with contextlib.suppress(torch.OutOfMemoryError):  # Earlier tests leave some room.
            while len(gaps) < 1000:
                gaps.append(torch.empty(2 * MB, dtype=torch.uint8, device=device))
        torch.cuda.set_per_process_memory_fraction((reserved + size) / capacity)
    try:
        yield
    finally:
        if stand_in:
            stand_in.limit = limit
        else:
            torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_stale_tensor(device, level):
    def program():
        y = torch.ones(3, device=device, requires_grad=True).exp()  # @node
        y += 1  # @cause
        y.sum().backward()

    assert_located(finding_of(program, level), "inplace-mutation", node=True)


def test_a_changed_value(device):
    def program():
        y = torch.ones(300_000, device=device, requires_grad=True).exp()  # @node
        y.data[7] = 0  # @cause
        y.sum().backward()

    assert_located(silent_finding_of(program), "silent-mutation", node=True)


def test_a_nan(device, level):
    def program():
        x = torch.zeros(3, device=device, requires_grad=True)
        y = x.sqrt()  # @cause @node
        (y * 0).sum().backward()

    assert_located(silent_finding_of(program, level), "nonfinite", node=True)


DRAWS = {
    "by name": lambda x: torch.rand(4, device=x.device.type),
    "by device": lambda x: torch.rand(4, device=x.device),
    "by index": lambda x: torch.rand(4, device=0),
    "by default": lambda x: torch.rand(4),
    "like": torch.rand_like,
    "dropout": lambda x: nn.functional.dropout(x + 1),
    "on the host": lambda x: torch.rand(4, device="cpu").to(x.device),
    "like one on the host": lambda x: torch.rand_like(torch.ones(4, device="cpu"), device=x.device),
}


@pytest.mark.parametrize("way", DRAWS)
def test_a_replay_draws_what_the_program_drew_and_leaves_both_generators(way, device, routine):
    def program():
        weight = nn.Parameter(torch.ones(4, device=device))
        x = torch.zeros(4, device=device)
        torch.set_default_device(device if way == "by default" else None)
        try:
            for step in range(6):
                weight.grad = None
                noise = in_forward(DRAWS[way](x), step == 5)
                (weight * noise).sum().backward()
        finally:
            torch.set_default_device(None)
        return torch.rand(2).tolist(), torch.rand(2, device=device).tolist()

    assert_located(silent_finding_of(program, "light"), "nonfinite")
    untraced, traced = both_ways(program, "light")
    assert untraced == traced


def test_a_gradient_is_checked_under_the_programs_default_device(device):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * torch.rand(4)

        @staticmethod
        def backward(ctx, gradient):
            return gradient  # @cause

    def program():
        with device:
            Noisy.apply(torch.ones(4, requires_grad=True)).sum().backward()

    assert_located(silent_finding_of(program, check_gradients=True), "wrong-gradient")


def test_the_copy_of_a_freed_batch_did_not_make_its_nan(device):
    batches = [torch.tensor([1.0, math.nan])]

    def program():
        x = batches.pop().to(device)  # @cause
        (x * torch.ones(2, device=device, requires_grad=True)).sum().backward()

    finding = silent_finding_of(program)
    assert_located(finding, "nonfinite", certain=False)
    assert "made nan" not in finding.message


class OwnScaler(torch.amp.GradScaler):
    def scale(self, outputs):
        if self._scale is None:
            self._lazy_init_scale_growth_tracker(outputs.device)
        return self._scale * outputs


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, ShardedGradScaler, OwnScaler])
def test_healthy_float16_training_overflows_at_first(kind, device, level, monkeypatch):
    # A job of one rank has nothing to reduce.
    done = torch.futures.Future()
    done.set_result(None)
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: done)
    monkeypatch.setattr(f"{ShardedGradScaler.__module__}._is_supported_device", lambda _: True)
    scaler = kind(device.type, init_scale=2.0**22)

    def program():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        x, y = torch.randn(16, 8, device=device), torch.randn(16, 1, device=device)
        for _ in range(14):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = nn.functional.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    assert findings_of(program, level) == []
    assert 2.0**8 < scaler.get_scale() < 2.0**20


@pytest.mark.parametrize("way", ["save_for_backward", "attribute", "hooks"])
def test_an_offloaded_tensor_is_not_read_before_it_arrives(way, device):
    def offload(tensor):
        keep_busy(device)
        return tensor.to("cpu", non_blocking=True)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if way == "attribute":
                ctx.x = offload(x)
            else:
                ctx.save_for_backward(offload(x))
            return x * x

        @staticmethod
        def backward(ctx, grad):
            (x,) = (ctx.x,) if way == "attribute" else ctx.saved_tensors
            return 2 * x.to(device, non_blocking=True) * grad

    def loss():
        with torch.autograd.graph.saved_tensors_hooks(offload, lambda x: x.to(device)):
            if way == "hooks":
                return (weight * 2).square().sum()
        result = Square.apply(weight * 2).sum()
        torch.accelerator.synchronize()
        return result

    weight = torch.randn(1000, device=device, requires_grad=True)
    assert findings_of(lambda: train(loss, [weight]), summaries=True) == []


@pytest.fixture
def as_cuda(device, stand_in, monkeypatch):
    """The stand-in's errors name GPU 0."""
    if stand_in:
        statistics = torch.get_device_module(device).memory_stats_as_nested_dict
        monkeypatch.setitem(allocator.STATISTICS, device.type, statistics)
        monkeypatch.setattr("workbench.memory.snapshot.cuda_devices_in_use", lambda: [str(device)])
        monkeypatch.setattr("workbench.checks.out_of_memory._device", lambda *_: str(device))


def test_an_ordinary_shortage_gets_no_advice_on_fragmentation(device, stand_in, as_cuda):
    def program():
        x = torch.ones(16 * MB, dtype=torch.int32, device=device)
        torch.cat([x + 1, x + 2, x + 3, x + 4, x + 5, x + 6])  # @cause

    with room_for(350 * MB, device, stand_in):
        finding = finding_of(program, "light")
    assert_located(finding, "out-of-memory")
    assert "reserve" not in finding.fix.message and "Tensors there held 0" not in finding.notes[0]


def test_the_tensor_that_was_left_behind(device, level):
    def an_input():
        layer = nn.Conv2d(1, 2, 3).to(device)
        images = torch.randn(1, 1, 4, 4)  # @made
        images = images / 2
        layer(images)

    def a_layer():
        layer = nn.Conv2d(1, 2, 3)  # @made
        layer(torch.randn(1, 1, 4, 4, device=device))

    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = torch.ones(3)  # @made

        def forward(self, x):
            return x * self.mask

    def an_attribute():
        Masked().to(device)(torch.ones(3, device=device))

    def a_dropped_copy():
        batch = torch.ones(2, 3)
        batch.to(device)  # @made
        nn.Linear(3, 1, device=device)(batch)

    for program, name, advice in [
        (a_dropped_copy, "`batch`", "Assign the result"),
        (an_input, "`images`", f'`.to("{device}")`'),
        (a_layer, "layer.weight", "on its module"),
        (an_attribute, "mask", "register_buffer"),
    ]:
        fix = finding_of(program, level).fix
        assert name in fix.message.partition(" was left on the CPU")[0], fix
        assert advice in fix.message and "@made" in fix.place.source, fix


BAD_INDEX = """
import os, sys
if sys.argv[1] == "early":
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
import torch, workbench
if os.environ["WORKBENCH_DEVICE"] == "python_device":
    import python_device
device = workbench.device()
table = torch.ones(4, 2, device=device, requires_grad=True)
ids = [[9]]  # The values of nested lists are not read, so only the error can tell.
os.environ["CUDA_LAUNCH_BLOCKING"] = "1"

@torch.library.custom_op("test::first_product", mutates_args=())
def first_product(x: torch.Tensor) -> torch.Tensor:
    try:
        torch.accelerator.synchronize()
    except RuntimeError:
        pass
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

rows = table[:, ids]  # @index
rows = first_product(rows) if sys.argv[1] == "cublas" else rows
rows.exp().sum().backward()
print(table.grad.sum().item())
"""


@pytest.mark.parametrize("case", ["early", "late", "cublas"])
def test_a_bad_index(case, device, tmp_path):
    """In a process of its own, since it ruins the device. Blocking is set early, or too late."""
    script, report = tmp_path / "bad_index.py", tmp_path / "report.json"
    script.write_text(BAD_INDEX)
    path = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "CUDA_LAUNCH_BLOCKING": "0"}
    done = subprocess.run(
        [sys.executable, "-m", "workbench", "run", "--json", report, script, case],
        env=environment | {"WORKBENCH_DEVICE": device.type},
        capture_output=True,
        text=True,
    )
    assert "workbench: " not in done.stderr.replace("workbench: wrote", ""), done.stderr
    (finding,) = json.loads(report.read_text())["findings"]
    assert (finding["kind"], finding["certain"]) == ("op-error", case == "early"), done.stderr
    assert "device-side assert" in finding["message"]
    if case == "early":
        assert "@index" in finding["cause"]["source"]
    else:
        suspects = [e["place"]["source"] for e in finding["evidence"] if e["label"] == "suspect"]
        assert finding["cause"] is None and any("@index" in each for each in suspects)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_readings_take_the_memory_of_a_few_pieces(dtype, is_contiguous, device, monkeypatch):
    monkeypatch.setattr("workbench.recorder.values._PIECE_BYTES_ON_A_DEVICE", 2**22)
    tensor = torch.ones(4096, 4096, dtype=dtype, device=device)
    tensor = tensor if is_contiguous else tensor[:, 1:]
    values, module = ValueReader(), torch.get_device_module(device)
    values.sketch(tensor[:2])  # cuBLAS takes its workspace at the first product.
    values.summary(tensor[:2])
    for read in (
        values.digest,
        lambda tensor: values.digest(tensor, of_signs=True),
        values.extremes,
        values.sketch,
        values.summary,
        count_nonzero,
    ):
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        read(tensor)
        assert module.max_memory_allocated() - before < 12 * MB, read


def test_data_on_its_way_to_a_device_runs_none_of_its_code_again(device, level):
    class Counted:
        def __getitem__(self, index):
            calls.append(index)
            return [1, 2][index]

        def __len__(self):
            return 2

    def program():
        calls.clear()
        torch.tensor(Counted(), device=device)
        return list(calls)

    calls = []
    untraced, traced = both_ways(program, level)
    assert untraced == traced


def test_a_check_that_finds_no_memory_says_so(device, stand_in, capsys):
    x = torch.ones(8 * MB, device=device, requires_grad=True)
    with room_for(33 * MB, device, stand_in), workbench.trace() as trace:
        x.relu()
    (line,) = capsys.readouterr().err.splitlines()
    assert trace.findings == [] and "skipped for lack of memory" in line


def test_an_allocator_that_keeps_no_statistics(device, monkeypatch):
    def refuse(_device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setitem(allocator.STATISTICS, device.type, refuse)
    test_a_changed_value(device)


def test_a_reading_is_fetched_by_its_own_stream(device, stand_in):
    values, side = ValueReader(), torch.Stream(device)
    races = stand_in and stand_in.races
    first = values.extremes(torch.full((5,), 2.0, device=device))
    with side:
        keep_busy(device)
        second = values.extremes(torch.full((5,), 3.0, device=device))
    current = torch.accelerator.current_stream()
    values.fetch()
    assert (first, second) == ([2, 2], [3, 3])
    assert torch.accelerator.current_stream() == current
    assert races == (stand_in and stand_in.races)


def test_a_step_waits_for_the_device_once(device, stand_in, level, recwarn, monkeypatch):
    monkeypatch.setattr("workbench.recorder.values.without_sync_debug_mode", contextlib.nullcontext)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).to(device)
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(16, 8, device=device)

    def waits():
        return stand_in.waits if stand_in else sum("synchroniz" in str(w.message) for w in recwarn)

    with workbench.trace(level), contextlib.ExitStack() as stack:
        for step in range(8):
            if step == 3:
                if not stand_in:
                    torch.cuda.set_sync_debug_mode("warn")
                    stack.callback(torch.cuda.set_sync_debug_mode, "default")
                    warnings.simplefilter("always")
                before = waits()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        assert waits() - before == 5


# `<<bug|repair>>` marks where the advice is followed. `big()` takes 24 MB, of a room of 300.
DEEP = "def four(h): return h.sin().sin().sin().sin()\nh = big({}).requires_grad_()\n"
WEIGHTS = "ws = nn.ParameterList(nn.Parameter(big()) for _ in range(3))\n"
STEP = "\nsum(w.sum() for w in ws).backward()\noptimizer.step()"
CYCLE = "gc.disable()\nfor _ in range(14):\n d = {'t': big()}\n"
SHORTAGES = {
    "Lower the batch size": [
        DEEP.format("<<|rows=500>>") + "four(four(four(four(h)))).sum().backward()",
        DEEP.format("")
        + "for _ in range(4): h = <<four(h)|checkpoint(four, h, use_reentrant=False)>>\n"
        "h.sum().backward()",
        DEEP.format("") + "with torch.<<enable_grad|no_grad>>(): four(four(four(four(h))))",
    ],
    "keep `.detach()` or `.item()` of each": [
        DEEP.format("rows=512") + f"kept = {start}\nfor i in range(20): {keep}"
        for start, keep in [
            ("[]", "kept.append(four(h).sum()<<|.item()>>)"),
            ("{}", "kept[i] = four(h).mean(0)<<|.detach()>>"),
            ("[]", "kept.append(four(h).sum())<<|; kept.pop().backward()>>"),
        ]
    ],
    "an optimizer with less state": [
        WEIGHTS + "optimizer = torch.optim.<<Adam|SGD>>(ws.parameters(), foreach=False)" + STEP,
        WEIGHTS + "optimizer = torch.optim.AdamW(list(ws)[:<<3|1>>], foreach=False)" + STEP,
        WEIGHTS + "optimizer = torch.optim.Adam(ws, amsgrad=<<True|False>>, foreach=False)\n"
        "<<|ws[0].requires_grad_(False)>>" + STEP,
    ],
    "Use a smaller dtype": [
        "ws = nn.ParameterList()\nfor _ in range(14): ws.append(big(<<|dtype=torch.bfloat16>>))",
        "ms = []\nfor _ in range(14): ms = <<ms + |>>[nn.Linear(3072, 2048, device=device)]",
        "a = nn.ParameterList(big() for _ in range(8))\n<<|del a>>\n"
        "b = nn.ParameterList(big() for _ in range(8))",
    ],
    "Let go of the largest holder": [
        "kept = []\nfor _ in range(14): kept.append(big()<<|.cpu()>>)",
        "cache = {}\nfor i in range(14):\n cache[i] = big()\n <<|cache.clear()>>",
        "data = [big() for _ in range(8)]\n<<|del data>>\nmore = [big() + 1 for _ in range(6)]",
    ],
    "give them the same shape": [
        "c = big().flatten()[:20_000]\nc[:, None]<<|[:, 0]>> - c",
        "c = big().flatten()[:20_000]\nfor part in c.split(<<20_000|1000>>): part[:, None] * c",
        "c = big()[:, :64]\nc[:, None]<<|.squeeze(1)>> + c",
    ],
    "Check its sizes, or work in chunks": [
        "big(rows=<<2048 * 2048|2048>>)",
        "c = big().view(-1, 4)[:20_000]\nfor part in c.split(<<20_000|1000>>): part @ c.T",
        "big().repeat(<<20|2>>, 1)",
    ],
    "garbage in reference cycles": [
        CYCLE + " d['self'] = d\n <<|gc.collect()>>",
        CYCLE + " d['self'] = <<d|None>>",
        CYCLE + " pair = [d]\n d['pair'] = pair\n <<|pair.clear()>>",
    ],
}


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("text", SHORTAGES)
def test_following_the_advice_on_a_shortage(text, number, device, stand_in, as_cuda, tmp_path):
    runner = Runner(tmp_path)
    start = (
        "import gc, torch\nfrom torch import nn\nfrom torch.utils.checkpoint import checkpoint\n"
        f"device = {str(device)!r}\n"
        "def big(rows=2048, **kw): return torch.ones(rows, 3072, device=device, **kw)\n"
    )
    found = []
    for way in (0, 1):
        gc.collect()
        try:
            with room_for(300 * MB, device, stand_in):
                findings = runner.findings(start + choice(SHORTAGES[text][number], way), "light")
        finally:
            gc.enable()
        found.append([each.fix.message for each in findings if each.severity == "error"])
    (advice,), after = found
    assert text in advice and after == []
