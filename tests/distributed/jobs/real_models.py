"""Trains each model untraced and at both levels, and writes down all that the ranks exchanged."""

import contextlib
import json
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import workbench


def gpt2():
    config = GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=500, n_positions=32)
    tokens = torch.randint(500, (2, 32), generator=torch.Generator().manual_seed(dist.get_rank()))
    model = GPT2LMHeadModel(config)
    return model, model.transformer.h, lambda model: model(tokens, labels=tokens).loss


def resnet18():
    images = torch.randn(2, 3, 32, 32) + dist.get_rank()
    model = torchvision.models.resnet18(num_classes=10)
    return model, [model.layer1, model.layer4], lambda model: model(images).square().mean()


def ddp(model, _blocks):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp(model, blocks, **options):
    for module in (*blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


def mixed_fsdp(model, blocks):
    return fsdp(model, blocks, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def train(build, engine, steps):
    torch.manual_seed(0)
    model, blocks, loss_of = build()
    model, losses = engine(model, blocks), []
    optimizer = torch.optim.AdamW(model.parameters())
    before = dist.group.WORLD._get_sequence_number_for_group()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, dist.group.WORLD._get_sequence_number_for_group() - before


dist.init_process_group("gloo")
results = {}
for run in [(gpt2, ddp, 12), (gpt2, fsdp, 12), (gpt2, mixed_fsdp, 3), (resnet18, ddp, 3)]:
    own = results[f"{run[0].__name__} {run[1].__name__}"] = {}
    for level in ("untraced", "light", "full"):
        with contextlib.nullcontext() if level == "untraced" else workbench.trace(level) as trace:
            losses, collectives = train(*run)
        findings = [repr(finding) for finding in trace.findings] if trace else []
        own[level] = {"losses": losses, "collectives": collectives, "findings": findings}
Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
