// The overview: each route's month and next step, and then the chosen route's days and experts.

import { hideDays, lookAtDays } from "./days.js";
import { $, bar, button, command, make, renew, say, total } from "./dom.js";
import { showExperts } from "./experts.js";
import { read } from "./server.js";
import { amount, count, moment, money, percent, sentence, signed, tidy } from "./words.js";

let used; // each expert's calls and spend, as the days last gave them

export async function showOverview({ gateway, route, bundle, isNew }) {
  const { routes, recent, currency } = gateway;
  renew($("routes"), routes.map((each) => cardOf(each, gateway, each.name === route)));
  const sum = recent && `${count(recent.requests, "request")}, spent ${money(amount(recent.spend), currency)}`;
  const saved = recent && money(signed(tidy(recent.saved, recent.spend)), currency);
  say($("all-routes"), routes.length > 1 && recent ? `All routes in the last 31 days: ${sum}, saved ${saved}.` : "");
  if (isNew || !bundle?.store) {
    used = null;
    hideDays();
  }
  $("live").hidden = !bundle;
  if (!bundle) return;
  const live = await read("experts", { route });
  showExperts(live, bundle, used);
  if (!bundle.store) return;
  // Not awaited, so that a slow store holds up nothing else.
  lookAtDays(route, bundle, live.saved_against).then((days) => days && showExperts(live, bundle, (used = days.experts)));
}

function cardOf({ name, loaded, aliases, bundle, since, recent, next_step: step }, { routes, currency }, isChosen) {
  const serving = bundle ? `Bundle ${bundle.slice(0, 12)}` : "Passing requests to the reference";
  const facts = [
    loaded ? `${serving}${since ? `, since ${moment(since)}` : ""}` : "Not loaded",
    aliases.length > 0 && `Also called ${aliases.join(", ")}`,
  ];
  const isOneOfMany = routes.length > 1;
  return make(
    isOneOfMany && isChosen ? "li.card.chosen" : "li.card",
    make("div.row", make("h2", isOneOfMany ? name : "Serving"), isOneOfMany && !isChosen && button("Show its days", () => choose(name))),
    make("p.quiet", facts.filter(Boolean).join(" · ")),
    isOneOfMany && recent && figuresOf(recent, currency),
    step && stepOf(step),
  );
}

function choose(route) {
  $("route").value = route;
  $("route").onchange();
}

function figuresOf({ requests, spend, saved, compared, agreement }, currency) {
  return make(
    "dl.totals",
    total("Spent in 31 days", money(amount(spend), currency), `on ${count(requests, "request")}`),
    total("Saved", money(signed(tidy(saved, spend)), currency)),
    total("Agreement", compared ? percent(agreement) : "–", compared > 0 && `in ${count(compared, "audit")}`),
  );
}

function stepOf({ text, command: line, audits, needed }) {
  const progress = needed && bar(Math.min(audits / needed, 1));
  return make("div.step", make("b", "Next step"), make("p", sentence(text)), progress, command(line));
}
