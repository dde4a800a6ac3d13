// The Graph panel.
import { isForTheNotebook, latestOnly, make, notesOf, parseSvg, uniqueId } from "./dom.js";
import { searchBox } from "./search.js";
import { gradientColours } from "./values.js";
import { viewport } from "./viewport.js";

const GRAPH_KEYS = "Arrow keys move between boxes, Enter unfolds or folds, Shift and arrows pan, plus and minus zoom, 0 fits.";
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const PAN_PX = 80;

function middleOf(part) {
  const { x, y, width, height } = part.getBoundingClientRect();
  return [x + width / 2, y + height / 2];
}

function nearestTowards(from, parts, [dx, dy]) {
  const [x, y] = middleOf(from);
  const costs = parts.map((part) => {
    const [ox, oy] = middleOf(part);
    const [ahead, aside] = [(ox - x) * dx + (oy - y) * dy, Math.abs((ox - x) * dy + (oy - y) * dx)];
    return ahead > 2 ? ahead + aside * (dx ? 4 : 0.5) : Infinity;
  });
  const least = Math.min(...costs);
  return least < Infinity ? parts[costs.indexOf(least)] : null;
}

export function graphPanel(app) {
  const view = viewport({ role: "application", "aria-label": `Autograd graph. ${GRAPH_KEYS}`, onkeydown, onclick }, () => (cursor?.isConnected ? cursor : markSelected()));
  const message = make("div", { class: "wb-message" });
  const beginDrawing = latestOnly();
  const all = (selector) => [...view.element.querySelectorAll(selector)];
  const colours = gradientColours(app, () => all(".wb-box"));
  let listed = null;
  let shown = null;
  let cursor = null;
  let revealed = null;

  const optionOf = ({ graph, label }) => make("option", { value: graph }, label);
  const chooser = make("select", { "aria-label": "Graph", onchange: () => app.attempt(() => choose(Number(chooser.value))) });
  const tool = (text, label, onclick) => make("button", { "aria-label": label, title: label, onclick }, text);
  const zooms = [tool("−", "Zoom out", () => view.zoom(1 / 1.3)), tool("+", "Zoom in", () => view.zoom(1.3)), tool("Fit", "Fit the whole graph", view.fit)];
  const tools = make(
    "div",
    { class: "wb-tools" },
    searchBox(app, () => shown?.graph ?? app.start.graph, showResult),
    colours.control,
    make("span", { class: "wb-view-tools" }, chooser, zooms),
  );
  const legend = make("div", { class: "wb-legend" });

  async function draw(question, context = {}) {
    const isLatest = beginDrawing();
    const opened = shown?.graph === question[1] ? shown.opened : undefined;
    const answer = await app.ask(question, { opened, ...context });
    if (!isLatest()) return false;
    if (![...chooser.options].some((option) => Number(option.value) === answer.graph)) chooser.append(optionOf(answer));
    chooser.value = answer.graph;
    // A view that Graphviz gave up on leaves the one before it in place.
    if (answer.problem && shown?.svg && shown.graph === answer.graph) throw new Error(answer.problem);
    shown = answer;
    message.replaceChildren(...notesOf(answer.problem ? [answer.problem] : []));
    view.element.hidden = !answer.svg;
    if (!answer.svg) return false;
    view.hold(parseSvg(answer.svg));
    const hints = [["Drag to pan, Ctrl and scroll to zoom.", "svg"], ["Thick arrows: the path from the loss.", ".wb-arrow.wb-path"], ["Dashed boxes: calls with no node.", ".wb-box.wb-call"], ["+ unfolds.", "[data-unfold]"]];
    legend.textContent = hints.filter(([, selector]) => all(selector).length).map(([text]) => text).join(" ");
    markSelected();
    colours.show(answer.graph);
    return true;
  }

  async function choose(graph) {
    if (await draw(["graph", graph])) view.frame([all(".wb-start")]);
    if (shown.graph === graph) await app.select(shown.event);
  }

  async function toggle(part) {
    const { fold, unfold, parent } = part.dataset;
    const before = part.getBoundingClientRect();
    if (!(await draw([fold ? "fold" : "unfold", shown.graph, Number(fold ?? unfold)], { parent }))) return;
    const group = Number(fold ?? unfold);
    // A folded step joins the run of steps before it.
    const holds = (box) => box.dataset.unfold <= group && group <= box.dataset.last;
    const after = fold ? (all(`[data-unfold="${group}"]`)[0] ?? all(".wb-steps").find(holds)) : all(`[data-frame="${group}"]`)[0];
    if (!after) return;
    view.align(after, before);
    point(after);
  }

  async function showResult(event) {
    await app.select(event);
    const box = markSelected();
    if (box) view.magnify(box);
  }

  function markSelected() {
    const boxes = all(`[data-event="${app.node?.event}"]`);
    for (const box of all("[data-event]")) box.setAttribute("aria-pressed", boxes.includes(box));
    return boxes.includes(cursor) ? cursor : boxes[0];
  }

  function point(part) {
    cursor?.classList.remove("wb-cursor");
    cursor = part;
    part.classList.add("wb-cursor");
    view.element.setAttribute("aria-activedescendant", (part.id ||= uniqueId()));
    view.reveal(part);
  }

  function activate(part) {
    point(part);
    if (part.dataset.event) app.select(Number(part.dataset.event));
    else if (part.matches("[role=button]")) app.attempt(() => toggle(part));
  }

  function onclick(event) {
    const part = event.target.closest("[role=button]");
    if (part) activate(part);
  }

  function onkeydown(event) {
    if (isForTheNotebook(event)) return;
    const direction = DIRECTIONS[event.key];
    const zoom = { "+": 1.3, "=": 1.3, "-": 1 / 1.3 }[event.key];
    const parts = all("[role=button]");
    const from = cursor?.isConnected ? cursor : null;
    if (direction && event.shiftKey) view.pan(-direction[0] * PAN_PX, -direction[1] * PAN_PX);
    else if (direction) {
      const next = from ? nearestTowards(from, parts, direction) : parts[0];
      if (next) (next.dataset.event ? activate : point)(next);
    } else if (zoom) view.zoom(zoom);
    else if (event.key === "0") view.fit();
    else if ((event.key === "Enter" || event.key === " ") && from) activate(from);
    else return;
    event.preventDefault();
  }

  async function show() {
    const { node, start } = app;
    if (start !== listed) {
      [listed, shown] = [start, null];
      chooser.replaceChildren(...start.graphs.map(optionOf));
    }
    tools.hidden = start.graph == null;
    if (start.graph == null) {
      view.element.hidden = true;
      message.replaceChildren(...notesOf(["No autograd node was recorded."]));
      return;
    }
    if (!shown && (await draw(["graph", start.graph]))) {
      const selected = all(`[data-event="${node?.event}"]`);
      view.frame([all(".wb-box:is(.wb-broken, .wb-cause, .wb-note, .wb-start)"), all(".wb-box:is(.wb-broken, .wb-cause)"), selected.slice(0, 1)]);
    }
    if (!shown?.svg || !node || revealed === app.selection) return;
    revealed = app.selection;
    if (!markSelected() && node.graph != null) await draw(["unfold", node.graph, node.group]);
    const box = markSelected();
    if (box) point(box);
  }

  return { element: make("div", { class: "wb-graph-panel" }, tools, message, view.element, colours.legend, legend), show };
}
