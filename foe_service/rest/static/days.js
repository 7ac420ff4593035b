// The section on the days, from the store. Its troubles are its own: the rest of the page goes on.

import { calendarOf, MAX_DAYS, sumOf } from "./calendar.js";
import { $, make, renew, say, total } from "./dom.js";
import { showEvents } from "./events.js";
import { orProblem, Problem, read } from "./server.js";
import { drawTimeline } from "./timeline.js";
import { amount, count, date, isTrained, moment, percent, score, signed } from "./words.js";

let reading; // the one read that is under way
let readAt; // in seconds: when what is shown was read

/** Gives what it has shown. `baseline` is the expert that savings are stated against. */
export async function lookAtDays(route, bundle, baseline) {
  if (reading) return;
  const own = (reading = read("days", { last: MAX_DAYS, route }));
  const reply = await orProblem(own);
  if (own !== reading) return; // hidden meanwhile
  reading = null;
  $("days").hidden = false;
  if (reply instanceof Problem) return showProblem(reply);
  showDays(reply, bundle, baseline);
  return reply;
}

export function hideDays() {
  reading = readAt = null;
  $("days").hidden = $("days-stored").hidden = true;
  say($("days-scope"), "");
}

function showProblem({ status, body, message }) {
  const cause = !status ? "No reply came in time." : status === 503 && body ? "The store is out of reach." : message;
  const stale = readAt ? ` What follows is as of ${moment(readAt)}.` : "";
  say($("days-problem"), `The days cannot be read. ${cause} This page keeps trying.${stale}`);
}

function showDays(reply, bundle, baseline) {
  const { key, reference, events } = reply;
  const days = calendarOf(reply);
  const terms = {
    saved: `Saved against ${baseline} alone`,
    agreement: `Agreement with ${reference ?? "all the experts fused"}`,
  };
  const whose = key === null ? "All keys" : `Only the key “${key}”`;
  const role = reference === null ? "There is no reference, and the best single expert is" : "The reference is";
  readAt = Date.now() / 1000;
  say($("days-problem"), "");
  say($("days-scope"), `${whose}, over the last ${MAX_DAYS} days in UTC${bundle.currency ? `, in ${bundle.currency}` : ""}. ${role} ${baseline}.`);
  showTotals(sumOf(days), terms, key, bundle);
  drawTimeline(days, terms);
  showEvents(events);
  renew($("day-rows"), days.filter(({ isIdle }) => !isIdle).reverse().map((day) => rowOf(day, key)));
  renew($("meanings"), meaningsOf(reply, bundle, baseline));
  $("days-drawn").hidden = $("days-listed").hidden = reply.days.length === 0;
  $("days-stored").hidden = false;
}

/** Audits are charged to no key, so a named key's figures have none. */
function showTotals({ requests, spend, audits, saved, compared, agreement, rated, rating }, terms, key, bundle) {
  const net = key === null ? "net of audits" : "before audits";
  renew(
    $("days-totals"),
    total("Requests", amount(requests)),
    total("Spent", amount(spend), audits > 0 && `of that, ${amount(audits)} on audits`),
    total(terms.saved, signed(saved), saved < 0 ? `a loss, ${net}` : net),
    total(terms.agreement, compared ? percent(agreement) : "–", compared ? `in ${count(compared, "audit")}` : isTrained(bundle) ? "no audits" : "no bundle to compare"),
    total("Rating, from 0 to 1", rated ? score(rating) : "–", rated ? `on ${count(rated, "answer")}` : "no feedback"),
  );
}

function rowOf({ day, isToday, requests, served, audits, saved, compared, agreement, rated, rating }, key) {
  const cells = [
    ...[amount(requests), amount(served), key === null ? amount(audits) : "–", signed(saved)],
    ...[compared ? percent(agreement) : "–", amount(compared), rated ? score(rating) : "–", amount(rated)],
  ];
  const name = Object.assign(make("th", date(day), isToday && ", so far"), { scope: "row" });
  return make("tr", name, cells.map((cell) => make("td", cell)));
}

function meaningsOf({ key, reference }, bundle, baseline) {
  const standard = reference === null ? "the answer of all the experts fused" : `the answer of ${reference}`;
  const agrees = bundle.task === "regress" ? `whose interval holds ${standard}` : `that match ${standard}`;
  const meanings = {
    Spent:
      key === null
        ? "An audit asks the other experts too, after the reply, for a random share of requests. " +
          "Health probes are counted with the requests."
        : "Audits are charged to no key, so they are not in these figures. Alarms and events are the whole server’s.",
    Saved:
      `What asking only ${baseline} would have cost, less all that was spent${key === null ? ", audits included" : ""}. ` +
      "Below zero, it is a loss.",
    Agreement:
      `The share of audited answers ${agrees}, which may itself be wrong. ` +
      (reference === null ? "" : `While ${reference} is degraded, the other experts fused stand in. `) +
      (isTrained(bundle) ? "" : "With no bundle the answers are its own, so those audits do not count. ") +
      "Audits are turned on with --audit.",
    Rating:
      "The mean of callers’ feedback: a score, or 1 for an answer that matched their target and 0 otherwise. " +
      "Callers choose what to rate, so it may not be typical.",
  };
  return Object.entries(meanings).map(([name, meaning]) => make("p", make("b", `${name}. `), meaning));
}
