"""A late NaN behind each of CUDA's own kernels gets its line, and the replay changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_located, both_ways, collected, in_backward, silent_finding_of
from torch import nn

import workbench

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("routine")]
MODELS, model = collected()
BAD_STEP = 5


@model
def cudnn_rnn_with_dropout():
    lstm = nn.LSTM(64, 64, num_layers=2, dropout=0.3).cuda()
    return lstm, lambda x: F.dropout(lstm(x)[0], 0.1)


@model
def cudnn_convolution():
    layers = nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.Dropout1d(0.1)).cuda()
    return layers, layers


@model
def attention_with_dropout():
    layer = nn.Linear(64, 192).cuda()

    @torch.autocast("cuda", torch.bfloat16)
    def attend(x):
        query, key, value = layer(x)[None].chunk(3, -1)
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1).float()

    return layer, attend


@model
def a_side_stream():
    layer, side = nn.Linear(64, 64).cuda(), torch.cuda.Stream()

    def on_the_side(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            y = F.dropout(layer(x), 0.1)
        torch.cuda.current_stream().wait_stream(side)
        return y

    return layer, on_the_side


def losses_of(make):
    """The bad step is skipped, so that those after it show what the replay has left behind."""
    module, forward = make()
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=1e-3), []
    for step in range(BAD_STEP + 4):
        optimizer.zero_grad()
        y = forward(torch.randn(2, 8, 64).cuda())
        loss = in_backward(y, step == BAD_STEP).mean()
        loss.backward()
        if step != BAD_STEP:
            optimizer.step()
        losses.append(loss.item())
    return losses, torch.cuda.get_rng_state().tolist()


@pytest.mark.parametrize("make", MODELS)
def test_a_late_nan_gets_its_line(make):
    finding = silent_finding_of(lambda: losses_of(make), "light")
    assert_located(finding, "nonfinite", certain=make is not cudnn_rnn_with_dropout)


@pytest.mark.parametrize("make", MODELS)
def test_the_steps_after_a_replay_are_as_untraced(make):
    untraced, traced = both_ways(lambda: losses_of(make), "light")
    assert untraced == traced


def test_a_value_behind_cudnns_dropout_is_not_made_up():
    lstm, x = nn.LSTM(8, 8, num_layers=2, dropout=0.5).cuda(), torch.ones(3, 8, device="cuda")
    with workbench.trace() as trace:
        lstm(x)[0].sum().backward()
    with pytest.raises(ValueError, match="cannot be repeated"):
        trace.value(next(op for op in trace.ops if op.name == "lstm"))
