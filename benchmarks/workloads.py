"""Three training steps, from all overhead to all arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

Step = Callable[[], None]


def rnn() -> Step:
    u, w = (torch.randn(32, 32, requires_grad=True) for _ in range(2))
    inputs = list(torch.randn(200, 32, 32))

    def step() -> None:
        h = torch.zeros(32, 32)
        for x in inputs:
            h = torch.tanh(x @ u * 0.1 + h @ w * 0.1)
        h.sum().backward()

    return step


def resnet18() -> Step:
    import torchvision

    model = torchvision.models.resnet18()
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(1000, (8,))
    return _training_step(model, lambda: F.cross_entropy(model(images), labels))


def gpt2() -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    config = GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=2000, n_positions=128)
    model = GPT2LMHeadModel(config)
    tokens = torch.randint(2000, (4, 128))
    return _training_step(model, lambda: model(tokens, labels=tokens).loss)


def _training_step(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


WORKLOADS = {"RNN": rnn, "ResNet-18": resnet18, "GPT-2": gpt2}
