"""Whether a parameter learns, and if not, why.

A finding that names the parameter settles it. Otherwise its gradient is followed from the loss to
the update, and the first stage that it fails gives the verdict.
"""

from __future__ import annotations

import difflib
import functools
import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from workbench.analysis import cuts, history, naming, overwrites, weights
from workbench.analysis.cached_casts import CACHES_A_CAST
from workbench.analysis.dataflow import Cut, CutReason, Dataflow, requires_grad_bit
from workbench.analysis.function_cuts import cuts_by_functions
from workbench.analysis.history import is_a_move
from workbench.analysis.parameters import Histories, History, Series
from workbench.analysis.paths import leaves_under, path_to, reachable_from
from workbench.record.findings import Evidence, Finding, Table
from workbench.record.frames import Event
from workbench.record.graph import Backward, Node
from workbench.record.ops import TORCHSCRIPT, Op
from workbench.record.recording import END_OF_TIME, Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Parameter

VERDICTS = ("nonfinite", "detached", "zero", "lost", "unapplied", "unused", "learning", "frozen")
"""Of several parameters, the one whose verdict comes first speaks for all."""
VERDICT_OF_KIND = {
    "nonfinite": "nonfinite",
    "detached-graph": "detached",
    "zero-gradient": "zero",
    "lost-update": "lost",
    "unapplied-gradient": "unapplied",
    "misplaced-clip": "unapplied",
}
_CUTS = {
    CutReason.CACHED_CAST: CACHES_A_CAST,
    CutReason.GRAD_OFF: "runs with gradients off",
    CutReason.FLAT: "has a derivative of zero",
    CutReason.NO_ARGUMENT: "does not get it, or what is computed from it, as an argument",
    CutReason.NONE_RETURNED: "has a backward that returns None on the way to it",
}
_MEASURE = "They are measured as a backward pass ends, unless a transform or a mode is on."
_GAP = "Two threads ran backward at once, and no gradient or step was followed after that."
_PASSES_READ, _LEAST_MISSED, _LEAST_TOGGLES, _ROWS_SHOWN, _NAMES_SHOWN = 4, 3, 3, 20, 4
_MOST_UNMOVED = 0.5


@dataclass(frozen=True)
class Explanation(Finding):
    """Its `kind` is the verdict."""

    name: str = ""
    gradient_norms: Series = field(default_factory=list)
    update_ratios: Series = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return self.kind


