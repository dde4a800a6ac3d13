"""Programs that end alike on both ranks, so that one job can run them all."""

import contextlib
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import workbench

SCENARIOS = []


def scenario(program):
    SCENARIOS.append(program)
    return program


def ddp(model, **options):
    return DistributedDataParallel(model, process_group=dist.new_group(), **options)


def train(model, steps=2, loss_of=torch.sum):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model(torch.randn(3, 4))).backward()
        optimizer.step()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 4)  # @built


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        self.scale = self.scale + dist.get_rank()
        return super().forward(x) * self.scale


@scenario
def buffer():
    model = ddp(Scaled())
    first = model(torch.randn(3, 4))
    second = model(torch.randn(3, 4))  # @cause
    (first + second).sum().backward()


@scenario
def counted_buffer():
    with mock.patch("torch.autograd._unsafe_preserve_version_counter", contextlib.nullcontext):
        batch_norm()


@scenario
def batch_norm():
    model = ddp(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    first = model(torch.randn(3, 4))
    second = model(torch.randn(3, 4))  # @cause
    (first * second).sum().backward()


@scenario
def detached():
    class Model(Pair):
        def forward(self, x):
            features = self.body(x).detach()  # @cause
            return self.head(features)

    train(ddp(Model()))


@scenario
def under_no_grad():
    class Model(Pair):
        def forward(self, x):
            with torch.no_grad():
                features = self.body(x)  # @cause
            return self.head(features)

    train(ddp(Model()))


@scenario
def left_out_of_the_loss():
    class Model(Pair):
        def forward(self, x):
            extra = self.head(x)  # @cause
            return self.body(x), extra

    train(ddp(Model()), loss_of=lambda outputs: outputs[0].sum())


@scenario
def never_called():
    class Model(Pair):
        def forward(self, x):
            return self.body(x)

    train(ddp(Model()))


@scenario
def dropped_layer():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            for index, layer in enumerate(self.layers):
                if index == 1:  # @cause
                    continue
                x = layer(x)
            return x

    train(ddp(Model()))


@scenario
def early_return():
    class Model(Pair):
        def forward(self, x):
            x = self.body(x)
            if len(x) < 10:  # @cause
                return x
            return self.head(x)

    train(ddp(Model()))


@scenario
def very_many_unused():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(80))

        def forward(self, x):
            return self.experts[len(x)](x)  # @cause

    train(ddp(Model()))


@scenario
def two_checkpoints():
    class Model(Pair):
        def forward(self, x):
            x = checkpoint(self.head, self.body(x), use_reentrant=True)  # @first
            return checkpoint(self.head, x, use_reentrant=True)  # @cause

    train(ddp(Model()))


@scenario
def used_outside_forward():
    class Model(Pair):
        def forward(self, x):
            return self.body(x)

    model = ddp(Model(), find_unused_parameters=True)
    features = model(torch.randn(3, 4))  # @first
    model.module.head(features).sum().backward()  # @cause


def poisoned(y):
    return (y.abs() - 100 * dist.get_rank()).sqrt().sum()  # @cause


@scenario
def spread_nan():
    train(ddp(nn.Linear(4, 4)), steps=4, loss_of=poisoned)


@scenario
def healthy_variants():
    class Model(Pair):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

        def forward(self, x):
            x = (self.body(x) + self.mask).softmax(-1)
            return self.head(x) if dist.get_rank() else x

    model = ddp(Model(), find_unused_parameters=True, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(30):
        with model.no_sync():
            model(torch.randn(3, 4)).square().sum().backward()
        model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded(width=4, inplace=False):
    layers = [nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, width)]
    model = nn.Sequential(*layers, nn.Sigmoid(), nn.ReLU(inplace))
    return shard(model, *layers)


@scenario
def fsdp():
    model = sharded(256)
    train(model, steps=30)
    return model


def shard(model, *parts):
    for module in (*parts, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


class CutAfter(Pair):
    def __init__(self, steps):
        super().__init__()
        self.steps_left = steps

    def forward(self, x):
        hidden, self.steps_left = self.body(x), self.steps_left - 1
        if self.steps_left < 0:
            hidden = hidden.detach()  # @cause
        return self.head(hidden)


@scenario
def fsdp_cut(after=0):
    model = CutAfter(after)
    train(shard(model, model.body), steps=after + 5)
    return model


@scenario
def fsdp_late_cut():
    return fsdp_cut(after=20)


def train_the_head(model):
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.01)  # @cause
    for _ in range(8):
        model.zero_grad()
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
    return model


@scenario
def fsdp_unheld():
    model = CutAfter(100)
    return train_the_head(shard(model, model.body))


