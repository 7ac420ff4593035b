// The stored requests: a list to filter, and the one that is opened.
//
// The list is read only when asked for, so that it does not move under its reader.

import { $, button, fill, link, make, renew, say } from "./dom.js";
import { feedbackOn } from "./feedback.js";
import { inputOf, quote, saidBy, textOf } from "./said.js";
import { orProblem, Problem, read } from "./server.js";
import { amount, moment, money, percent, sentence } from "./words.js";

const OUTCOMES = { failed: "No usable answer", cut_off: "Cut off at the planner’s cap", not_run: "Not asked" };

let served, cursor, openedId;
let listing; // the latest read of the list

export async function showRequests(now) {
  served = now;
  $("key-filter").hidden = served.gateway.key !== null;
  if (served.isNew) await list();
  if (served.isNew || served.part !== openedId) await open((openedId = served.part));
}

async function list(before) {
  const filters = Object.fromEntries(new FormData($("filters")));
  const own = (listing = read("requests", { ...filters, key: filters.key.trim(), route: served.route, before }));
  const page = await orProblem(own);
  if (own !== listing) return;
  const hasFailed = page instanceof Problem;
  say($("list-problem"), hasFailed ? page.message : "");
  if (!before) fill($("request-list"));
  if (hasFailed) return;
  $("request-list").append(...page.requests.map(lineOf));
  if (!$("request-list").children.length) fill($("request-list"), make("li.quiet", "No stored request matches."));
  cursor = page.next;
  $("older").hidden = !cursor;
  const keys = new Set([...[...$("key-names").options].map(({ value }) => value), ...page.requests.map(({ key }) => key)]);
  renew($("key-names"), [...keys].map((key) => make("option", key)));
}

function lineOf(request) {
  const { request_id: id, input_preview: input, answer_preview: answer, disagreed } = request;
  const line = (selector, text) => Object.assign(make(selector, text), { dir: "auto" });
  return make(
    "li",
    link(
      `#requests/${id}`,
      line("span.line", input ?? "(not stored)"),
      line("b.line", answer ?? (input === null ? "" : "No answer")),
      make("span.quiet", factsOf(request).join(" · ")),
      disagreed && make("span.remark", "Disagreed with the reference"),
    ),
  );
}

function factsOf({ served_at: time, key, cost, confidence, queried }) {
  return [
    moment(Date.parse(time) / 1000),
    served.gateway.key === null && `key ${key}`,
    queried.join(", "),
    `cost ${money(amount(cost), served.gateway.currency)}`,
    confidence !== null && `${percent(confidence)} confident`,
  ].filter(Boolean);
}

async function open(id) {
  const request = id && (await orProblem(read(`requests/${encodeURIComponent(id)}`)));
  const isOwn = request?.route === served.route;
  const bundle = isOwn ? served.bundle : request?.route && (await orProblem(read("bundle", { route: request.route })));
  if (id !== openedId) return;
  [$("listed").hidden, $("opened").hidden] = [Boolean(id), !id];
  if (!id) return;
  const parts = request instanceof Problem ? make("p.problem", request.message) : partsOf(request, bundle);
  fill($("opened"), link("#requests", "← All requests"), parts);
  $("opened").focus();
}

function partsOf(request, bundle) {
  const { request_id: id, route, input, answer, calls, conversation, feedback, reviewed, disagreed } = request;
  const canCorrect = input !== null && !(bundle instanceof Problem);
  return [
    make("h2", `Request ${id}`),
    make("p.quiet", [`Route ${route}`, ...factsOf(request)].join(" · ")),
    conversation && button("List its conversation", () => listConversation(conversation)),
    make("h3", "Input"),
    inputOf(input),
    make("h3", "Calls"),
    make("ol.calls", calls.map(callOf)),
    input !== null && make("h3", "Answer"),
    input !== null && (answer === null ? make("p.quiet", "It got no answer.") : quote(textOf(answer))),
    disagreed && make("p.remark", "An audit found that the reference disagreed."),
    reviewed && make("p.quiet", `Right, by the review: ${reviewed.map(textOf).join("; and ") || "neither answer"}`),
    feedbackOn(id, answer, canCorrect && bundle, feedback),
  ];
}

function callOf({ expert, cost, outcome, error, output, audit }) {
  const price = [audit && "audit", cost !== null && `cost ${amount(cost)}`].filter(Boolean).join(" · ");
  return make(
    { failed: "li.lost", cut_off: "li.cut", not_run: "li.cut" }[outcome] ?? (audit ? "li.audit" : "li"),
    make("div.row", make("strong", expert), make("span.quiet", price)),
    output && saidBy(output),
    OUTCOMES[outcome] && make("p.remark", error ? sentence(error) : OUTCOMES[outcome]),
  );
}

function listConversation(conversation) {
  $("filters").reset();
  $("filters").elements.conversation.value = conversation;
  location.hash = "requests";
  list();
}

$("filters").onchange = () => list();
$("filters").onsubmit = (event) => {
  event.preventDefault();
  list();
};
$("older").onclick = () => list(cursor);
