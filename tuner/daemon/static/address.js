// What is chosen lives in the page's address, as in #job=3&compare=1&task=softmax_8x10.
// So it outlives a reload, can be sent on, and follows the browser's Back button.

export function chosen() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const number = (name) => (/^[1-9]\d{0,8}$/.test(fields.get(name)) ? Number(fields.get(name)) : null);
  return { job: number("job"), run: number("run"), compare: number("compare"), task: fields.get("task") };
}

export function addressOf(choice) {
  return `#${new URLSearchParams(Object.entries(choice).filter(([, value]) => value))}`;
}

export const addressOfEntry = (entry) => addressOf(entry.job ? { job: entry.job } : { run: entry.run });
export const addressWith = (changes) => addressOf({ ...chosen(), ...changes });
