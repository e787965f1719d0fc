// Names come from users. They reach the page only as text nodes, through `make`.

const POLL_MS = 1000;
const SVG_TAGS = new Set(["svg", "line", "path", "rect", "text"]);
const $ = (selector) => document.querySelector(selector);
const chosen = { run: null, job: null, task: null };
const drawn = new Map();
let shownRun = null, curveOf = null, winnerOf = null, round = 0, timer = 0, isOffline = false;

function make(tag, { onclick, ...attributes } = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (onclick) node.onclick = () => attempt(onclick);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const link = (text, onclick) => make("button", { class: "link", onclick }, text);
const hint = (text) => make("p", { class: "hint" }, text);
const basis = (report) => (report.measured ? "measured" : "estimated");
const figure = (us, report) =>
  us === null ? "–" : make("span", { class: basis(report) }, `${report.measured ? "" : "≈ "}${us.toFixed(1)} µs`);

function table(headers, rows) {
  const line = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  return make("table", {}, line("th", headers), rows.map((row) => line("td", row)));
}

// Only on a change, so that a selection or a click is not lost to a redraw.
function draw(selector, data, build) {
  const text = JSON.stringify(data);
  if (drawn.get(selector) !== text) $(selector).replaceChildren(...[build(data)].flat(Infinity));
  drawn.set(selector, text);
}

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, ...options.headers };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.status === 401) {
    sessionStorage.removeItem("token");
    showLogin(true);
  }
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

const get = async (path) => (await request(path)).json();

function showLogin(isShown) {
  $("#login").hidden = !isShown;
  $("main").hidden = isShown;
}

async function attempt(action) {
  $("#problem").textContent = "";
  try {
    await action();
  } catch (error) {
    $("#problem").textContent = error.message;
  }
  refresh();
}

function devicesView(devices) {
  if (!devices.length) return hint("None here. Jobs for a target are estimated, and need none.");
  return table(["device", "GPU", "job"], devices.map((gpu) => [
    gpu.device,
    [gpu.name, hint(`${gpu.arch}, ${gpu.compute_units} units, wave ${gpu.wave_size}, ${gpu.lds_bytes / 1024} KiB LDS`)],
    gpu.job ?? "idle",
  ]));
}

function placesView([devices, targets]) {
  const option = (field, value, text) => make("option", { value: `${field}=${value}` }, text);
  const backends = [...new Set(devices.map((gpu) => gpu.device.split(":")[0]))];
  return [
    make("optgroup", { label: "measure on" },
      (backends.length ? backends : ["hip"]).map((name) => option("device", `${name}:all`, `all identical GPUs (${name})`)),
      devices.map((gpu) => option("device", gpu.device, `${gpu.device} ${gpu.name}`))),
    make("optgroup", { label: "estimate for" },
      targets.map((gpu) => option("target", gpu.name, `${gpu.name} (estimated)`))),
  ];
}

function jobsView(jobs) {
  if (!jobs.length) return hint("No job yet.");
  const action = (job, verb) => link(verb, () => request(`jobs/${job.id}/${verb}`, { method: "POST" }));
  const verbs = { queued: "cancel", running: "cancel", cancelled: "resume", failed: "resume" };
  return table(["job", "model", "state", ""], jobs.map((job) => [
    job.id,
    [
      link(job.name, () => Object.assign(chosen, { job: job.id, run: null, task: null })),
      hint(job.options.target ?? job.options.device),
      job.notes.map(hint),
      job.error && make("p", { class: "failed" }, job.error),
    ],
    make("span", { class: job.state }, job.state),
    job.state in verbs && action(job, verbs[job.state]),
  ]));
}

function summaryView(report) {
  if (!report) return hint("No run yet.");
  const solved = report.tasks.filter((task) => task.latency_us !== null).length;
  const how = report.measured ? `measured on ${report.gpu}` : `estimated for ${report.gpu}, not measured`;
  const total = report.latency_us === null
    ? `${solved} of ${report.tasks.length} tasks have a result;`
    : figure(report.latency_us, report);
  return [
    make("p", {}, make("span", { class: "headline" }, total), " ", make("span", { class: basis(report) }, how)),
    hint(`${report.trials} trials in all; this run: ${report.spent.seconds.toFixed(0)} s, ${report.stopped ?? "not finished"}`),
  ];
}

