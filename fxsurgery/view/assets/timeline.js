// The foot of the workbench: the history, the call that the last click stood for, and notices.

function mountTimeline(app) {
  const [steps, tools] = [h(".steps", { role: "group", "aria-label": "History" }), h(".row")];

  function stop({ name, code, sites }, count) {
    const { applied } = app.state.history;
    const onclick = ({ shiftKey }) => {
      const [left, right] = [count, app.state.history.applied].sort((a, b) => a - b);
      if (shiftKey) app.send("compare", { left, right });
      else app.send("jump", { count });
    };
    return h(
      `button.step${count > applied ? ".undone" : ""}`,
      { "aria-current": count === applied, title: `${code}\nClick to jump here, Shift-click to compare.`.trim(), onclick },
      h("i.dot"),
      name,
      sites > 0 && h("span.type", {}, `×${sites}`),
    );
  }

  const compare = () => {
    const right = Math.max(app.state.history.applied, 1);
    app.send("compare", { left: right - 1, right });
  };

  app.watch(["history"], () => {
    const { history } = app.state;
    fill(steps, [{ name: "original", code: "" }, ...history.steps].map(stop));
    const here = steps.children[history.applied];
    steps.scrollLeft = here.offsetLeft + here.offsetWidth / 2 - steps.clientWidth / 2;
    fill(
      tools,
      h("button", { disabled: !history.steps.length, title: "Two steps side by side", onclick: compare }, "Compare"),
      copyButton("Copy the history as a script", () => app.state.history.script),
    );
  });
  return h(".timeline", {}, steps, tools);
}

function mountStatus(app) {
  const [call, label, bar] = [h(".call"), h("span.clip"), h("progress")];
  const working = h(".working", { role: "status" }, label, bar, h("button", { onclick: () => app.send("cancel") }, "Cancel"));
  app.watch(["status"], () => {
    const { busy, code } = app.state.status;
    const copy = () => app.state.status.code;
    fill(call, code ? [h("code.clip", { title: code }, code), copyButton("Copy the call", copy)] : h("span.hint", {}, "Each click shows here as the Python call it stands for."));
    working.hidden = !busy;
    if (!busy) return;
    label.textContent = busy.label;
    if (busy.total) bar.value = busy.done / busy.total;
    else bar.removeAttribute("value");
  });
  return h("footer.status", {}, call, working);
}

function mountNotice(app) {
  const place = h(".notices");
  app.watch(["status"], () => {
    const { notice } = app.state.status;
    const accept = () => {
      const { do: action, ...rest } = app.state.status.notice.message;
      app.send(action, rest);
    };
    fill(
      place,
      notice &&
        h(
          `.notice.${notice.tone}`,
          { role: notice.tone === "error" ? "alert" : "status" },
          h("span.grow", {}, notice.text),
          notice.offer && h("button", { onclick: accept }, notice.offer),
          iconButton("close", "Dismiss", () => app.send("dismiss")),
        ),
    );
  });
  return place;
}
