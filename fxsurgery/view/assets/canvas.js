// One picture with a camera: pan, zoom, fit, marks, and keeping its place when it is redrawn.

const READABLE = 0.8; // Automatic moves never zoom out further than this.
const DIRECTIONS = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] };

class Canvas {
  /** `on` has select(key, add, clicked), toggle(key) and go(key). */
  constructor(on) {
    this.on = on;
    this.camera = { x: 0, y: 0, scale: 1 };
    this.places = new Map();
    this.pending = () => this.start();
    this.sheet = h(".sheet");
    this.element = h(".canvas", { tabindex: 0, role: "application", "aria-label": "Graph" }, this.sheet);
    this.listen();
    // The notebook builds outputs before they have a size.
    this.resizing = new ResizeObserver(() => this.resized());
    this.resizing.observe(this.element);
  }

  get size() {
    return { width: this.element.clientWidth, height: this.element.clientHeight };
  }

  resized() {
    const { width, height } = this.size;
    if (!width || !height) return;
    if (this.width) this.move({ x: this.camera.x + (width - this.width) / 2 });
    this.width = width;
    if (this.pending) this.whenSized(this.pending);
  }

  whenSized(move) {
    this.pending = this.size.width && this.svg ? null : move;
    if (this.pending) return;
    this.width = this.size.width;
    move();
  }

  show(source) {
    if (source === this.source) return;
    const old = this.places;
    this.source = source;
    const parsed = source && new DOMParser().parseFromString(source, "image/svg+xml");
    this.svg = parsed ? document.importNode(parsed.documentElement, true) : null;
    this.sheet.replaceChildren(...present([this.svg]));
    if (!this.svg) return;
    const { x: left, y: top } = this.svg.viewBox.baseVal;
    this.places = new Map();
    for (const element of this.svg.querySelectorAll("[data-key]")) {
      const [x, y, width, height] = element.dataset.place.split(" ").map(Number);
      this.places.set(element.dataset.key, { element, x: x - left, y: y - top, width, height });
    }
    if (this.pending) this.whenSized(this.pending);
    else this.keepPlace(old);
  }

  /** Hold still the box that was toggled, or else the one nearest the middle. */
  keepPlace(old) {
    const { x, y, scale } = this.camera;
    const { width, height } = this.size;
    const away = (p) => Math.hypot(x + (p.x + p.width / 2) * scale - width / 2, y + p.y * scale - height / 2);
    const common = [...old.keys()].filter((key) => this.places.has(key));
    const toggled = common.find((key) => key === this.toggled);
    const key = toggled ?? common.sort((a, b) => away(old.get(a)) - away(old.get(b)))[0];
    this.toggled = null;
    if (key === undefined) return this.whenSized(() => this.start());
    const [was, is] = [old.get(key), this.places.get(key)];
    const shift = was.x + was.width / 2 - is.x - is.width / 2;
    this.move({ x: x + shift * scale, y: y + (was.y - is.y) * scale });
    if (toggled === undefined) return;
    if (scale < READABLE && is.height > was.height) {
      const [atX, atY] = [x + (was.x + was.width / 2) * scale, y + was.y * scale];
      this.zoom(Math.max(Math.min(READABLE, this.size.width / (is.width + 40)) / scale, 1), atX, atY);
    }
    this.lookAt([toggled], { gently: true });
  }

  mark(marks) {
    for (const [key, { element, width, height }] of this.svg ? this.places : []) {
      const { classes = [], badge, heat } = marks[key] ?? {};
      element.dataset.plain ??= element.getAttribute("class");
      element.setAttribute("class", [element.dataset.plain, ...classes].join(" "));
      element.style.setProperty("--heat", heat ?? "");
      element.querySelectorAll(".badge, .ring").forEach((each) => each.remove());
      if (classes.includes("selected") && element.matches(".box")) {
        const grown = element.matches(".stack") ? 12 : 6;
        const ring = { class: "ring", x: -3, y: -3, width: width + grown, height: height + grown };
        element.append(svgElement("rect", { ...ring, rx: element.matches(".end") ? 16 : element.matches(".op") ? 8 : 11 }));
      }
      if (badge) element.append(badgeAt(width, badge));
    }
  }

