// How figures and runs are written, wherever they appear.

import { make } from "./dom.js";

const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const basis = (report) => (report.measured ? "measured" : "estimated");
export const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function latency(us, report) {
  if (us === null) return "–";
  return make("span", { class: basis(report) }, `${report.measured ? "" : "≈\u00a0"}${us.toFixed(1)}\u00a0µs`);
}

// The run of a job goes by the job's number, so that the page has one number for each thing.
export const numberOf = (entry) => (entry.job ? `job ${entry.job}` : `run ${entry.run}`);
export const titleOf = (entry) => `${numberOf(entry)}: ${entry.name}`;
export const isUnfinished = (entry) => ["queued", "running"].includes(entry.state);

export function settingsOf(entry) {
  const date = new Date(entry.date);
  const gpu = entry.measured ? entry.gpu : `${entry.gpu} (estimated)`;
  return [gpu, ...entry.settings, Number.isNaN(date.getTime()) ? entry.date : DATE.format(date)].join(" · ");
}
