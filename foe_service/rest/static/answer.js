// A prediction: the answer, then who was asked, what each said and cost, and why asking stopped.

import { everyoneOn } from "./budget.js";
import { $, bar, fill, make } from "./dom.js";
import { DIGITS, likeliest, listOf, saidBy } from "./said.js";
import { amount, count, isTrained, percent, sentence } from "./words.js";

const MAX_LABELS = 4;
const SHORT = 24; // letters that are set large

export function showWaiting() {
  fill($("answer"), make("p.invitation", "Asking…"));
  fill($("trail"));
}

export function showCancelled() {
  fill($("answer"), make("p.invitation", "Cancelled"), make("p.quiet", "Calls that had begun are still charged."));
}

export function showOutdated() {
  fill($("answer"), make("p.invitation", "The question has changed."), make("p.quiet", "Ask again to see its answer."));
  fill($("trail"));
}

export function showProblem({ title, message, body }, context) {
  fill($("answer"), make("p.problem", make("strong", title), message));
  fill($("trail"), body?.explain && trailOf(body, context));
}

/** `context` has the `input`, the `bundle` and the slider's `stop`, as they were on asking. */
export function showPrediction(prediction, context) {
  if (prediction.stop === "abstain") {
    fill($("answer"), make("p.invitation", "No answer is sure enough"), make("p.sureness", "Hand this one to a person."));
    return fill($("trail"), trailOf(prediction, context));
  }
  const { output, probs, interval, field_confidence: fields } = prediction;
  const named = context.bundle.task === "choose" ? optionsIn(context.input) : (label) => label;
  const headline = output?.constructor === Object ? fieldsOf(output, fields) : headlineOf(output, named, interval);
  const most = Array.isArray(output) ? Math.max(MAX_LABELS, output.length + 2) : MAX_LABELS;
  fill($("answer"), headline, make("p.sureness", sureness(prediction, context.bundle)));
  fill($("trail"), probs && labelsOf(probs, most, named), trailOf(prediction, context));
}

/** Gives a letter with its option, where the question lists them as in "B. Kidney". */
function optionsIn(input) {
  const texts = typeof input === "string" ? [input] : Object.values(input).map((part) => part?.content ?? part);
  const lines = texts.filter((text) => typeof text === "string").join("\n");
  const listed = [...lines.matchAll(/^[ \t]*\(?([A-Z])[.):][ \t]+(.+)$/gm)].map(([, letter, text]) => [letter, text]);
  const options = new Map([...Object.entries(input), ...listed]);
  return (letter) => (options.has(letter) ? `${letter}. ${options.get(letter)}` : letter);
}

/** With the digits that its interval bears out, which is two of the interval's width. */
function rounded(value, interval) {
  const step = interval?.[1] > interval?.[0] && 10 ** (Math.floor(Math.log10(interval[1] - interval[0])) - 1);
  return amount(step ? Math.round(value / step) * step + 0 : value, step ? 12 : DIGITS);
}

function headlineOf(output, named, interval) {
  const isNumber = typeof output === "number";
  const text = Array.isArray(output) ? listOf(output) : isNumber ? rounded(output, interval) : named(output);
  return Object.assign(make(text.length > SHORT ? "p.output" : "p.output.short", text), { dir: "auto" });
}

/** An answer leaves out a field that is absent, and `confidences` has them all. */
function fieldsOf(output, confidences) {
  const row = (name) => {
    const value = Object.hasOwn(output, name) ? output[name] : null;
    const text = typeof value === "string" ? value : JSON.stringify(value);
    const shown = value === null ? make("span.quiet", "none") : Object.assign(make("b", text), { dir: "auto" });
    return make("li", make("span", name), shown, make("span", confidences ? percent(confidences[name]) : ""));
  };
  return make("ul.labels.fields", Object.keys(confidences ?? output).map(row));
}

