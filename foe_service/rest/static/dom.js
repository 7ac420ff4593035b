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
  element.replaceChildren(...children.flat().filter((child) => child != null && child !== false && child !== ""));
  return element;
}

/** As `fill` with elements, but those that are the same stay, and with them a reader's place. */
export function renew(element, ...children) {
  const wanted = children.flat().filter(Boolean);
  wanted.forEach((child, place) => {
    const old = element.children[place];
    if (!old) element.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (element.children.length > wanted.length) element.lastElementChild.remove();
}

export const styled = (style, element) => (Object.assign(element.style, style), element);

/** Writing the same words again would have a screen reader say them again. */
export function say(element, words) {
  if (element.textContent !== words) element.textContent = words;
}

export function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, ...children);
}

/** An entry of a `dl.totals`. */
export const total = (name, value, remark) =>
  make("div", make("dt", name, remark && make("small", remark)), make("dd", value));

export const button = (words, onclick, selector = "button.plain") =>
  Object.assign(make(selector, words), { type: "button", onclick });

export const link = (href, ...children) => Object.assign(make("a", ...children), { href });

/** Shown to be copied: one click selects all of it. */
export const command = (line) => line && make("pre.command", line);

export function bar(share) {
  const filled = make("span");
  filled.style.width = `${100 * share}%`;
  return make("span.bar", filled);
}
