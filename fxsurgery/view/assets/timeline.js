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
      { "aria-current": count === applied, tabindex: count === applied ? 0 : -1, disabled: app.locked, title: `${code}\nClick to jump here, Shift-click to compare.`.trim(), onclick },
      h("i.dot"),
      name,
      sites > 0 && h("span.type", {}, `×${sites}`),
    );
  }

  const compare = () => {
    const right = Math.max(app.state.history.applied, 1);
    app.send("compare", { left: right - 1, right });
  };

  let centred;
  app.watch(["history", "status"], () => {
    const { history } = app.state;
    fill(steps, [{ name: "original", code: "" }, ...history.steps].map(stop));
    const here = steps.children[history.applied];
    if (centred !== history) steps.scrollLeft = here.offsetLeft + here.offsetWidth / 2 - steps.clientWidth / 2;
    if (steps.clientWidth) centred = history;
    fill(
      tools,
      h("button", { disabled: app.locked || !history.steps.length, title: "Two steps side by side", onclick: compare }, "Compare"),
      copyButton("Copy the history as a script", () => app.state.history.script),
    );
  });
  return h(".timeline", {}, steps, tools);
}

const LINK_NOTICES = {
  gone: "The kernel has stopped or restarted, so this picture is the last that it sent. Run the cells again.",
  offline: "The connection to the kernel is lost. Clicks do nothing until it is back.",
};

function mountStatus(app) {
  const [call, label, bar] = [h(".call"), h("span.clip"), h("progress")];
  const cancel = h("button", { onclick: () => app.link.cancel() }, "Cancel");
  const working = h(".working", { role: "status" }, label, bar, cancel);
  app.watch(["status"], () => {
    const { code, busy: job } = app.state.status;
    const busy = job ?? (app.link.state === "waiting" && { label: "Waiting for the kernel" });
    const copy = () => app.state.status.code;
    fill(call, code ? [h("code.clip", { title: code }, code), copyButton("Copy the call", copy)] : h("span.hint", {}, "Each click shows here as the Python call it stands for."));
    working.hidden = !busy || app.link.state === "gone";
    cancel.hidden = !job;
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
    const trouble = LINK_NOTICES[app.link.state];
    const notice = trouble ? { tone: "error", text: trouble } : app.state.status.notice;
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
          notice.offer && h("button", { onclick: once(accept) }, notice.offer),
          !trouble && iconButton("close", "Dismiss", () => app.send("dismiss")),
        ),
    );
  });
  return place;
}
