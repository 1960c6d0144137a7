// Building elements. A string is always a text node, so no name or document can become markup.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** `h("p.note.warn", {role: "status"}, "text", child)`. A `--name` sets a CSS variable. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  return build(element, attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replaces the children. Lists are flattened and falsy entries left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Like `fill`, but leaves unchanged children alone, so that selection and focus survive. */
export function patch(element, ...children) {
  const wanted = children.flat(Infinity).filter(Boolean);
  const present = [...element.childNodes];
  wanted.forEach((node, place) => {
    if (!present[place]) element.append(node);
    else if (!present[place].isEqualNode(node)) present[place].replaceWith(node);
  });
  for (const node of present.slice(wanted.length)) node.remove();
}

let announcer;

/** For the widget, whose live region is not the page's. */
export function announceIn(element) {
  announcer = element;
}

/** Says something to screen readers only. */
export function announce(text) {
  (announcer ?? document.getElementById("announcer")).textContent = text;
}
