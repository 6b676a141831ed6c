// Puts the panels together, and joins them to the kernel.

const PANELS = ["pictures", "stage", "history", "passes", "details", "results", "listing", "hits", "status"];
const SIDE_TABS = { passes: "Passes", inspect: "Inspect", results: "Results" };

function render({ model, el }) {
  const ended = new AbortController();
  const view = Math.random().toString(36).slice(2);
  const watchers = [];
  const changed = new Set();
  let unanswered = 0;
  const root = h("", { class: "fxs", tabindex: -1 });
  const app = {
    root,
    signal: ended.signal,
    state: Object.fromEntries(PANELS.map((name) => [name, model.get(`_${name}`)])),
    /** Call `draw` at the start, and whenever one of the named panels changes. */
    watch(names, draw) {
      watchers.push({ names, draw });
    },
    send(action, details = {}) {
      unanswered += 1;
      showWaiting();
      model.send({ do: action, ...details });
    },
  };

  function showWaiting() {
    root.setAttribute("aria-busy", unanswered > 0 || Boolean(app.state.status.busy));
  }

  // One message may change several panels, which must be drawn together.
  function redraw() {
    for (const name of changed) app.state[name] = model.get(`_${name}`);
    const due = watchers.filter(({ names }) => names.some((name) => changed.has(name)));
    changed.clear();
    for (const { draw } of due) draw();
    showWaiting();
  }

  function listen(event, handler) {
    model.on(event, handler);
    ended.signal.addEventListener("abort", () => model.off(event, handler));
  }

  for (const name of PANELS) {
    listen(`change:_${name}`, () => {
      if (!changed.size) queueMicrotask(redraw);
      changed.add(name);
    });
  }
  listen("msg:custom", () => {
    unanswered = Math.max(unanswered - 1, 0);
    showWaiting();
  });

  const stage = mountStage(app);
  stage.append(mountNotice(app));
  root.append(mountToolbar(app), h(".middle", {}, mountSide(app), stage), mountTimeline(app), mountStatus(app));
  root.addEventListener("keydown", (event) => shortcut(app, event));
  followTheme(root, ended.signal);
  el.append(h("style", {}, `.${model.get("_still_class")} { display: none !important; }`), root);
  for (const { draw } of watchers) draw();
  app.send("attach", { view });

  return () => {
    ended.abort();
    model.send({ do: "detach", view });
  };
}

function mountSide(app) {
  const bar = h(".bar");
  const panels = { passes: mountPasses(app), inspect: mountInspector(app), results: mountResults(app) };
  const scrollers = Object.entries(panels).map(([name, panel]) => [name, h(".panel", { role: "tabpanel" }, panel)]);
  const side = h("aside.side", {}, bar, scrollers.map(([, scroller]) => scroller));
  app.hideSide = (hidden = !side.hidden) => (side.hidden = hidden);
  app.showSide = (shown, { unhide = true } = {}) => {
    if (unhide) side.hidden = false;
    fill(bar, tabs("Side panel", SIDE_TABS, shown, app.showSide));
    for (const [name, scroller] of scrollers) scroller.hidden = name !== shown;
  };
  app.showSide("passes");
  return side;
}

function shortcut(app, event) {
  const { history, passes, stage } = app.state;
  if (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter")) return;
  event.stopPropagation(); // To the notebook, plain keys are commands: D, D deletes the cell.
  if (event.key === "Escape") {
    const menu = app.root.querySelector(".fxs-menu:not([hidden])");
    if (menu) menu.hidden = true;
    else if (event.target.matches("input")) app.root.focus({ preventScroll: true });
    else if (stage.mode === "graph") app.send("select", { key: null });
    else app.send("graph");
    return;
  }
  if (event.target.matches("input, select")) return;
  const by = { n: 1, p: -1 }[event.key];
  if (event.key === "/") app.root.querySelector(".fxs-search input").focus();
  else if (event.key === "z" && history.applied) app.send("undo");
  else if (event.key === "y" && history.applied < history.steps.length) app.send("redo");
  else if (by && stage.comparison) app.send("change", { index: stage.comparison.change + by });
  else if (by && passes.rows.some((row) => row.name === passes.chosen?.name && row.count)) walkMatches(app, by);
  else return;
  event.preventDefault();
}

/** JupyterLab, VS Code and Colab each say in their own way that they are dark. */
function followTheme(root, signal) {
  const update = () => {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const editor = /dark|high-contrast$/.test(vscodeThemeKind ?? "");
    const dark = jpThemeLight === "false" || editor || document.documentElement.getAttribute("theme") === "dark";
    root.dataset.theme = dark ? "dark" : "light";
  };
  const observer = new MutationObserver(update);
  for (const element of [document.body, document.documentElement]) observer.observe(element, { attributes: true });
  signal.addEventListener("abort", () => observer.disconnect());
  update();
}

export default { render };
