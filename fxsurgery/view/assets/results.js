// What verify and profile found.

function mountResults(app) {
  const panel = h(".results");

  function heading({ headline, tone, stale }, again) {
    return [
      h(`.verdict.${tone}`, {}, headline),
      stale && h("p.hint", {}, `The program has changed since. Run ${again} again.`),
    ];
  }

  function failure({ title, reason, place, located, index }) {
    const onclick = () => app.send("failure", { index });
    return h("button.reason.failure", { onclick, disabled: !located, "data-index": index }, h("b", {}, title), reason, h("span.where", {}, breakable(place)));
  }

  function bar({ label, text, share, note: warning }) {
    const length = h("i", { style: { width: `${100 * share}%` } });
    return h(".timing", {}, h("span.clip", {}, label), h("span", {}, text), h(".track", {}, length), warning && h("span.error", {}, warning));
  }

  function section({ title, facts }) {
    return [h("h4", {}, title), factList(facts)];
  }

  const note = (text) => h("p.hint", {}, text);

  app.watch(["results"], () => {
    const { error, time } = app.state.results;
    const verified = error && [heading(error, "Verify"), error.failures.map(failure), error.sections.map(section), error.notes.map(note)];
    const profiled = time && [heading(time, "Profile"), time.bars.map(bar), time.sections.map(section), time.notes.map(note)];
    fill(
      panel,
      app.state.results.latest === "time" ? [profiled, verified] : [verified, profiled],
      !error && h("p.hint", {}, "Verify checks each rewritten site against float64, and the whole model against the original."),
      !time && h("p.hint", {}, "Profile times each step, and shows where the time goes."),
    );
  });
  return panel;
}
