"""The ways that people train on CUDA, each healthy and with a bug that starts in a late step."""

import contextlib
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import both_ways, collected, findings_of, in_backward, in_forward
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.gpu
STEPS, BAD_STEP = 26, 24
WAYS, way = collected()


@pytest.fixture(autouse=True)
def _deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)
    torch.use_deterministic_algorithms(False)
    torch.compiler.reset()


@contextlib.contextmanager
def one_rank():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)).cuda()


def batches(*shape):
    return (torch.randn(shape or (8, 16), device="cuda") for _ in range(STEPS))


def train(model, bug, forward=None, data=None, optimizer=None, dtype=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    scaler = torch.GradScaler("cuda", enabled=dtype is torch.float16)
    losses = []
    for step, batch in enumerate(data or batches()):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            scores = (forward or model)(batch)
        loss = (bug(scores.float(), step >= BAD_STEP) - 1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


@way
def convolutions(bug, dtype=torch.bfloat16):
    blocks = [(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)) for _ in range(2)]
    model = nn.Sequential(*(each for block in blocks for each in block), nn.Conv2d(8, 4, 1))
    model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True):
        return train(model, bug, None, batches(4, 8, 16, 16), optimizer, dtype)


@way
def fused_attention_with_dropout(bug):
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, device="cuda")
    return train(layer, bug, data=batches(4, 32, 64), dtype=torch.bfloat16)


@way
def checkpointed_attention(bug):
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, device="cuda")

    def forward(batch):
        return checkpoint(layer, batch, use_reentrant=False)

    return train(layer, bug, forward, batches(4, 32, 64), dtype=torch.bfloat16)


@way
def packed_sequences(bug):
    lstm = nn.LSTM(16, 16, num_layers=2, bidirectional=True, device="cuda")

    def forward(batch):
        return lstm(nn.utils.rnn.pack_padded_sequence(batch, [5, 3, 2]))[0].data

    return train(lstm, bug, forward, batches(5, 3, 16))


@way
def a_stream_that_prefetches(bug):
    loader = DataLoader(TensorDataset(torch.randn(8 * STEPS, 16)), 8, pin_memory=True)

    def prefetched():
        side, own, ready = torch.cuda.Stream(), torch.cuda.current_stream(), None
        for (batch,) in loader:
            with torch.cuda.stream(side):
                coming = batch.to("cuda", non_blocking=True) * 2
            if ready is not None:
                yield ready
            own.wait_stream(side)
            coming.record_stream(own)
            ready = coming

    return train(mlp(), bug, data=prefetched())


@way
def offloaded_activations(bug):
    model = mlp()

    def forward(batch):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return model(batch)

    return train(model, bug, forward)


@way
def inductor(bug):
    model = mlp()
    return train(model, bug, torch.compile(model), dtype=torch.bfloat16)


@way
def inductors_cuda_graphs(bug):
    model = mlp()
    return train(model, bug, torch.compile(model, mode="reduce-overhead"))


@way
def graphed_callables(bug):
    return train(torch.cuda.make_graphed_callables(mlp(), (next(batches()),)), bug)


def a_whole_step_in_a_cuda_graph(bug):
    model, batch, side = mlp().append(nn.Dropout()), next(batches()), torch.cuda.Stream()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        loss = bug(model(batch), False).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    return [(batch.copy_(each), graph.replay(), loss.item())[2] for each in batches()]


@way
def ddp_over_nccl(bug):
    with one_rank():
        model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
        return train(model, bug)


@way
def fsdp_with_offloaded_weights(bug):
    from torch.distributed import fsdp

    with one_rank():
        model = mlp()
        for module in (model[0], model[2], model):
            fsdp.fully_shard(
                module,
                mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16),
                offload_policy=fsdp.CPUOffloadPolicy(),
            )
        return train(model, bug)


@way
def replicas(bug):
    return train(nn.DataParallel(mlp(), device_ids=[0, 0]), bug)


@way
def a_triton_kernel(bug):
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target, size: tl.constexpr):
        tl.store(target + tl.arange(0, size), 2 * tl.load(source + tl.arange(0, size)))

    def doubled(tensor):
        result = tensor.new_empty(tensor.shape)
        double[(1,)](tensor.contiguous(), result, tensor.numel())
        return result

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return doubled(x)

        @staticmethod
        def backward(ctx, gradient):
            return doubled(gradient)

    model = mlp()
    return train(model, bug, lambda batch: F.gelu(Double.apply(model(batch))))


@way
def under_the_profiler(bug):
    with torch.profiler.profile(profile_memory=True, record_shapes=True):
        return train(mlp(), bug)


def a_spike(scores, is_bad):
    return scores * (1e5 if is_bad else 1)  # @cause


def a_cut(scores, is_bad):
    return scores.detach() + torch.zeros_like(scores, requires_grad=True)  # @cause


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize(
    "program", [*WAYS, partial(convolutions, dtype=torch.float16), a_whole_step_in_a_cuda_graph]
)
def test_healthy_training_is_as_untraced(program, level):
    def run():
        """Autograd warns if a leaf's node has been kept alive since it ran on another stream."""
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            losses = program(lambda h, _: h)
        return losses, sum("node's stream" in str(each.message) for each in warned)

    untraced, traced = both_ways(run, level, is_healthy=True)
    assert untraced == traced


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        (in_forward, "nonfinite"),
        (in_backward, "nonfinite"),
        (a_spike, "exploding-gradient"),
        (a_cut, "detached-graph"),
    ],
)
@pytest.mark.parametrize("program", WAYS)
def test_a_bug_gets_its_line(program, bug, kind):
    first, *_ = findings_of(lambda: program(bug), "light")
    assert first.kind == kind and "@cause" in first.cause.source, str(first)