  move(camera, animated = false) {
    const { x, y, scale } = Object.assign(this.camera, camera);
    this.sheet.classList.toggle("fxs-gliding", animated);
    this.sheet.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  get bounds() {
    const { width, height } = this.svg.viewBox.baseVal;
    return { x: 0, y: 0, width, height };
  }

  /** The whole picture if it can be read at that size; otherwise its top. */
  start(least = 0.62) {
    const { width, height } = this.bounds;
    const across = Math.min((this.size.width - 12) / width, 1.1);
    const whole = Math.min(across, (this.size.height - 12) / height);
    const scale = whole >= least ? Math.min(whole, 1.1) : Math.max(Math.min(across, READABLE), least);
    this.frame(this.bounds, scale, scale, false);
  }

  fit() {
    if (this.svg) this.frame(this.bounds, 0.02, 1.25, true);
  }

  frame(area, least, most, animated, margin = 6) {
    const { width, height } = this.size;
    const fitting = Math.min((width - 2 * margin) / area.width, (height - 2 * margin) / area.height);
    const scale = Math.min(Math.max(fitting, least), most);
    const x = width / 2 - (area.x + area.width / 2) * scale;
    const y = Math.max((height - area.height * scale) / 2, margin) - area.y * scale;
    this.move({ x, y, scale }, animated);
  }

  /** With `gently`, move no further than is needed to bring the boxes into view. */
  lookAt(keys, { gently = false } = {}) {
    const places = keys.map((key) => this.places.get(key)).filter(Boolean);
    if (!places.length) return;
    const [left, top] = ["x", "y"].map((axis) => Math.min(...places.map((p) => p[axis])));
    const right = Math.max(...places.map((p) => p.x + p.width));
    const bottom = Math.max(...places.map((p) => p.y + p.height));
    const area = { x: left, y: top, width: right - left, height: bottom - top };
    if (!gently) return this.frame(area, READABLE, Math.max(this.camera.scale, 1), true, 24);
    const { x, y, scale } = this.camera;
    const nudge = (from, to, room) => Math.max(Math.min(0, room - 16 - to), 16 - from);
    this.move(
      {
        x: x + nudge(x + left * scale, x + right * scale, this.size.width),
        y: y + nudge(y + top * scale, y + bottom * scale, this.size.height),
      },
      true,
    );
  }

  zoom(factor, atX = this.size.width / 2, atY = this.size.height / 2) {
    const { x, y, scale } = this.camera;
    const ratio = Math.min(Math.max(scale * factor, 0.02), 4) / scale;
    this.move({ x: atX - (atX - x) * ratio, y: atY - (atY - y) * ratio, scale: scale * ratio });
  }

  toggle(element) {
    if (!element?.matches(".group, .stack, .header")) return;
    this.toggled = element.dataset.key;
    this.on.toggle(this.toggled);
  }

  listen() {
    const listen = (name, handler, options) => this.element.addEventListener(name, handler, options);
    listen("pointerdown", (event) => this.drag(event));
    listen("click", (event) => this.click(event));
    listen("dblclick", ({ target }) => target.closest(".toggle") || this.toggle(target.closest("[data-key]")));
    listen("keydown", (event) => this.press(event));
    listen("pointerover", ({ target }) => this.trace(target));
    listen("wheel", (event) => this.wheel(event), { passive: false });
  }

  wheel(event) {
    const zooming = event.ctrlKey || event.metaKey;
    if (!zooming && document.activeElement !== this.element) return; // The notebook scrolls.
    event.preventDefault();
    const unit = event.deltaMode ? 16 : 1;
    const { left, top } = this.element.getBoundingClientRect();
    const turn = Math.max(Math.min(event.deltaY * unit, 30), -30);
    if (zooming) this.zoom(Math.exp(-turn / 120), event.clientX - left, event.clientY - top);
    else this.move({ x: this.camera.x - event.deltaX * unit, y: this.camera.y - event.deltaY * unit });
  }

  drag(down) {
    if (down.button !== 0) return;
    const from = { ...this.camera };
    const over = new AbortController();
    this.dragged = false;
    const follow = ({ clientX, clientY }) => {
      const [dx, dy] = [clientX - down.clientX, clientY - down.clientY];
      this.dragged ||= Math.hypot(dx, dy) > 4;
      if (this.dragged) this.move({ x: from.x + dx, y: from.y + dy });
    };
    window.addEventListener("pointermove", follow, { signal: over.signal });
    for (const end of ["pointerup", "pointercancel"]) {
      window.addEventListener(end, () => over.abort(), { signal: over.signal });
    }
  }

  click({ target, shiftKey, ctrlKey, metaKey, detail }) {
    this.element.focus({ preventScroll: true });
    if (this.dragged || detail > 1) return;
    const part = target.closest("[data-key]");
    const port = target.closest(".port.takes");
    if (port) this.on.go(`n:${port.dataset.node}`);
    else if (target.closest(".toggle")) this.toggle(part);
    else this.on.select(part?.dataset.key ?? null, shiftKey || ctrlKey || metaKey, true);
  }

  /** Light up the links of the box under the pointer, or every port of the same value. */
  trace(target) {
    if (!this.svg) return;
    const key = target.closest(".box")?.dataset.key;
    const label = target.closest(".port")?.dataset.port;
    for (const { classList, dataset } of this.svg.querySelectorAll(".link, .port")) {
      const linked = key !== undefined && (dataset.tail === key || dataset.head === key);
      classList.toggle("lit", label === undefined ? linked : dataset.port === label);
    }
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.svg) return;
    const selected = this.svg.querySelector(".selected");
    const direction = DIRECTIONS[event.key];
    if (direction && event.shiftKey) {
      this.move({ x: this.camera.x - 80 * direction[0], y: this.camera.y - 80 * direction[1] }, true);
    } else if (direction) this.step(selected, direction);
    else if (event.key === "+" || event.key === "=") this.zoom(1.25);
    else if (event.key === "-") this.zoom(0.8);
    else if (event.key === "f" || event.key === "0") this.fit();
    else if (event.key === "Enter" && !event.shiftKey) this.toggle(selected);
    else return;
    event.preventDefault();
  }

