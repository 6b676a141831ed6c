// What is known about the selection, and the edits that can be made to it.

function mountInspector(app) {
  const panel = h(".inspector");
  const details = () => app.state.details;
  const edit = (name, more) => app.send("edit", { edit: name, node: details().node, ...more });

  function link({ key, name, type }) {
    const button = h("button.link", { "data-key": key, onclick: () => app.send("go", { key }) }, name);
    return h(".reference", {}, button, h("span.type", {}, type));
  }

  const links = (items) => items.map(link);

  function argument({ name, nodes, text, editable }, current) {
    const set = (typed) => edit("set_argument", { name, text: typed });
    return [h("dt", {}, name), h("dd", {}, editable && current ? literalField(name, text, set) : text, someOf(nodes, links))];
  }

  function statistics(measured) {
    if (!measured) return h("p.hint", {}, "Computing…");
    if (measured.problem) return h("p.hint", {}, measured.problem);
    const most = Math.max(...measured.histogram);
    // Square roots keep the few outliers in sight.
    const bar = (count) => h("i", { title: count, style: { height: `${100 * Math.sqrt(count / most)}%` } });
    const figure = ([name, text]) => h("", {}, h("span", {}, name), text);
    return [
      measured.histogram.length > 0 && h(".histogram", { role: "img", "aria-label": "Histogram" }, measured.histogram.map(bar)),
      h(".figures", {}, measured.facts.map(figure)),
    ];
  }

  function aboutNode(d) {
    return [
      d.arguments.length > 0 && d.computed && [h("h4", {}, "Arguments"), h("dl.facts", {}, d.arguments.map((each) => argument(each, d.current)))],
      d.tensor && [h("h4", {}, "On the example input"), statistics(d.statistics)],
      d.source && [h("h4", {}, "Source"), h("pre.snippet", {}, d.source.text), h(".where", { title: d.source.place }, d.source.place.split("/").pop())],
      d.readers.total > 0 && [h("h4", {}, "Read by"), someOf(d.readers, links)],
    ];
  }

  function aboutGroup(d) {
    const layer = ({ key, title }) => h("button.chip", { "data-key": key, onclick: () => app.send("go", { key }) }, title);
    return [
      d.layers.length > 0 && [h("h4", {}, "Open one"), h(".chips", {}, d.layers.map(layer))],
      h("h4", {}, "Operators"),
      someOf(d.census, (rows) => h("dl.facts.census", {}, rows.map(([name, count]) => [h("dt", {}, name), h("dd", {}, String(count))]))),
    ];
  }

  function actions(d) {
    const button = (label, title, onclick) => h("button", { title, onclick: once(onclick), disabled: app.locked }, label);
    const editable = d.current && d.tensor && d.computed;
    return h(
      ".row.wrap",
      {},
      d.group && button("Show only this", "Draw this group alone", () => app.send("focus", { key: details().group })),
      (!d.node || d.computed) && button("Make a rule", "A rule that matches the selection, to paste", () => app.send("skeleton")),
      (!d.node || d.computed) && button("Make a kernel", "The selection as a reference function, with a Triton kernel to fill in", () => app.send("kernel")),
      editable && button("Bypass", `s.bypass('${d.node}')`, () => edit("bypass")),
      editable && button("Expose", `s.expose('${d.node}')`, () => edit("expose")),
      d.kernel && button("Kernel", "Show the kernel's source", () => app.send("tab", { name: "kernel" })),
    );
  }

  let drawn;
  app.watch(["details", "status"], () => {
    const d = details();
    const open = drawn === d.title ? [...panel.querySelectorAll("details")].map((each) => each.open) : [];
    drawn = d.title;
    if (!d.title) return fill(panel, h("p.hint", {}, "Click a box to inspect it."), h("h4", {}, "Mouse and keys"), h(".keys", {}, factList(KEYS)));
    fill(
      panel,
      h("h3", {}, breakable(d.title)),
      h(".where", {}, breakable(d.subtitle)),
      actions(d),
      d.skeleton && [
        h(".row", {}, h("h4.grow", {}, "Paste into a cell"), copyButton("Copy the code", () => details().skeleton)),
        h("pre.snippet.skeleton", {}, d.skeleton),
      ],
      factList(d.facts),
      d.node && aboutNode(d),
      d.group && aboutGroup(d),
    );
    panel.querySelectorAll("details").forEach((each, index) => (each.open = Boolean(open[index])));
  });
  return panel;
}
