// The days of `/v1/days`, with those that it leaves out, and their sums.

import { tidy } from "./words.js";

export const MAX_DAYS = 31;
const MIN_DAYS = 7; // so that a first day is a bar, and not a wall
const DAY_MS = 86_400_000;
const IDLE = { requests: 0, spend: 0, audits: 0, saved: 0, compared: 0, agreement: null, rated: 0, rating: null };

const dayOf = (ms) => new Date(ms).toISOString().slice(0, 10);

/** Every day from the first with traffic or an event until today. `served` is its spend without audits. */
export function calendarOf({ days, events }) {
  const stored = new Map(days.map((day) => [day.day, day]));
  const dayOfEvent = ({ time }) => dayOf(1000 * time);
  const today = dayOf(Date.now());
  const known = [...stored.keys(), ...events.map(dayOfEvent)].map(Date.parse);
  const first = known.length ? Math.min(...known) : Date.parse(today);
  // This clock may be wrong, and must not push a stored day off either end.
  const last = Math.max(...known, Math.min(Date.parse(today), first + (MAX_DAYS - 1) * DAY_MS));
  const length = Math.max((last - first) / DAY_MS + 1, MIN_DAYS);
  return Array.from({ length }, (_, place) => {
    const day = dayOf(last - (length - 1 - place) * DAY_MS);
    const figures = stored.get(day) ?? IDLE;
    return {
      ...figures,
      day,
      served: tidy(figures.spend - figures.audits, figures.spend),
      isIdle: figures === IDLE,
      isToday: day === today,
      events: events.filter((event) => dayOfEvent(event) === day),
    };
  });
}

/** As one day. Each day's mean counts by the rows that it rests on. */
export function sumOf(days) {
  const sum = (of) => days.reduce((total, day) => total + of(day), 0);
  const added = ["requests", "spend", "served", "audits", "saved", "compared", "rated"];
  const sums = Object.fromEntries(added.map((key) => [key, sum((day) => day[key])]));
  const mean = (key, rows) => (sums[rows] ? sum((day) => day[key] * day[rows]) / sums[rows] : null);
  const means = { agreement: mean("agreement", "compared"), rating: mean("rating", "rated") };
  return { ...sums, ...means, saved: tidy(sums.saved, sums.spend) };
}
