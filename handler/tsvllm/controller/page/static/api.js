// Calls the server with the user's key. Every path is relative, so any prefix before /ui works.

const KEY_ITEM = `tsvllm-key ${location.pathname}`;
const PATIENCE_MS = 20_000;

const savedKey = () => sessionStorage.getItem(KEY_ITEM) ?? localStorage.getItem(KEY_ITEM);

export const hasKey = () => savedKey() !== null;

export function saveKey(key, beyondThisTab) {
  (beyondThisTab ? localStorage : sessionStorage).setItem(KEY_ITEM, key);
}

export function forgetKey() {
  sessionStorage.removeItem(KEY_ITEM);
  localStorage.removeItem(KEY_ITEM);
}

// A header holds bytes, and the server takes a key's bytes to be UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// Throws an Error with the server's own message, and with a `status` if there was a reply.
async function call(path, options = {}) {
  // The second header tells a server behind a proxy that the request is from its own page.
  const headers = { "content-type": "application/json", "x-tsvllm-page": "1" };
  if (hasKey()) headers.authorization = `Bearer ${asBytes(savedKey())}`;
  const reply = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  const message = body?.error?.message ?? body?.message ?? `The server answered ${reply.status}.`;
  if (reply.status === 401) dispatchEvent(new CustomEvent("key-refused", { detail: message }));
  throw Object.assign(new Error(message), { status: reply.status });
}

export async function getJson(path) {
  return (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

export function post(path, body = {}, signal = undefined) {
  return call(path, { method: "POST", body: JSON.stringify(body), signal });
}

// A plain link would not carry the key.
export async function download(path, fileName) {
  const href = URL.createObjectURL(await (await call(path)).blob());
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), PATIENCE_MS);
}

// Yields the parsed data of each server-sent event, up to the one that says [DONE].
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The reply was cut short.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
