// The top bar: the model's name, search, and the calls that concern the whole program.

const FORMATS = {
  ".pt2": "Program (.pt2)",
  ".pte": "ExecuTorch (.pte)",
  ".onnx": "ONNX (.onnx)",
  ".py": "Python source (.py)",
  ".json": "Recipe (.json)",
  ".html": "Report (.html)",
  ".svg": "Picture (.svg)",
  ".png": "Picture (.png)",
  ".dot": "Graphviz (.dot)",
};

function mountToolbar(app) {
  const [name, buttons] = [h(".model"), h(".row")];
  const menus = { export: exportMenu(app), optimize: optimizeMenu(app) };
  const open = (which) => {
    for (const [key, menu] of Object.entries(menus)) menu.hidden = key !== which || !menu.hidden;
    menus[which]?.querySelector("input").focus({ preventScroll: true });
  };
  const measure = (action) => () => (app.send(action), app.showSide("results"));
  const fullScreen = () => (document.fullscreenElement ? document.exitFullscreen() : app.root.requestFullscreen());

  app.watch(["history", "status"], () => {
    const { history } = app.state;
    const disabled = app.locked;
    fill(name, h("b.clip", { title: history.name }, history.name), entrySwitch(app), h("span", {}, counted(history.nodes, "node")));
    fill(
      buttons,
      iconButton("undo", "Undo", () => app.send("undo"), { disabled: disabled || !history.applied }),
      iconButton("redo", "Redo", () => app.send("redo"), { disabled: disabled || history.applied === history.steps.length }),
      h("button.opener", { disabled, "data-opens": "Optimize", title: "s.optimize()", onclick: () => open("optimize") }, "Optimize"),
      h("button", { disabled, title: "s.verify()", onclick: measure("verify") }, "Verify"),
      h("button", { disabled, title: "s.profile()", onclick: measure("profile") }, "Profile"),
      h("button.opener", { disabled, "data-opens": "Export", title: "s.save(…)", onclick: () => open("export") }, "Export"),
      document.fullscreenEnabled && iconButton("expand", "Full screen", fullScreen),
    );
  });
  app.root.addEventListener("pointerdown", ({ target }) => target.closest(".fxs-menu, .fxs-opener") || open(null));
  return h("header.toolbar", {}, name, searchBox(app), buttons, Object.values(menus));
}

function entrySwitch(app) {
  const { entries, entry } = app.state.history;
  const onchange = ({ target }) => app.send("entry", { name: target.value });
  const option = (name) => h("option", { value: name, selected: name === entry }, name);
  return entries.length > 1 && h("select", { "aria-label": "Entry", title: "The entry point on show", onchange }, entries.map(option));
}

function closeMenu(menu) {
  menu.hidden = true;
  menu.parentElement.querySelector(`[data-opens=${menu.ariaLabel}]`).focus({ preventScroll: true });
}

function menuForm(label, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    closeMenu(form);
    submit();
  };
  const form = h("form.menu", { hidden: true, "aria-label": label, onsubmit }, children);
  return form;
}

function exportMenu(app) {
  // The file's name decides, whether it was typed or a format was chosen.
  const oninput = () => {
    const suffix = path.value.trim().match(/\.\w+$/)?.[0].toLowerCase();
    if (suffix in FORMATS) format.value = suffix;
    portable.disabled = ![".pt2", ".py"].includes(format.value);
  };
  const onchange = () => {
    path.value = path.value.trim().replace(/(\.\w+)?$/, format.value);
    oninput();
  };
  const options = Object.entries(FORMATS).map(([value, label]) => h("option", { value }, label));
  const format = h("select", { "aria-label": "Format", onchange }, options);
  const path = h("input.literal", { type: "text", "aria-label": "File", value: "model.pt2", required: true, oninput });
  const portable = h("input", { type: "checkbox" });
  return menuForm(
    "Export",
    () => app.send("export", { path: path.value, portable: portable.checked && !portable.disabled }),
    format,
    path,
    h("label.check", {}, portable, "Only PyTorch's own operators"),
    h("button.primary", {}, "Save"),
  );
}

function optimizeMenu(app) {
  const boxes = {};
  const option = (name, label, disabled = false) => {
    boxes[name] = h("input", { type: "checkbox", disabled });
    return h("label.check", {}, boxes[name], label);
  };
  const { gpu } = app.state.results;
  const run = () => {
    app.send("optimize", Object.fromEntries(Object.entries(boxes).map(([name, box]) => [name, box.checked])));
    app.showSide("results");
  };
  return menuForm(
    "Optimize",
    run,
    h("p.hint", {}, "Apply the built-in passes that suit this model, as steps you can undo."),
    option("compile", "Compile the rest with Inductor"),
    option("cuda_graph", `Replay as a CUDA graph${gpu ? "" : " (no GPU)"}`, !gpu),
    option("lossy", "Admit FP8, which is lossy"),
    h("button.primary", {}, "Run"),
  );
}

function searchBox(app) {
  const list = h(".hits", { role: "listbox", hidden: true });
  let active = 0;
  let waiting = false; // Enter came before the hits for what was typed.
  let timer;
  const current = () => app.state.hits.query === input.value;

  function go(hit) {
    if (!hit) return;
    app.send("go", { key: hit.key });
    app.showSide("inspect");
    focusGraph(app);
    list.hidden = true;
  }

  function draw() {
    const { hits, total } = app.state.hits;
    const row = (hit, index) =>
      h(
        ".hit",
        { role: "option", "aria-selected": index === active, onmousedown: (event) => (event.preventDefault(), go(app.state.hits.hits[index])) },
        pathText("", hit.name),
        h("span.type.clip", {}, hit.what),
        hit.module && pathText(".where", hit.module),
      );
    list.hidden = document.activeElement !== input || !input.value.trim();
    const rest = total - hits.length;
    fill(list, hits.map(row), (!total || rest > 0) && h("p.hint", {}, total ? `and ${rest} more` : "Nothing has that name."));
    if (hits.length && !list.hidden) scrollWithin(list, list.children[active] ?? list.firstChild);
    if (waiting && current()) {
      waiting = false;
      go(hits[0]);
    }
  }

  const ask = () => {
    active = 0;
    clearTimeout(timer);
    timer = setTimeout(() => app.send("search", { query: input.value }), 80);
  };
  const onkeydown = (event) => {
    const { hits } = app.state.hits;
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (by && hits.length) active = (active + by + hits.length) % hits.length;
    else if (event.key === "Enter" && current()) return go(hits[active]);
    else if (event.key === "Enter") waiting = true;
    else return;
    event.preventDefault();
    draw();
  };
  const input = h("input", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Node, op or module",
    oninput: () => (ask(), current() && draw()),
    onfocus: () => input.value && (ask(), draw()),
    onblur: () => (list.hidden = true),
    onkeydown,
  });
  app.watch(["hits"], draw);
  return h(".search", {}, icon("search"), input, list);
}