  /** Select the nearest box in a direction. */
  step(selected, [across, down]) {
    const centre = ({ element, x, y, width, height }) =>
      element.matches(".header") ? [x + width / 2, y] : [x + width / 2, y + height / 2];
    const [x, y] = selected ? centre(this.places.get(selected.dataset.key)) : [this.bounds.width / 2, 0];
    const cost = (place) => {
      const [dx, dy] = [centre(place)[0] - x, centre(place)[1] - y];
      const ahead = selected ? dx * across + dy * down : dy;
      return ahead > 4 ? ahead + Math.abs(dx * down + dy * across) * (across ? 3 : 1) : Infinity;
    };
    const [key, place] = [...this.places].reduce((a, b) => (cost(b[1]) < cost(a[1]) ? b : a));
    if (cost(place) === Infinity) return;
    selected?.classList.remove("selected"); // The next key may come before the kernel's answer.
    place.element.classList.add("selected");
    this.on.select(key, false);
    this.lookAt([key], { gently: true });
  }
}

/** At the top left, clear of the incoming arrow and of its label on the right. */
function badgeAt(boxWidth, text) {
  const width = 6.2 * text.length + 10;
  const badge = svgElement("g", { class: "badge", transform: `translate(${Math.min(-8, boxWidth / 2 - 6 - width)} -10)` });
  const label = svgElement("text", { x: width / 2, y: 11 });
  label.textContent = text;
  badge.append(svgElement("rect", { width, height: 15, rx: 7.5 }), label);
  return badge;
}
