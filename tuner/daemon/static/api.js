// Requests to the daemon, with the token, and their failures in words.

const TOKEN_FORM = /^[!-~]+$/;
const PROXY_WITHOUT_DAEMON = [502, 503, 504];

export class NoAnswerError extends Error {
  message = "The daemon does not answer.";
}

export class WrongTokenError extends Error {
  message = "That is the wrong token.";
}

export const hasToken = () => Boolean(sessionStorage.token);

export function setToken(token) {
  sessionStorage.token = token.trim();
}

function refuseToken() {
  sessionStorage.removeItem("token");
  return new WrongTokenError();
}

// The daemon says what is wrong as JSON. Anything else comes from a proxy in front of it.
async function refusal(response) {
  if (response.status === 401) return refuseToken();
  const detail = (await response.json().catch(() => null))?.detail;
  if (detail) return new Error(detail);
  if (PROXY_WITHOUT_DAEMON.includes(response.status)) return new NoAnswerError();
  if (response.status === 413) return new Error("The upload is larger than the proxy in front of the daemon allows.");
  return new Error(`The server answers ${response.status} ${response.statusText}.`);
}

function noAnswer() {
  throw new NoAnswerError();
}

// `read` is the method of the response that gives its body.
export async function request(path, { read = "json", json, ...options } = {}) {
  // No token has other letters, and the browser would refuse to send them.
  if (!TOKEN_FORM.test(sessionStorage.token ?? "")) throw refuseToken();
  const headers = { Authorization: `Bearer ${sessionStorage.token}` };
  if (json) {
    headers["Content-Type"] = "application/json";
    options.body = JSON.stringify(json);
  }
  const response = await fetch(path, { ...options, headers }).catch(noAnswer);
  if (!response.ok) throw await refusal(response);
  return response[read]().catch(noAnswer);
}
