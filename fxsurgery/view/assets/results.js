// The Results panel. It draws any card, from these keys, of which only the first is needed:
//   headline, tone, stale    the outcome; "good", "bad" or "plain"; why it is out of date
//   field                    {label, value, button, do}: a line of text, sent as {do, text}
//   texts                    side by side, each {title, before, marked, after}
//   failures                 rows, each {title, text, place, message, share, buttons}
//   bars                     each {label, text, from, to, kind, note, warning, tooltip, message}
//   advice                   {title, rows, note}
//   sections, notes          each {title, facts}; each a text
//   buttons                  each {label, message, side}
// A click sends the message, which is {do, ...}.

function mountResults(app) {
  const panel = h(".results");
  const note = (text) => h("p.hint", {}, text);

  /** The message is an attribute, so that `fill` replaces a button whose message has changed. */
  function sender({ message, side }) {
    const onclick = () => {
      const { do: action, ...details } = message;
      app.send(action, details);
      if (side) app.showSide(side);
    };
    return { onclick, disabled: !message, "data-message": message && JSON.stringify(message) };
  }

  function buttons(given = []) {
    const button = (each) => h("button", { ...sender(each), disabled: app.locked }, each.label);
    return given.length > 0 && h(".row.wrap", {}, given.map(button));
  }

  function track(from, to) {
    return h(".track", {}, h("i", { style: { marginLeft: `min(${100 * from}%, 100% - 3px)`, width: `${100 * (to - from)}%` } }));
  }

  function row(kind, each) {
    const { title, text, place, share } = each;
    const content = [h("b", {}, title), text, share !== undefined && track(0, share), h("span.where", {}, breakable(place))];
    return [h(`button.reason.${kind}`, sender(each), content), buttons(each.buttons)];
  }

  function bar(each) {
    const { label, text, from = 0, to, kind, warning, tooltip, message } = each;
    return h(
      `${message ? "button" : ""}.timing${kind ? `.${kind}` : ""}`,
      { title: tooltip, ...(message && sender(each)) },
      h("span.label", {}, label),
      h("span.nowrap", {}, text),
      to > 0 && track(from, to),
      each.note && h("span.hint", {}, each.note),
      warning && h("span.error", {}, warning),
    );
  }

  function field({ label, value, button, do: action }) {
    const input = h("input", { type: "text", "aria-label": label, placeholder: label, value });
    const onsubmit = (event) => {
      event.preventDefault();
      app.send(action, { text: input.value });
    };
    return h("form.row.field", { onsubmit }, input, h("button", { disabled: app.locked }, button));
  }

  function text({ title, before, marked, after }) {
    return h("", {}, h("h4", {}, title), h("p", {}, before, marked && h("mark", {}, marked), after));
  }

  function card(name) {
    const { headline, tone = "plain", stale, failures = [], bars = [], advice, sections = [], notes = [], ...more } = app.state.results[name];
    return h(
      `section.result${stale ? ".stale" : ""}`,
      { "data-card": name },
      stale && h("p.outdated", {}, h("b", {}, "Out of date. "), stale),
      h(`.verdict.${tone}`, {}, headline),
      more.field && field(more.field),
      more.texts && h(".texts", {}, more.texts.map(text)),
      failures.map((each) => row("failure", each)),
      bars.map(bar),
      advice && [h("h4", {}, advice.title), advice.rows.map((each) => row("lead", each)), note(advice.note)],
      sections.map(({ title, facts }) => [h("h4", {}, title), factList(facts)]),
      notes.map(note),
      buttons(more.buttons),
    );
  }

  let first;
  app.watch(["results", "status"], () => {
    const { order, hints } = app.state.results;
    fill(panel, order.map(card), hints.map(note));
    if (order[0] !== first && panel.parentElement) panel.parentElement.scrollTop = 0;
    first = order[0];
  });
  return panel;
}
