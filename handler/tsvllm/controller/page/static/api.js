// Calls the server with the user's key. Every path is relative, so any prefix before /ui works.

const KEY_ITEM = `tsvllm-key ${location.pathname}`;
const PATIENCE_MS = 20_000;
const STORES = [sessionStorage, localStorage];
const NO_ANSWER = "The server does not answer. Check your connection, or wait for it to restart.";

// A tab reads its key once, so that it never sends one that another tab has stored since.
let key = sessionStorage.getItem(KEY_ITEM) ?? localStorage.getItem(KEY_ITEM);
const storesOfKey = () => STORES.filter((store) => key && store.getItem(KEY_ITEM) === key);

export const hasKey = () => key !== null;

export function saveKey(typed, beyondThisTab) {
  (beyondThisTab ? localStorage : sessionStorage).setItem(KEY_ITEM, (key = typed));
}

// With null, the key is forgotten.
export function replaceKey(next) {
  for (const store of storesOfKey())
    next ? store.setItem(KEY_ITEM, next) : store.removeItem(KEY_ITEM);
  key = next;
}

// A header holds bytes, and the server takes a key's bytes to be UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// Makes an Error of what the server sent, as a reply or in a stream.
export function errorOf({ message, code }, status) {
  const isContextFull = code === "context_length_exceeded" || /context length/.test(message);
  return Object.assign(new Error(message), { status, isContextFull });
}

async function call(path, options = {}) {
  // The second header tells a server behind a proxy that the request is from its own page.
  const headers = { "content-type": "application/json", "x-tsvllm-page": "1" };
  const sentKey = key;
  if (hasKey()) headers.authorization = `Bearer ${asBytes(key)}`;
  const reply = await fetch(path, { ...options, headers }).catch(() => null);
  if (reply?.ok) return reply;
  const body = await reply?.json().catch(() => null);
  // A reply that is not JSON is a proxy's, which could not reach the server or refused to.
  const message = reply?.status < 500 ? `The request was refused (${reply.status}).` : NO_ANSWER;
  const error = errorOf({ message, ...(body?.error ?? body) }, reply?.status);
  if (error.status === 401 && sentKey === key)
    dispatchEvent(new CustomEvent("key-refused", { detail: error }));
  throw error;
}

const cutShort = () => Promise.reject(new Error(NO_ANSWER));
const jsonOf = (reply) => reply.json().catch(cutShort);

export const getJson = (path) =>
  call(path, { signal: AbortSignal.timeout(PATIENCE_MS) }).then(jsonOf);

export function post(path, body, signal) {
  return call(path, { method: "POST", body: JSON.stringify(body), signal });
}

export const postJson = (path, body, signal) => post(path, body, signal).then(jsonOf);

// A plain link would not carry the key.
export async function download(path, fileName) {
  const href = URL.createObjectURL(await (await call(path)).blob().catch(cutShort));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), PATIENCE_MS);
}

// Yields the parsed data of each server-sent event, up to the one that says [DONE].
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the reply had ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
