// The console's frame: the key, the view and the route that are chosen, and looking at the server.

import { $, make, renew, say } from "./dom.js";
import { showKeys } from "./keys.js";
import { showOverview } from "./overview.js";
import { showRequests } from "./requests.js";
import { showReview } from "./review.js";
import { hasKey, keepKey, Problem, read } from "./server.js";
import { showTroubles } from "./trouble.js";
import { showTry } from "./try.js";
import { count, isTrained } from "./words.js";

const LOOK_EVERY_MS = 3000;
const ROUTE = `foe-route ${location.pathname}`;
// Each is told what is served, at every look while it is open.
const VIEWS = { overview: showOverview, requests: showRequests, review: showReview, keys: showKeys, try: showTry };
const NEED_A_BUNDLE = ["review", "try"]; // so that they are of no use for a route that is not loaded
const TASKS = {
  classify: "Classification",
  choose: "Multiple choice",
  regress: "Regression",
  generate: "Generation",
  multilabel: "Multi-label classification",
  extract: "Extraction",
};

let nextLook;
let looks = 0;
let opened; // the view and the route of the last look

async function look() {
  clearTimeout(nextLook);
  if (document.hidden) return;
  const turn = ++looks;
  try {
    const gateway = await read("routes");
    const { name, loaded } = gateway.routes.find(({ name }) => name === sessionStorage.getItem(ROUTE)) ?? gateway.routes[0];
    const bundle = loaded ? await read("bundle", { route: name }) : null;
    if (turn !== looks) return; // a later look knows better
    say($("outage"), "");
    await show({ gateway, route: name, bundle });
  } catch (problem) {
    if (!(problem instanceof Problem)) throw problem;
    if (turn !== looks) return;
    if (problem.status === 401) return lock();
    say($("outage"), `${problem.title}. ${problem.message} This page keeps trying.`);
  }
  if (turn === looks) nextLook = setTimeout(look, LOOK_EVERY_MS);
}

async function show(served) {
  const { gateway, route, bundle } = served;
  const offered = viewsFor(gateway);
  const [wanted, part] = location.hash.slice(1).split("/");
  const view = offered.includes(wanted) ? wanted : gateway.store ? "overview" : "try";
  const isUsable = bundle || !NEED_A_BUNDLE.includes(view);
  const isNew = opened !== `${view} ${route} ${isUsable}`;
  opened = `${view} ${route} ${isUsable}`;
  showTroubles(gateway, view === "overview");
  showRoute(served, view);
  for (const link of document.querySelectorAll("nav a")) {
    link.hidden = !offered.includes(link.hash.slice(1));
    link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  }
  if (isUsable) await VIEWS[view]({ ...served, part, isNew });
  for (const each of document.querySelectorAll("[data-view]")) each.hidden = !isUsable || each.dataset.view !== view;
  unlock();
}

function viewsFor({ store, key }) {
  const needs = { requests: store, review: store && key === null, keys: store || hasKey() };
  return Object.keys(VIEWS).filter((view) => needs[view] ?? true);
}

function showRoute({ gateway, route, bundle }, view) {
  $("chosen-route").hidden = view === "keys";
  $("route-choice").hidden = gateway.routes.length === 1;
  renew($("route"), gateway.routes.map(({ name }) => make("option", name)));
  $("route").value = route;
  if (!bundle) return say($("about"), "This route is not loaded.");
  const { task, experts, training } = bundle;
  const facts = isTrained(bundle)
    ? [count(experts.length, "expert"), count(training.rows, "training row")]
    : ["No bundle yet", `Every request goes to ${training.reference}`];
  say($("about"), [TASKS[task], ...facts].join(" · "));
}

function lock() {
  if (!$("console").hidden) return location.reload(); // the next key may not see what this one did
  say($("key-problem"), hasKey() ? "That key was not accepted." : "");
  $("unlock").hidden = false;
  $("key").focus();
  $("key").select();
}

function unlock() {
  $("console").hidden = false;
  if ($("unlock").hidden) return;
  $("unlock").hidden = true;
  $("unlock").reset();
  document.querySelector("nav [aria-current]").focus();
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  say($("key-problem"), "");
  keepKey($("key").value.trim());
  look();
};
$("route").onchange = () => {
  sessionStorage.setItem(ROUTE, $("route").value);
  history.replaceState(null, "", location.hash.split("/")[0] || "#");
  look();
};
document.onvisibilitychange = window.onhashchange = look;
look();
