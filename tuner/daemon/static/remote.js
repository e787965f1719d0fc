// One thing that the page shows from the daemon, such as the chosen run's report.

import { request } from "./api.js";

export class Remote {
  value = null;
  error = null;
  #path = null;
  #version = null;
  #pending = null;
  #onAnswer;
  #timeoutMs;

  constructor(onAnswer, timeoutMs = null) {
    this.#onAnswer = onAnswer;
    this.#timeoutMs = timeoutMs;
  }

  // Forgets what came from another path, so that nothing is ever shown under the wrong name.
  at(path) {
    if (path !== this.#path) this.forget();
    this.#path = path;
    return this;
  }

  // Asks again if the version is not the one last asked for, one request at a time.
  load(version, query = "") {
    if (!this.#path || this.#pending || version === this.#version) return;
    const pending = new AbortController();
    this.#pending = pending;
    this.#version = version;
    const timeout = this.#timeoutMs ? [AbortSignal.timeout(this.#timeoutMs)] : [];
    const settle = (outcome) => {
      if (this.#pending !== pending) return;
      this.#pending = null;
      Object.assign(this, outcome);
      this.#onAnswer(this);
    };
    request(this.#path + query, { signal: AbortSignal.any([pending.signal, ...timeout]) }).then(
      (value) => settle({ value, error: null }),
      (error) => settle({ error }),
    );
  }

  // After a failure, the next `load` asks again whatever its version.
  allowRetry() {
    if (this.error) this.#version = null;
  }

  forget() {
    this.stop();
    this.value = null;
    this.error = null;
  }

  stop() {
    this.#pending?.abort();
    this.#pending = null;
    this.#version = null;
  }
}
