"""The panels as a Jupyter widget.

Its state is only the first answers, so that it opens even while the kernel is busy. The rest, and
plotly.js, travel as messages, which no saved notebook holds.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from workbench.common.collector import without_gc
from workbench.common.faults import report_fault
from workbench.record.stored import Ranks
from workbench.views.panels import Answer, assets, questions
from workbench.views.panels.editions import Editions
from workbench.views.panels.explorer import Explorer, rank_choices
from workbench.views.panels.value_answers import TOPICS

# Each open widget keeps a recording alive, after the recorder's own buffer has moved on.
_LEAST_KEPT, _MOST_KEPT, _MOST_RECORDS_KEPT = 2, 32, 100_000


class Panels(anywidget.AnyWidget):
    _esm = assets.script("widget.js")
    _css = assets.styles()
    _first_answers = traitlets.Dict().tag(sync=True)
    _still = traitlets.Unicode().tag(sync=True)
    """The class of the picture that it hides."""

    def __init__(
        self,
        explorer: Explorer,
        still: str,
        ranks: Ranks | None = None,
        editions: Editions | None = None,
    ) -> None:
        answers = explorer.first_answers()
        answers["start"] |= rank_choices(ranks, ranks.kinds) if ranks else {}
        if editions:
            answers["start"]["follows"] = explorer.scene.finding is None
            answers["start"]["answers_while_busy"] = questions.answers_while_busy()
        super().__init__(_first_answers=answers, _still=still)
        self._ranks, self._rank = ranks, ranks.first if ranks else None
        self._explorer: Explorer | None = explorer
        self._editions, self._answering = editions, threading.Lock()
        scene = explorer.scene
        self.records = len(scene.nodes) + len(scene.recording.ops)
        # widget.js says why the messages go by way of the layout.
        self._channel = self.layout
        self._channel.on_msg(lambda _widget, message, _buffers: self._hear(message))
        questions.listen(self._channel.model_id, self._hear)
        _keep(self)

    def view_bundle(self) -> dict[str, Any]:
        """With an empty text form, which is what shows where the widget cannot."""
        view = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        return {"text/plain": "", "application/vnd.jupyter.widget-view+json": view}

    def retire(self) -> None:
        """The still picture comes back in its place."""
        self._explorer = self._ranks = self._editions = None
        questions.listeners.pop(self._channel.model_id, None)
        self._channel.send({"retired": True})
        self.close()
        self._channel.close()

    def _hear(self, message: questions.Message) -> None:
        """A replay borrows the program's generators, so it waits for the program's own thread."""
        topic = message["question"][0]
        if topic == "latest" and self._editions:
            self._editions.when_newer(
                message.get("edition") or 0,
                lambda take: self._send_answer(message, lambda _: {"edition": take()}),
            )
        elif topic in TOPICS and not questions.is_on_the_programs_thread():
            questions.kernel().io_loop.add_callback(self._reply, message)
        else:
            self._reply(message)

    def _send_reply(self, message: questions.Message, **reply: object) -> None:
        self._channel.send({"ticket": message["ticket"], **reply})

    def _send_answer(
        self, message: questions.Message, work: Callable[[questions.Message], Answer]
    ) -> None:
        """With the time that it took from the program, by which following is paced."""
        began = time.thread_time()
        answer = work(message)
        self._send_reply(message, answer=answer | {"seconds": time.thread_time() - began})

    def _reply(self, message: questions.Message) -> None:
        # The collector is the whole process's, so only the program's thread pauses it.
        answer = without_gc(self._answer) if questions.is_on_the_programs_thread() else self._answer
        try:
            with self._answering:
                self._send_answer(message, answer)
        except _Gone as problem:
            self._send_reply(message, problem=str(problem))
        except Exception as error:
            report_fault()
            self._send_reply(message, problem=f"workbench: internal error: {error!r}")

    def _answer(self, message: questions.Message) -> Answer:
        if message["question"] == ["plotly"]:
            return {"script": assets.plotly_script()}
        self._turn_to(message.get("rank"))
        edition, editions = message.get("edition"), self._editions
        explorer = editions.explorer(edition) if edition and editions else self._explorer
        if explorer is None:
            raise _Gone("The kernel no longer has this state of the record. Follow it to go on.")
        return explorer.answer(message["question"], message.get("opened"))

    def _turn_to(self, rank: int | None) -> None:
        if (ranks := self._ranks) is None:
            return
        rank = ranks.first if rank is None else rank
        if rank != self._rank:
            self._explorer = self._rank = None
            try:
                findings, recording = ranks.subject_of(rank)
            except (OSError, ValueError) as problem:
                raise _Gone(problem) from None
            self._explorer, self._rank = Explorer(recording, *findings), rank


class _Gone(Exception):
    """Its message is one line for the user."""


_open: deque[Panels] = deque()


def _keep(panels: Panels) -> None:
    _open.append(panels)
    while len(_open) > _MOST_KEPT or (
        len(_open) > _LEAST_KEPT and sum(each.records for each in _open) > _MOST_RECORDS_KEPT
    ):
        _open.popleft().retire()


def retire_all() -> None:
    while _open:
        _open.popleft().retire()
