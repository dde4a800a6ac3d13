"""Three training steps on unmodified real models draw no finding, and change no loss."""

import pytest
import torch
import torch.nn.functional as F

import workbench

pytestmark = [pytest.mark.models, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def classifier(model, size=64):
    return model, lambda: F.cross_entropy(
        model(torch.randn(2, 3, size, size)), torch.tensor([0, 1])
    )


def from_torchvision(name, **options):
    import torchvision

    return classifier(torchvision.models.get_model(name, num_classes=4, **options))


def from_timm(name, checkpointed=False, **options):
    import timm

    model = timm.create_model(name, num_classes=4, drop_path_rate=0.2, **options)
    model.set_grad_checkpointing(checkpointed)
    return classifier(model)


def detector():
    import torchvision

    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, min_size=64, max_size=64
    )
    targets = [{"boxes": torch.tensor([[5.0, 5, 40, 50]]), "labels": torch.tensor([1])}] * 2
    return model, lambda: sum(model(list(torch.rand(2, 3, 64, 64)), targets).values())


def language_model(model, checkpointing=None):
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[1, 6:] = 0

    def loss():
        tokens = torch.randint(3, 100, (2, 8))
        return model(tokens, attention_mask=mask, labels=tokens).loss

    return model.train(), loss


def from_transformers(name, config, checkpointing=None, **options):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 100}
    config = getattr(transformers, config)(**sizes, **options)
    return language_model(getattr(transformers, name)(config), checkpointing)


def distilgpt2():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert model.lm_head.weight is model.transformer.wte.weight
    return language_model(model, {"use_reentrant": False})


SMALL = {"intermediate_size": 64, "num_key_value_heads": 2}
MODELS = {
    "resnet18": (lambda: from_torchvision("resnet18"), "accumulation"),
    "mobilenet": (lambda: from_torchvision("mobilenet_v3_small"), "autocast clipping"),
    "densenet": (lambda: from_torchvision("densenet121", memory_efficient=True), ""),
    "faster r-cnn": (detector, "clipping"),
    "vit": (lambda: from_timm("vit_tiny_patch16_224", True, img_size=64, depth=3), "autocast"),
    "convnext": (lambda: from_timm("convnext_atto", True), "clipping"),
    "efficientnet": (lambda: from_timm("efficientnet_b0"), "accumulation"),
    "distilgpt2": (distilgpt2, "clipping"),
    "bert": (
        lambda: from_transformers("BertForMaskedLM", "BertConfig", {"use_reentrant": True}),
        "accumulation clipping",
    ),
    "t5": (
        lambda: from_transformers(
            "T5ForConditionalGeneration", "T5Config", decoder_start_token_id=0
        ),
        "autocast",
    ),
    "llama": (
        lambda: from_transformers(
            "LlamaForCausalLM", "LlamaConfig", {"use_reentrant": False}, **SMALL
        ),
        "autocast accumulation",
    ),
    "mixtral": (lambda: from_transformers("MixtralForCausalLM", "MixtralConfig", **SMALL), ""),
}


def losses_of(build, habits):
    torch.manual_seed(0)
    model, loss_of = build()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(3):
        for _ in range(2 if "accumulation" in habits else 1):
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in habits):
                loss = loss_of()
            loss.backward()
            losses.append(loss.item())
        if "clipping" in habits:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.parametrize(("build", "habits"), MODELS.values(), ids=MODELS)
def test_no_finding_and_the_same_losses(build, habits):
    untraced = losses_of(build, habits)
    with workbench.trace(check_gradients=True) as trace:
        assert losses_of(build, habits) == untraced
    assert trace.findings == []


@pytest.mark.parametrize(
    "name", ["resnet18", "efficientnet", "faster r-cnn", "distilgpt2", "t5", "mixtral"]
)
def test_a_late_nan_is_replayed_exactly(name, routine):
    build, habits = MODELS[name]
    model, loss_of = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with workbench.trace("light") as trace:
        for weight in (1.0, 1.0, 0.0):
            optimizer.step()
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in habits):
                loss = loss_of()
            (loss * weight).sqrt().backward()
    [finding] = trace.findings
    assert (finding.kind, finding.certain, finding.node.name) == (
        "nonfinite",
        True,
        "SqrtBackward0",
    )
