// The list of passes, and the card of the chosen one: options, matches, refusals.

function mountPasses(app) {
  const list = h(".passes");
  const rows = new Map();
  const visited = new Map(); // How far the reader has walked through each reason's places.
  const chosen = () => app.state.passes.chosen;
  const previewing = () => app.state.stage.mode === "preview";

  function head({ name, description, own, count, error, stale }, open) {
    const tally = error ? "!" : count === null || stale ? "…" : String(count);
    const onclick = () => app.send("choose", { name: chosen()?.name === name ? null : name });
    return h(
      "button.pass-head",
      { "aria-expanded": open, "aria-label": name, title: description, onclick },
      h("span.pass-name", {}, name),
      own && !name.endsWith("(yours)") && h("span.tag", {}, "yours"),
      h(`span.count${count ? ".some" : ""}`, { title: error || "Matches" }, tally),
      description && h("span.pass-text", {}, description),
    );
  }

  function option({ name, value, choices }) {
    const set = (text) => app.send("option", { name, text });
    let control = literalField(name, value, set);
    if (choices.join() === "False,True") {
      const onchange = ({ target }) => set(target.checked ? "True" : "False");
      control = h("input", { type: "checkbox", "aria-label": name, checked: value === "True", onchange });
    } else if (choices.length) {
      const each = (choice) => h("option", { value: choice, selected: choice === value }, choice.replace(/^'|'$/g, ""));
      control = h("select", { "aria-label": name, onchange: ({ target }) => set(target.value) }, choices.map(each));
    }
    return h("label.option", {}, h("span", {}, name), control);
  }

  function walker({ cursor, match }, count) {
    const preview = () => app.send("walk", { index: chosen().cursor ?? 0, previewing: !previewing() });
    return [
      h(
        ".row",
        {},
        iconButton("previous", "Previous match", () => walkMatches(app, -1)),
        h("span.position", {}, cursor === null ? counted(count, "match", "matches") : `${cursor + 1} of ${count}`),
        iconButton("next", "Next match", () => walkMatches(app, 1)),
        h(".grow"),
        h("button", { "aria-pressed": previewing(), onclick: preview }, "Preview"),
      ),
      match && h(".where", {}, breakable(match.module || match.root)),
    ];
  }

  function applying({ spelled, modules, match, lossy }, count) {
    const disabled = !count || app.locked;
    const button = (kind, label, call, onclick) =>
      h(`button.grow${kind}`, { disabled, title: `s.apply(${spelled}${call})`, onclick: once(onclick) }, label);
    const { entries, entry } = app.state.history;
    const rank = () => (app.send("sensitivity"), app.showSide("results"));
    const within = () => app.send("apply", { within: list.querySelector(".fxs-within").value });
    return [
      h(
        ".row",
        {},
        button(".primary", "Apply", "", () => app.send("apply")),
        button("", "Apply one", `, at=${match ? `'${match.root}'` : "…"}`, () => app.send("apply", { one: true })),
      ),
      lossy && h("button", { disabled, title: `s.sensitivity(${spelled})`, onclick: once(rank) }, "Rank the sites by loss"),
      entries.length > 1 && button("", `Apply to ${entry} only`, `, entry='${entry}'`, () => app.send("apply", { entry: app.state.history.entry })),
      modules.length > 0 &&
        h(
          ".row",
          {},
          h("button", { disabled, title: `s.apply(${spelled}, within=…)`, onclick: once(within) }, "Apply in"),
          h("select.within.grow", { "aria-label": "Module" }, modules.map((path) => h("option", { value: path, title: path }, shortPath(path, 25)))),
        ),
    ];
  }

  function refusal({ reason, module, places }, position) {
    const onclick = () => {
      const { places: now } = chosen().reasons[position];
      const turn = visited.get(reason) ?? 0;
      visited.set(reason, turn + 1);
      app.send("refusal", { index: now[turn % now.length] });
    };
    const more = places.length > 1 ? ` and ${places.length - 1} more` : "";
    if (!places.length) return h("p.hint", {}, reason);
    return h("button.reason", { title: "Go there", onclick }, reason, h("span.where", {}, breakable(module + more)));
  }

  function card(choice, { count, error, stale }) {
    return h(
      ".card",
      {},
      choice.options.map(option),
      error && h("p.error", {}, error),
      (stale || (count === null && !error)) && h("p.hint", {}, stale ? "Searching again…" : "Searching…"),
      count > 0 && [walker(choice, count), applying(choice, count)],
      choice.refused > 0 && h("h4", {}, `${choice.refused} refused`),
      choice.reasons.map(refusal),
    );
  }

  app.watch(["passes", "status", "stage", "history"], () => {
    const { rows: offered, chosen: choice } = app.state.passes;
    const elements = offered.map((row) => {
      if (!rows.has(row.name)) rows.set(row.name, h(".pass", { "data-pass": row.name }, h(""), h("")));
      const element = rows.get(row.name);
      const open = choice?.name === row.name;
      const height = element.offsetHeight;
      element.classList.toggle("fxs-open", open);
      fill(element.firstChild, head(row, open));
      fill(element.lastChild, open && card(choice, row));
      if (open && element.offsetHeight > height) requestAnimationFrame(() => scrollWithin(list.parentElement, element));
      return element;
    });
    const same = elements.length === list.children.length && elements.every((e, i) => e === list.children[i]);
    if (!same) list.replaceChildren(...elements);
  });
  return list;
}

/** To the next match or the previous one; from none, to the first or the last. */
function walkMatches(app, by) {
  const { cursor } = app.state.passes.chosen;
  app.send("walk", { index: cursor === null ? Math.min(by, 0) : cursor + by, previewing: app.state.stage.mode === "preview" });
}

/** scrollIntoView would scroll the notebook too. */
function scrollWithin(panel, element) {
  const [outer, inner] = [panel, element].map((each) => each.getBoundingClientRect());
  panel.scrollTop += Math.min(Math.max(inner.bottom - outer.bottom, 0), inner.top - outer.top);
}