class Verdicts:
    def __init__(self, recording: Recording, findings: Sequence[Finding]) -> None:
        self._recording, self._findings = recording, findings
        self.histories = Histories(recording)
        self._passes = history.finished_passes(recording)
        self._has_a_gap = any(each.is_concurrent for each in self._passes)
        self._findings_of: dict[History | None, list[Finding]] = defaultdict(list)
        for finding in findings:
            for leaf in dict.fromkeys(map(self.histories.find, finding.parameters)):
                self._findings_of[leaf].append(finding)
        self._reached = functools.cache(lambda roots: reachable_from(recording, roots))
        self._flow = functools.cache(lambda ends, moment: Dataflow(recording, ends, moment))
        self._cuts: dict[int, list[Cut]] = {}

    def unmeasured(self) -> list[str]:
        """What no verdict can rule out, for want of rows."""
        recording = self._recording
        if self._has_a_gap:
            return [_GAP]
        if not recording.norm_rows:
            return [f"No gradient was measured, so one could be zero or not finite. {_MEASURE}"]
        is_blind = recording.steps and not recording.update_rows
        return ["No update was measured, so one could be lost to rounding."] if is_blind else []

    def of_name(self, name: str) -> Explanation:
        """Of a parameter, of a module, or of a variable that held a tensor."""
        parameters = self.histories.parameters
        found = [each for each in parameters if each.name == name]
        found = found or [each for each in parameters if name in each.aliases]
        if found[1:]:
            raise ValueError(f"{name!r} could be {_either(each.name for each in found)}")
        if found:
            return self.of_leaf(found[0])
        if named := next((each for each in self._recording.names if each.name == name), None):
            return self.of_tensor(named.tensor)
        start = f"{name}."
        found = [each for each in parameters if each.name.startswith(start)]
        found = found or [p for p in parameters if any(a.startswith(start) for a in p.aliases)]
        if found:
            return _summary(name, list(map(self.of_leaf, found)))
        names = [each.name for each in parameters]
        close = [own for own in names if own.endswith(f".{name}")]
        close = close or difflib.get_close_matches(name, names)
        hint = f"try {_either(close or names)}" if names else "it recorded no parameter"
        raise ValueError(f"this trace has no parameter, module or tensor named {name!r}; {hint}")

    def of_module(self, name: str, parameters: Mapping[str, TensorState]) -> Explanation:
        if not parameters:
            raise ValueError(f"this {name} has no parameters; ask about a tensor that it gave")
        return _summary(name, [self.of_tensor(tensor, own) for own, tensor in parameters.items()])

    def knows(self, tensor: TensorState) -> bool:
        uses = self._recording.consumers, self._recording.producers
        return bool(self.histories.find(tensor)) or any(tensor.storage in each for each in uses)

    def of_tensor(self, tensor: TensorState, name: str = "") -> Explanation:
        recording = self._recording
        tensor = naming.leaf_behind(recording, tensor) or tensor
        if (leaf := self.histories.find(tensor)) and leaf.name:
            return self.of_leaf(leaf)
        name = name or naming.short_name(recording, tensor, END_OF_TIME) or f"a {tensor} tensor"
        # A tensor that was written to in place has a node from each write.
        nodes = [
            node.id
            for node in recording.nodes.values()
            if node.op and any(map(tensor.is_same_tensor, node.op.outputs))
        ]
        made = history.producer(recording, tensor, END_OF_TIME)
        for finding in self._findings:
            causes = (item.event for item in finding.evidence if item.is_cause)
            if made and finding.kind == "detached-graph" and made.op.id in causes:
                return _told_by(finding, name)
        if tensor.requires_grad and nodes:
            return self._of_result(tensor, name, nodes)
        if made and not (tensor.requires_grad or leaf):
            return _named(name, self._of_constant(tensor, made.op))
        return self.of_leaf(replace(leaf or History(Parameter("", "", tensor)), name=name))

    def of_leaf(self, leaf: History) -> Explanation:
        findings = self._findings_of.get(leaf, [])
        alarms = (f for f in findings if f.kind in VERDICT_OF_KIND and f.severity != "note")
        if alarm := next(alarms, None):
            told = _told_by(alarm, leaf.name)
        else:
            told = _named(leaf.name, _frozen(leaf) if _is_frozen(leaf) else self._from_rows(leaf))
            if self._has_a_gap and not _is_frozen(leaf):
                told = replace(told, notes=(*told.notes, _GAP), certain=False)
        return replace(
            told,
            notes=(*told.notes, *(_mention(each) for each in findings if each is not alarm)),
            gradient_norms=leaf.gradient_norms,
            update_ratios=leaf.update_ratios,
        )

    def _from_rows(self, leaf: History) -> Finding:
        norms = leaf.gradient_norms
        fills = leaf.fills or self._passes_that_reach(leaf)
        if not (fills or norms or leaf.steps or leaf.updates):
            reason = self._without_gradient(leaf)
            writes = self._other_writes(leaf, self._passes[0].id) if self._passes else ()
            return replace(reason, notes=(*reason.notes, *writes))
        chances = [step.id for step in self._recording.steps if step.optimizer.key in leaf.holders]
        if leaf.fills and (missed := _missed([each.id for each in fills], chances)):
            if not leaf.tensor.requires_grad:
                return _frozen(leaf)
            reason = self._without_gradient(leaf, fills[-1].id)
            note = f"It had gradients at first, and none in the latest {missed:,} steps."
            return replace(reason, notes=(note, *reason.notes))
        return (
            self._nonfinite(leaf, fills)
            or _zero(leaf)
            or self._unapplied(leaf, fills)
            or _lost(leaf)
            or self._learning(leaf, fills)
        )

    # From the loss to `.grad`.

    def _passes_that_reach(self, leaf: History) -> list[Event]:
        """No row tells of the `.grad` of a leaf that is in no optimizer and no live model."""
        if leaf.holders or (leaf.gradients and not leaf.gradient_norms):
            return []
        return [
            backward
            for backward in self._passes_after_use(leaf.tensor)
            if (node := self._node_of(backward, leaf.tensor))
            and not (leaf.paths and self._custom_function(backward, node))
            and backward.asks_for(leaf.tensor)
            and not backward.is_grad
        ]

    def _custom_function(self, backward: Backward, node: int) -> Op | None:
        """The last on the way to a node. Only its backward can send None in place of a gradient."""
        nodes, path = self._recording.nodes, path_to(self._recording, backward.roots, node)
        ops = (nodes[key].op for key in reversed(path) if key in nodes)
        return next((op for op in ops if op and op.name.endswith(".apply")), None)

    def _uses(self, tensor: TensorState, before: int = END_OF_TIME) -> Iterator[Op]:
        """The calls that read it, latest first."""
        tensor = self._recording.as_used(tensor)
        ids = self._recording.consumers.get(tensor.storage, ())
        for key in reversed(ids[: bisect_left(ids, before)]):
            op = self._recording.ops[key]
            if not op.optimizer and all(w.after.storage != tensor.storage for w in op.writes):
                yield op

    def _passes_after_use(self, tensor: TensorState, since: int = 0) -> list[Backward]:
        """The last few that could have reached it."""
        end = self._passes[-1].id if self._passes else 0
        last = next((op.id for op in self._uses(tensor, end)), end)
        at = bisect_right(self._passes, last, key=lambda backward: backward.id)
        return [b for b in self._passes[: at + _PASSES_READ // 2][-_PASSES_READ:] if b.id > since]

    @functools.cached_property
    def _leaf_nodes(self) -> dict[tuple[int, int], list[int]]:
        found = defaultdict(list)
        for node in self._recording.nodes.values():
            if node.leaf:
                found[node.leaf.storage, node.leaf.identity].append(node.id)
        return found

    def _node_of(self, backward: Backward, tensor: TensorState) -> int | None:
        """The leaf's node, if the graph of a pass leads to it."""
        nodes = self._leaf_nodes.get(self._recording.as_used(tensor).key, ())
        return next((node for node in nodes if node in self._reached(backward.roots)), None)

    def _cuts_in(self, call: Backward, tensors: Sequence[TensorState]) -> list[Cut]:
        flow = self._flow(call.outputs, call.id)
        return [*cuts.blocking(flow, tensors), *cuts_by_functions(flow, [call], tensors)]

    @functools.cached_property
    def _bits(self) -> dict[TensorState, int]:
        return {each.tensor: 1 << bit for bit, each in enumerate(self.histories.parameters)}

    def _cut_off(self, tensor: TensorState, passes: Sequence[Backward]) -> Finding | None:
        for call in reversed(passes) if any(self._uses(tensor)) else ():
            if bit := self._bits.get(tensor):
                # One walk serves all the parameters.
                if call.id not in self._cuts:
                    every = [each.tensor for each in self.histories.parameters]
                    self._cuts[call.id] = self._cuts_in(call, every)
                found = [cut for cut in self._cuts[call.id] if cut.blocked_bits & bit]
            else:
                found = self._cuts_in(call, [tensor])
            if found:
                return self._detached(
                    "is cut off from the loss", found, Evidence("backward", call.place)
                )
        return None

    def _detached(self, claim: str, found: Sequence[Cut], *more: Evidence) -> Finding:
        ranked = cuts.ranked(self._recording, found)
        op, reason = ranked[0].op, ranked[0].reason
        detail = f"{naming.op_in_module(op)} {_CUTS.get(reason, 'passes no gradient back')}"
        switch = cuts.switch_before(self._recording, op) if reason is CutReason.GRAD_OFF else None
        evidence = _evidence("off", switch), Evidence("cut", op.place, detail, True, op.id), *more
        return _reason("detached", claim, *evidence, certain=cuts.is_certain(ranked))

    def _without_gradient(self, leaf: History, since: int = 0) -> Finding:
        tensor = leaf.tensor
        passes = self._passes_after_use(tensor, since)
        reaching = [(b, node) for b in reversed(passes) if (node := self._node_of(b, tensor))]
        for backward, node in reaching:
            call = _evidence("backward", backward, is_cause=True)
            if not backward.is_partial:
                last = self._custom_function(backward, node)
                cut = _evidence("cut", last, "its backward may return None for it", True)
                claim = "is in the loss's graph, but no gradient arrives"
                return self._cut_off(tensor, [backward]) or _reason(
                    "detached", claim, cut, _evidence("backward", backward), certain=False
                )
            if backward.asks_for(tensor):
                claim = "has its gradient returned by `grad`, and no recorded step applies it"
                return _reason("unapplied", claim, call, certain=False)
        # A loss that has no graph at all makes the call fail.
        failed = [b for b in list(self._recording.backwards.values())[-1:] if not b.roots]
        if reason := self._cut_off(tensor, [*passes, *failed]):
            return reason
        if reaching:
            call = _evidence("backward", reaching[0][0], is_cause=True)
            return _reason("unused", "is not among the `inputs` of the backward call", call)
        uses = (op for op in self._uses(tensor) if op.id > since and _computes(op))
        return self._unused(leaf, next(uses, None))

    def _unused(self, leaf: History, use: Op | None) -> Finding:
        made = _evidence("made", leaf.row.made)
        used = _evidence("used", use, naming.op_in_module(use) if use else "", bool(self._passes))
        if not self._passes:
            claim = "has no gradient, since no backward call has finished in this trace"
            return _reason("unused", claim, used, certain=False)
        notes = ["The buffer has dropped the oldest calls."] * self._recording.evicted
        if use is None:
            return _reason("unused", "takes part in no recorded call", made, notes=notes)
        last = _evidence("backward", self._passes[-1])
        if use.name == TORCHSCRIPT:
            claim = "belongs to a scripted module, and no loss depends on it"
            return _reason("unused", claim, used, last, notes=notes, certain=False)
        if unseen := self._unrecorded_node_after(use):
            claim = "is used, but no recorded call takes the result to a loss"
            notes.append(
                f"The loss also comes from {unseen.name}, which TorchScript or C++ has made. The "
                "result may be cut off in there."
            )
            return _reason("unused", claim, used, last, notes=notes, certain=False)
        return _reason(
            "unused", "is used, but no loss depends on the result", used, last, notes=notes
        )

    def _unrecorded_node_after(self, use: Op) -> Node | None:
        nodes = map(self._recording.nodes.get, sorted(self._reached(self._passes[-1].roots)))
        later = (n for n in nodes if n and n.id > use.id and not n.is_leaf)
        return next((n for n in later if n.op is None or n.op.name == TORCHSCRIPT), None)

    def _nonfinite(self, leaf: History, fills: Sequence[Event]) -> Finding | None:
        norms = leaf.gradient_norms
        finite = [step for step, norm in norms if math.isfinite(norm)]
        if not norms or math.isfinite(norms[-1][1]):
            return None
        found = next((f for f in self._findings if f.kind == "nonfinite" and f.cause), None)
        is_applied = bool(leaf.steps and fills) and leaf.steps[-1][0].id > fills[-1].id
        # A GradScaler overflows now and then, and skips that step.
        if finite and not (found or is_applied or _missed(finite, [step for step, _ in norms])):
            return None
        first = next(step for step, _ in norms if not finite or step > finite[-1])
        claim = f"has a gradient that is not finite, from step {first:,} on"
        if found:
            return replace(found, message=claim, count=1, notes=(_mention(found), *found.notes))
        notes = ["Where it was born is not known."]
        last = _evidence("backward", fills[-1] if fills else None)
        return _reason("nonfinite", claim, last, notes=notes, certain=False)

    # From `.grad` to the update.

    def _unapplied(self, leaf: History, fills: Sequence[Event]) -> Finding | None:
        recording = self._recording
        moves = [step.id for step, rate in leaf.steps if rate != 0]
        ops = [recording.ops[key] for key in recording.producers.get(leaf.tensor.storage, ())]
        if not recording.training_rows:  # A file of format 1 has a step's calls, but no steps.
            moves = [op.id for op in ops if op.optimizer]
        moves = sorted([*moves, *(op.id for op in ops if op.writes and self._copies_a_master(op))])
        since = moves[-1] if moves else 0
        pending = [fill for fill in fills if fill.id > since]
        clocks = [fill.id for fill in fills], [step.id for step in recording.steps]
        if moves and not all(_missed(moves, clock) for clock in clocks):
            return None
        # Updates are kept for longer than steps are.
        if not moves and any(update.ratio != 0 for update in leaf.updates.values()):
            return None
        if not pending:
            claim = "got a gradient, and no recorded step applied it"
            return None if leaf.steps else _reason("unapplied", claim, certain=False)
        reason = self._not_stepped(leaf, pending)
        notes = ["Steps updated it at first, but the latest have not."] * bool(moves)
        writes = self._other_writes(leaf, pending[0].id)
        # Such a write may be how the program applies the gradient.
        is_certain = reason.certain and not writes
        return replace(reason, notes=(*notes, *writes, *reason.notes), certain=is_certain)

    def _copies_a_master(self, write: Op) -> bool:
        return not write.optimizer and any(each.storage in self._masters for each in write.inputs)

    @functools.cached_property
    def _masters(self) -> set[int]:
        """The storages of those that train."""
        rows = {
            step.optimizer.key: step.optimizer for step in self._recording.steps if step.applied
        }
        held = (each for row in rows.values() if not row.is_hand_written for each in row.parameters)
        return set(weights.copies_of_masters(self._recording, held))

    def _other_writes(self, leaf: History, since: int) -> list[str]:
        """A note of the latest that is no step of an optimizer which holds it."""
        own = leaf.tensor
        for op in reversed(weights.producers_of(self._recording, own)):
            if op.id < since or (op.optimizer and leaf.holders):
                continue
            if any(write.after.storage == own.storage for write in op.writes):
                by = (
                    "through a tensor that shares its memory" if op.optimizer else "by no optimizer"
                )
                return [f"It is written to {naming.at(op.place)}, {by}."]
        return []

    def _not_stepped(self, leaf: History, pending: Sequence[Event]) -> Finding:
        steps = [step for step in self._recording.steps if step.id > pending[0].id]
        filled = _evidence("backward", pending[-1], "gives it a gradient", is_cause=not steps)
        if not steps:
            claim = "gets a gradient, and no step was recorded after that"
            return _reason("unapplied", claim, filled, certain=False)
        own = [step for step in steps if step.optimizer.key in leaf.holders]
        step = (own or steps)[-1]
        optimizer, stepped = step.optimizer, _evidence("stepped", step)
        if own and leaf.steps and leaf.steps[-1][0] is step:
            at_zero = _evidence("stepped", step, "at a rate of 0", True)
            claim = f"gets gradients, but {optimizer.type_name} has a rate of 0 for it"
            return _reason("unapplied", claim, _evidence("built", optimizer.built), at_zero)
        if own:
            fill = max(each.id for each in pending if each.id < step.id)
            clear = next((each for each in leaf.clears if fill < each.id < step.id), None)
            claim = f"gets gradients, but has none left when {optimizer.type_name} steps"
            cleared = _evidence("cleared", clear, is_cause=True)
            return _reason("unapplied", claim, filled, cleared, stepped)
        freed = {row.key for row in self._recording.optimizers if not row.groups}
        holders = (row for row, _ in leaf.holders.values() if not row.is_hand_written)
        if holder := next((row for row in holders if row.key not in freed), None):
            claim = f"gets gradients, but the {holder.type_name} that holds it does not step"
            return _reason("unapplied", claim, _evidence("built", holder.built, "", True), filled)
        late = [
            _evidence(label, event, f"after {optimizer.type_name} was built", True)
            for label, event in (("made", leaf.row.made), ("unfrozen", leaf.row.switched))
            if event and event.id > optimizer.built_at
        ][:1]
        built = _evidence("built", optimizer.built, f"{optimizer.type_name} lacks it", not late)
        claim = "gets gradients, but no optimizer holds it"
        return _reason("unapplied", claim, built, *late, filled, stepped)

    def _learning(self, leaf: History, fills: Sequence[Event]) -> Finding:
        norms, ratios = leaf.gradient_norms, leaf.update_ratios
        step = leaf.steps[-1][0] if leaf.steps else None
        evidence = (
            _evidence("backward", fills[-1] if fills else None, _latest("gradient norm", norms)),
            _evidence("stepped", step, _latest("update ratio", ratios)),
        )
        notes = []
        if not norms:
            notes.append("Its gradients were not measured, so they could be zero or not finite.")
        if not leaf.updates:
            notes.append("Its updates were not measured, so they could be lost to rounding.")
        if not self._recording.norm_rows:
            notes.append(_MEASURE)
            notes += (_mention(each) for each in self._findings if each.kind == "nonfinite")
        if skipped := [number for number, norm in norms if not math.isfinite(norm)]:
            notes.append(f"Its gradient was not finite in step {skipped[-1]:,}.")
        if leaf.steps and (rate := leaf.steps[-1][1] or 0) < 0:
            notes.append(f"Its learning rate is {rate:.3g}, so its steps raise the loss.")
        if reset := overwrites.repeated_reset(self._recording, leaf):
            notes.append(
                f"It is overwritten again and again {naming.at(reset.place)}, with values that do "
                "not come from training. That undoes the steps in between."
            )
        by = step.optimizer.type_name if step and not step.optimizer.is_hand_written else "a step"
        claim = f"gets gradients, and {by} applies them"
        is_certain = bool(norms and leaf.updates and not reset)
        return _reason("learning", claim, *evidence, notes=notes, certain=is_certain)

    # Tensors that are no leaves.

    def _of_result(self, tensor: TensorState, name: str, nodes: list[int]) -> Explanation:
        """It has no update of its own, so it gets the verdict of the leaves that it comes from."""
        recording = self._recording
        passes = [backward for backward in self._passes if backward.id > nodes[0]]
        if not any(self._reached(backward.roots).intersection(nodes) for backward in passes):
            made = recording.nodes[nodes[-1]].op
            claim = "leads to no loss" if passes else "has been through no backward call"
            unused = _reason("unused", claim, _evidence("made", made, is_cause=True))
            return _named(name, self._cut_off(tensor, passes[:_PASSES_READ]) or unused)
        leaves = leaves_under(recording, nodes[-1:])
        found = [(self.histories.find(leaf), leaf) for leaf in reversed(leaves)]
        parts = [self.of_leaf(leaf) for leaf, _ in found if leaf and leaf.name]
        parts = parts or [self.of_tensor(leaf) for _, leaf in found[:_ROWS_SHOWN]]
        if not parts:
            claim = "passes a gradient on, to leaves that were not recorded"
            return _named(name, _reason("learning", claim, certain=False))
        return _summary(name, parts, "comes from", ("nonfinite", "learning", *VERDICTS))

    def _of_constant(self, tensor: TensorState, made: Op) -> Finding:
        flow = Dataflow(self._recording, [tensor], END_OF_TIME, only_constants=True)
        if found := flow.cuts(requires_grad_bit)[0]:
            return self._detached("has no graph, so no gradient passes through it", found)
        inputs = (each for op in reversed(flow.ops()) for each in op.inputs)
        for leaf in filter(None, map(self.histories.find, inputs)):
            if leaf.name and not leaf.tensor.requires_grad:
                claim = f"has no graph, since it comes from {leaf.name}, which is frozen"
                return replace(_frozen(leaf), message=claim)
        claim = "does not require grad, and comes from no recorded tensor that does"
        return _reason("frozen", claim, _evidence("made", made, is_cause=True))


def _is_frozen(leaf: History) -> bool:
    """A GAN turns its discriminator's `requires_grad` off and on in every iteration."""
    is_toggled = leaf.row.switches >= _LEAST_TOGGLES and len(leaf.steps) > 1
    return not (is_toggled or leaf.tensor.requires_grad)


def _frozen(leaf: History) -> Finding:
    switched = leaf.row.switched
    notes = ["The line that froze it was not recorded."] * (switched is None)
    notes += ["It was trained before that."] * bool(leaf.steps or leaf.updates)
    frozen = _evidence("frozen", switched, "turns requires_grad off", True)
    return _reason("frozen", "does not require grad", frozen, notes=notes, certain=bool(switched))


def _zero(leaf: History) -> Finding | None:
    norms, zeroed = leaf.gradient_norms, leaf.zeroed
    nonzero = [step for step, norm in norms if norm]
    if not norms or (nonzero and not _missed(nonzero, [step for step, _ in norms])):
        return None
    when = f"after step {nonzero[-1]:,}" if nonzero else "in every step that was measured"
    claim = f"gets a gradient of zero {when}"
    if zeroed is None:
        notes = ["The op that turns it into zeros was not recorded."]
        notes += ["Only this rank's shard was measured."] * bool(leaf.tensor.shard)
        return _reason("zero", claim, notes=notes, certain=False)
    does = "underflows" if zeroed.is_underflow else "sends only zeros"
    does = "sends gradients that cancel" if zeroed.is_cancelled else does
    source, detail = zeroed.source, f"the backward of {zeroed.name} {does}"
    rows = [Evidence("used" if source else "zeroed", zeroed.place, detail, not source)]
    if source:
        rows.insert(0, Evidence("zeroed", source.place, f"{source.name} gives only zeros", True))
    return _reason("lost" if zeroed.is_underflow else "zero", claim, *rows)


def _lost(leaf: History) -> Finding | None:
    updates = [update for _, update in sorted(leaf.updates.items())]
    if not updates or (updates[-1].unmoved <= _MOST_UNMOVED and any(u.ratio != 0 for u in updates)):
        return None
    detail = f"{updates[-1].unmoved or 1:.0%} of a sample of its elements have never changed"
    stepped = _evidence("stepped", leaf.steps[-1][0] if leaf.steps else None, detail, True)
    claim = f"gets updates that are too small to change it in {leaf.tensor.dtype}"
    return _reason("lost", claim, stepped, certain=False)


def _missed(moments: Sequence[int], chances: Sequence[int]) -> int:
    """How many chances have passed since the last moment, or 0 if such a pause is usual for it."""
    passed = [bisect_right(chances, moment) for moment in moments]
    usual = max(after - before for before, after in pairwise([0, *passed]))
    missed = len(chances) - passed[-1]
    return missed if missed > max(2 * usual, _LEAST_MISSED) else 0


def _computes(op: Op) -> bool:
    """Initialising, converting or logging a parameter is no use of it."""
    if op.name == "set_data" or is_a_move(op):
        return False
    return any(op.module or output.requires_grad for output in op.outputs)


def tally(parts: Iterable[Explanation]) -> str:
    counts = Counter(part.verdict for part in parts)
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS if counts[verdict])


def alike(parts: Iterable[Explanation]) -> list[list[Explanation]]:
    """Grouped by verdict and cause."""
    groups = defaultdict(list)
    for part in parts:
        groups[part.verdict, str(part.cause)].append(part)
    return list(groups.values())


def _summary(
    name: str, parts: list[Explanation], verb: str = "has", order: Sequence[str] = VERDICTS
) -> Explanation:
    parts = sorted(parts, key=lambda part: order.index(part.verdict))
    rows = [
        (
            first.verdict,
            first.name + f" and {len(rest):,} more" * bool(rest),
            str(first.cause or ""),
        )
        for first, *rest in alike(parts)
    ]
    total = f"{len(parts):,} parameter{'s' * (len(parts) > 1)}"
    return replace(
        parts[0],
        name=name,
        message=f"{name} {verb} {total} ({tally(parts)}): {parts[0].message}",
        table=Table(("verdict", "of", "cause"), tuple(rows[:_ROWS_SHOWN])) if rows[1:] else None,
        gradient_norms=[],
        update_ratios=[],
    )


def _told_by(finding: Finding, name: str) -> Explanation:
    note = f"This is the finding {finding.kind}, which applies to {name}."
    verdict, notes = VERDICT_OF_KIND[finding.kind], (note, *finding.notes)
    return replace(Explanation(**vars(finding)), kind=verdict, name=name, count=1, notes=notes)


def _mention(finding: Finding) -> str:
    return f"See {finding.severity}[{finding.kind}]: {finding.message}."


def _named(name: str, reason: Finding) -> Explanation:
    return replace(Explanation(**vars(reason)), name=name, message=f"{name} {reason.message}")


def _reason(
    verdict: str,
    claim: str,
    *evidence: Evidence | None,
    notes: Iterable[str] = (),
    certain: bool = True,
) -> Finding:
    """It may well be meant, so it is a note."""
    known = tuple(filter(None, evidence))
    return Finding(verdict, claim, known, notes=tuple(notes), severity="note", certain=certain)


def _evidence(
    label: str, event: Event | None, detail: str = "", is_cause: bool = False
) -> Evidence | None:
    place = event.place if event else None
    return Evidence(label, place.without_torchs_line, detail, is_cause) if place else None


def _latest(what: str, series: Series) -> str:
    return f"{what} {series[-1][1]:.3g} in step {series[-1][0]:,}" if series else ""


def _either(names: Iterable[str]) -> str:
    listed = list(map(repr, names))
    return " or ".join(listed[:_NAMES_SHOWN]) + ", among others" * (len(listed) > _NAMES_SHOWN)
