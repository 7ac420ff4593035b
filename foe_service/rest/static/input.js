// The input: a text, JSON or an image. The user says which, so a text is never taken for JSON.

import { $, fill, make, say } from "./dom.js";

const SMALLEST_SIDE = 8;
const PREVIEW_LETTERS = 80;
const choice = $("question").elements.form;

/** The input as a request carries it, or undefined after saying what is wrong with it. */
export function takeInput() {
  complain("");
  if (choice.value === "image") {
    return $("chosen").hidden ? complain("Choose an image first.") : { image: $("chosen").src };
  }
  const { value } = $(choice.value);
  if (!value.trim()) return complain("Type something, or pick an example.");
  try {
    return choice.value === "json" ? JSON.parse(value) : value;
  } catch (error) {
    return complain(`This is not JSON: ${error.message}. To send it as it is, choose Text.`);
  }
}

export function offerExamples(inputs) {
  const buttons = inputs.map((input, index) => {
    const picture = pictureOf(input);
    const button = make(picture ? "button.thumb" : "button.chip", picture ?? previewOf(input));
    button.type = "button";
    button.onclick = () => put(input);
    if (picture) button.ariaLabel = `Example ${index + 1}`;
    return button;
  });
  fill($("examples"), buttons);
  if (!$("text").value && !$("json").value && $("chosen").hidden) put(inputs[0]);
}

function put(input) {
  if (typeof input === "string") {
    $("text").value = input;
    show("text");
  } else if (input.image) {
    Object.assign($("chosen"), { src: input.image, hidden: false });
    show("image");
  } else {
    $("json").value = JSON.stringify(input);
    drawNumbers();
    show("json");
  }
}

function show(form) {
  choice.value = form;
  for (const part of document.querySelectorAll("[data-form]")) part.hidden = part.dataset.form !== form;
  $("question").dispatchEvent(new Event("input")); // as typing would
  complain("");
}

function complain(words) {
  say($("input-problem"), words);
}

function previewOf(input) {
  const said = typeof input === "string" ? input : input.at(-1).content;
  return (typeof said === "string" ? said : JSON.stringify(input)).slice(0, PREVIEW_LETTERS) || "(empty)";
}

/** An image; or a square number of bytes, at least 8 by 8, drawn row by row as ink. */
function pictureOf(input) {
  if (input.image) return Object.assign(make("img"), { src: input.image, alt: "" });
  const side = Math.sqrt(input.length);
  const isByte = (value) => Number.isInteger(value) && value >= 0 && value < 256;
  if (!Array.isArray(input) || side % 1 || side < SMALLEST_SIDE || !input.every(isByte)) return null;
  const darkest = input.reduce((most, value) => Math.max(most, value), 1);
  const canvas = Object.assign(make("canvas"), { width: side, height: side });
  const pixels = new ImageData(side, side);
  input.forEach((value, place) => (pixels.data[4 * place + 3] = (255 * value) / darkest));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function drawNumbers() {
  try {
    const input = JSON.parse($("json").value);
    fill($("drawn"), Array.isArray(input) && pictureOf(input));
  } catch {
    fill($("drawn")); // half typed
  }
}

function readImage(file) {
  if (!file.type.startsWith("image/")) return complain(`${file.name} is not an image.`);
  const reader = new FileReader();
  reader.onload = () => put({ image: reader.result });
  reader.onerror = () => complain(`${file.name} cannot be read.`);
  reader.readAsDataURL(file);
}

function takeFile(event, { files }) {
  if (!files.length || $("desk").hidden) return;
  event.preventDefault();
  readImage(files[0]);
}

$("forms").onchange = () => show(choice.value);
$("json").oninput = drawNumbers;
$("file").onchange = (event) => {
  takeFile(event, event.target);
  event.target.value = ""; // so that choosing the same file again is a change
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => takeFile(event, event.dataTransfer);
document.onpaste = (event) => {
  // Spreadsheets and word processors copy a picture of the text along with it.
  const isText = event.target.matches("textarea, #key") && event.clipboardData.getData("text/plain");
  if (!isText) takeFile(event, event.clipboardData);
};
