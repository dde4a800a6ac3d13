import contextlib
import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import leaf
from torch import nn

import workbench
from workbench.record.frames import Event
from workbench.store import file, schema
from workbench.store.privacy import scrubber
from workbench.views.panels.explorer import Explorer
from workbench.views.panels.page import Answers

FORMATS = Path(__file__).with_name("formats")


def stale():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    scores = model(torch.ones(2, 3) * (1 + 2j).real).clamp(max=float("inf")).exp()
    scores[:, :1] *= 2
    scores.sum().backward()


def layout():
    leaf(2, 3).t().expand(2, 3, 2)[..., None].view(-1)


def silent():
    y = leaf().exp()
    y.data.mul_(2)
    (y * 1j).abs().sum().backward()


class Short(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, grad):
        return grad


def custom():
    Short.apply(leaf(), leaf()).sum().backward()


def second_order():
    x = leaf()
    (slope,) = torch.autograd.grad(nn.functional.hardsigmoid(x).sum(), x, create_graph=True)
    slope.sum().backward()


def bad_index():
    leaf()[torch.tensor([9])]


def healthy():
    leaf().exp().sum().backward()


def traced(program, level="full"):
    with contextlib.suppress(Exception), workbench.trace(level, summaries=level == "full") as trace:
        program()
    return trace


def answers_of(trace):
    findings, recording = trace._tracing.subject()
    return Answers(Explorer(recording, next(iter(findings), None))).gathered()


@pytest.mark.parametrize(
    "program", [stale, layout, silent, custom, second_order, bad_index, healthy]
)
def test_all_comes_back(program, level, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "scrubber", lambda: str)
    trace = traced(program, level)
    trace.save(tmp_path / "résumé 1.wbtrace", whole_source=True)
    loaded = workbench.load(tmp_path / "résumé 1.wbtrace")
    assert (loaded.level, repr(loaded)) == (level, repr(trace))
    assert (loaded.findings, loaded.nodes, loaded.ops) == (trace.findings, trace.nodes, trace.ops)
    assert repr(loaded.memory) == repr(trace.memory)
    assert answers_of(loaded) == answers_of(trace)
    loaded.save(tmp_path / "again", whole_source=True)
    assert workbench.load(tmp_path / "again").findings == trace.findings


@pytest.mark.parametrize("program", [stale, layout, silent, custom, second_order, healthy])
def test_without_the_whole_source_only_the_lines_around_a_call_go(program, tmp_path, monkeypatch):
    def without_source(trace):
        answers = answers_of(trace)
        kept = {key: answers[key] for key in answers if not key.startswith("stack")}
        # A link holds checksums of the lines around its own.
        text = re.sub(r'context\\": [^}]*', "", json.dumps(kept))
        return text, repr(trace.findings), repr(trace.memory), repr(trace.nodes)

    monkeypatch.setattr(file, "scrubber", lambda: str)
    trace = traced(program)
    trace.save(tmp_path / "trace")
    assert without_source(workbench.load(tmp_path / "trace")) == without_source(trace)


def test_the_training_rows_come_back_and_the_readings_do_not(level, tmp_path):
    def plain(row):
        if isinstance(row, tuple):
            return tuple(map(plain, row))
        if not hasattr(row, "id"):
            return row
        names = [name for name in row.__struct_fields__ if name not in ("frame", "offset")]
        stack = list(map(str, row.stack)) if isinstance(row, Event) else None
        return type(row), stack, [plain(getattr(row, name)) for name in names]

    trace = traced(stale, level)
    trace.save(tmp_path / "trace")
    live, loaded = (own._tracing.recording() for own in (trace, workbench.load(tmp_path / "trace")))
    for table in ("models", "optimizers", "steps", "grad_events"):
        before, after = (plain(tuple(getattr(own, table))) for own in (live, loaded))
        assert before == after != ()
    assert loaded.optimizers[0].built.place.source.startswith("optimizer = torch.optim.Adam(")
    assert live.readings and not loaded.readings
    assert len(loaded.node_rows) == len(live.nodes)
    assert len(loaded.backward_rows) == len(live.backwards) < len(live.backward_rows)


def test_what_only_a_node_or_the_ledger_holds_comes_back(tmp_path):
    def program():
        x = leaf()
        for _ in range(1000):
            (x * 2).exp().sum().backward()

    workbench.configure(buffer_mb=1)
    trace = traced(program)
    trace.save(tmp_path / "trace")
    loaded = workbench.load(tmp_path / "trace")
    before, after = trace._tracing.recording(), loaded._tracing.recording()
    assert after.evicted and len(after.all_ops) > len(after.ops)
    assert (after.all_ops, after.nodes) == (before.all_ops, before.nodes)
    assert repr(loaded.memory) == repr(trace.memory)