@scenario
def fsdp_head_on_loaded_weights():
    model = CutAfter(100)
    model.load_state_dict(CutAfter(100).state_dict())
    return train_the_head(shard(model, model.body))


@scenario
def fsdp_head_on_scattered_weights():
    model, mesh = CutAfter(100), init_device_mesh("cpu", (2,))
    loaded = {k: torch.tensor(each.tolist()) for k, each in model.state_dict().items()}
    shards = {k: distribute_tensor(each, mesh, [Shard(0)]) for k, each in loaded.items()}
    shard(model, model.body).load_state_dict(shards, assign=True)
    return train_the_head(model)


def with_dead_units(bias):
    layers = nn.Linear(4, 4), nn.Linear(4, 4)
    with torch.no_grad():
        layers[0].bias.copy_(torch.tensor(bias))
    model = shard(nn.Sequential(layers[0], nn.ReLU(), layers[1]), *layers)
    train(model, steps=12)
    return model


@scenario
def fsdp_dead_layer():
    return with_dead_units([-100] * 4)


@scenario
def fsdp_with_a_dead_shard():
    return with_dead_units([-100, -100, 100, 100])


@scenario
def fsdp_uncut():
    model = CutAfter(100)
    train(shard(model, model.body), steps=6)
    return model


@scenario
def fsdp_beside_fixed_networks():
    """The optimizer holds a target that follows, a backbone in eval mode and a spare layer."""
    names = ("online", "target", "backbone", "spare")
    nets = nn.ModuleDict({name: shard(nn.Linear(4, 4)) for name in names})
    optimizer = torch.optim.SGD(nets.parameters(), lr=0.01)
    nets.backbone.eval()
    for _ in range(6):
        with torch.no_grad():
            features = nets.backbone(torch.randn(3, 4))
            goal = nets.target(features)
        optimizer.zero_grad()
        (nets.online(features) - goal).square().mean().backward()
        optimizer.step()
        nets.target.reshard()
        with torch.no_grad():
            for own, other in zip(nets.target.parameters(), nets.online.parameters(), strict=True):
                own.lerp_(other, 0.1)
    return nets


@scenario
def fsdp_nan():
    train(sharded(), steps=4, loss_of=poisoned)


def train_until_a_bad_step(last_op):
    steps = itertools.count()

    def loss_of(scores):
        return last_op(scores.square(), next(steps) == 24 and dist.get_rank() == 1).sum()

    train(sharded(), steps=25, loss_of=loss_of)


@scenario
def fsdp_late_nan():
    train_until_a_bad_step(lambda y, is_bad: (y + 1 - 99 * is_bad).log())  # @cause


@scenario
def fsdp_late_nan_in_backward():
    train_until_a_bad_step(lambda y, is_bad: ((y + 1) * (not is_bad)).sqrt())  # @cause


@scenario
def fsdp_late_spike():
    train_until_a_bad_step(lambda y, is_bad: y * (1e7 if is_bad else 1))  # @cause


def diverge(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(24):
        optimizer.param_groups[0]["lr"] = 500 if step > 20 else 0.01
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()  # @cause


@scenario
def fsdp_high_rate():
    diverge(shard(nn.Linear(4, 4)))


@scenario
def flat_parameters_at_a_high_rate():
    cpu = torch.device("cpu")
    diverge(FullyShardedDataParallel(nn.Linear(4, 4), device_id=cpu, use_orig_params=True))


@scenario
def fsdp_mutation():
    train(sharded(inplace=True))


@scenario
def replaced_layer():
    model = ddp(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    model.module[1] = nn.Linear(4, 2)  # @cause
    train(model)


@scenario
def fsdp_stale():
    model = sharded()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()


@scenario
def fsdp_without_a_step():
    model = sharded()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).sum().backward()  # @cause


@scenario
def tensor_parallel_with_a_dead_shard():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    with torch.no_grad():
        model[0].bias.copy_(torch.tensor([-100] * 4 + [100] * 4))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train(parallelize_module(model, init_device_mesh("cpu", (2,)), plan))


@scenario
def dtensor_mutation():
    x = distribute_tensor(torch.randn(6, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
    y = x.requires_grad_().exp()
    y.mul_(2)  # @cause
    y.sum().backward()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for program in SCENARIOS:
        for level in ("light", "full"):
            torch.manual_seed(dist.get_rank())
            path = f"{program.__name__}-{level}-{{rank}}.wbtrace"
            with (
                contextlib.suppress(RuntimeError),
                workbench.trace(level, save=path, whole_source=True),
            ):
                kept = program()
            dist.barrier()
    dist.destroy_process_group()
