// The middle of the workbench: the pictures with their bars, or a listing of source.

const STAGE_TABS = { graph: "Graph", python: "Python", kernel: "Kernel", script: "Script" };

function mountStage(app) {
  const [bar, trail, legend, listing] = [".bar", ".trail", ".legend", ".listing"].map((c) => h(c));
  // Each mode has its own cameras, so coming back finds the graph as it was left.
  const sets = { graph: paneSet([0], true), preview: paneSet([0, 1], false), diff: paneSet([0, 1], true) };
  const layers = h(".layers", {}, Object.values(sets).map((set) => set.element));
  const graph = h(".graph-tab", {}, trail, layers, legend);
  let wasComparing = false; // Two pictures need the side panel's room.
  // One that opens on two pictures goes to their difference first.
  let looked = app.state.stage.mode === "diff" ? null : app.state.stage.camera.serial;

  function paneSet(sides, live) {
    const panes = sides.map((side) => pane(side, live));
    return { panes, element: h(".panes", {}, panes.map((each) => each.element)) };
  }

  function pane(side, live) {
    const canvas = new Canvas({
      toggle: (key) => {
        for (const other of sets[app.state.stage.mode].panes) other.canvas.toggled = key;
        app.send("toggle", { key });
      },
      go: (key) => live && app.send("go", { key }),
      select: (key, add, clicked) => {
        if (live && key && clicked && app.state.stage.overlay === "sensitivity") return app.send("leave_out", { key });
        if (live) app.send("select", { key, side, add });
        if (live && key) app.showSide("inspect", { unhide: false });
      },
    });
    app.signal.addEventListener("abort", () => canvas.resizing.disconnect());
    const [caption, problem] = [h(".caption"), h(".problem")];
    const tools = h(
      ".zoom",
      {},
      iconButton("plus", "Zoom in", () => canvas.zoom(1.25)),
      iconButton("minus", "Zoom out", () => canvas.zoom(0.8)),
      iconButton("fit", "Fit", () => canvas.fit()),
    );
    return { canvas, caption, problem, element: h(".pane", {}, canvas.element, caption, tools, problem) };
  }

  /** The graph stays up to date behind a preview, so closing that finds the match in view. */
  function drawPanes() {
    const { stage } = app.state;
    const moved = stage.camera.serial !== looked;
    looked = stage.camera.serial;
    for (const [mode, { element }] of Object.entries(sets)) element.inert = mode !== stage.mode;
    sets[stage.mode === "diff" ? "diff" : "graph"].panes.forEach((each, side) => {
      const { canvas } = each;
      drawPane(each, side);
      if (moved && stage.camera.how === "start") canvas.whenSized(() => canvas.start());
      else if (moved) canvas.whenSized(() => canvas.lookAt(stage.camera.keys[side] ?? []));
    });
    if (stage.mode !== "preview") return;
    const fresh = sets.preview.panes.filter((each, side) => drawPane(each, side + 1));
    if (!fresh.length) return;
    share(sets.preview);
    for (const { canvas } of sets.preview.panes) canvas.whenSized(() => canvas.start(0.55));
  }

  /** Side by side or one above the other, whichever lets both pictures be larger. */
  function share({ element, panes }) {
    const [a, b] = panes.map(({ canvas }) => {
      const { width, height } = canvas.svg ? canvas.bounds : { width: 0, height: 0 };
      return { width: Math.max(width, 260), height: Math.max(height, 160) };
    });
    const scale = (width, height) => Math.min(element.clientWidth / width, element.clientHeight / height);
    const beside = scale(a.width + b.width, Math.max(a.height, b.height));
    const stacked = scale(Math.max(a.width, b.width), a.height + b.height) > Math.max(beside, 0.55) && beside < 1;
    element.style.flexDirection = stacked ? "column" : "row";
    [a, b].forEach((size, side) => (panes[side].element.style.flexGrow = stacked ? size.height : size.width));
  }

  /** True if the picture is a new one. */
  function drawPane({ canvas, caption, problem }, index) {
    const { stage, pictures } = app.state;
    const { title, marks, problem: trouble } = stage.panes[index];
    const fresh = canvas.source !== pictures.svgs[index];
    canvas.show(pictures.svgs[index]);
    canvas.mark(marks);
    fill(caption, title);
    fill(problem, trouble && wayOut(trouble, stage.smaller));
    return fresh;
  }

  function wayOut(trouble, smaller) {
    const only = () => app.send("focus", { key: app.state.stage.smaller.key });
    return [
      h("p", {}, trouble),
      smaller && h("button.primary", { onclick: only }, `Show only ${smaller.title}`),
      h("button", { onclick: () => app.send("fold") }, "Fold the groups again"),
    ];
  }

  function breadcrumbs({ crumbs }) {
    const crumb = ({ key, title, focus }, index) => [
      index > 0 && h("span.separator", {}, "›"),
      h(
        "button.crumb",
        {
          "aria-current": focus,
          "data-key": key,
          title: index ? `Show only ${title}` : "Show the whole graph",
          onclick: () => app.send("focus", { key }),
        },
        pathText("", title),
      ),
    ];
    return h("nav.crumbs", { "aria-label": "Breadcrumbs" }, crumbs.map(crumb));
  }

  function comparing({ steps, change, changes, removed, added, caption }) {
    const names = ["original", ...app.state.history.steps.map((step, index) => `${index} ${step.name}`)];
    const choice = (side) => {
      const onchange = ({ target }) => {
        const [left, right] = app.state.stage.comparison.steps.with(side, Number(target.value));
        app.send("compare", { left, right });
      };
      const option = (name, count) => h("option", { value: count, selected: count === steps[side] }, name);
      return h("select", { "aria-label": side ? "Right step" : "Left step", onchange }, names.map(option));
    };
    const walk = (by) => () => app.send("change", { index: app.state.stage.comparison.change + by });
    const counts = () => [
      steps ? [choice(0), choice(1)] : h("span.clip", {}, "Not in the history"),
      h("span.removed", { title: "Nodes removed" }, `−${removed}`),
      h("span.added", { title: "Nodes added" }, `+${added}`),
    ];
    return [
      caption ? h("span.clip", { title: caption }, caption) : counts(),
      h(".grow"),
      iconButton("previous", "Previous change", walk(-1), { disabled: !changes }),
      h("span.nowrap", {}, changes ? `${change + 1} of ${changes}` : removed + added ? "Asserts only" : "No change"),
      iconButton("next", "Next change", walk(1), { disabled: !changes }),
    ];
  }

  function drawTrail({ mode, comparison, noise, ...stage }) {
    const back = iconButton("close", "Back to the graph", () => app.send("graph"));
    const match = app.state.passes.chosen?.match;
    if (mode === "diff") return fill(trail, comparing(comparison), back);
    if (mode === "preview") {
      const stale = app.state.passes.rows.some((row) => row.stale && row.name === app.state.passes.chosen?.name);
      const warning = stale && h("span.outdated", {}, "Out of date. Searching again…");
      return fill(trail, h("span.nowrap", {}, `Preview at ${match?.root}`), pathText(".grow", match?.module ?? ""), warning, back);
    }
    const onchange = ({ target }) => app.send("noise", { shown: target.checked });
    fill(
      trail,
      breadcrumbs(stage),
      h("label.check", { title: "Show asserts and no-ops" }, h("input", { type: "checkbox", checked: noise, onchange }), "No-ops"),
      iconButton("fold", "Fold all", () => app.send("fold")),
    );
  }

  function drawLegend({ legend: kinds, scale, mode }) {
    const entry = ([label, colour]) => h("span", {}, h("i.swatch", { style: { background: colour } }), label);
    if (scale && mode === "graph") fill(legend, h("span", {}, scale.low, h("i.ramp"), scale.high), h("span", {}, scale.label));
    else fill(legend, kinds.map(entry));
  }

  function drawBar({ tab, overlay, overlays }) {
    const choice = ({ name, label, ready }) => {
      const disabled = !ready;
      const title = ready ? `Colour by ${label.toLowerCase()}` : "Not measured for this program yet";
      return h("button", { "aria-pressed": name === overlay, disabled, title, onclick: () => app.send("overlay", { name }) }, label);
    };
    fill(
      bar,
      iconButton("side", "Side panel", () => app.hideSide()),
      tabs("View", STAGE_TABS, tab, (name) => app.send("tab", { name })),
      h(".grow"),
      h(".segments", { role: "group", "aria-label": "Colour by" }, [{ name: "", label: "Kind", ready: true }, ...overlays].map(choice)),
    );
  }

  app.watch(["stage", "pictures", "history"], () => {
    const { stage } = app.state;
    if ((stage.mode === "diff") !== wasComparing) app.hideSide((wasComparing = !wasComparing));
    graph.hidden = stage.tab !== "graph";
    listing.hidden = !graph.hidden;
    drawBar(stage);
    drawTrail(stage);
    drawLegend(stage);
    drawPanes();
  });

  app.watch(["passes"], () => drawTrail(app.state.stage));

  app.watch(["listing"], () => {
    const { title, text, html } = app.state.listing;
    const code = h("pre.source", { tabindex: 0 }, !html && text);
    if (html) code.innerHTML = html; // Pygments' output, in which all the text is escaped.
    const copy = text && copyButton("Copy the listing", () => app.state.listing.text);
    fill(listing, h(".trail", {}, h("span.grow", {}, title), copy), code);
  });

  return h("section.stage", {}, bar, graph, listing);
}
