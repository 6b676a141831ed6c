// The keys of the workbench as a whole. Those of the picture are the canvas's.

const KEYS = [
  ["Click", "inspect; with Shift, select more"],
  ["Double click, Enter", "open or close a group"],
  ["Backspace", "close the group around"],
  ["Arrows", "select a neighbour; with Shift, pan"],
  ["Drag, wheel", "pan; with Ctrl, zoom"],
  ["+  −  F", "zoom in, zoom out, fit"],
  ["/  G", "go to the search, to the graph"],
  ["1  2  3", "go to Passes, Inspect, Results"],
  ["N  P", "next and previous match"],
  ["Z  Y", "undo and redo"],
  ["Escape", "close; at last, back to the notebook"],
];

// Within each, the arrows go from button to button.
const BUTTON_LISTS = [
  [".fxs-tabs, .fxs-steps, .fxs-segments", "button:enabled", { ArrowLeft: -1, ArrowRight: 1 }],
  [".fxs-panel", "button:enabled", { ArrowUp: -1, ArrowDown: 1 }],
];

function shortcut(app, event) {
  const { history, passes, stage } = app.state;
  const typing = event.target.matches("input:not([type=checkbox]), select");
  const undoing = (event.ctrlKey || event.metaKey) && !typing && { z: "z", Z: "y", y: "y" }[event.key];
  if (!undoing && (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter"))) return;
  event.stopPropagation(); // To the notebook, plain keys are commands: D, D deletes the cell.
  if (event.key === "Escape") return escape(app, event.target);
  if (typing || event.defaultPrevented) return;
  const key = undoing || event.key;
  const by = { n: 1, p: -1 }[key];
  const side = Object.keys(SIDE_TABS)[key - 1];
  if (moveInList(event)) return event.preventDefault();
  if (key === "/") app.root.querySelector(".fxs-search input").focus();
  else if (key === "g") focusGraph(app);
  else if (key in DIRECTIONS && event.target === app.root) focusGraph(app).dispatchEvent(new KeyboardEvent("keydown", event));
  else if (side) app.showSide(side, { focus: true });
  else if (key === "z" && history.applied) app.locked || app.send("undo");
  else if (key === "y" && history.applied < history.steps.length) app.locked || app.send("redo");
  else if (key === "Backspace") app.send("close");
  else if (by && stage.comparison) app.send("change", { index: stage.comparison.change + by });
  else if (by && passes.rows.some((row) => row.name === passes.chosen?.name && row.count)) walkMatches(app, by);
  else return;
  event.preventDefault();
}

function focusGraph(app) {
  const canvas = app.root.querySelector(".fxs-panes:not([inert]) .fxs-canvas");
  canvas.focus({ preventScroll: true });
  return canvas;
}

function moveInList({ target, key }) {
  for (const [selector, items, steps] of BUTTON_LISTS) {
    if (!steps[key] || !target.matches("button") || !target.closest(selector)) continue;
    const buttons = [...target.closest(selector).querySelectorAll(items)];
    const next = buttons[buttons.indexOf(target) + steps[key]];
    next?.focus();
    if (next?.role === "tab") next.click();
    return true;
  }
  return false;
}

function escape(app, target) {
  const menu = app.root.querySelector(".fxs-menu:not([hidden])");
  if (menu) closeMenu(menu);
  else if (target.matches("input")) focusGraph(app);
  else if (app.state.stage.mode !== "graph") app.send("graph");
  else if (app.state.details.title) app.send("select", { key: null });
  else app.root.parentElement.closest(".jp-Cell, .cell")?.focus({ preventScroll: true });
}
