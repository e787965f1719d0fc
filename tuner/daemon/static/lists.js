// The lists at the side: jobs and runs, and the daemon's GPUs.

import { addressOfEntry } from "./address.js";
import { failure, hint, make, table, tableRow } from "./dom.js";
import { numberOf, settingsOf, titleOf } from "./words.js";

function entryView(entry, isChosen) {
  const link = { id: numberOf(entry).replace(" ", "-"), href: addressOfEntry(entry), "aria-current": isChosen };
  return make("li", { class: isChosen ? "chosen" : undefined },
    make("p", {}, make("a", link, titleOf(entry)), make("span", { class: entry.state ?? undefined }, entry.state)),
    hint(settingsOf(entry)),
    entry.error && failure(entry.error));
}

export function historyView(history, chosenEntry, showOlder) {
  if (!history.entries.length) return hint("None yet.");
  const chosenNumber = chosenEntry && numberOf(chosenEntry);
  return [
    make("ul", {}, history.entries.map((entry) => entryView(entry, numberOf(entry) === chosenNumber))),
    history.has_older && make("button", { id: "older", onclick: showOlder }, "Show older"),
  ];
}

export function devicesView(devices) {
  if (!devices.length) return hint("None here. Jobs for a target are estimated, and need none.");
  const headers = ["device", "GPU", "job"];
  return table(headers, devices.map((gpu) => tableRow(headers, [
    gpu.device,
    [gpu.name, hint(`${gpu.arch}, ${gpu.compute_units} units, wave ${gpu.wave_size}, ${gpu.lds_bytes / 1024} KiB LDS`)],
    gpu.job ?? "idle",
  ])));
}
