"""`%load_ext workbench`: record every cell, and explain the ones that fail."""

from __future__ import annotations

import json
import shlex
import sys
import time
from pathlib import Path
from types import FrameType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from IPython.core.magic_arguments import MagicArgumentParser

from workbench import compiled
from workbench.api import Trace
from workbench.common.faults import contained
from workbench.common.settings import DEFAULT_TIME_LIMIT, BreakRequest, settings
from workbench.frontends.ipython.cells import CellSources
from workbench.frontends.live import Live, OnStandardError, UnderTheCell
from workbench.record.stored import Diagnosis
from workbench.sources import code
from workbench.tracing import traces
from workbench.views.display import close_panels, show, show_owners

_RUN_CODE = InteractiveShell.run_code.__code__
_CHECKING = ("--check-gradients", "check_gradients=True")


class Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._tracing = traces.NotebookTracing()
        self._cells = CellSources(shell)
        self._show_traceback = shell.showtraceback
        self._had_own_show_traceback = "showtraceback" in vars(shell)
        self._unshown: list[Diagnosis] = []
        self._explained_id = 0
        self._had_findings = False
        self._inner_error: BaseException | None = None
        self._live: Live | None = None
        self._cell_started = self.current_since = time.time()
        """A finding that was shown before this time has been mended, or a later one has come."""
        self._events = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}

    def install(self) -> None:
        shell = self._shell
        traces.notebook = self._tracing
        code.cell_lookup = self._cells.source_of
        # Every error passes here, even those that `%run` and `%%capture` keep from the cell.
        shell.showtraceback = self._explain_then_show_traceback
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        shell.register_magic_function(self.workbench, "line_cell", "workbench")
        self._go_live()
        self._tracing.start()

    def uninstall(self) -> None:
        shell = self._shell
        self._tracing.stop()
        self._close_live()
        traces.notebook = code.cell_lookup = None
        close_panels()
        self._tell_the_editor()
        if vars(shell).get("showtraceback") == self._explain_then_show_traceback:
            del shell.showtraceback
            if self._had_own_show_traceback:
                shell.showtraceback = self._show_traceback
        for event, callback in self._events.items():
            shell.events.unregister(event, callback)
        for magics in shell.magics_manager.magics.values():
            magics.pop("workbench", None)

    def workbench(self, line: str, cell: str | None = None) -> None:
        """Control the autograd workbench.

        %workbench on       record at the light level
        %workbench full     record at the full level
        %workbench off      stop recording
        %workbench status   say what is being recorded
        %workbench show     open the panels, on the latest finding if there is one
        %workbench why EXPR say whether a parameter, a module or a tensor learns, and if not, why
        %workbench memory   list what holds memory right now, on each device
        %workbench repro bug.ipynb [--values] [--whole-source] [--time-limit S]
                            write a notebook that reproduces the latest finding
        %workbench break    stop in the debugger at the finding's cause, when it next runs
        %%workbench         run this one cell at the full level

        `on`, `full` and `%%workbench` take --check-gradients, to check custom Functions.
        """
        if cell is None and line.split()[:1] == ["repro"]:
            self._write_reproduction(line)
            return
        if cell is None and line.split()[:1] == ["why"]:
            self._explain_learning(line.strip().removeprefix("why").strip())
            return
        words = line.partition("#")[0].split()
        can_check = cell is not None or words[:1] in (["on"], ["full"])
        checks_gradients = can_check and any(word in _CHECKING for word in words)
        command = " ".join(word for word in words if not (can_check and word in _CHECKING))
        if cell is not None:
            if command:
                raise UsageError(f"%%workbench takes only --check-gradients, but got {command!r}")
            self._run_at_full_level(cell, checks_gradients)
        elif command in ("on", "full"):
            self._tracing.checks_gradients, self._tracing.break_request = checks_gradients, None
            self._tracing.start("light" if command == "on" else "full")
        elif command == "break":
            self._arm_break()
        elif command == "off":
            self._tracing.break_request = None
            self._tracing.stop()
        elif command in ("status", ""):
            print(self._status())
        elif command == "memory":
            show_owners(self._tracing.memory_snapshot())
        elif command == "show":
            self._show_again()
        else:
            raise UsageError(
                "%workbench takes on, off, full, status, show, why, memory, repro or "
                f"break, not {command!r}"
            )

    def _explain_learning(self, expression: str) -> None:
        """A parameter's name, such as `0.weight`, need not be an expression that has a value."""
        from IPython.display import display

        name, trace = expression.partition("#")[0].strip(), Trace(self._tracing)
        if not name:
            raise UsageError("%workbench why takes a parameter, a module, a tensor or a name")
        failed = ""
        try:
            subject = self._shell.ev(expression)
        except Exception as error:
            subject, failed = name, f"{type(error).__name__}: {error}, and "
        try:
            display(trace.why(subject))  # type: ignore[no-untyped-call]
        except (TypeError, ValueError) as problem:
            raise UsageError(f"%workbench why: {failed}{problem}") from None

    def _write_reproduction(self, line: str) -> None:
        from workbench.tracing.reproductions import write_reproduction

        parser = MagicArgumentParser(prog="%workbench repro")  # type: ignore[no-untyped-call]
        parser.add_argument("path")
        parser.add_argument("--values", action="store_true")
        parser.add_argument("--whole-source", action="store_true")
        parser.add_argument("--time-limit", type=float, default=DEFAULT_TIME_LIMIT)
        try:
            options = parser.parse_args(_words_of(line)[1:])
            path = Path(options.path).expanduser()
            path = path if path.suffix else path.with_suffix(".ipynb")
            print(
                write_reproduction(
                    self._tracing, path, options.time_limit, options.values, options.whole_source
                )
            )
        except (ValueError, OSError) as problem:
            raise UsageError(f"%workbench repro: {problem}") from None

    def _arm_break(self) -> None:
        finding = next((each for each in self._tracing.findings if each.cause), None)
        if finding is None or finding.cause is None:
            request, where = BreakRequest(), "a write to a saved tensor, or the birth of a NaN"
        else:
            # The checks see these happen, and so pass over the line's harmless runs.
            spoils_a_node = finding.kind.endswith("-mutation") and finding.focus and finding.node
            has_a_moment = spoils_a_node or (finding.kind == "nonfinite" and finding.certain)
            request = BreakRequest(finding.cause.source, at_any_call=not has_a_moment)
            where = f"`{finding.cause.source}`"
        self._tracing.break_request = request
        self._tracing.start()
        print(f"workbench: rerun the code, from its forward pass on, to stop at {where}")

    def _show_again(self) -> None:
        subject, summary = self._tracing.subject(), "workbench: no findings"
        if subject.findings or subject.recording.nodes:
            show(
                self._with_next_steps(subject),
                summary,
                live=self._tracing.queries(),
                source=self._tracing,
            )
        else:
            print(summary)

    def _status(self) -> str:
        recording = self._tracing.recording()
        state = f"on, {self._tracing.level} level" if self._tracing.is_on else "off"
        if self._tracing.is_on:
            state += ", checking gradients" * self._tracing.checks_gradients
            state += ", waiting to break" * bool(self._tracing.break_request)
        dropped = ", oldest dropped" if recording.evicted else ""
        kinds = ", ".join(finding.kind for finding in self._tracing.findings)
        return (
            f"workbench: {state}; {len(recording.ops):,} calls and {len(recording.nodes):,} nodes "
            f"in a {settings.buffer_mb:g} MB buffer{dropped}; "
            + (f"latest finding: {kinds}" if kinds else "no findings")
            + f"\nThe recorder is {compiled.status()}."
        )

    def _run_at_full_level(self, cell: str, checks_gradients: bool) -> None:
        was_on, level = self._tracing.is_on, self._tracing.level
        was_checking = self._tracing.checks_gradients
        self._tracing.checks_gradients = was_checking or checks_gradients
        self._tracing.start("full")
        try:
            result = self._cells.run_body(cell)
            self._inner_error = result.error_before_exec or result.error_in_exec
            self._tracing.look_for_leaks(result.error_in_exec)
        finally:
            self._tracing.checks_gradients = was_checking
            self._tracing.start(level)
            if not was_on:
                self._tracing.stop()

    def _before_cell(self, info: object) -> None:
        if not _inside_a_cell():
            with contained():
                self._cells.cell_started(info)
                self._cell_started, self._had_findings = time.time(), bool(self._tracing.findings)
            self._unshown, self._explained_id = [], 0
            self._go_live()
            self._tracing.begin_cell()

    def _go_live(self) -> None:
        self._close_live()
        with contained():
            publisher = self._shell.display_pub
            if hasattr(publisher, "register_hook"):  # Only a kernel's has it.
                self._live = UnderTheCell(self._tracing, publisher)
            else:
                self._live = OnStandardError(self._tracing)

    def _close_live(self, latest: Diagnosis | None = None) -> Diagnosis | None:
        """What is left to show of it."""
        live, self._live = self._live, None
        findings = latest.findings if latest else []
        rest = live.close(findings) if live else findings
        return latest._replace(findings=rest) if latest and rest else None

    def _after_cell(self, result: ExecutionResult | None) -> None:
        if result is not None and result.error_in_exec is not None:
            self._explain(result.error_in_exec)
        # Wait for the outermost cell: `%%capture` would swallow what an inner one shows.
        if _inside_a_cell():
            return
        if result is not None and result.success:
            result.error_in_exec = self._inner_error  # So that "Run All" stops here.
        self._inner_error = None
        self._tracing.look_for_leaks(result.error_in_exec if result else None)
        if result is not None and result.success and (stop := self._tracing.strictness.error()):
            result.error_in_exec = stop
            self._show_traceback((type(stop), stop, None), exception_only=True)
        with contained():
            failed = self._unshown.pop() if self._unshown else None
            latest = self._close_live(self._tracing.with_silent(failed))
            self._unshown += [latest] if latest else []
            if self._unshown or (self._had_findings and not self._tracing.findings):
                self.current_since = self._cell_started
        self._show()
        if self._tracing.break_request and self._tracing.break_request.stops:
            self._tracing.break_request = None
            self._tracing.start()
        self._tracing.end_cell()
        with contained():
            code.remember_users_files()
        self._tell_the_editor()

    def _tell_the_editor(self) -> None:
        """Only notebooks send a cell's id, and without our extension they pass this over."""
        request = getattr(self._shell, "parent_header", None) or {}
        if "cellId" in request.get("metadata", ()):
            self._shell.payload_manager.write_payload({"source": "workbench", **_state()})

    def _explain_then_show_traceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
        error = exc_tuple[1] if exc_tuple else sys.exception()
        if isinstance(error, BaseException):
            self._explain(error)
        result = self._show_traceback(exc_tuple, *args, **kwargs)
        if not _inside_a_cell():
            self._show()
        return result

    def _explain(self, error: BaseException) -> None:
        if id(error) != self._explained_id:
            self._explained_id = id(error)
            if diagnosis := self._tracing.explain(error):
                self._tracing.keep(diagnosis)
                self._unshown.append(diagnosis)

    def _show(self) -> None:
        unshown, self._unshown = self._unshown, []
        for diagnosis in unshown:
            with contained():
                show(
                    self._with_next_steps(diagnosis),
                    live=self._tracing.queries(),
                    source=self._tracing,
                )

    def _with_next_steps(self, diagnosis: Diagnosis) -> Diagnosis:
        if diagnosis.findings:
            with contained():
                from workbench.frontends.ipython.outdated import with_next_step  # It needs torch.

                (findings, recording), variables = diagnosis, self._shell.user_ns
                findings = [with_next_step(each, recording, variables) for each in findings]
                return Diagnosis(findings, recording)
        return diagnosis


def _state() -> dict[str, Any]:
    """See `extensions/src/state.ts`."""
    level = traces.notebook.level if traces.notebook and traces.notebook.is_on else "off"
    return {"level": level} | ({"since": _loaded[-1].current_since} if _loaded else {})


def state_json() -> str:
    """The editor asks this of a kernel that it joins."""
    return json.dumps(_state())


def _words_of(line: str) -> list[str]:
    """A backslash parts the folders of a Windows path, so it escapes only a space."""
    words = shlex.shlex(line.replace("\\ ", "\0"), posix=True)
    words.whitespace_split, words.escape = True, ""
    return [word.replace("\0", " ") for word in words]


def _inside_a_cell() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _RUN_CODE:
        frame = frame.f_back
    return frame is not None


_loaded: list[Extension] = []


def load(shell: InteractiveShell) -> None:
    unload(shell)
    _loaded.append(Extension(shell))
    _loaded[-1].install()


def unload(_shell: InteractiveShell) -> None:
    while _loaded:
        _loaded.pop().uninstall()
