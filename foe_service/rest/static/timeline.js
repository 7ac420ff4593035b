// The charts of the days, one above another, and the figures of the day that is pointed at.
//
// Bars start from zero. Means are dots, whose axis need not, and nothing is drawn across a gap.

import { $, fill, make, renew, styled } from "./dom.js";
import { kindsIn, markOf, nameOf } from "./events.js";
import { amount, count, date, percent, score, signed } from "./words.js";

const FEW_ROWS = 30; // a mean of fewer is a hollow dot
const FLOORS = [0.9, 0.8, 0.6, 0.4, 0];
const MAX_TICKS = 4;

let shown = [];
let pointed; // a day, such as 2026-12-05

/** `terms` says what savings and agreement are measured against. */
export function drawTimeline(days, terms) {
  shown = days;
  const has = (key) => days.some((day) => day[key] > 0);
  const spendKey = has("audits") && [keyOf(make("span.swatch"), "Requests"), keyOf(make("span.swatch.audits"), "Audits")];
  const agreement = { mean: "agreement", rows: "compared", noun: "audits", show: (share) => `${100 * share}%` };
  const rating = { mean: "rating", rows: "rated", noun: "answers", show: amount };
  renew(
    $("timeline"),
    bars(days, "Spent", spendKey, ({ served, spend }) => [["bar-up", 0, served], ["audits", served, spend]]),
    bars(days, terms.saved, null, ({ saved }) => [saved < 0 ? ["bar-down", saved, 0] : ["bar-up", 0, saved]]),
    has("compared") && dots(days, terms.agreement, agreement),
    has("rated") && dots(days, "Rating from feedback", rating),
    axis(days),
  );
  showPointed();
}

const keyOf = (sign, words) => make("span", sign, words);
const keyTo = (events) => make("span.key", kindsIn(events).map((kind) => keyOf(markOf(kind), nameOf(kind))));

/** `levels` are the labelled heights, each as [percent, label]. */
function panel(title, key, levels, columns) {
  const level = ([height, label]) => styled({ bottom: `${height}%` }, make("span.level", make("span", label)));
  return make(
    "div.panel",
    make("div.heading", make("b", title), make("span.key", key)),
    make("div.plot", levels.map(level), make("div.columns", columns.map((parts) => make("div", parts)))),
  );
}

/** `partsOf(day)` gives its bars, each as [class, from, to]. */
function bars(days, title, key, partsOf) {
  const parts = days.map((day) => partsOf(day).filter(([, from, to]) => to > from));
  const ends = parts.flat().flatMap(([, from, to]) => [from, to]);
  const [low, high] = [Math.min(0, ...ends), Math.max(0, ...ends)];
  const y = (value) => (100 * (value - low)) / (high - low || 1);
  const levels = [0, ...[low, high].filter((end) => Math.abs(y(end) - y(0)) > 16)];
  const bar = ([kind, from, to]) => styled({ bottom: `${y(from)}%`, height: `${y(to) - y(from)}%` }, make(`i.${kind}`));
  const labelled = levels.map((level) => [y(level), brief(level)]);
  return panel(title, key, labelled, parts.map((own) => own.map(bar)));
}

/** Short enough for a phone's margin. */
const brief = (value) =>
  value
    .toLocaleString("en", { notation: "compact", maximumSignificantDigits: Math.abs(value) < 1 ? 2 : 3 })
    .replace("-", "−");

function dots(days, title, { mean, rows, noun, show }) {
  const measured = days.filter((day) => day[rows] > 0);
  const floor = FLOORS.find((floor) => measured.every((day) => day[mean] >= floor)) ?? 0;
  const dot = (day) =>
    styled({ bottom: `${(100 * (day[mean] - floor)) / (1 - floor)}%` }, make(day[rows] < FEW_ROWS ? "i.dot.few" : "i.dot"));
  const key = measured.some((day) => day[rows] < FEW_ROWS) && keyOf(make("span.dot.few"), `Under ${FEW_ROWS} ${noun}`);
  return panel(title, key, [[0, show(floor)], [100, show(1)]], days.map((day) => day[rows] > 0 && dot(day)));
}

function axis(days) {
  const every = Math.ceil(days.length / MAX_TICKS);
  const tick = ({ day }, place) => make("div", (days.length - 1 - place) % every === 0 && make("span", date(day)));
  return make(
    "div.axis",
    make("div.columns.marks", days.map((day) => make("div", kindsIn(day.events).map(markOf)))),
    make("div.ticks", days.map(tick)),
    keyTo(days.flatMap((day) => day.events)),
  );
}

function showPointed() {
  const day = shown.find(({ day }) => day === pointed) ?? shown.findLast(({ isIdle }) => !isIdle) ?? shown.at(-1);
  $("timeline").style.setProperty("--days", shown.length);
  $("timeline").style.setProperty("--pointed", shown.indexOf(day));
  const facts = [
    day.isIdle ? "No traffic" : count(day.requests, "request"),
    !day.isIdle && `spent ${amount(day.served)}${day.audits ? `, and ${amount(day.audits)} on audits` : ""}`,
    !day.isIdle && `saved ${signed(day.saved)}`,
    day.compared && `${percent(day.agreement)} agreement in ${count(day.compared, "audit")}`,
    day.rated && `rated ${score(day.rating)} on ${count(day.rated, "answer")}`,
  ].filter(Boolean);
  const name = make("b", `${date(day.day)}${day.isToday ? ", so far" : ""}`);
  fill($("pointed"), make("span.heading", name, keyTo(day.events)), facts.join(" · "));
}

$("timeline").onpointerdown = $("timeline").onpointermove = ({ clientX }) => {
  const { left, width } = $("timeline").querySelector(".columns").getBoundingClientRect();
  pointed = shown[Math.floor((shown.length * (clientX - left)) / width)]?.day ?? pointed;
  showPointed();
};
