// Puts the panels together, and joins them to the kernel.

const PANELS = ["pictures", "stage", "history", "passes", "details", "results", "listing", "hits", "status"];
const SIDE_TABS = { passes: "Passes", inspect: "Inspect", results: "Results" };

function render({ model, el }) {
  const ended = new AbortController();
  const watchers = [];
  const changed = new Set();
  const root = h("", { class: "fxs", tabindex: -1 });
  const app = {
    root,
    signal: ended.signal,
    state: Object.fromEntries(PANELS.map((name) => [name, model.get(`_${name}`)])),
    /** Call `draw` at the start, and whenever one of the named panels changes. */
    watch(names, draw) {
      watchers.push({ names, draw });
    },
    send: (action, details) => app.link.send(action, details),
    /** No change may be asked for now: it would act late, on another program, or never. */
    get locked() {
      return Boolean(app.state.status.busy) || app.link.state !== "live";
    },
  };
  let linkState;
  app.link = new Link(model, ended.signal, () => {
    showWaiting();
    if (linkState !== app.link.state) mark("status");
    linkState = app.link.state;
  });

  function showWaiting() {
    const working = app.state.status.busy && app.link.state !== "gone";
    root.setAttribute("aria-busy", app.link.unanswered || Boolean(working) || changed.size > 0);
    root.dataset.link = app.link.state;
  }

  function mark(name) {
    if (!changed.size) queueMicrotask(redraw);
    changed.add(name);
  }

  // One message may change several panels, which must be drawn together.
  function redraw() {
    for (const name of changed) app.state[name] = model.get(`_${name}`);
    const due = watchers.filter(({ names }) => names.some((name) => changed.has(name)));
    changed.clear();
    for (const { draw } of due) draw();
    showWaiting();
  }

  for (const name of PANELS) {
    const handler = () => mark(name);
    model.on(`change:_${name}`, handler);
    ended.signal.addEventListener("abort", () => model.off(`change:_${name}`, handler));
  }

  const stage = mountStage(app);
  stage.append(mountNotice(app));
  root.append(mountToolbar(app), h(".middle", {}, mountSide(app), stage), mountTimeline(app), mountStatus(app));
  root.addEventListener("keydown", (event) => shortcut(app, event));
  root.classList.toggle("fxs-in-window", window.self === window.top); // A frame's height follows ours.
  followTheme(root, ended.signal);
  // A copy of the notebook, open beside this one, has the same picture and must keep it.
  const still = `.${model.get("_link").still}:not(.jp-OutputArea:not(:has(.fxs)) *)`;
  el.append(h("style", {}, `${still} { display: none !important; }`), root);
  for (const { draw } of watchers) draw();
  app.send("attach", { view: app.link.view });
  return () => ended.abort();
}

function mountSide(app) {
  const bar = h(".bar");
  const panels = { passes: mountPasses(app), inspect: mountInspector(app), results: mountResults(app) };
  const scrollers = Object.entries(panels).map(([name, panel]) => [name, h(".panel", { role: "tabpanel" }, panel)]);
  const side = h("aside.side", {}, bar, scrollers.map(([, scroller]) => scroller));
  app.hideSide = (hidden = !side.hidden) => (side.hidden = hidden);
  app.showSide = (shown, { unhide = true, focus = false } = {}) => {
    if (unhide) side.hidden = false;
    fill(bar, tabs("Side panel", SIDE_TABS, shown, app.showSide));
    for (const [name, scroller] of scrollers) scroller.hidden = name !== shown;
    const target = panels[shown].querySelector("button:enabled") ?? bar.querySelector("[aria-selected=true]");
    if (focus) target.focus({ preventScroll: true });
  };
  app.showSide("passes");
  return side;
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
