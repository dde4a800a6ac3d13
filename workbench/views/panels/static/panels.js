// The frame around the panels, and the selection that they share.
import { latestOnly, make, shareKeys, uniqueId } from "./dom.js";
import { gradientsPanel } from "./gradients.js";
import { graphPanel } from "./graph.js";
import { layoutPanel } from "./layout.js";
import { memoryPanel } from "./memory.js";
import { mutationPanel } from "./mutation.js";
import { nodePanel } from "./node.js";
import { subjectLine } from "./subject.js";

const TABS = { graph: graphPanel, mutation: mutationPanel, layout: layoutPanel, gradients: gradientsPanel, memory: memoryPanel };
const PATIENCE_MS = 1500;

export async function openPanels(host, source, closed) {
  let work = 0;

  async function answerer(question, context) {
    const answer = await source(question, context);
    work += answer.seconds ?? 0;
    return answer;
  }

  const start = await answerer(["start"]);
  const status = make("span", { class: "wb-status", role: "status" });
  const frame = make("div", { class: "wb tex2jax_ignore mathjax_ignore" });
  let known = new Map();
  let edition = 0;
  const beginSelecting = latestOnly();
  let overdue = 0;
  let problem = "";
  let tab = start.tab;

  const app = {
    start,
    frame,
    closed,
    run: start.run,
    node: null,
    row: null,
    // It is new for each selection, even one of the same node.
    selection: null,
    get tensor() {
      return app.node?.rows[app.row] ?? null;
    },

    // The seconds that the kernel has spent on its answers.
    get work() {
      return work;
    },

    async ask(question, context, isOptional = false) {
      const key = question.join(" ");
      const answers = known;
      if (answers.has(key)) return answers.get(key);
      if (isOptional) return answerer(question, { edition });
      let isOverdue = false;
      const timer = setTimeout(() => {
        [isOverdue, overdue] = [true, overdue + 1];
        say(problem);
      }, PATIENCE_MS);
      try {
        const answer = await answerer(question, { ...context, edition });
        if (!context) answers.set(key, answer);
        return answer;
      } finally {
        clearTimeout(timer);
        overdue -= isOverdue;
        say(problem);
      }
    },

    // The run that the panels open on goes unsaid.
    askOfRun: (...question) => app.ask(app.run === app.start.run ? question : [...question, app.run]),

    selectRun(run) {
      app.run = run;
      return app.attempt(refresh);
    },

    // Moves on to a later state of the record. Nothing that is known of the one before holds in it.
    async renew(next) {
      const start = await answerer(["start"], { edition: next });
      const node = start.event == null ? null : await answerer(["node", start.event], { edition: next });
      [known, edition] = [new Map(), next];
      beginSelecting();
      Object.assign(app, { start, run: start.run, node, row: node?.row, selection: {} });
      await app.attempt(refresh);
    },

    // Runs what a click set off. Whatever goes wrong is said in one line.
    async attempt(work) {
      say("");
      try {
        await work();
      } catch (error) {
        say(error.message);
      }
    },

    // `prefer` picks out the rows that would keep the asking panel on its subject.
    select(event, prefer = () => false) {
      const isLatest = beginSelecting();
      return app.attempt(async () => {
        const node = await app.ask(["node", event]);
        if (!isLatest()) return;
        const isKept = node.row != null && prefer(node.rows[node.row]);
        const preferred = isKept ? -1 : node.rows.findLastIndex(prefer);
        Object.assign(app, { node, row: preferred < 0 ? node.row : preferred, selection: {} });
        await refresh();
      });
    },

    selectRow(row) {
      app.row = row;
      return app.attempt(refresh);
    },
  };

  const node = nodePanel(app);
  const subject = subjectLine(app);
  const tabs = Object.entries(TABS).map(([name, build]) => {
    const id = uniqueId();
    const panel = build(app);
    const title = name[0].toUpperCase() + name.slice(1);
    const button = make("button", { role: "tab", id: `${id}-tab`, "aria-controls": id, onclick: () => open(name) }, title);
    const page = make("div", { role: "tabpanel", id, "aria-labelledby": button.id, class: `wb-page wb-${name}-page` }, panel.element);
    return { name, panel, button, page };
  });

  // That it waits is said for as long as it does, whatever else is clicked.
  function say(text) {
    problem = text;
    const line = problem || (overdue ? "Waiting for the kernel, which is busy." : "");
    if (status.textContent !== line) status.textContent = line;
  }

  function refresh() {
    for (const { name, button, page } of tabs) {
      button.setAttribute("aria-selected", name === tab);
      button.tabIndex = name === tab ? 0 : -1;
      page.hidden = name !== tab;
    }
    subject.show(tab);
    return Promise.all([node.show(), tabs.find(({ name }) => name === tab).panel.show()]);
  }

  function open(name) {
    tab = name;
    return app.attempt(refresh);
  }

  function onkeydown(event) {
    const at = tabs.findIndex(({ name }) => name === tab);
    const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    const { name, button } = tabs.at(next % tabs.length);
    button.focus();
    open(name);
  }

  const list = make("div", { role: "tablist", "aria-label": "Panels", onkeydown }, tabs.map(({ button }) => button));
  const bar = make("div", { class: "wb-bar" }, list, status, subject.element);
  frame.append(bar, ...tabs.map(({ page }) => page), node.element);
  shareKeys(frame);
  host.append(frame);
  await (start.event == null ? open(tab) : app.select(start.event));
}
