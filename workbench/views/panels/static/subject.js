// The line that says what a panel shows, with the choice of a run and of following the kernel.
import { make } from "./dom.js";

const LEAST_PAUSE_MS = 2000;
const MOST_PAUSE_MS = 15000;
// Answering takes the interpreter from the user's program, so it gets a small share of the time.
const PAUSE_PER_WORK = 10;

export function subjectLine(app) {
  const text = make("span");
  const picker = make("select", { "aria-label": "Run", onchange: pick });
  const box = make("input", { type: "checkbox", checked: app.start.follows, onchange: follow });
  const control = make("label", { class: "wb-switch" }, box, `Follow the kernel${app.start.answers_while_busy ? "" : ", as each cell ends"}`);
  const element = make("div", { class: "wb-subject" }, text, picker, control);
  const canFollow = "follows" in app.start;
  let listed = null;
  let isOfRuns = false;
  let isInSight = false;
  let isFollowing = false;

  function pick() {
    box.checked = false;
    return app.selectRun(Number(picker.value));
  }

  async function follow() {
    const isWanted = () => canFollow && box.checked && isOfRuns && isInSight && !document.hidden;
    if (isFollowing) return;
    isFollowing = true;
    try {
      while (isWanted()) {
        const before = app.work;
        // The answer comes when there is something new.
        const { edition } = await app.ask(["latest"], {}, true);
        if (!isWanted()) break;
        await app.renew(edition);
        const pause = Math.min(Math.max(PAUSE_PER_WORK * (app.work - before) * 1000, LEAST_PAUSE_MS), MOST_PAUSE_MS);
        await new Promise((wake) => setTimeout(wake, pause));
      }
    } catch {
      box.checked = false;
    }
    isFollowing = false;
  }

  function show(tab) {
    const { runs } = app.start;
    isOfRuns = tab === "gradients" || tab === "memory";
    if (runs !== listed) picker.replaceChildren(...runs.map(({ run, label }, at) => make("option", { value: run }, `${at ? "earlier" : "latest"}: ${label}`)));
    listed = runs;
    picker.value = app.run;
    picker.hidden = !isOfRuns || runs.length < 2;
    control.hidden = !isOfRuns || !canFollow;
    text.textContent = !isOfRuns ? (app.node?.when ?? "") : picker.hidden ? runs[0].label : "";
    text.hidden = !text.textContent;
    follow();
  }

  new IntersectionObserver((entries) => {
    isInSight = entries.at(-1).isIntersecting;
    follow();
  }).observe(app.frame);
  document.addEventListener("visibilitychange", follow, { signal: app.closed });
  return { element, show };
}
