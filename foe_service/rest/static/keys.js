// Keys: each one's limit, what is left of it and when it resets. And signing out.

import { $, bar, make, renew, say } from "./dom.js";
import { forgetKey, hasKey, orProblem, Problem, read } from "./server.js";
import { amount, date, money } from "./words.js";

const PERIODS = { day: "today", month: "this month", total: "in all" };

export async function showKeys({ gateway: { key, store, currency } }) {
  $("sign-out").hidden = !hasKey();
  const operator = hasKey() ? "You are signed in as the operator, and see every key." : "This gateway needs no key.";
  say($("signed-in"), key === null ? operator : `You are signed in with the key “${key}”.`);
  if (!store) return say($("keys-problem"), "Spend is kept in a store, and this gateway has none.");
  const reply = await orProblem(read("keys"));
  say($("keys-problem"), reply instanceof Problem ? reply.message : "");
  if (reply instanceof Problem) return;
  const nameOf = ({ name }) => (name === "default" ? "default: the operator, or no key" : name);
  const whole = reply.overall && itemOf("The whole gateway, with audits", reply.overall, currency);
  renew($("key-list"), whole, reply.keys.map((each) => itemOf(nameOf(each), each, currency)));
}

function itemOf(name, { limit, period, spent, reserved, left, resets, routes }, currency) {
  const priced = (value) => money(amount(value, 4), currency);
  const shares = Object.entries(routes).map(([route, own]) => `${amount(own, 4)} on ${route}`);
  const facts = [
    `Spent ${priced(spent)} ${PERIODS[period]}${shares.length > 1 ? `: ${shares.join(", ")}` : ""}`,
    reserved > 0 && `${priced(reserved)} is reserved for calls in flight`,
    limit !== null && (resets ? `Resets on ${date(resets)} at 00:00 UTC` : "It never resets"),
  ];
  const rest = limit === null ? make("span.quiet", "No limit") : make("span", make("b", amount(left, 4)), ` left of ${priced(limit)}`);
  return make(
    left === 0 ? "li.spent" : "li",
    make("div.row", make("strong", name), rest),
    limit !== null && bar(limit ? 1 - left / limit : 1),
    make("p.quiet", facts.filter(Boolean).join(" · ")),
  );
}

$("sign-out").onclick = () => {
  forgetKey();
  location.reload();
};
