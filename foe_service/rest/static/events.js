// What has happened: alarms, changes of bundle, and lost records.

import { $, make, renew } from "./dom.js";
import { moment, sentence } from "./words.js";

const MAX_EVENTS = 200; // that the server sends
const KINDS = { alarm: "Alarm", cleared: "Alarm cleared", bundle: "Bundle", lost: "Records lost", currency: "Currency" };

/** Each kind has a shape of its own, and not only a colour. */
export const markOf = (kind) => make(`span.mark.is-${kind}`);

export const kindsIn = (events) => Object.keys(KINDS).filter((kind) => events.some((event) => event.kind === kind));

export const nameOf = (kind) => KINDS[kind] ?? kind;

export function showEvents(events) {
  const item = ({ kind, time, message }) =>
    make("li", markOf(kind), make("p.quiet", `${nameOf(kind)} · ${moment(time)}`), make("p", sentence(message)));
  renew(
    $("events"),
    events.map(item),
    events.length === 0 && make("li.quiet", "No alarm, change of bundle or lost record in these days."),
    events.length >= MAX_EVENTS && make("li.quiet", `Only the newest ${MAX_EVENTS} are listed and marked.`),
  );
}