function curveView([points, kind]) {
  if (!points.length) return [];
  const [left, right, top, bottom] = [60, 880, 10, 190];
  const [first, last] = [points[0], points.at(-1)];
  const margin = (first.latency_us - last.latency_us) / 10 || first.latency_us / 20 || 1;
  const [high, low] = [first.latency_us + margin, last.latency_us - margin];
  const x = (trial) => left + (right - left) * trial / last.trial;
  const y = (us) => top + (bottom - top) * (high - us) / (high - low);
  const steps = points.map((point) => `H${x(point.trial)}V${y(point.latency_us)}`).join("");
  const marks = [0, 0.25, 0.5, 0.75, 1].map((share) => {
    const [us, trial] = [low + share * (high - low), Math.round(share * last.trial)];
    return [
      make("line", { x1: left, x2: right, y1: y(us), y2: y(us) }),
      make("text", { x: left - 6, y: y(us) + 4, "text-anchor": "end" }, us.toPrecision(4)),
      make("text", { x: x(trial), y: bottom + 16, "text-anchor": "middle" }, `${trial}`),
    ];
  });
  const caption = `${kind} µs for the whole model, by trial`;
  return make("svg", { class: `chart ${kind}`, viewBox: "0 0 900 228", role: "img", "aria-label": caption },
    marks,
    make("text", { x: (left + right) / 2, y: 224, "text-anchor": "middle" }, caption),
    make("path", { d: `M${x(first.trial)} ${y(first.latency_us)}${steps}` }));
}

function tasksView(report) {
  if (!report) return [];
  const roofline = (share) => [
    make("svg", { class: `bar ${basis(report)}` }, make("rect", { width: `${100 * Math.min(share, 1)}%`, height: "100%" })),
    `${(100 * share).toFixed(0)}%`,
  ];
  const headers = ["task", "weight", basis(report), "of the roofline", "trials", "strategy"];
  return table(headers, report.tasks.map((task) => [
    task.latency_us === null ? task.name : link(task.name, () => { chosen.task = task.name; }),
    task.weight,
    figure(task.latency_us, report),
    task.latency_us !== null && roofline(task.roofline_us / task.latency_us),
    task.trials,
    task.strategy,
  ]));
}

function rejectionsView(report) {
  const rows = [["rejected", "before compiling"], ["failed", "in a trial"]].flatMap(([key, when]) =>
    Object.entries(report?.[key] ?? {}).map(([rule, count]) => [rule, when, count]));
  return rows.length ? table(["rule", "when", "candidates"], rows) : hint("None.");
}

function winnerView(winner) {
  const knobs = Object.entries(winner.knobs).map(([name, value]) => `${name}=${value}`).join(", ");
  return [
    make("h2", {}, `${winner.name}: `, figure(winner.latency_us, winner)),
    make("p", {}, `${winner.strategy}: ${knobs}`),
    winner.kernels.map((kernel) => [
      hint(`${kernel.name}: ${kernel.workgroups} workgroups of ${kernel.threads} threads, ${kernel.registers} vector`
        + ` and ${kernel.scalar_registers} scalar registers, ${kernel.lds_bytes} bytes of LDS`),
      kernel.assembly ? make("pre", {}, kernel.assembly) : hint("Assembly is kept only for AMD GPUs."),
    ]),
  ];
}

async function showRun(number, isLatestRound) {
  const report = number ? await get(`runs/${number}`) : null;
  if (!isLatestRound()) return;
  shownRun = number;
  draw("#summary", report, summaryView);
  draw("#tasks", report, tasksView);
  draw("#rejections", report, rejectionsView);
  const button = $("#download");
  button.disabled = button.ariaBusy === "true" || (report?.latency_us ?? null) === null;
  if (curveOf !== `${number} ${report?.trials}`) {
    const points = report ? await get(`runs/${number}/curve`) : [];
    if (!isLatestRound()) return;
    draw("#curve", [points, report && basis(report)], curveView);
    curveOf = `${number} ${report?.trials}`;
  }
  const task = report?.tasks.find((each) => each.name === chosen.task && each.latency_us !== null);
  const wanted = task && `${number} ${task.name} ${task.latency_us}`;
  if (task && winnerOf !== wanted) {
    const winner = await get(`runs/${number}/tasks/${encodeURIComponent(task.name)}`);
    if (!isLatestRound()) return;
    draw("#winner", winner, winnerView);
  }
  const isNew = task && !winnerOf?.startsWith(`${number} ${task.name} `);
  $("#winner").hidden = !task;
  if (isNew) $("#winner").scrollIntoView({ block: "nearest" });
  winnerOf = wanted;
}

