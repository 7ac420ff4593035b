// Rating an answer, or giving the right one.

import { button, make, say } from "./dom.js";
import { textOf } from "./said.js";
import { orProblem, post, Problem } from "./server.js";

/** With no `bundle`, the request's route is gone, and it can only be rated. */
export function feedbackOn(id, answer, bundle, given = null) {
  const status = Object.assign(make("p.quiet", given && inWords(given)), { ariaLive: "polite" });
  async function send(feedback) {
    say(status, "Saving…");
    const reply = await orProblem(post("feedback", { request_id: id, ...feedback }));
    say(status, reply instanceof Problem ? `Not saved. ${reply.message}` : inWords(feedback));
  }
  const rate = (words, score) => button(words, () => send({ score }));
  return make(
    "div.feedback",
    make("div.choices", make("b", "Was it right?"), rate("Yes", 1), rate("No", 0)),
    bundle && answerForm("Correct it", answer, bundle, (target) => send({ target })),
    status,
  );
}

const inWords = ({ target, score }) =>
  target === undefined ? `Rated ${{ 0: "wrong", 1: "right" }[score] ?? score}.` : `The right answer is saved: ${textOf(target)}`;

/** A folded form for an answer of the bundle's task. The server checks what is typed. */
export function answerForm(title, answer, { task, labels }, save) {
  const isListed = labels.length > 0;
  const field = isListed ? make("select", labels.map((label) => new Option(label, label))) : make("textarea");
  field.ariaLabel = "The right answer";
  field.multiple = task === "multilabel";
  if (isListed) for (const option of field.options) option.selected = [answer].flat().includes(option.value);
  else field.value = answer === null ? "" : textOf(answer);
  const form = make("form", field, make("button.plain", "Save"));
  form.onsubmit = (event) => {
    event.preventDefault();
    save(field.multiple ? [...field.selectedOptions].map(({ value }) => value) : field.value);
  };
  return make("details", make("summary", title), form);
}
