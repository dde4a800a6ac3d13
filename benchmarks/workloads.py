"""Training steps, from all overhead to all arithmetic. Each makes its tensors on `device`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

Step = Callable[[], None]


class Rounding(torch.autograd.Function):
    """A straight-through estimator."""

    @staticmethod
    def forward(ctx: object, x: torch.Tensor) -> torch.Tensor:
        return x.round()

    @staticmethod
    def backward(ctx: object, grad: torch.Tensor) -> torch.Tensor:
        return grad


def rnn(device: str, is_rounded: bool = False, returns_gradients: bool = False) -> Step:
    u, w = (torch.randn(32, 32, requires_grad=True, device=device) for _ in range(2))
    inputs = list(torch.randn(200, 32, 32, device=device))

    def step() -> None:
        h = torch.zeros(32, 32, device=device)
        for x in inputs:
            h = torch.tanh(x @ u * 0.1 + h @ w * 0.1)
        loss = (Rounding.apply(h) if is_rounded else h).sum()
        if returns_gradients:
            torch.autograd.grad(loss, (u, w))
        else:
            loss.backward()

    return step


def policy_loop(device: str) -> Step:
    """An episode of REINFORCE, with no environment to dilute what tracing costs."""
    policy = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2), nn.Softmax(dim=1))
    optimizer = torch.optim.Adam(policy.to(device).parameters(), lr=1e-4)
    states = list(torch.randn(200, 1, 4, device=device))

    def step() -> None:
        log_probs, rewards = [], []
        for index, state in enumerate(states):
            choices = Categorical(policy(state))
            action = choices.sample()
            log_probs.append(choices.log_prob(action))
            rewards.append(float(action.item() == index % 2))
        optimizer.zero_grad()
        (torch.cat(log_probs) * (0.5 - torch.tensor(rewards, device=device))).sum().backward()
        optimizer.step()

    return step


def pinn(device: str) -> Step:
    """Burgers' equation, whose derivatives make four backward passes of each step."""
    hidden = [module for size in (2, 32, 32) for module in (nn.Linear(size, 32), nn.Tanh())]
    model = nn.Sequential(*hidden, nn.Linear(32, 1)).to(device)

    def slope(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    def loss() -> torch.Tensor:
        x, t = (torch.rand(128, 1, requires_grad=True, device=device) for _ in range(2))
        u, edge = model(torch.cat([x, t], 1)), torch.rand(32, 2, device=device)
        u_x = slope(u, x)
        residual = slope(u, t) + u * u_x - 0.01 * slope(u_x, x)
        return residual.square().mean() + F.mse_loss(model(edge), edge[:, :1].sin())

    return _training_step(model, loss)


def resnet18(device: str) -> Step:
    import torchvision

    model = torchvision.models.resnet18().to(device)
    images, labels = torch.randn(8, 3, 64, 64).to(device), torch.randint(1000, (8,)).to(device)
    return _training_step(model, lambda: F.cross_entropy(model(images), labels))


def gpt2(device: str, is_sharded: bool = False) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    config = GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=2000, n_positions=128)
    model = GPT2LMHeadModel(config).to(device)
    tokens = torch.randint(2000, (4, 128), device=device)
    if is_sharded:
        _shard_on_one_rank([*model.transformer.h, model], device)
    return _training_step(model, lambda: model(tokens, labels=tokens).loss)


def _shard_on_one_rank(modules: list[nn.Module], device: str) -> None:
    from torch.distributed.fsdp import fully_shard

    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    mesh = dist.init_device_mesh(device, (1,))
    for module in modules:
        fully_shard(module, mesh=mesh)


def resnet50(device: str) -> Step:
    """Large enough to keep a GPU busy, as is the next."""
    import torchvision

    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    images = torch.randn(256, 3, 224, 224, device=device).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (256,), device=device)
    in_bfloat16 = torch.autocast(device, torch.bfloat16)
    return _training_step(model, in_bfloat16(lambda: F.cross_entropy(model(images), labels)))


def gpt2_124m(device: str) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    with torch.device(device):
        model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50_000, (8, 1024))
    in_bfloat16 = torch.autocast(device, torch.bfloat16)
    return _training_step(model, in_bfloat16(lambda: model(tokens, labels=tokens).loss))


def _training_step(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


WORKLOADS = {"RNN": rnn, "policy": policy_loop, "PINN": pinn, "ResNet-18": resnet18, "GPT-2": gpt2}
WORKLOADS |= {"RNN-Function": partial(rnn, is_rounded=True)}
WORKLOADS |= {"RNN-grad": partial(rnn, returns_gradients=True)}
WORKLOADS |= {"GPT-2-FSDP": partial(gpt2, is_sharded=True)}
WORKLOADS |= {"ResNet-50": resnet50, "GPT-2-124M": gpt2_124m}