def test_arguments_keep_their_types(tmp_path):
    numbers = [0, False, 0.0, -0.0, 1, True, 1.0, 1j, float("nan"), -float("inf"), 2**63]

    def program():
        for number in numbers:
            torch.ones(1) * number

    traced(program).save(tmp_path / "trace")
    ops = workbench.load(tmp_path / "trace").ops
    assert repr([op.arguments[1].value for op in ops if op.name == "mul"]) == repr(numbers)


def test_every_format_that_was_released_opens_whole(tmp_path):
    paths = sorted(path for path in FORMATS.glob("*.wbtrace") if path.stem.isdecimal())
    assert [path.stem for path in paths] == [str(n) for n in range(1, file.VERSION + 1)]
    for path in paths:
        trace = workbench.load(path)
        (finding,) = trace.findings
        assert (finding.kind, finding.node.name) == ("inplace-mutation", "SigmoidBackward0")
        assert (str(finding.cause), finding.cause.source) == ("train.py:11", "scores *= 2")
        assert (len(trace.ops), len(trace.nodes), trace.memory["cpu"].peak.parameters) == (
            22,
            11,
            64,
        )
        assert not workbench.diff(trace, trace) and "not compared" not in repr(
            workbench.diff(trace, trace)
        )
        trace.to_html(tmp_path / "page.html")


def test_the_records_are_those_of_the_latest_format():
    """docs/format.md says what to do when they change."""
    assert schema.field_names() == document_of(FORMATS / f"{file.VERSION}.wbtrace")["types"]


def document_of(path):
    return json.loads(gzip.decompress(path.read_bytes().partition(b"\n")[2]))


def packed(document, version=1):
    text = json.dumps(document).encode()
    return b"WBTRACE %d %d\n" % (version, len(text)) + gzip.compress(text, 1)


