// What the server has spent and saved, and how each expert is doing.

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

const either = new Intl.ListFormat("en", { type: "disjunction" });

export function showLive({ experts, predictions, spend, audit_spend, probe_spend, saved, saved_against }, bundle) {
  const live = experts.filter(({ status }) => !["recorded", "removed"].includes(status));
  const overheads = [audit_spend > 0 && "audits", probe_spend > 0 && "probes"].filter(Boolean);
  const net = overheads.length > 0 && `net of ${overheads.join(" and ")}`;
  const seesAll = spend !== undefined; // a named key is given no totals
  renew(
    $("totals"),
    seesAll && total("Requests", amount(predictions)),
    seesAll && total(net ? "Spent on requests" : "Spent", amount(spend)),
    audit_spend > 0 && total("Spent on audits", amount(audit_spend)),
    probe_spend > 0 && total("Spent on health probes", amount(probe_spend)),
    seesAll && total(`Saved against ${saved_against} alone`, signed(tidy(saved, spend)), net),
    total("Experts healthy", `${live.filter(({ status }) => status === "ok").length} of ${live.length}`),
  );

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
      make("td", seesAll ? amount(expert.calls) : "–"),
      make("td.more", seesAll ? amount(expert.failures) : "–"),
      seesAll ? make("td", amount(expert.spend), bar(spend && expert.spend / spend)) : make("td", "–"),
    );
  // Among a hundred experts, one in trouble should not need looking for.
  const isWell = ({ status }) => !["failing", "degraded", "down"].includes(status);
  renew($("experts"), experts.toSorted((a, b) => isWell(a) - isWell(b)).map(row));
}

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
