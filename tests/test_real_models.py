"""Real models in a real kernel: unmodified they draw nothing, and a planted bug gets its line."""

import pytest
from kernel import running_kernel

pytestmark = pytest.mark.models

RESNET = """
import torch, torchvision
def build():
    return torchvision.models.resnet18(num_classes=10)
def loss_of(model):
    images, labels = torch.randn(2, 3, 64, 64), torch.randint(10, (2,))
    return torch.nn.functional.cross_entropy(model(images), labels)
def plant(model, change):
    model.layer3[1].bn2 = torch.nn.Sequential(model.layer3[1].bn2, Planted(change))
"""
GPT2 = """
import torch, transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
text = "Views share one version counter, so a write to any part of a tensor counts."
tokens = tokenizer(text, return_tensors="pt").input_ids[:, :12].reshape(2, 6)
def build():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
def loss_of(model):
    return model(tokens, labels=tokens).loss
def plant(model, change):
    mlp = model.transformer.h[3].mlp
    mlp.act = torch.nn.Sequential(mlp.act, Planted(change))
"""
SHARED = """
class Planted(torch.nn.Module):
    def __init__(self, change):
        super().__init__()
        self.forward = change
def train(model, steps=2):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
"""
BUGS = {
    "inplace-mutation": """
def gate(x):
    opening = x.sigmoid()  # @node
    opening *= 2  # @cause
    return x * opening
model = build(); plant(model, gate); train(model)
""",
    "noncontiguous-view": """
def mix(x):
    swapped = x.transpose(1, 2)  # @cause
    mixed = torch.nn.functional.gelu(swapped) * 0.5
    return mixed.view(len(x), -1).view_as(x)
model = build(); plant(model, mix); train(model)
""",
    "bad-backward": """
class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, levels):
        return (x * levels).round() / levels
    @staticmethod
    def backward(ctx, grad):
        return grad.flatten(1), None  # @cause
def quantise(x):
    return Quantise.apply(x, 16)  # @node
model = build(); plant(model, quantise); train(model)
""",
}
# Here the line that fails, or the line that writes, is the library's own.
BUGS_THAT_SURFACE_IN_THE_LIBRARY = {
    RESNET: (
        """
model = build()
plant(model, torch.tanh)
logits = model(torch.randn(2, 3, 64, 64))  # @cause
logits.sum().backward()
""",
        ["via torchvision/models/resnet.py", "out += identity", "in layer3.1 (BasicBlock)"],
    ),
    GPT2: (
        """
def mix_tokens(x):
    by_feature = x.transpose(1, 2).contiguous().cumsum(-1)
    return by_feature.transpose(1, 2)  # @cause
model = build(); plant(model, mix_tokens); train(model)
""",
        ["error[noncontiguous-view]", "via transformers/", "Hand the library a `.contiguous()`"],
    ),
}


@pytest.fixture(
    scope="module",
    params=[RESNET, pytest.param(GPT2, marks=pytest.mark.slow)],
    ids=["resnet18", "distilgpt2"],
)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def kernel(setup, tmp_path_factory):
    with running_kernel(tmp_path_factory.mktemp("models")) as kernel:
        kernel.ok("%load_ext workbench")
        kernel.ok("import workbench" + setup + SHARED + "build();")
        yield kernel


def test_the_unmodified_model_trains_alike_with_no_finding(kernel):
    results = []
    for command in ("off", "full", "on"):
        cell = kernel.ok(f"%workbench {command}\ntorch.manual_seed(0)\ntrain(build())")
        assert cell.kinds == ["execute_result"]
        assert kernel.ok("workbench.last().findings").result == "[]"
        results.append(cell.result)
    assert results == results[:1] * 3


@pytest.mark.parametrize("kind", BUGS)
def test_a_planted_bug_gets_its_line(kernel, kind):
    cell = kernel.run(BUGS[kind])
    assert cell.finding.startswith(f"error[{kind}]")
    assert "@cause" in cell.cause
    if "@node" in BUGS[kind]:
        assert "@node" in kernel.ok("workbench.last().findings[0].node.place.source").result


def test_a_bug_that_surfaces_in_the_library(kernel, setup):
    code, phrases = BUGS_THAT_SURFACE_IN_THE_LIBRARY[setup]
    cell = kernel.run(code)
    assert "@cause" in cell.cause
    assert [phrase for phrase in phrases if phrase not in cell.finding] == [], cell.finding
