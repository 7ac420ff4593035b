// Numbers and messages as people read them.

export const amount = (value, digits = 3) =>
  value.toLocaleString("en", {
    maximumSignificantDigits: digits,
    maximumFractionDigits: 0,
    roundingPriority: "morePrecision",
  });

/** A difference between sums of about `size`, without the dust that their rounding leaves. */
export const tidy = (difference, size) => (Math.abs(difference) > 1e-9 * size ? difference : 0);

/** With a true minus sign, which is harder to miss than a hyphen, and is read aloud. */
export const signed = (value) => amount(value).replace("-", "−");

/** What is not certain never reads as 100%. */
export const percent = (share) => `${(100 * (share < 1 ? Math.min(share, 0.999) : share)).toFixed(1)}%`;

/** A mean score from 0 to 1, which reads as 1 only if it is. */
export const score = (mean) => (mean < 1 ? Math.min(mean, 0.99) : mean).toFixed(2);

/** A time in seconds, or a day such as 2026-12-05, as "Dec 5". The store's days are in UTC. */
export const date = (when) =>
  new Date(typeof when === "number" ? 1000 * when : when).toLocaleDateString("en", {
    month: "short",
    day: "numeric",
    timeZone: "UTC",
  });

export const moment = (time) => `${date(time)}, ${new Date(1000 * time).toISOString().slice(11, 16)} UTC`;

export const money = (figure, currency) => (currency ? `${figure} ${currency}` : figure);

export const count = (number, noun) => `${amount(number)} ${noun}${number === 1 ? "" : "s"}`;

/** The server's messages start in lower case, and put names in backticks. */
export const sentence = (text) =>
  text.replace(/^./, (first) => first.toUpperCase()).replace(/`([^`]+)`/g, "“$1”").replace(/\.?$/, ".");

/** With no bundle, every request goes to the reference. */
export const isTrained = ({ training }) => training.rows > 0;

export const isRightOrWrong = ({ training }) =>
  ["accuracy", "exact_match", "domain", "agreement"].includes(training.quality);

/** How a bundle's quality is named and written. For `regress` it is minus the squared error. */
export function measureOf({ training }) {
  if (training.quality.startsWith("RMSE")) {
    return { name: training.quality, show: (quality) => amount(Math.sqrt(Math.max(-quality, 0))) };
  }
  const name = training.quality.replace("_", " ");
  const isShare = isRightOrWrong({ training }) || ["Jaccard index", "field accuracy"].includes(training.quality);
  return { name, show: isShare ? percent : (quality) => quality.toFixed(3) };
}