/** A bundle that learnt from the reference knows what that would say, and not what is right. */
function sureness({ output, confidence, interval, chosen, field_confidence: fields }, { training }) {
  if (confidence === null) return `From ${training.reference}, the reference`;
  if (fields) return `${percent(confidence)} of the fields are expected to be right`;
  if (Array.isArray(output)) return `Expected Jaccard index ${percent(confidence)}`;
  const reference = training.by_reference && training.reference;
  if (chosen) {
    const measure = reference ? `agreement with ${reference}` : "quality";
    return `From ${chosen}. Expected ${measure} ${confidence.toFixed(2)}, on a scale of 0 to 1`;
  }
  if (!interval) return `${percent(confidence)} confident${reference ? ` that ${reference} would agree` : ""}`;
  const [low, high] = interval.map((value) => rounded(value, interval));
  const between = reference ? `The value of ${reference} is between` : "Between";
  return `${between} ${low} and ${high}, with ${amount(100 * confidence)}% confidence`;
}

function labelsOf(probs, most, named) {
  const shown = likeliest(probs).slice(0, most).filter(([, share]) => share >= 0.0005);
  const row = ([label, share]) => make("li", make("span", named(label)), bar(share), make("span", percent(share)));
  return make("ul.labels", shown.map(row));
}

function trailOf(prediction, { bundle, stop }) {
  const { explain, cost, note } = prediction;
  const calls = explain.flatMap(({ outputs = {}, costs, token_caps: caps = {} }) =>
    Object.entries(outputs).map(([name, output]) => {
      const cap = Object.hasOwn(caps, name) ? caps[name] : null;
      return { name, output, cap, cost: costs[name], isCut: Boolean(cap && output?.truncated) };
    }),
  );
  const expertOf = ({ name }) => (bundle.experts.includes(name) ? name : name.replace(/#\d+$/, ""));
  const made = calls.filter(({ name }) => prediction.queried.includes(name));
  const asked = new Set(made.map(expertOf)).size;
  const repeats = made.length > asked ? `, in ${made.length} calls` : "";
  const isPlanned = isTrained(bundle);
  const { stop: reason, why } = explain.at(-1);
  const ending = isPlanned || reason !== "all" ? sentence(why) : "With no bundle, only the reference is asked.";
  const compared = `${stop.name}. ${everyoneOn(bundle)} would cost about ${amount(bundle.everyone.cost)}.`;
  return make(
    "div",
    make("h3", isPlanned ? `Asked ${asked} of ${count(bundle.experts.length, "expert")}${repeats}` : "Passed on"),
    make(
      "ol.calls",
      calls.map((call) => callOf(call, calls, prediction)),
      make("li.end", make("strong", reason === "limit" ? "Stopped early" : "Stopped"), make("p", ending)),
    ),
    note && make("p.note", sentence(note)),
    make(
      "p.bill",
      make("strong", `Cost ${amount(cost)}`),
      isPlanned && !stop.policy.all && make("span.quiet", compared),
    ),
  );
}

/** A name comes up in two of the `calls` only if the first was cut off. Its other repeats are retries. */
function callOf({ name, output, cap, cost, isCut }, calls, { queried, failed, stop, input_truncated = [] }) {
  if (!queried.includes(name) && stop === "limit") {
    return make("li.cut", make("strong", name), make("p.remark", "Not asked, since the limit was reached"));
  }
  const cuts = calls.filter((call) => call.name === name && call.isCut).length;
  const times = (names) => names.filter((other) => other === name).length - cuts;
  const isLost = !isCut && times(failed) >= times(queried);
  const remarks = isCut
    ? [`Cut off at the planner’s cap of ${count(cap, "token")}, and not used`]
    : [
        isLost && (output ? "No answer could be read from this" : "Failed"),
        times(queried) > 1 && `${times(queried)} tries`,
        input_truncated.includes(name) && "Read only the start of the input",
        output?.truncated && "Cut off at its cap on tokens",
      ].filter(Boolean);
  const took = output?.latency_ms == null ? "" : ` · ${amount(output.latency_ms, 2)} ms`;
  const tokens = [
    output?.output_tokens != null && `Wrote ${count(output.output_tokens, "token")}`,
    cap && `the planner allowed ${count(cap, "token")}`,
  ].filter(Boolean);
  return make(
    isCut ? "li.cut" : isLost ? "li.lost" : "li",
    make("div.row", make("strong", name), make("span.quiet", `cost ${amount(cost)}${took}`)),
    !isCut && output && saidBy(output),
    !isCut && tokens.length > 0 && make("p.quiet", sentence(tokens.join("; "))),
    remarks.length > 0 && make("p.remark", remarks.join(". ")),
  );
}
