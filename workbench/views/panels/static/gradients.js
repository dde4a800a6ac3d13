// The Gradients panel.
import { chart, selectionBand } from "./chart.js";
import { badgeOf, choiceTable, latestOnly, make, nameOf, notesOf, placeOf, proseOf } from "./dom.js";
import { attributionSection } from "./values.js";

// The signs are there so that colour is not the only signal.
const VERDICT_SIGNS = {
  nonfinite: ["broken", "▲"],
  detached: ["cause", "×"],
  zero: ["cause", "○"],
  lost: ["cause", "≈"],
  unapplied: ["cause", "!"],
  unused: ["note", "–"],
  learning: ["start", "✓"],
  frozen: ["note", "■"],
};
const LAYER_HEADINGS = ["layer", "type", "mode", "verdict", "gradient norm", "update ratio"];
const LAYERS_NAMED = 3;

function verdictBadge(verdict) {
  const [tone, sign] = VERDICT_SIGNS[verdict];
  return badgeOf(tone, `${sign} ${verdict}`);
}

function layerRow({ name, type, mode, verdicts, latest }) {
  return { cells: [nameOf(name), type, mode, make("span", {}, verdicts.flatMap((verdict) => [verdictBadge(verdict), " "])), ...latest] };
}

function reasonView({ verdict, message, evidence, notes }) {
  const lines = evidence.map((item) => {
    const cells = [`${item.is_cause ? "▸ " : ""}${item.label}`, placeOf(item), item.source, proseOf(item.detail)];
    return make("tr", { class: item.is_cause && "wb-fault" }, cells.map((cell) => make("td", {}, cell)));
  });
  return make("div", {}, make("p", {}, verdictBadge(verdict), " ", make("b", {}, proseOf(message))), make("table", {}, lines), notesOf(notes.map(proseOf)));
}

export function gradientsPanel(app) {
  const element = make("div");
  const plot = chart(app, "Sizes over depth and over steps. The table of layers has the latest.", (point) => choose(point.y));
  const reasons = make("div", { class: "wb-reasons", role: "group", "aria-label": "Reason", "aria-live": "polite" });
  const terms = attributionSection(app);
  const beginShowing = latestOnly();
  let answer = null;
  let table = null;
  let measure = null;
  let chosen = -1;
  let chosenName = null;
  let followed = null;

  function choose(index) {
    const { name, event, storages } = answer.rows[index];
    [chosen, chosenName] = [index, name];
    return app.attempt(async () => {
      await Promise.all([mark(), event && app.select(event, (row) => storages.includes(row.storage))]);
    });
  }

  function tally(verdict) {
    const rows = answer.rows.filter(({ verdicts }) => verdicts.includes(verdict));
    const named = verdict === "learning" ? [] : rows.slice(0, LAYERS_NAMED);
    const links = named.map((row) => make("button", { class: "wb-link", onclick: () => choose(answer.rows.indexOf(row)) }, row.name));
    const rest = rows.length - named.length;
    const more = rest > 0 && (named.length ? `and ${rest} more` : `${rest} layer${rest > 1 ? "s" : ""}`);
    return rows.length > 0 && make("span", { class: "wb-flaws" }, verdictBadge(verdict), links, more);
  }

  function chooseMeasure({ target }) {
    measure = target.value;
    return app.attempt(mark);
  }

  function fill() {
    const { rows, verdicts, figures, notes } = answer;
    table = null;
    if (!rows.length) return element.replaceChildren(...notesOf(notes));
    const measures = Object.keys(figures);
    if (!measures.includes(measure)) [measure] = measures;
    chosen = rows.findIndex(({ name }) => name === chosenName);
    if (chosen < 0) chosen = answer.row;
    table = choiceTable("Layers", LAYER_HEADINGS, rows.map(layerRow), choose);
    const picker = make("select", { "aria-label": "Measure", onchange: chooseMeasure }, measures.map((name) => make("option", { selected: name === measure }, name)));
    const drawing = measure ? [make("p", {}, picker, " over depth, and over steps"), plot.element] : [];
    element.replaceChildren(make("p", { class: "wb-tally" }, verdicts.map(tally)), table.element, reasons, terms.element, ...drawing, ...notesOf(notes));
  }

  async function mark() {
    const [row, asked] = [chosen, answer];
    table.mark(row);
    const own = await app.askOfRun("reasons", row);
    if (row !== chosen || asked !== answer) return;
    reasons.replaceChildren(...own.reasons.map(reasonView));
    if (measure) await plot.draw(answer.figures[measure], [selectionBand("y", row, 0.5)]);
  }

  async function show() {
    const isLatest = beginShowing();
    const given = await app.askOfRun("gradients");
    if (!isLatest()) return;
    if (given !== answer) {
      [answer, followed] = [given, null];
      fill();
    }
    if (!table) return;
    // It opens on the gravest verdict, and from then on follows what the other panels select.
    if (followed && followed !== app.node && answer.rows[chosen].event !== app.node.event) {
      const owner = (row) => answer.rows.findIndex(({ storages }) => storages.includes(row?.storage));
      chosen = [app.tensor, ...app.node.rows].map(owner).find((index) => index >= 0) ?? chosen;
    }
    followed = app.node;
    const graph = app.node?.graph ?? app.start.graph;
    terms.update(graph == null ? null : ["attribution", graph]);
    await mark();
  }

  return { element, show };
}
