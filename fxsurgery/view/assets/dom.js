// Building blocks. Text only ever enters the page as text nodes, so names stay as typed.

const SVG_NS = "http://www.w3.org/2000/svg";

/** h("button.primary", {onclick}, "Apply"). Children that are null or false are left out. */
function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.map((name) => `fxs-${name}`));
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("aria-")) element.setAttribute(name, String(value));
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

function svgElement(tag, attributes) {
  const element = document.createElementNS(SVG_NS, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Replace an element's content, keeping the focus and whatever was being typed. */
function fill(element, ...children) {
  const root = element.closest(".fxs");
  // A button that had to give up the focus while it was disabled gets it back.
  const owed = document.activeElement === root && root.focusOwed?.element === element ? root.focusOwed.active : null;
  const active = element.contains(document.activeElement) ? document.activeElement : owed;
  const fresh = present(children).map((c) => (c instanceof Node ? c : document.createTextNode(c)));
  const old = [...element.childNodes];
  // Buttons that are swapped between press and release would lose the click.
  if (old.length === fresh.length && old.every((child, i) => child.isEqualNode(fresh[i]))) return;
  const name = (each) => each.getAttribute("aria-label") ?? each.textContent;
  const typed = active?.type === "text" && active.value !== active.defaultValue ? active.value : null;
  element.replaceChildren(...fresh);
  if (!active) return;
  const twin = [...element.querySelectorAll(active.tagName)].find((e) => name(e) === name(active));
  if (twin && typed !== null) twin.value = typed;
  root.focusOwed = twin?.disabled ? { element, active } : null;
  (twin && !twin.disabled ? twin : root).focus({ preventScroll: true });
}

const ICONS = {
  undo: "M6 3 2.5 6.5 6 10M3 6.5h6.5a3.5 3.5 0 0 1 0 7H7",
  redo: "M10 3l3.5 3.5L10 10M13 6.5H6.5a3.5 3.5 0 0 0 0 7H9",
  side: "M2 3h12v10H2zM6 3v10",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM10.5 10.5 14 14",
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  fold: "M4.5 2.5 8 6l3.5-3.5M4.5 13.5 8 10l3.5 3.5",
  expand: "M9.5 2.5h4v4M13.5 2.5 9 7M6.5 13.5h-4v-4M2.5 13.5 7 9",
  previous: "M10 3.5 5.5 8l4.5 4.5",
  next: "M6 3.5 10.5 8 6 12.5",
  close: "M4 4l8 8M12 4l-8 8",
  copy: "M5.5 5.5h8v8h-8zM10.5 5.5v-3h-8v8h3",
  check: "M3 8.5 6.5 12 13 4.5",
};

function icon(name) {
  const picture = svgElement("svg", { viewBox: "0 0 16 16", class: "fxs-icon", "aria-hidden": true });
  picture.append(svgElement("path", { d: ICONS[name] }));
  return picture;
}

function iconButton(name, label, onclick, more = {}) {
  return h("button.quiet.square", { "aria-label": label, title: label, onclick, ...more }, icon(name));
}

/** `text` is read when the button is pressed. */
function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else copyByCommand(text(), button); // Pages served over plain HTTP have no clipboard API.
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1200);
  });
  return button;
}

function copyByCommand(text, near) {
  const area = h("textarea", {}, text);
  near.after(area);
  area.select();
  document.execCommand("copy");
  area.remove();
}

function tabs(label, names, current, choose) {
  const tab = ([key, text]) =>
    h("button.tab", { role: "tab", "aria-selected": key === current, tabindex: key === current ? 0 : -1, onclick: () => choose(key) }, text);
  return h(".tabs", { role: "tablist", "aria-label": label }, Object.entries(names).map(tab));
}

function factList(facts) {
  return h("dl.facts", {}, facts.map(([name, text]) => [h("dt", {}, name), h("dd", {}, breakable(text))]));
}

/** Lets a long path wrap at its dots and slashes. */
function breakable(text) {
  return text.split(/(?<=[./])(?=\D)/).map((part, index) => [index > 0 && h("wbr"), part]);
}

/** A path that loses its start when there is no room, since its end tells it from others. */
function pathText(kind, text) {
  return h(`span.clip.path${kind}`, { title: text }, h("bdi", {}, text));
}

/** For a menu, which cuts the end off whatever is too long. */
function shortPath(path, room) {
  return path.length <= room ? path : `…${path.slice(1 - room)}`;
}

const LISTED = 12;

/** The first of `items`, and the others on request. `total` counts those that were not sent too. */
function someOf({ items, total }, draw) {
  const unsent = total > items.length && h("p.hint", {}, `and ${counted(total - items.length, "other")}`);
  const rest = h("details.more", {}, h("summary", {}, `and ${(total - LISTED).toLocaleString("en")} more`), draw(items.slice(LISTED)), unsent);
  return [draw(items.slice(0, LISTED)), total > LISTED && rest];
}

/** A double click is one click to a button that makes a step. */
function once(onclick) {
  return (event) => event.detail > 1 || onclick();
}

function counted(count, one, many = `${one}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
}

/** A field that reports its text on Enter. */
function literalField(label, value, submit) {
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    const text = event.target.value;
    event.target.value = event.target.defaultValue;
    submit(text);
  };
  const title = "A Python literal. Press Enter to set it.";
  return h("input.literal", { type: "text", "aria-label": label, value, title, spellcheck: "false", onkeydown });
}
