// Elements are built from nodes and strings, so the user's text is never parsed as markup.

export function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export function parseSvg(markup) {
  return document.adoptNode(new DOMParser().parseFromString(markup, "image/svg+xml").documentElement);
}

export function notesOf(texts) {
  return texts.map((text) => make("p", { class: "wb-note-text" }, text));
}

// A finding's words have their code between backticks.
export function proseOf(text) {
  const pieces = text.split("`");
  return pieces.length % 2 ? pieces.map((piece, at) => (at % 2 ? make("code", {}, piece) : piece)) : [text];
}

export function badgeOf(tone, text) {
  return make("span", { class: `wb-badge wb-${tone}` }, text);
}

// A module's name, which is cut at its start if it is too long.
export function nameOf(name) {
  return make("span", { class: "wb-name", title: name }, make("bdi", { dir: "ltr" }, name));
}

// The JupyterLab extension makes these clickable.
export function placeOf({ place, link }) {
  return link ? make("span", { "data-workbench-place": link, title: place }, place) : place;
}

// Such as Ctrl+S and Shift+Enter. Every other key is the panels' own.
export function isForTheNotebook({ key, ctrlKey, metaKey, altKey, shiftKey }) {
  return ctrlKey || metaKey || altKey || (shiftKey && (key === "Enter" || key === "Shift"));
}

// JupyterLab would take our keys for its commands. Those match the focused element itself, so the
// mark would do nothing on an ancestor.
export function shareKeys(frame) {
  const mark = (event) => event.target.toggleAttribute("data-lm-suppress-shortcuts", !isForTheNotebook(event));
  frame.tabIndex = -1;
  for (const type of ["focusin", "keyup"]) frame.addEventListener(type, mark);
  frame.addEventListener("keydown", (event) => {
    mark(event);
    // A notebook runs no cell while a text box has the focus.
    if (event.key === "Enter" && isForTheNotebook(event) && event.target.matches("input")) {
      frame.focus({ preventScroll: true });
      frame.removeAttribute("data-lm-suppress-shortcuts");
    }
  });
}

export function uniqueId() {
  return `wb-${Math.random().toString(36).slice(2)}`;
}

// A table that is one tab stop, whose rows are chosen by a click or the arrow keys.
export function choiceTable(label, headings, rows, onChoose) {
  const lines = rows.map(({ cells, kind, isInert }, index) =>
    make(
      "tr",
      { class: kind, tabindex: isInert ? null : -1, onclick: () => isInert || onChoose(index) },
      cells.map((cell) => make("td", { title: typeof cell === "string" && cell.length > 24 ? cell : null }, cell)),
    ),
  );
  const choosable = lines.filter((line) => line.hasAttribute("tabindex"));

  function onkeydown(event) {
    const at = choosable.indexOf(event.target);
    const next = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: choosable.length - 1, Enter: at, " ": at }[event.key];
    if (at < 0 || next === undefined || isForTheNotebook(event)) return;
    event.preventDefault();
    choosable[next]?.focus();
    choosable[next]?.click();
  }

  function mark(index) {
    const stop = choosable.includes(lines[index]) ? lines[index] : choosable[0];
    for (const line of choosable) {
      line.setAttribute("aria-selected", line === lines[index]);
      line.tabIndex = line === stop ? 0 : -1;
    }
    const line = lines[index];
    if (line) requestAnimationFrame(() => scrollWithin(element, line.offsetTop, line.offsetHeight));
  }

  const head = make("thead", {}, make("tr", {}, headings.map((name) => make("th", { scope: "col" }, name))));
  const table = make("table", { role: "grid", "aria-label": label, onkeydown }, head, make("tbody", {}, lines));
  const element = make("div", { class: "wb-table" }, table);
  mark(-1);
  return { element, mark };
}

// Unlike scrollIntoView, this never moves the notebook.
function scrollWithin(box, top, height) {
  const isInView = top - height >= box.scrollTop && top + height <= box.scrollTop + box.clientHeight;
  if (!isInView) box.scrollTop = top - box.clientHeight / 2;
}

// Gives a check for each call, which fails once a later call has begun.
export function latestOnly() {
  let latest = 0;
  return () => {
    const own = ++latest;
    return () => own === latest;
  };
}
