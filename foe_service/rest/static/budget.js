// The budget slider, and the cost-quality curve that it moves along.
//
// A server steers its spend for each budget, so the slider has a few round stops. They are
// evenly spaced on the slider and the chart alike, which makes the cost axis roughly logarithmic.

import { $, fill, make, shape, styled } from "./dom.js";
import { amount, count, measureOf } from "./words.js";

const LADDERS = [[1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8], [1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]];
const MAX_STOPS = 14;
const MAX_TICKS = 5;
const APART = 1.08; // stops nearer than this ratio are as good as one
const SAMPLES = 8; // of the curve, from one stop to the next

let stops = [];

/** The chosen stop: a point of the curve, with its `policy` and that policy's `name`. */
export const chosenStop = () => stops[$("budget").value];

export const everyoneOn = ({ max_cost: cap }) => (cap === null ? "Everyone" : "All that the cap allows");

export function offerBudgets(bundle) {
  const before = chosenStop()?.name;
  stops = stopsOf(bundle);
  const measure = measureOf(bundle);
  const { x, y, marker } = draw(bundle, measure);
  const slider = $("budget");
  const kept = stops.findIndex((stop) => stop.name === before);
  slider.max = stops.length - 1;
  slider.value = kept < 0 ? stops.findIndex((stop) => stop.isDefault) : kept;
  slider.disabled = stops.length === 1;
  slider.oninput = () => {
    const { name, cost, quality, calls } = chosenStop();
    const promise = `${measure.show(quality)} ${measure.name} · cost ${amount(cost)}`;
    const calling = count(Number(calls.toFixed(1)), "call");
    fill($("aim"), make("strong", name), make("span.quiet", `${promise} · ${calling}`));
    slider.ariaValueText = `${name}: ${promise}`;
    marker.style.left = x(slider.valueAsNumber);
    marker.style.top = `${y(quality)}%`;
  };
  slider.oninput();
  const { by_reference: byReference, reference } = bundle.training;
  $("budget-hint").textContent =
    `Cross-validated ${measure.name} against mean cost, with its 95% band. ` +
    (byReference ? `Answers are compared with those of ${reference}, which may itself be wrong. ` : "") +
    "A budget is an average: hard inputs get more than easy ones." +
    (bundle.max_cost === null ? "" : ` This server caps each request at ${amount(bundle.max_cost)}, and the curve allows for that.`);
}

function stopsOf(bundle) {
  const { curve, everyone, default: usual } = bundle;
  const stops = [{ ...usual, name: "Default policy", policy: {}, isDefault: true }];
  if (usual.cost < everyone.cost) stops.push({ ...everyone, name: everyoneOn(bundle), policy: { all: true } });
  for (const budget of roundBudgets(curve)) {
    if (stops.some(({ cost }) => budget <= cost * APART && cost <= budget * APART)) continue;
    stops.push({ ...pointAt(curve, budget), name: `Budget ${amount(budget)}`, policy: { budget } });
  }
  return stops.sort((a, b) => a.cost - b.cost);
}

function roundBudgets(curve) {
  const [least, most] = [curve[0].cost, curve.at(-1).cost];
  if (least === most) return [];
  const from = least || curve[1].cost / 2; // an expert may be free
  const rungs = (ladder) => {
    const found = [];
    for (let power = Math.floor(Math.log10(from)); 10 ** power < most; power++) {
      found.push(...ladder.map((rung) => Number(`${rung}e${power}`)));
    }
    return found.filter((budget) => budget >= from && budget < most);
  };
  const fitting = LADDERS.map(rungs).find((found) => found.length <= MAX_STOPS) ?? rungs([1]);
  return [roundUp(least), ...fitting].filter((budget) => budget < most);
}

/** To two digits. A budget just below the cheapest price would be refused. */
function roundUp(cost) {
  const [digits, power] = cost.toExponential(12).split("e");
  return Number(`${Math.ceil(Number(`${digits}e1`))}e${power - 1}`);
}

/** A budget between two points of the curve mixes them. */
function pointAt(curve, cost) {
  const place = curve.findIndex((point) => point.cost >= cost);
  if (place <= 0) return { ...curve.at(place), cost };
  const [cheaper, dearer] = [curve[place - 1], curve[place]];
  const share = (cost - cheaper.cost) / (dearer.cost - cheaper.cost);
  const mix = (key) => cheaper[key] + share * (dearer[key] - cheaper[key]);
  return { cost, quality: mix("quality"), error: mix("error"), calls: mix("calls") };
}

function draw({ curve }, measure) {
  const last = stops.length - 1;
  const points = Array.from({ length: Math.max(last, 1) * SAMPLES + 1 }, (_, sample) => {
    const place = Math.min(sample / SAMPLES, last);
    const [from, to] = [stops[Math.floor(place)].cost, stops[Math.ceil(place)].cost];
    return pointAt(curve, from ? from * (to / from) ** (place % 1) : to * (place % 1));
  });
  const edge = (errors) => points.map(({ quality, error }) => quality + errors * error);
  const [lower, line, upper] = [edge(-1.96), edge(0), edge(1.96)];
  const qualities = stops.map((stop) => stop.quality);
  const [low, high] = [Math.min(...lower, ...qualities), Math.max(...upper)];
  const x = (place) => `${last ? (100 * place) / last : 0}%`;
  const y = (quality) => (high > low ? 4 + (88 * (high - quality)) / (high - low) : 50);
  const trace = (values) => values.map((value, i) => `${(100 * i) / (values.length - 1)},${y(value)}`);

  const [worst, best] = [Math.min(...qualities), Math.max(...qualities)];
  const levels = y(worst) - y(best) > 12 ? [worst, best] : [best];
  fill(
    $("curve"),
    levels.map((level) => shape("path", { class: "level", d: `M0,${y(level)}H100` })),
    shape("polygon", { points: [...trace(upper), ...trace(lower).reverse()].join(" ") }),
    shape("polyline", { points: trace(line).join(" ") }),
  );
  const every = Math.ceil(last / (MAX_TICKS - 1));
  const isTick = (place) => place === last || (place % every === 0 && last - place > every / 2);
  const marker = make("span.marker");
  fill(
    $("marks"),
    levels.map((level) => styled({ top: `${y(level)}%` }, make("span.quality", measure.show(level)))),
    stops.map(({ cost }, i) => isTick(i) && styled({ left: x(i) }, make("span.cost", amount(cost)))),
    stops.map(({ quality }, i) => styled({ left: x(i), top: `${y(quality)}%` }, make("span.stop"))),
    marker,
  );
  return { x, y, marker };
}