def cli(*words, **options):
    command = [sys.executable, "-m", "workbench", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_it_opens_without_the_code_and_without_torch(tmp_path):
    (tmp_path / "bug.py").write_text("import torch\nx = torch.ones(2, 3).t()\nx.view(-1)\n")
    assert cli("run", "--save", "bug.wbtrace", "bug.py", cwd=tmp_path).returncode == 1
    (tmp_path / "bug.py").unlink()
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    shown = cli("show", "bug.wbtrace", "--html", "bug.html", "--json", "bug.json", cwd=tmp_path)
    assert (shown.returncode, shown.stderr) == (0, "")
    assert "> laid out  bug.py:2  x = torch.ones(2, 3).t()" in shown.stdout
    assert f"torch {torch.__version__}" in shown.stdout
    assert json.loads((tmp_path / "bug.json").read_text())["findings"][0]["cause"]["line"] == 2
    assert "openPanels" in (tmp_path / "bug.html").read_text("utf-8")
    assert (
        "the input itself"
        in cli("show", "bug.wbtrace", "--html", "bug.wbtrace", cwd=tmp_path).stderr
    )
    assert "No such file" in cli("show", "gone.wbtrace", cwd=tmp_path).stderr


WHOLE = (FORMATS / "2.wbtrace").read_bytes()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a workbench trace"),
        (b"\x80\x04cos\nsystem\n", "not a workbench trace"),
        (WHOLE[:5], "truncated"),
        (WHOLE[:12], "truncated"),
        (WHOLE[:-3], "truncated"),
        (WHOLE + b"more", "damaged"),
        (WHOLE[:99] + bytes([WHOLE[99] ^ 1]) + WHOLE[100:], "damaged|truncated"),
        (b"WBTRACE 3 anything\n", "format 3.*upgrade"),
        (b"WBTRACE 1 999999999999\n", "too large.*256 MB"),
        (b"WBTRACE 1 10\n" + gzip.compress(bytes(50_000_000)), "not of the size"),
        (b"WBTRACE 1 200000\n" + gzip.compress(b"[" * 200_000), "damaged"),
        (b"WBTRACE 2 200005\n" + gzip.compress(b'{"a":' + b"[" * 200_000), "damaged"),
        (b"WBTRACE 2 15\n" + gzip.compress(b'{"texts":["\xff"]}'), "damaged"),
        (packed(document_of(FORMATS / "1.wbtrace"), 2), "damaged"),
        (packed(document_of(FORMATS / "2.wbtrace"), 1), "damaged"),
        (packed({"types": {}, "texts": [], "rows": [["os.system", "ls"]], "root": 0}), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_refusals(content, reason, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot open '.*bad': it .*({reason})"):
        workbench.load(tmp_path / "bad")


def test_a_small_file_that_stands_for_a_huge_trace_is_refused(tmp_path):
    document = document_of(FORMATS / "1.wbtrace")
    rows, column = document["rows"], 1 + document["types"]["Op"].index("arguments")
    op = next(
        row
        for row in rows
        if row[0] == "Op" and any(rows[i][2][0] == "tensor" for i in row[column] if rows[i][2])
    )
    number = next(i for i in op[column] if rows[i][2] and rows[i][2][0] == "tensor")
    rows[number][2], op[column] = ["tuple", *[rows[number][2]] * 40_000], [number] * 40_000
    (tmp_path / "bomb").write_bytes(packed(document))
    with pytest.raises(ValueError, match="more than 5,000,000 tensors"):
        workbench.load(tmp_path / "bomb")


def test_what_is_no_file_or_too_large_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a file"):
        workbench.load(tmp_path / "pipe")
    (tmp_path / "huge").write_bytes(WHOLE)
    os.truncate(tmp_path / "huge", 10**11)
    with pytest.raises(ValueError, match="too large"):
        workbench.load(tmp_path / "huge")


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 400)
    | st.integers()
    | st.floats()
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@settings(
    max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
@pytest.mark.parametrize(("version", "rows"), [(1, "rows"), (2, "tables")])
def test_a_mangled_trace_is_refused_or_prints(version, rows, data, tmp_path):
    document = document_of(FORMATS / f"{version}.wbtrace")
    for _ in range(data.draw(st.integers(1, 3))):
        owner, key = document, data.draw(st.sampled_from([rows] * 6 + list(document)))
        for depth in range(5):
            inner = owner[key]
            if not (inner and isinstance(inner, (list, dict))) or (
                depth > version and data.draw(st.booleans())
            ):
                break
            owner, key = (
                inner,
                data.draw(
                    st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner)))
                ),
            )
        owner[key] = data.draw(JSON)
    (tmp_path / "mangled").write_bytes(packed(document, version))
    try:
        trace = workbench.load(tmp_path / "mangled")
    except ValueError as refusal:
        assert "it is damaged" in str(refusal)
    else:
        assert repr(trace) and all(
            map(repr, (trace.findings, trace.nodes, trace.ops, trace.memory))
        )


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "trace").write_bytes(WHOLE)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        traced(healthy).save(tmp_path / "nowhere" / "trace")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        traced(healthy).save(tmp_path / "trace")
    monkeypatch.setattr(file, "MOST_UNPACKED", 10)
    with pytest.raises(ValueError, match="smaller buffer"):
        traced(healthy).save(tmp_path / "trace")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("trace", WHOLE)]


def test_a_loaded_trace_runs_nothing(tmp_path):
    trace = workbench.load(FORMATS / "1.wbtrace")
    with pytest.raises(ValueError, match="would run its code"):
        trace.to_notebook(tmp_path / "bug.ipynb")
    with pytest.raises(RuntimeError, match="already in use"), trace:
        pass


@pytest.mark.parametrize(
    ("login", "text", "expected"),
    [
        ("zoë", "/srv/homes/zoë/a.py by zoë, in zoë_runs", "~/a.py by user, in user_runs"),
        ("ann", "/home/bea/x /Users/cy.d/y C:\\Users\\Ed\\z channel", "~/x ~/y ~\\z channel"),
        ("max", "x.max() in /scratch/max/run", "x.max() in /scratch/user/run"),
        (
            "root",
            "root = x.sqrt()  # /tmp/pytest-of-root/a",
            "root = x.sqrt()  # /tmp/pytest-of-user/a",
        ),
    ],
)
def test_homes_and_logins_go_and_code_stays(login, text, expected, monkeypatch):
    for name, value in {"HOME": f"/srv/homes/{login}", "USER": login, "LOGNAME": login}.items():
        monkeypatch.setenv(name, value)
    assert scrubber()(text) == expected


def test_show_is_quiet_when_its_reader_has_gone(tmp_path):
    with workbench.trace() as trace:
        torch.zeros(1, requires_grad=True).sqrt().backward()
    trace.save(path := tmp_path / "run.trace")
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "workbench", "show", str(path)]
    shown = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (shown.returncode, shown.stderr) == (141, b"")
