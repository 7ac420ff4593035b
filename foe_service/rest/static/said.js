// What callers and experts have said: inputs, outputs and answers. All of it is shown as text.

import { make } from "./dom.js";
import { amount, percent } from "./words.js";

export const DIGITS = 6; // of a regression's values

export const listOf = (labels) => labels.join(", ") || "No label";
export const likeliest = (probs) => Object.entries(probs).sort((a, b) => b[1] - a[1]);

export const quote = (text) => Object.assign(make("p.quote", text), { dir: "auto" });

export function textOf(answer) {
  if (Array.isArray(answer)) return listOf(answer);
  return typeof answer === "string" ? answer : JSON.stringify(answer, null, 1);
}

export function inputOf(input) {
  if (input === null) return make("p.quiet", "The input was not stored.");
  if (typeof input === "string") return quote(input);
  if (input.image?.startsWith("data:")) return Object.assign(make("img.input"), { src: input.image, alt: "The input" });
  if (input[0]?.role) return make("ol.chat", input.map(messageOf));
  if (Array.isArray(input)) return quote(JSON.stringify(input));
  return make("ol.chat", Object.entries(input).map(([role, content]) => messageOf({ role, content })));
}

function messageOf({ role, content, tool_calls: calls }) {
  const parts = Array.isArray(content) ? content : [content].filter((part) => part != null);
  const said = parts.map((part) => (typeof part === "string" ? part : (part?.text ?? `(${part?.type})`)));
  const called = (Array.isArray(calls) ? calls : []).map((call) => `${call?.function?.name}(${call?.function?.arguments})`);
  return make("li", make("span.quiet", String(role)), quote([...said, ...called].join("\n")));
}

export function saidBy({ text, probs, label, labels, fields, value, confidence }) {
  if (text != null) return quote(text);
  if (fields) return quote(JSON.stringify(fields));
  if (labels) return make("p", "Said ", make("b", listOf(labels)));
  if (value != null) return make("p", "Said ", make("b", amount(value, DIGITS)));
  const [top, share] = probs ? likeliest(probs)[0] : [label];
  // An expert's own `confidence` may be on any scale.
  const sure = probs ? ` at ${percent(share)}` : confidence != null && ` with confidence ${amount(confidence)}`;
  return make("p", "Said ", make("b", top), sure);
}
