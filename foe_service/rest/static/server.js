// Calling the gateway. URLs are relative, so that the page works behind a path prefix.

import { sentence } from "./words.js";

const KEY = `foe-key ${location.pathname}`;
const READ_WITHIN_MS = 10_000;

const TITLES = {
  401: "The key was not accepted",
  413: "The input is too large",
  422: "The request was refused",
  429: "The server is busy; try again in a moment",
  503: "The server cannot answer for now",
};

export class Problem extends Error {
  constructor(title, detail, status, body) {
    super(detail);
    Object.assign(this, { title, status, body });
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

/** Parameters that are empty are left out. */
export function read(path, parameters = {}, withinMs = READ_WITHIN_MS) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return call(query ? `${path}?${query}` : path, { signal: AbortSignal.timeout(withinMs) });
}

/** With a `signal`, it waits until that cancels it. */
export const post = (path, body, signal = AbortSignal.timeout(READ_WITHIN_MS)) =>
  call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal });

/** Gives a Problem in place of the reply, for a part of the console whose troubles are its own. */
export const orProblem = (reply) =>
  reply.catch((problem) => {
    if (problem instanceof Problem) return problem;
    throw problem;
  });

async function call(path, options) {
  const key = hasKey() && { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` };
  const headers = { ...options.headers, ...key };
  const reply = await fetch(`v1/${path}`, { ...options, headers }).catch(() => {
    throw new Problem("The server cannot be reached", "Check that it is running.");
  });
  const body = await reply.json().catch(() => null);
  if (reply.ok && body) return body;
  const { status } = reply;
  // A proxy's errors are not problem details, and its 503 says nothing about the experts.
  if (typeof body?.detail !== "string") {
    throw new Problem("The reply cannot be read", `It came with status ${status}.`, status);
  }
  const detail = status === 401 ? "Enter a valid key, and ask again." : sentence(body.detail);
  throw new Problem(titleOf(status, body), detail, status, body);
}

function titleOf(status, { code, queried, explain = [] }) {
  if (code === "insufficient_quota") return "The limit is spent";
  const hasReplies = explain.some(({ outputs = {} }) => Object.values(outputs).some(Boolean));
  if (hasReplies) return "The experts replied, but with no complete answer";
  if (queried) return "No expert answered"; // experts were asked, whoever was at fault
  return TITLES[status] ?? `The server replied ${status}`;
}
