// Try it: ask the route about an input, under a budget. Nothing else in the console spends money.

import { showCancelled, showOutdated, showPrediction, showProblem, showWaiting } from "./answer.js";
import { chosenStop, offerBudgets } from "./budget.js";
import { $, fill } from "./dom.js";
import { feedbackOn } from "./feedback.js";
import { offerExamples, takeInput } from "./input.js";
import { post, Problem, read } from "./server.js";
import { isRightOrWrong, isTrained } from "./words.js";

let route, bundle;
let shown; // the question whose answer is shown, or awaited
let asking; // cancels the request that is under way

export async function showTry(served) {
  if (served.route === route && JSON.stringify(served.bundle) === JSON.stringify(bundle)) return;
  const { inputs } = await read("examples", { route: served.route });
  const isOtherRoute = route !== undefined && served.route !== route;
  ({ route, bundle } = served);
  $("ask").textContent = isTrained(bundle) ? "Ask the experts" : "Ask the reference";
  for (const part of document.querySelectorAll("[data-trained]")) {
    part.hidden = part.dataset.trained !== String(isTrained(bundle));
  }
  $("careful").hidden = !isRightOrWrong(bundle);
  if ($("careful").hidden) $("min-accuracy").value = "";
  const before = chosenStop()?.name;
  offerBudgets(bundle);
  if (isOtherRoute || chosenStop().name !== before) $("question").oninput();
  offerExamples(inputs);
}

async function ask() {
  const input = asking ? undefined : takeInput();
  if (input === undefined) return;
  const context = (shown = { input, bundle, stop: chosenStop() });
  const policy = { ...context.stop.policy, min_accuracy: Number($("min-accuracy").value) || undefined };
  setAsking(new AbortController());
  fill($("answer-feedback"));
  showWaiting();
  try {
    const prediction = await post("predict", { model: route, input, ...policy, explain: true }, asking.signal);
    if (shown === context) showAnswer(prediction, context);
  } catch (problem) {
    if (!(problem instanceof Problem)) throw problem;
    if (shown === context) (asking.signal.aborted ? showCancelled : showProblem)(problem, context);
  } finally {
    setAsking(null);
  }
  $("answer").scrollIntoView({ block: "nearest" });
}

function showAnswer(prediction, context) {
  showPrediction(prediction, context);
  if (context.bundle.store) fill($("answer-feedback"), feedbackOn(prediction.request_id, prediction.output, context.bundle));
}

function setAsking(controller) {
  asking = controller;
  $("ask").ariaDisabled = asking && true; // `disabled` would drop the keyboard's focus
  if (document.activeElement === $("cancel")) $("ask").focus();
  $("cancel").hidden = !asking;
}

$("cancel").onclick = () => asking?.abort();
$("question").oninput = () => {
  if (shown) showOutdated();
  fill($("answer-feedback"));
  shown = undefined;
};
$("ask").onclick = (event) => event.detail < 2; // a double click pays once, however quick the answer
$("question").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  if (event.repeat) return event.target.matches("textarea"); // a held key must not spend and spend
  if (event.ctrlKey || event.metaKey) {
    event.preventDefault();
    ask();
  } else if (event.target.matches("[type=range], [type=radio]")) {
    event.preventDefault(); // the browser would submit the form
  }
};
