"""Training frameworks own the loop, and the finding still has to land in the user's code."""

import pytest
import torch
from support import assert_located, both_ways, finding_of, silent_finding_of
from torch import nn

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


class Gate(nn.Module):
    def __init__(self, is_broken):
        super().__init__()
        self.is_broken = is_broken

    def forward(self, x):
        opening = x.sigmoid()  # @node
        if self.is_broken:
            opening *= 2  # @cause
        return x * opening


def hugging_face(folder, is_broken):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100))
    model.transformer.h[1].mlp.act = Gate(is_broken)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (48, 8))]
    arguments = TrainingArguments(
        str(folder),
        max_steps=10,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def lightning(folder, is_broken, then=None):
    from lightning import LightningModule, Trainer

    losses = []

    class Regression(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), Gate(is_broken), nn.Linear(8, 4))

        def training_step(self, batch):
            output = self.net(batch)
            loss = nn.functional.mse_loss(then(output) if then else output, batch)
            self.log("loss", loss, on_epoch=True)
            losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.log("error", nn.functional.l1_loss(self.net(batch), batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    batches = torch.utils.data.DataLoader(torch.randn(20, 4), 4, shuffle=True)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = Trainer(
        accelerator="cpu", max_epochs=2, gradient_clip_val=1, default_root_dir=folder, **quiet
    )
    trainer.fit(Regression(), batches, batches)
    return losses


@pytest.mark.parametrize("fit", [hugging_face, lightning])
def test_the_losses_are_the_same_and_there_is_no_finding(fit, level, tmp_path):
    plain, traced = both_ways(lambda: fit(tmp_path, is_broken=False), level, is_healthy=True)
    assert len(plain) == 10
    assert traced == plain


@pytest.mark.parametrize("fit", [hugging_face, lightning])
def test_a_planted_bug_gets_the_users_line(fit, level, tmp_path):
    finding = finding_of(lambda: fit(tmp_path, is_broken=True), level)
    assert_located(finding, "inplace-mutation", node=True)


def test_a_nan_in_a_training_step_gets_its_line(level, tmp_path):
    """Lightning runs it as the optimizer's closure."""

    def root(output):
        return (output - 99).sqrt()  # @cause

    finding = silent_finding_of(lambda: lightning(tmp_path, False, root), level)
    assert_located(finding, "nonfinite")
