// How each expert is doing. Its calls and spend are the store's, or without one the server's own.

import { $, bar, make, renew, say, total } from "./dom.js";
import { amount, isTrained, measureOf, signed, tidy } from "./words.js";

const HEALTH = {
  ok: "Healthy",
  failing: "Failing",
  degraded: "Degraded",
  down: "Down",
  recorded: "Records only",
  removed: "Removed",
};

const UNUSED = { calls: 0, failures: 0, spend: 0 };

const either = new Intl.ListFormat("en", { type: "disjunction" });

/** `used` has each expert's calls, failures and spend in the store's last days. */
export function showExperts(live, bundle, used) {
  const { experts } = live;
  const isCounted = bundle.store ? Boolean(used) : live.spend !== undefined; // a named key gets no totals
  const usageOf = (expert) => (bundle.store ? (Object.hasOwn(used, expert.name) ? used[expert.name] : UNUSED) : expert);
  const spend = isCounted ? experts.reduce((sum, expert) => sum + usageOf(expert).spend, 0) : 0;
  const askable = experts.filter(({ status }) => !["recorded", "removed"].includes(status));
  const health = `${askable.filter(({ status }) => status === "ok").length} of ${askable.length} are healthy.`;
  const span = bundle.store ? "for requests in the last 31 days" : "since the server started";
  say($("live-scope"), isCounted ? `${health} Calls and spend are those ${span}.` : health);
  renew($("totals"), !bundle.store && isCounted && totalsOf(live));

  const measure = measureOf(bundle);
  say($("alone"), `${measure.name}${measure.name.split(" ").length > 2 ? "," : ""} alone`);
  const row = (expert) =>
    make(
      "tr",
      make("th", expert.name, waysOf(expert), remarksOn(expert)),
      make("td", make(`span.health.${expert.status}`, HEALTH[expert.status])),
      make("td.more", priceOf(expert.cost)),
      make("td.more", isTrained(bundle) ? measure.show(expert.quality) : "–"),
      make("td.more", expert.latency_ms ? `${amount(expert.latency_ms, 2)} ms` : "–"),
      isCounted ? cellsOf(usageOf(expert), spend) : [make("td", "–"), make("td.more", "–"), make("td", "–")],
    );
  // Among a hundred experts, one in trouble should not need looking for.
  const isWell = ({ status }) => !["failing", "degraded", "down"].includes(status);
  renew($("experts"), experts.toSorted((a, b) => isWell(a) - isWell(b)).map(row));
}

function totalsOf({ predictions, spend, probe_spend: probes, saved, saved_against: baseline }) {
  return [
    total("Requests", amount(predictions)),
    total("Spent", amount(spend), probes > 0 && `and ${amount(probes)} on health probes`),
    total(`Saved against ${baseline} alone`, signed(tidy(saved, spend))),
  ];
}

const cellsOf = ({ calls, failures, spend }, whole) => [
  make("td", amount(calls)),
  make("td.more", amount(failures)),
  make("td", amount(spend), bar(whole && spend / whole)),
];

function remarksOn({ status, changed }) {
  const remarks = [
    status === "degraded" && "Left out until audits clear it",
    changed && "Changed since training",
  ].filter(Boolean);
  return remarks.map((remark) => make("span.remark", remark));
}

/** How the planner may call it, beyond once and in full. */
function waysOf({ samples, token_caps: caps }) {
  const ways = [
    samples > 1 && `Up to ${samples} samples`,
    caps.length > 0 && `May be capped at ${either.format(caps.map((cap) => amount(cap)))} tokens`,
  ].filter(Boolean);
  return ways.map((way) => make("span.quiet", way));
}

function priceOf(cost) {
  if (!cost) return "–";
  const { per_call, per_million_input_tokens: reading = 0, per_million_output_tokens: writing = 0 } = cost;
  if (!reading && !writing) return amount(per_call);
  const tokens = `${amount(reading)} in, ${amount(writing)} out per million`;
  return per_call ? `${amount(per_call)} + ${tokens}` : tokens;
}
