"""The diagnoses that are particular to DDP, FSDP and DTensor, from one job of two ranks."""

import inspect
import json

import pytest
import torch
from support import assert_located, evidence

import workbench
from workbench.record.training import GradientState
from workbench.views.panels.explorer import Explorer

SYNC_BUFFERS = inspect.getsource(torch.nn.parallel.DistributedDataParallel._sync_buffers)
HIDES_THE_BROADCAST = "preserve_version_counter" in SYNC_BUFFERS


@pytest.fixture(scope="module")
def merged(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    done = launch(folder, "scenarios.py")
    assert done.returncode == 0, done.stderr
    return lambda name, level="full": workbench.load(folder / f"{name}-{level}-{{rank}}.wbtrace")


def test_a_broadcast_over_a_saved_buffer_names_the_later_call(merged):
    (finding,) = merged("buffer").findings
    assert_located(finding, "silent-mutation" if HIDES_THE_BROADCAST else "inplace-mutation")
    assert 1 in finding.ranks
    assert not HIDES_THE_BROADCAST or finding.ranks == (1,)
    assert "_buffers=False" in finding.fix.message
    assert "self.scale.clone()" in finding.fix.rewrite.after


def test_so_does_one_that_moves_the_version_as_in_older_torch(merged, level):
    (finding,) = merged("counted_buffer", level).findings
    assert_located(finding, "inplace-mutation")
    assert "_buffers=False" in finding.fix.message


def test_batch_norm_draws_a_finding_only_where_torch_raises(merged, level):
    findings = merged("batch_norm", level).findings
    assert len(findings) == (not HIDES_THE_BROADCAST)
    for finding in findings:
        assert_located(finding, "inplace-mutation")


@pytest.mark.parametrize(
    ("name", "unfed", "label"),
    [
        ("detached", "body.weight and body.bias", "cut"),
        ("under_no_grad", "body.weight and body.bias", "cut"),
        ("left_out_of_the_loss", "head.weight and head.bias", "unused"),
        ("dropped_layer", "layers.1.weight and layers.1.bias", "skipped"),
        ("early_return", "head.weight and head.bias", "skipped"),
        ("replaced_layer", "1.weight and 1.bias", "replaced"),
        ("very_many_unused", "and 96 more at least", "skipped"),
    ],
)
def test_an_unfinished_reduction_names_the_parameters_and_the_line(
    merged, level, name, unfed, label
):
    finding = merged(name, level).findings[0]
    assert_located(finding, "ddp-reduction")
    assert f"{unfed} got no gradient" in finding.message
    assert evidence(finding, label).is_cause
    assert finding.ranks == (0, 1)


def test_a_module_that_is_never_called_is_named_where_it_was_built(merged, level):
    (finding,) = merged("never_called", level).findings
    assert (finding.kind, finding.certain) == ("ddp-reduction", True)
    assert "@built" in finding.cause.source


@pytest.mark.parametrize("name", ["two_checkpoints", "used_outside_forward"])
def test_ready_twice_names_both_uses(merged, level, name):
    (finding,) = merged(name, level).findings
    assert_located(finding, "ddp-reduction")
    assert "head." in finding.message
    assert "@first" in finding.evidence[0].place.source


@pytest.mark.parametrize("name", ["spread_nan", "fsdp_nan"])
def test_a_nan_that_spread_is_named_where_it_was_born(merged, name):
    trace = merged(name)
    (finding,) = trace.findings
    assert_located(finding, "nonfinite")
    assert finding.ranks == (1,)
    (suffered,) = trace.rank(0).findings
    assert (suffered.cause, suffered.certain) == (None, False)
    assert "another rank" in suffered.fix.message


@pytest.mark.parametrize("name", ["fsdp_late_nan", "fsdp_late_nan_in_backward"])
def test_a_late_nan_gets_its_line_though_fsdp_has_freed_the_weights(merged, name):
    (finding,) = merged(name, "light").findings
    assert_located(finding, "nonfinite")
    assert finding.ranks == (1,)


@pytest.mark.parametrize(
    "name", ["fsdp_late_spike", "fsdp_high_rate", "flat_parameters_at_a_high_rate"]
)
def test_so_does_a_late_spike(merged, name, level):
    (finding,) = merged(name, level).findings
    assert_located(finding, "exploding-gradient")


@pytest.mark.parametrize(
    "name",
    [
        "healthy_variants",
        "fsdp",
        "fsdp_uncut",
        "fsdp_beside_fixed_networks",
        "fsdp_head_on_loaded_weights",
        "fsdp_head_on_scattered_weights",
        "fsdp_with_a_dead_shard",
        "tensor_parallel_with_a_dead_shard",
    ],
)
def test_correct_code_draws_no_finding(merged, level, name):
    trace = merged(name, level)
    assert trace.findings == []
    assert trace.nodes


def test_an_ordinary_bug_is_found_under_fsdp(merged, level):
    (finding,) = merged("fsdp_mutation", level).findings
    assert (finding.kind, finding.node.name) == ("inplace-mutation", "SigmoidBackward0")


@pytest.mark.parametrize("name", ["fsdp_cut", "fsdp_late_cut"])
def test_a_cut_is_followed_from_the_shards_to_their_gathered_copies(merged, level, name):
    trace = merged(name, level)
    (finding,) = trace.findings
    assert_located(finding, "detached-graph")
    assert "body.weight" in finding.message and "head" not in finding.message
    assert trace.why("body.weight").verdict == "detached"


def test_shards_that_no_optimizer_holds(merged, level):
    (finding,) = merged("fsdp_unheld", level).findings
    assert_located(finding, "unapplied-gradient")
    assert "body.weight" in finding.message and finding.ranks == (0, 1)


def test_a_dead_layer_is_found_under_fsdp(merged, level):
    (finding,) = merged("fsdp_dead_layer", level).findings
    assert (finding.kind, finding.node.name) == ("zero-gradient", "ReluBackward0")
    assert "0.weight" in finding.message


def test_each_sharded_weight_is_listed_once_and_is_seen_to_learn(merged, level):
    trace = merged("fsdp_uncut", level)
    names = [each.name for each in trace.parameters]
    assert names == ["body.weight", "body.bias", "head.weight", "head.bias"]
    assert {trace.why(name).verdict for name in names} == {"learning"}


def test_stale_gradients_that_share_a_storage_are_all_counted(merged, level):
    (finding,) = merged("fsdp_stale", level).findings
    assert finding.kind == "stale-gradient"
    assert "0.weight, 0.bias, 1.weight, 1.bias and 2 more" in repr(finding)


def test_an_optimizer_of_shards_that_never_steps(merged, level):
    (finding,) = merged("fsdp_without_a_step", level).findings
    assert_located(finding, "unapplied-gradient")


def test_a_dtensor_shows_both_shapes_and_its_placements(merged, level):
    trace = merged("dtensor_mutation", level)
    (finding,) = trace.findings
    assert_located(finding, "inplace-mutation")
    (result,) = finding.node.outputs
    assert (result.shape, result.shard.shape, result.nbytes) == ((6, 4), (3, 4), 48)
    assert result.shard.placements == ("Shard(dim=0)",)
    assert "[6, 4] (local [3, 4], Shard(dim=0))" in repr(finding)
    explorer = Explorer(trace._tracing.subject().recording, finding)
    assert "local [3, 4]" in explorer.answer(["node", finding.node.id])["rows"][0]["shape"]


def test_memory_counts_the_shards_and_what_is_gathered_only_while_it_is(merged):
    timeline = merged("fsdp").memory["cpu"].timeline
    layer = (256 * 256 + 256) * 4
    whole = 2 * layer + (4 * 256 + 256) * 4
    last_step = [usage for usage in timeline if usage.step == timeline[-1].step - 1]
    assert min(usage.parameters for usage in last_step) == whole // 2
    assert max(usage.parameters for usage in last_step) >= whole // 2 + layer
    assert [usage.gradients for usage in last_step if usage.phase == "optimizer"][-1] == whole // 2


def test_sharded_gradients_are_measured(merged):
    *_, step = merged("fsdp")._tracing.recording().gradient_norms.values()
    assert [gradient.state for gradient in step.gradients] == [GradientState.MEASURED] * 6


def test_diff_finds_the_call_at_which_ranks_part(merged):
    trace = merged("healthy_variants")
    difference = workbench.diff(trace.rank(0), trace.rank(1))
    assert (difference.op.what, difference.op.b.module.path) == ("calls", "module.head")
    assert "a has rank 0, and b has 1" in repr(difference)
    alike = merged("spread_nan")
    assert workbench.diff(alike.rank(0), alike.rank(1)).op is None


@pytest.mark.models
@pytest.mark.slow
def test_real_models_train_as_they_do_untraced(launch, tmp_path):
    done = launch(tmp_path, "real_models.py")
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        results = json.loads((tmp_path / f"results-{rank}.json").read_text())
        assert len(results) == 4
        for name, ways in results.items():
            assert ways["untraced"]["collectives"] > 0
            assert ways["light"] == ways["full"] == ways["untraced"], name
