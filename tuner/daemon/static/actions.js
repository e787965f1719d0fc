// What can be done with the chosen job or run: download, cancel, resume and delete.

import { request } from "./api.js";
import { $ } from "./dom.js";
import { isUnfinished, numberOf, titleOf } from "./words.js";

const DOWNLOAD_KEPT_MS = 60_000;
const downloading = new Set();
let shownNumber = null;

async function download(entry, redraw) {
  downloading.add(entry.run);
  redraw();
  try {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await request(`api/runs/${entry.run}/bundle`, { read: "blob" }));
    link.download = `${entry.name.replace(/\.onnx$/i, "")}-${numberOf(entry).replace(" ", "")}.zip`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_KEPT_MS);
  } finally {
    downloading.delete(entry.run);
  }
}

function downloadState(entry, report) {
  if (!entry.run) return { isPossible: false, reason: "There is no bundle, since tuning has not begun." };
  if (downloading.has(entry.run)) return { isPossible: false, reason: "Preparing the bundle…" };
  if (!report || report.latency_us !== null) return { isPossible: true, reason: "" };
  if (isUnfinished(entry)) return { isPossible: false, reason: "A bundle can be had once every task has a result, or the job has ended." };
  return { isPossible: true, reason: "In the bundle, each task without a result gets its first working kernel, which takes a while." };
}

async function resume(entry, form) {
  const json = Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  if (entry.state === "done" && !Object.keys(json).length) {
    throw new Error(`Job ${entry.job} has spent its budget: give it more trials or more time.`);
  }
  await request(`api/jobs/${entry.job}/resume`, { method: "POST", json });
  form.reset();
}

async function remove(entry, forgetList) {
  if (!confirm(`Delete ${titleOf(entry)}? Its upload goes too, unless another job needs it.`)) return;
  await request(`api/jobs/${entry.job}`, { method: "DELETE", read: "text" });
  forgetList();
  location.replace("#");
}

// `attempt` runs an action, and shows its error if it has one. After `forgetList`, the page
// waits for a new list of jobs before it chooses from it.
export function showActions(entry, report, { attempt, redraw, forgetList }) {
  const hasEnded = Boolean(entry?.job) && !isUnfinished(entry);
  const { isPossible, reason } = entry ? downloadState(entry, report) : { isPossible: false, reason: "" };
  $("#actions").hidden = !entry;
  $("#download").disabled = !isPossible;
  if ($("#download-hint").textContent !== reason) $("#download-hint").textContent = reason;
  $("#cancel").hidden = !entry || !isUnfinished(entry);
  $("#delete").hidden = !hasEnded;
  $("#resume").hidden = !hasEnded;
  if (!entry) return;
  if (shownNumber !== numberOf(entry)) $("#resume").reset();
  shownNumber = numberOf(entry);
  $("#download").onclick = () => attempt(() => download(entry, redraw));
  $("#cancel").onclick = () => attempt(() => request(`api/jobs/${entry.job}/cancel`, { method: "POST" }));
  $("#delete").onclick = () => attempt(() => remove(entry, forgetList));
  $("#resume").onsubmit = (event) => {
    event.preventDefault();
    attempt(() => resume(entry, event.target));
  };
}
