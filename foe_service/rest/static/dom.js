// Building elements. A string only ever becomes a text node, so nothing can become markup.

export const $ = (id) => document.getElementById(id);

/** `make("p.quiet", …)` is a <p class="quiet">. Children that are null or false are left out. */
export function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

/** Writing the same words again would have a screen reader say them again. */
export function say(element, words) {
  if (element.textContent !== words) element.textContent = words;
}

export function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, ...children);
}

export function bar(share) {
  const filled = make("span");
  filled.style.width = `${100 * share}%`;
  return make("span.bar", filled);
}
