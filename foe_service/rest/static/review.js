// Review: say who was right where the bundle and the reference disagreed, and see what follows.
//
// The two answers are not named, so that the reference's standing does not sway the reviewer.

import { $, button, fill, make, say, total } from "./dom.js";
import { answerForm } from "./feedback.js";
import { inputOf, quote, textOf } from "./said.js";
import { orProblem, post, Problem, read } from "./server.js";
import { amount, count, money, sentence } from "./words.js";

const REPLAY_WITHIN_MS = 120_000;
const SURE = 0.95;

let served;
let queue = []; // its first is on the screen
let passed = new Set(); // the ids that have been labelled or skipped
let skipped; // the id of the last that was; the queue is in the order of its ids
let done = []; // the same requests, to go back to
let saving = Promise.resolve();
let actions = {}; // by key
let replaying = false;
let isOutdated = false; // a label has come since the budgets were compared

export async function showReview(now) {
  const isOther = now.isNew || now.bundle.checksum !== served.bundle.checksum;
  served = now;
  if (isOther) {
    [queue, passed, done, skipped] = [[], new Set(), [], ""];
    $("dispute").hidden = $("verdict").hidden = true;
    fill($("cheaper"), make("p.quiet", "Replaying the audits…"));
  }
  const wasEmpty = queue.length === 0;
  if ((isOther || wasEmpty) && (await update()) && (isOther || queue.length > 0)) compareBudgets();
}

/** Read the verdict and more of the queue. Gives whether that worked. */
async function update() {
  const { route } = served;
  const review = await orProblem(read("review", { route, after: skipped }));
  if (route !== served.route) return false;
  say($("review-problem"), review instanceof Problem ? review.message : "");
  if (review instanceof Problem) return false;
  const [shown] = queue;
  const fresh = review.queue.filter(({ request_id: id }) => !passed.has(id) && id !== shown?.request_id);
  queue = shown ? [shown, ...fresh] : fresh;
  if (!shown) showDispute();
  showVerdict(review);
  return true;
}

function showDispute() {
  const [dispute] = queue;
  const key = (letter, words, act, selector) => {
    actions[letter.toLowerCase()] = act;
    const made = button(make("kbd", letter), act, selector);
    made.append(words);
    return made;
  };
  actions = {};
  const back = done.length > 0 && key("U", "Go back", goBack);
  $("dispute").hidden = false;
  if (!dispute) {
    const words = passed.size > 0 ? "That was the last one for now." : "No disagreement is waiting.";
    return fill($("dispute"), make("p.invitation", words), make("p.quiet", "More come with the audits."), back);
  }
  const { input, answers } = dispute;
  const choice = (answer, place) => key(String(place + 1), quote(textOf(answer)), () => label([answer]), "button.answer");
  fill(
    $("dispute"),
    make("h2", "Which answer is right?"),
    inputOf(input),
    make("div.answers", answers.map(choice)),
    make("div.choices", key("B", "Both", () => label(answers)), key("N", "Neither", () => label([])), key("S", "Skip", skip), back),
    answerForm("Give another answer", null, served.bundle, (answer) => label([answer])),
  );
  $("dispute").querySelector(".chat > :last-child")?.scrollIntoView({ block: "nearest" });
}

/** Labels are sent one after another, so that a correction is never overtaken. */
function label(right) {
  const [dispute] = queue;
  next();
  saving = saving.then(async () => {
    const reply = await orProblem(post("review", { request_id: dispute.request_id, right }));
    if (reply instanceof Problem) return putBack(dispute, `That label was not saved. ${reply.message}`);
    if (await update()) compareBudgets();
  });
}

function skip() {
  skipped = queue[0].request_id;
  next();
  if (queue.length < 2) update();
}

function next() {
  done.push(queue.shift());
  passed.add(done.at(-1).request_id);
  showDispute();
  $("dispute").focus({ preventScroll: true });
}

const goBack = () => putBack(done.at(-1), "");

function putBack(dispute, problem) {
  done = done.filter((other) => other !== dispute);
  queue = [dispute, ...queue.filter(({ request_id: id }) => id !== dispute.request_id)];
  say($("review-problem"), problem);
  showDispute();
}

const sure = (sureness) => (sureness > 0.99 ? "Over 99%" : sureness < 0.01 ? "Under 1%" : `${Math.floor(100 * sureness)}%`);
const points = (share) => (100 * share).toFixed(1).replace("-", "−");
const leadOf = ({ difference, error }) => `${difference > 0 ? "+" : ""}${points(difference)} ± ${points(1.96 * error)}`;

function showVerdict(review) {
  const { audits, disagreed, reviewed, sureness, bundle_right: won, reference_right: lost } = review;
  $("verdict").hidden = false;
  fill(
    $("parity"),
    make(
      "dl.totals",
      total("sure that it is", sureness === null ? "Not yet" : sure(sureness), "to within one point"),
      sureness !== null && total("points against the reference", leadOf(review), "with a 95% interval"),
    ),
    make("p", `They disagreed on ${amount(disagreed)} of ${count(audits, "audit")}. `,
      reviewed > 0 && `Of the ${amount(reviewed)} reviewed, the bundle won ${amount(won)} and lost ${amount(lost)}.`),
    sureness === null && disagreed > 0 && make("p.quiet", `It takes ${Math.min(10, disagreed)} labels to say more.`),
  );
}

async function compareBudgets() {
  isOutdated = replaying;
  if (replaying) return;
  replaying = true;
  const { route } = served;
  const reply = await orProblem(read("review/budgets", { route }, REPLAY_WITHIN_MS));
  replaying = false;
  if (route === served.route) fill($("cheaper"), reply instanceof Problem ? make("p.quiet", reply.message) : budgetsOf(reply));
  if (isOutdated) compareBudgets();
}

function budgetsOf({ cost, budgets, cheapest }) {
  const priced = (value) => money(amount(value), served.gateway.currency);
  if (budgets.length === 0) return make("p.quiet", "There is no cheaper budget to compare.");
  if (budgets[0].sureness === null) return make("p.quiet", "That needs the labels too.");
  const words = cheapest === null
    ? `none is ${100 * SURE}% sure to be. Requests now cost ${priced(cost)}`
    : `yes: a budget of ${priced(cheapest)}, where requests now cost ${priced(cost)}. For that, set \`policy: {budget: ${cheapest}}\` in the config`;
  const row = (own) => make("tr", make("th", amount(own.budget)), make("td", leadOf(own)), make("td", sure(own.sureness)));
  const head = make("thead", make("tr", ["Budget", "Points", "Sure"].map((name) => make("th", name))));
  return [make("p", sentence(words)), make("table", head, make("tbody", budgets.map(row)))];
}

document.addEventListener("keydown", (event) => {
  const isPlain = !(event.repeat || event.ctrlKey || event.metaKey || event.altKey);
  const isTyping = event.target.matches("input, select, textarea");
  if (isPlain && !isTyping && $("dispute").checkVisibility()) actions[event.key.toLowerCase()]?.();
});
