// The dashboard's loop. `redraw` shows what the address chooses, from the answers that have come so
// far, and asks for what is missing or old. It runs each second, and after each answer or action.

import { showActions } from "./actions.js";
import { addressOfEntry, addressWith, chosen } from "./address.js";
import { NoAnswerError, WrongTokenError, hasToken, setToken } from "./api.js";
import { curveView } from "./curve.js";
import { $, draw, failure, hint } from "./dom.js";
import { devicesView, historyView } from "./lists.js";
import { Remote } from "./remote.js";
import { fillForm, listenToForm } from "./submit.js";
import { compareOptions, comparisonView, rejectionsView, summaryView } from "./summary.js";
import { tasksView, winnerView } from "./tasks.js";
import { titleOf } from "./words.js";

const POLL_MS = 1000;
const SILENCE_MS = 4000;
const ENTRIES_A_PAGE = 50;

// The daemon gives its devices at once, whatever it is doing, so that request tells whether it is
// there. The others may take long on a large log.
const devices = new Remote(onAnswer, SILENCE_MS).at("api/devices");
const newRemote = () => new Remote(onAnswer);
const newSide = () => ({ entry: newRemote(), report: newRemote(), curve: newRemote() });
const targets = newRemote().at("api/targets");
const schema = newRemote().at("openapi.json");
const entryList = newRemote().at("api/history");
const winner = newRemote();
const ownSide = newSide();
const otherSide = newSide();
const remotes = [targets, schema, entryList, winner, ...Object.values(ownSide), ...Object.values(otherSide)];

let round = 0;
let listLength = ENTRIES_A_PAGE;
let isTailUnfolded = false;
let scrolledToTask = null;

const isOffline = () => devices.error instanceof NoAnswerError;

function onAnswer(remote) {
  if (remote.error instanceof WrongTokenError) $("#problem").textContent = remote.error.message;
  redraw();
}

function nextRound() {
  round += 1;
  for (const remote of remotes) remote.allowRetry();
  redraw();
}

async function attempt(action) {
  $("#problem").textContent = "";
  try {
    await action();
  } catch (error) {
    $("#problem").textContent = error.message;
  }
  nextRound();
}

function valueOf(remote, version, query) {
  if (!isOffline()) remote.load(version, query);
  return remote.value;
}

// All that is known of one job or run. One that the daemon refuses, as once it is deleted, has none.
function sideAt(side, path) {
  const known = valueOf(side.entry.at(path), round);
  const refusal = side.entry.error instanceof NoAnswerError ? null : side.entry.error;
  const entry = refusal ? null : known;
  const runPath = entry?.run ? `api/runs/${entry.run}` : null;
  const report = valueOf(side.report.at(runPath), round);
  const points = valueOf(side.curve.at(report && `${runPath}/curve`), report?.trials);
  return { entry, report, points, error: refusal ?? side.report.error ?? side.curve.error };
}

function showWinner(name, report) {
  const task = report.tasks.find((each) => each.name === name);
  const path = task?.latency_us ? `api/runs/${report.run}/tasks/${encodeURIComponent(name)}` : null;
  valueOf(winner.at(path), task?.latency_us);
  $("#winner").hidden = !name;
  draw("#winner", name && winnerView(name, report, winner));
  // Again once its kernels have come, since they make it taller.
  const shown = name && `${report.run} ${name} ${Boolean(winner.value)}`;
  if (shown && shown !== scrolledToTask) $("#winner").scrollIntoView({ block: "nearest" });
  scrolledToTask = shown;
}

function showResults(own, choice, entries) {
  const compared = sideAt(otherSide, choice.compare && `api/history/runs/${choice.compare}`);
  const other = compared.report && compared;
  draw("#compare", compareOptions(entries, own.entry, compared.entry));
  const selected = String(choice.compare ?? "");
  if ($("#compare").value !== selected) $("#compare").value = selected;
  draw("#comparison", [compared.error && failure(compared.error.message), other && comparisonView(own, other)]);
  draw("#curve", curveView(other ? [own, other] : [own], $("#curve").clientWidth));
  const toggleTail = () => attempt(() => { isTailUnfolded = !isTailUnfolded; });
  draw("#tasks", tasksView(own, other, { isUnfolded: isTailUnfolded, toggleTail }));
  showWinner(choice.task, own.report);
  const rejections = rejectionsView(own.report);
  $("#rejections").hidden = !rejections.length;
  draw("#rejections", rejections);
}

function entryPath({ job, run }) {
  if (job) return `api/history/jobs/${job}`;
  return run && `api/history/runs/${run}`;
}

function showChosen(entries) {
  const choice = chosen();
  const path = entryPath(choice);
  const own = sideAt(ownSide, path);
  const placeholder = hint(path || !entryList.value ? "Loading…" : "Nothing has been tuned yet. Submit a model.");
  draw("#summary", [
    own.entry ? summaryView(own.entry, own.report, entries) : !own.error && placeholder,
    own.error && failure(own.error.message),
  ]);
  showActions(own.entry, own.report, { attempt, redraw, forgetList: () => entryList.forget() });
  $("#results").hidden = !own.report;
  if (own.report) showResults(own, choice, entries);
  document.title = own.entry ? `${titleOf(own.entry)} · gfxtune` : "gfxtune";
  return own.entry;
}

function showConnection() {
  if (isOffline()) remotes.forEach((remote) => remote.stop());
  const error = hasToken() ? devices.error ?? entryList.error : null;
  const text = error && !(error instanceof WrongTokenError) ? error.message : "";
  if ($("#connection").textContent !== text) $("#connection").textContent = text;
  $("main").classList.toggle("outdated", isOffline());
  $("#login").hidden = hasToken();
  $("main").hidden = !hasToken() || !devices.value;
}

function redraw() {
  showConnection();
  if (!hasToken()) return;
  devices.load(round);
  if (!devices.value) return;
  draw("#devices", devicesView(devices.value));
  const [knownTargets, knownSchema] = [targets, schema].map((remote) => valueOf(remote, "once"));
  if (knownTargets && knownSchema) fillForm(devices.value, knownTargets, knownSchema);

  const list = valueOf(entryList, round, `?limit=${listLength}`);
  const entries = list?.entries ?? [];
  // With nothing chosen, the address takes the first of the list, and then stays with it.
  if (entries.length && !entryPath(chosen())) history.replaceState(null, "", addressOfEntry(entries[0]));
  const entry = showChosen(entries);
  const showOlder = () => attempt(() => { listLength += ENTRIES_A_PAGE; });
  if (list) draw("#jobs", historyView(list, entry, showOlder));
}

$("#login").onsubmit = (event) => {
  event.preventDefault();
  attempt(() => setToken(event.target.token.value));
  event.target.reset();
};
$("#compare").onchange = (event) => { location.hash = addressWith({ compare: event.target.value }); };
// These are no links, since the address holds what is chosen.
for (const button of document.querySelectorAll("[data-shows]")) {
  button.onclick = () => $(button.dataset.shows).closest(".card").scrollIntoView();
}
window.onhashchange = () => {
  const { task, compare } = chosen();
  if (!task && !compare) window.scrollTo({ top: 0 });
  $("#problem").textContent = "";
  redraw();
};
window.onresize = redraw;
listenToForm(attempt);
setInterval(nextRound, POLL_MS);
redraw();
