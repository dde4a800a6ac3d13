// The search box of the Graph panel.
import { isForTheNotebook, latestOnly, make, uniqueId } from "./dom.js";

const MOST_RESULTS = 50;

// A number must be whole: line 7 is neither line 70 nor line 17.
function sourceOf(term) {
  const escaped = term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  return (/^\d/.test(term) ? "(?<!\\d)" : "") + escaped + (/\d$/.test(term) ? "(?!\\d)" : "");
}

function matching(entries, query) {
  const words = query.replace(/\bline\s+(\d+)/gi, ":$1").split(/\s+/).filter(Boolean);
  const terms = words.map(sourceOf);
  const patterns = terms.map((term) => new RegExp(term, "i"));
  // "layer 2" means `layers.2` sooner than a layer that has a 2 somewhere else.
  // A number goes with the word before it, so the word after it counts for less.
  const pairs = terms.slice(1).map((term, at) => [new RegExp(`${terms[at]}s?[\\W_]*${term}`, "i"), /^\d+$/.test(words[at + 1]) ? 12 : 3]);
  const fits = (text) => patterns.every((pattern) => pattern.test(text));
  const rank = ({ title, detail }) => {
    const apart = pairs.reduce((sum, [pair, weight]) => sum + (pair.test(`${title} ${detail}`) ? 0 : weight), 0);
    return apart + (fits(title) ? 0 : fits(`${title} ${detail}`) ? 1 : 2);
  };
  const found = entries.filter((entry) => fits(`${entry.title} ${entry.detail} ${entry.words}`));
  return found.map((entry) => [rank(entry), entry]).sort((a, b) => a[0] - b[0]).map(([, entry]) => entry);
}

export function searchBox(app, graphInView, onPick) {
  const list = make("div", { role: "listbox", id: uniqueId(), "aria-label": "Matches", hidden: true, onmousedown: (event) => event.preventDefault() });
  const label = "Search by op, module, tensor or line";
  const input = make("input", {
    type: "search",
    role: "combobox",
    placeholder: label,
    "aria-label": label,
    "aria-controls": list.id,
    "aria-expanded": "false",
    autocomplete: "off",
    spellcheck: "false",
    oninput: () => app.attempt(search),
    onblur: () => setOpen(false),
    onkeydown,
  });
  const beginSearch = latestOnly();
  let results = [];
  let active = 0;

  function setOpen(isOpen) {
    list.hidden = !isOpen;
    input.setAttribute("aria-expanded", isOpen);
  }

  function highlight(index) {
    active = (index + results.length) % results.length;
    for (const [at, option] of [...list.querySelectorAll("[role=option]")].entries()) {
      option.setAttribute("aria-selected", at === active);
      if (at !== active) continue;
      input.setAttribute("aria-activedescendant", option.id);
      option.scrollIntoView({ block: "nearest" });
    }
  }

  function pick(index) {
    setOpen(false);
    if (results[index]) onPick(results[index].event);
  }

  async function search() {
    const isLatest = beginSearch();
    if (!input.value.trim()) return setOpen(false);
    const { entries } = await app.ask(["search", graphInView()]);
    if (!isLatest()) return;
    const found = matching(entries, input.value);
    results = found.slice(0, MOST_RESULTS);
    const options = results.map(({ title, detail, count }, index) =>
      make("div", { role: "option", id: uniqueId(), onclick: () => pick(index) }, make("b", {}, title), count > 1 && ` ×${count.toLocaleString("en")}`, " ", make("span", { class: "wb-muted" }, detail)),
    );
    const more = found.length - results.length;
    const remark = found.length ? more > 0 && `and ${more} more` : "Nothing in this graph matches.";
    list.replaceChildren(...options, ...(remark ? [make("div", { class: "wb-muted" }, remark)] : []));
    setOpen(true);
    highlight(0);
  }

  function onkeydown(event) {
    if (isForTheNotebook(event)) return;
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && list.hidden) app.attempt(search);
    else if (step) highlight(active + step);
    else if (event.key === "Enter" && list.hidden) app.attempt(search).then(() => pick(0));
    else if (event.key === "Enter") pick(active);
    else if (event.key === "Escape") setOpen(false);
    else return;
    event.preventDefault();
  }

  return make("div", { class: "wb-search" }, input, list);
}
