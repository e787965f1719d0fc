// The task table, alone or beside another run's, and the winner of one task.

import { addressWith, chosen } from "./address.js";
import { failure, hint, make, table, tableRow } from "./dom.js";
import { basis, counted, latency, numberOf, percent } from "./words.js";

const slowestFirst = (tasks) => tasks.toSorted((one, other) => (other.share ?? 0) - (one.share ?? 0));
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const timeOf = (task) => (task?.latency_us ? task.weight * task.latency_us : null);

function nameView(task, { isLink }) {
  const others = task.nodes.length > 1 ? ` and ${task.nodes.length - 1} more` : "";
  const link = { id: `task-${task.name}`, href: addressWith({ task: task.name }) };
  return [isLink ? make("a", link, task.name) : task.name, task.nodes.length > 0 && hint(task.nodes[0], others)];
}

function shareView(share, largest, report) {
  const bar = make("rect", { width: `${Math.min(100 * share / largest, 100)}%`, height: "100%" });
  return [share !== null && make("svg", { class: `bar ${basis(report)}` }, bar), percent(share)];
}

function ownColumns(report) {
  const largest = Math.max(...report.tasks.map((task) => task.share ?? 0));
  return {
    headers: ["task", "share", "uses", "each", "roofline", "trials", "strategy"],
    cells: (task) => [
      shareView(task.share, largest, report),
      task.weight,
      latency(task.latency_us, report),
      task.roofline_ratio && `${task.roofline_ratio.toFixed(1)}×`,
      task.trials,
      task.strategy,
    ],
    legend: "Roofline: how many times as long a task takes as one launch at the GPU's peak speed. Near 1×, no kernel can be much faster.",
  };
}

// For each task, the other run's that does the same work. Another batch size changes a task's sizes
// and so its name, but not the model's nodes.
function counterparts(tasks, otherTasks) {
  const work = (task) => `${task.name.replace(/_\d.*/, "")} ${task.nodes[0]}`;
  const tests = [(task, other) => task.nodes.length && work(task) === work(other), (task, other) => task.name === other.name];
  const found = new Map();
  const free = new Set(otherTasks);
  for (const isSame of tests) {
    for (const task of tasks.filter((each) => !found.has(each))) {
      const other = [...free].find((each) => isSame(task, each));
      if (free.delete(other)) found.set(task, other);
    }
  }
  return { found, unmatched: [...free] };
}

function comparedColumns(own, other) {
  const { found, unmatched } = counterparts(own.report.tasks, other.report.tasks);
  const headers = ["task", "share", numberOf(own.entry), numberOf(other.entry), "ratio"];
  const areAlike = own.report.measured === other.report.measured;
  return {
    headers,
    cells: (task) => {
      const [ownUs, otherUs] = [task, found.get(task)].map(timeOf);
      const ratio = areAlike && ownUs && otherUs && `${(ownUs / otherUs).toFixed(2)}×`;
      return [percent(task.share), latency(ownUs, own.report), latency(otherUs, other.report), ratio];
    },
    extraRows: slowestFirst(unmatched).map((task) =>
      tableRow(headers, [nameView(task, { isLink: false }), null, "–", latency(timeOf(task), other.report), null])),
    legend: "Each time is that of all the task's uses in the model.",
  };
}

// `own` and `other` are `{entry, report}`.
export function tasksView(own, other, { isUnfolded, toggleTail }) {
  const { headers, cells, extraRows = [], legend } = other ? comparedColumns(own, other) : ownColumns(own.report);
  const chosenTask = chosen().task;
  const row = (task) =>
    tableRow(headers, [nameView(task, { isLink: true }), ...cells(task)], { class: task.name === chosenTask ? "chosen" : undefined });
  const ranked = slowestFirst(own.report.tasks);
  const tail = ranked.filter((task) => task.in_tail);
  const toggle = make("button", { id: "tail", class: "link", onclick: toggleTail, "aria-expanded": isUnfolded },
    counted(tail.length, "more task"));
  const tailShare = tail.some((task) => task.share !== null) ? sum(tail.map((task) => task.share ?? 0)) : null;
  return [
    table(headers, [
      ranked.filter((task) => !task.in_tail).map(row),
      tail.length > 0 && tableRow(headers, [toggle, percent(tailShare), ...headers.slice(2).map(() => null)]),
      isUnfolded && tail.map(row),
      (isUnfolded || !tail.length) && extraRows,
    ]),
    hint(legend),
  ];
}

function kernelView(kernel) {
  return [
    hint(`${kernel.name}: ${kernel.workgroups} workgroups of ${kernel.threads} threads, ${kernel.registers} vector`
      + ` and ${kernel.scalar_registers} scalar registers, ${kernel.lds_bytes} bytes of LDS`),
    kernel.assembly ? make("pre", { tabindex: 0 }, kernel.assembly) : hint("Assembly is kept only for AMD GPUs."),
  ];
}

// `winner` is the Remote with the task's kernels.
export function winnerView(name, report, winner) {
  const task = report.tasks.find((each) => each.name === name);
  if (!task) return hint(`This run has no task ${name}.`);
  const nodes = task.nodes.length > 0 && [
    hint(`It does the work of ${counted(task.nodes.length, "node")} of the model, and of those fused with them:`),
    make("ul", {}, task.nodes.map((node) => make("li", {}, node))),
  ];
  if (task.latency_us === null) return [make("h2", {}, `${name} has no result yet`), nodes];
  const knobs = Object.entries(task.knobs).map(([knob, value]) => `${knob}=${value}`).join(", ");
  return [
    make("h2", {}, `${name}: `, latency(task.latency_us, report)),
    nodes,
    make("p", {}, `${task.strategy}: ${knobs}`),
    winner.error ? failure(winner.error.message) : winner.value?.kernels.map(kernelView) ?? hint("Reading its kernels…"),
  ];
}
