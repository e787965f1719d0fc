// The form that submits a job.

import { addressOf } from "./address.js";
import { NoAnswerError, request } from "./api.js";
import { $, make, option } from "./dom.js";
import { modelAndWeights } from "./model_files.js";

const DEFAULT_TARGET = "mi300x";
// Fields of the API that come from controls with other names, and those controls.
const DERIVED_FIELDS = ["model", "weights", "key", "target", "device"];
const SOURCE_CONTROLS = ["files", "folder", "place"];

const form = $("#submit");
let isFilled = false;
// The last submission, until the daemon has answered it.
let unanswered = null;

function placeOptions(devices, targets) {
  const backends = devices.length ? [...new Set(devices.map((gpu) => gpu.device.split(":")[0]))] : ["hip"];
  const targetOption = ({ name }) => {
    const isDefault = !devices.length && name === DEFAULT_TARGET;
    return new Option(`${name} (estimated)`, `target=${name}`, isDefault, isDefault);
  };
  return [
    make("optgroup", { label: "measure on" },
      backends.map((name) => option(`device=${name}:all`, `all identical GPUs (${name})`)),
      devices.map((gpu) => option(`device=${gpu.device}`, `${gpu.device} ${gpu.name}`))),
    make("optgroup", { label: "estimate for" }, targets.map(targetOption)),
  ];
}

function optionControl(name, field) {
  const kind = field.anyOf?.[0] ?? field;
  const isFile = kind.contentMediaType || kind.format === "binary";
  const type = isFile ? "file" : kind.type === "integer" ? "number" : "text";
  const control = kind.type === "array" ? make("textarea", { name, rows: 1 }) : make("input", { name, type });
  return make("label", {}, `${name.replaceAll("_", " ")}: ${field.description ?? ""}`, control);
}

// The page has controls of its own for the common options. The API's schema gives the others.
export function fillForm(devices, targets, schema) {
  if (isFilled) return;
  isFilled = true;
  const fields = schema.components.schemas.JobForm.properties;
  form.builtin.append(option("", "from my files"), ...fields.builtin.examples.map((name) => option(name, `built in: ${name}`)));
  form.place.append(...placeOptions(devices, targets));
  const others = Object.keys(fields).filter((name) => !DERIVED_FIELDS.includes(name) && !form.elements[name]);
  $("#more-options").append(...others.map((name) => optionControl(name, fields[name])));
}

function valuesOf(control) {
  if (control.type === "file") return [...control.files];
  return control.value.split("\n").map((line) => line.trim()).filter(Boolean);
}

async function formData() {
  const body = new FormData();
  if (!form.builtin.value) {
    const { model, weights } = await modelAndWeights(valuesOf(form.files), valuesOf(form.folder));
    body.append("model", model, model.name);
    for (const [path, file] of weights) body.append("weights", file, path);
  }
  if (!form.rocminfo.files.length) body.append(...form.place.value.split("="));
  for (const control of form.querySelectorAll("[name]")) {
    if (SOURCE_CONTROLS.includes(control.name)) continue;
    for (const value of valuesOf(control)) body.append(control.name, value);
  }
  return body;
}

// The same submission keeps its key until it is answered, and one key makes at most one job.
function keyFor(body, files) {
  const fields = [...body].map(([name, value]) => [name, value.name ?? value]);
  const content = JSON.stringify([fields, files.map((file) => [file.size, file.lastModified])]);
  if (unanswered?.content !== content) {
    unanswered = { content, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  }
  return unanswered.key;
}

function showSending(isSending) {
  $("#send").ariaDisabled = isSending;
  $("#send").textContent = isSending ? "Sending…" : "Submit";
  $("#stop-sending").hidden = !isSending;
}

async function submit() {
  const sending = new AbortController();
  $("#stop-sending").onclick = () => sending.abort();
  showSending(true);
  try {
    const body = await formData();
    body.append("key", keyFor(body, [...form.querySelectorAll("[type=file]")].flatMap(valuesOf)));
    const job = await request("api/jobs", { method: "POST", body, signal: sending.signal });
    unanswered = null;
    location.hash = addressOf({ job: job.id });
  } catch (error) {
    if (!(error instanceof NoAnswerError)) throw error;
    throw new Error("No reply came to Submit. Press it again: that makes no second job.");
  } finally {
    showSending(false);
  }
}

// `attempt` runs an action, and shows its error if it has one.
export function listenToForm(attempt) {
  form.builtin.onchange = () => { $("#upload").hidden = Boolean(form.builtin.value); };
  form.onreset = () => { $("#upload").hidden = false; };
  // The reply to a double click's first half may come before its second.
  $("#send").onclick = (event) => { if (event.detail > 1) event.preventDefault(); };
  form.onsubmit = (event) => {
    event.preventDefault();
    if ($("#send").ariaDisabled !== "true") attempt(submit);
  };
}
