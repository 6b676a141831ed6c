// The line to the kernel: what has not been answered yet, and whether anyone is still there.

const PATIENCE = 500; // Milliseconds without an answer, after which the page says that it waits.
const GONE = ["dead", "restarting", "autorestarting", "terminating"];

class Link {
  /** `onChange` is called whenever `state` may have changed. */
  constructor(model, signal, onChange) {
    Object.assign(this, { model, onChange, view: Math.random().toString(36).slice(2), sent: 0, answered: 0 });
    // JupyterLab and Notebook 7 show a widget its kernel. Other hosts do not.
    this.kernel = model.widget_manager?.kernel;
    const listen = (event, handler) => {
      model.on(event, handler);
      signal.addEventListener("abort", () => model.off(event, handler));
    };
    listen("msg:custom", ({ answered }) => answered?.view === this.view && this.answer(answered.number));
    listen("comm_live_update", () => this.update({ gone: true }));
    const follow = (source, handler) => {
      source?.connect(handler);
      signal.addEventListener("abort", () => source?.disconnect(handler));
    };
    follow(this.kernel?.statusChanged, (_, status) => GONE.includes(status) && this.update({ gone: true }));
    follow(this.kernel?.disposed, () => this.update({ gone: true }));
    follow(this.kernel?.connectionStatusChanged, (_, status) => this.reconnect(status));
    signal.addEventListener("abort", () => {
      clearTimeout(this.timer);
      if (!this.gone) model.send({ do: "detach", view: this.view });
    });
  }

  /** "gone", "offline", "waiting", "starting" or "live". */
  get state() {
    if (this.gone) return "gone";
    if (this.offline) return "offline";
    return this.overdue ? "waiting" : this.answered ? "live" : "starting";
  }

  get unanswered() {
    return !this.gone && this.answered < this.sent;
  }

  update(changes) {
    Object.assign(this, changes);
    this.onChange();
  }

  send(action, details = {}) {
    if (this.gone || this.offline) return;
    if (!this.unanswered) this.timer = setTimeout(() => this.wait(), PATIENCE);
    this.model.send({ do: action, ...details, ticket: { view: this.view, number: ++this.sent } });
    this.onChange();
  }

  answer(number) {
    clearTimeout(this.timer);
    this.update({ answered: number, overdue: false });
    if (this.unanswered) this.timer = setTimeout(() => this.wait(), PATIENCE);
  }

  wait() {
    this.update({ overdue: true });
    if (!this.answered) this.unblock();
  }

  reconnect(status) {
    this.update({ offline: status !== "connected" });
    this.send("resend");
  }

  /** If a widget took over 2 s to load, anywidget drops every message to it for good. */
  async unblock() {
    const widget = await this.model.widget_manager?.get_model(this.model.get("_link").id);
    const plain = widget && Object.getPrototypeOf(Object.getPrototypeOf(widget))._handle_comm_msg;
    if (!plain || !widget.comm) return;
    widget.comm.on_msg(plain.bind(widget));
    this.send("resend");
  }

  /** An ordinary message is not read until the cell that waits for the work has run. */
  cancel() {
    const { id, control } = this.model.get("_link");
    if (control && this.kernel?.sendControlMessage) {
      const { clientId: session, username } = this.kernel;
      const msg_id = `${this.view}-${this.sent}`;
      const header = { msg_type: "fxsurgery_cancel", msg_id, session, username, date: new Date().toISOString(), version: "5.3" };
      this.kernel.sendControlMessage({ channel: "control", header, parent_header: {}, metadata: {}, content: { workbench: id }, buffers: [] });
    }
    this.send("cancel");
  }
}
