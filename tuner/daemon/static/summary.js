// The chosen job or run in a few lines, alone and beside another.

import { failure, hint, make, option, table, tableRow } from "./dom.js";
import { basis, counted, latency, numberOf, settingsOf, titleOf } from "./words.js";

function totalView(report) {
  const solved = report.tasks.filter((task) => task.latency_us !== null).length;
  if (report.latency_us === null) return make("p", {}, `${solved} of ${report.tasks.length} tasks have a result so far.`);
  const how = report.measured ? `measured on ${report.gpu}` : `estimated for ${report.gpu}, not measured`;
  return make("p", {},
    make("span", { class: "headline" }, latency(report.latency_us, report)), " ",
    make("span", { class: basis(report) }, how));
}

function spentInWords({ spent, budget, trials }) {
  const ownTrials = budget.trials ? `${spent.trials} of ${counted(budget.trials, "trial")}` : counted(spent.trials, "trial");
  const seconds = `${spent.seconds.toFixed(0)}${budget.seconds ? ` of ${budget.seconds.toFixed(0)}` : ""} s`;
  const others = trials > spent.trials ? `, and ${counted(trials - spent.trials, "trial")} from other runs` : "";
  return `${ownTrials} in ${seconds}${others}`;
}

function stateInWords(entry, report, entries) {
  switch (entry.state) {
    case "queued": {
      const ahead = entries.filter((other) => other.state === "running" || (other.state === "queued" && other.job < entry.job));
      return ahead.length ? `It waits for its turn, with ${counted(ahead.length, "job")} ahead in the queue.` : "It is about to start.";
    }
    case "running":
      return entry.run ? null : "It is reading and checking the model.";
    case "cancelled":
      return entry.run ? "It was cancelled, and its trials are kept." : "It was cancelled before its first trial.";
    case "failed":
      return null;
    default:
      if (!report) return null;
      return report.stopped ? `It stopped: ${report.stopped}.` : "It is still going on, or it was interrupted.";
  }
}

export function summaryView(entry, report, entries) {
  const state = stateInWords(entry, report, entries);
  const showsBar = report && (entry.state === "running" || (report.progress !== null && !report.stopped));
  return [
    make("h2", {}, titleOf(entry), entry.state && [" is ", make("span", { class: entry.state }, entry.state)]),
    hint(settingsOf(entry), entry.job && entry.run && ` · run ${entry.run} in the log`),
    entry.error && failure(entry.error),
    report && totalView(report),
    showsBar && make("progress", { value: report.progress ?? undefined, "aria-label": "Budget spent" }),
    make("p", {}, report && `${spentInWords(report)}. `, state),
    entry.notes.map((note) => hint(`Note: ${note}`)),
  ];
}

// The run that is compared with is offered even if the list does not reach back to it.
export function compareOptions(entries, entry, other) {
  const offered = entries.filter((each) => each.run && each.run !== entry.run);
  if (other && !offered.some((each) => each.run === other.run)) offered.push(other);
  return [option("", "no other run"), offered.map((each) => option(each.run, `${titleOf(each)} · ${settingsOf(each)}`))];
}

function verdict(own, other) {
  if (!own.report.latency_us || !other.report.latency_us) return null;
  if (own.report.measured !== other.report.measured) return hint("An estimate and a measurement do not compare.");
  const ratio = own.report.latency_us / other.report.latency_us;
  return hint(`By ${basis(own.report)} latency, ${numberOf(own.entry)} takes ${ratio.toFixed(2)}× as long as ${numberOf(other.entry)}.`);
}

export function comparisonView(own, other) {
  const side = ({ entry, report }) =>
    make("div", {}, make("h2", {}, titleOf(entry)), hint(settingsOf(entry)), totalView(report));
  return [make("div", { class: "sides" }, side(own), side(other)), verdict(own, other)];
}

export function rejectionsView(report) {
  const section = (title, explanation, headers, counts) => Object.keys(counts).length > 0 && [
    make("h2", {}, title),
    hint(explanation),
    table(headers, Object.entries(counts).map(([cause, count]) => tableRow(headers, [cause, count.toLocaleString("en")]))),
  ];
  return [
    section("Candidates left out", "These exceed a limit of the GPU. That is usual, and costs no trial.", ["limit", "candidates"], report.rejected),
    section("Trials without a usable kernel", "The search went on with other candidates.", ["cause", "trials"], report.failed),
  ].filter(Boolean);
}