async function refresh() {
  const own = ++round;
  clearTimeout(timer);
  if (!sessionStorage.token) return showLogin(true);
  try {
    const [devices, jobs, runs] = await Promise.all(["devices", "jobs?limit=100", "runs"].map(get));
    if (!drawn.has("[name=place]")) {
      draw("[name=place]", [devices, await get("targets")], placesView);
      if (!devices.length) $("[name=place]").value = "target=mi300x";
    }
    if (!drawn.has("#more-options")) {
      const schema = await (await fetch("openapi.json")).json();
      draw("#more-options", schema.components.schemas.JobForm.properties, moreOptionsView);
    }
    if (own !== round) return;
    showLogin(false);
    draw("#devices", devices, devicesView);
    draw("#jobs", jobs, jobsView);
    draw("#runs", runs, () => runs.map((run) =>
      make("option", { value: run.run }, `run ${run.run}: ${run.model}, ${run.gpu}, ${basis(run)}`)));
    const number = chosen.job ? jobs.find((job) => job.id === chosen.job)?.run : chosen.run ?? runs[0]?.run;
    $("#runs").value = number;
    await showRun(number, () => own === round);
    if (isOffline) $("#problem").textContent = "";
    isOffline = false;
  } catch (error) {
    $("#problem").textContent = error instanceof TypeError ? "The daemon does not answer." : error.message;
    isOffline = true;
  }
  if (own === round) timer = setTimeout(refresh, POLL_MS);
}

// The page has controls of its own for the common options. The API's schema gives the others.
function moreOptionsView(fields) {
  const covered = ["model", "weights", "builtin", "key", "target", "device"];
  const others = Object.entries(fields).filter(([name]) => !covered.includes(name) && !$("#submit").elements[name]);
  return others.map(([name, field]) => {
    const kind = field.anyOf?.[0] ?? field;
    const isFile = kind.contentMediaType || kind.format === "binary";
    const type = isFile ? "file" : kind.type === "integer" ? "number" : "text";
    const control = kind.type === "array" ? make("textarea", { name, rows: 1 }) : make("input", { name, type });
    return make("label", { title: field.description ?? "" }, name.replace("_", " "), control);
  });
}

function valuesOf(control) {
  if (control.type === "file") return [...control.files];
  return control.value.split("\n").map((line) => line.trim()).filter(Boolean);
}

async function submit(form) {
  const body = new FormData();
  const files = valuesOf(form.files);
  const model = files.find((file) => file.name.toLowerCase().endsWith(".onnx")) ?? files[0];
  for (const file of files) body.append(file === model ? "model" : "weights", file);
  if (!form.rocminfo.files.length) body.append(...form.place.value.split("="));
  for (const control of form.querySelectorAll("[name]:not([name=files], [name=place])")) {
    for (const value of valuesOf(control)) body.append(control.name, value);
  }
  const job = await (await request("jobs", { method: "POST", body })).json();
  Object.assign(chosen, { job: job.id, run: null, task: null });
}

async function download() {
  const name = `bundle-${shownRun}.zip`;
  const href = URL.createObjectURL(await (await request(`runs/${shownRun}/bundle`)).blob());
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// A slow action keeps its button from being pressed twice.
const whileBusy = (button, action) => attempt(async () => {
  Object.assign(button, { disabled: true, ariaBusy: "true" });
  await action().finally(() => Object.assign(button, { disabled: false, ariaBusy: "false" }));
});

$("#login").onsubmit = (event) => {
  event.preventDefault();
  attempt(() => { sessionStorage.token = event.target.token.value.trim(); });
};
$("#submit").onsubmit = (event) => {
  event.preventDefault();
  whileBusy($("#submit > button"), () => submit(event.target));
};
$("#download").onclick = (event) => whileBusy(event.target, download);
$("#runs").onchange = (event) =>
  attempt(() => Object.assign(chosen, { run: Number(event.target.value), job: null, task: null }));
refresh();
