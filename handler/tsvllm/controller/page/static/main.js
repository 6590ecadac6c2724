// Finds out who is signed in, and shows the view that the address names.

import { getJson, hasKey, replaceKey } from "./api.js";
import { h, show } from "./dom.js";
import { failure, placeholder } from "./parts/notices.js";
import { showBatches } from "./views/batches.js";
import { showChat } from "./views/chat.js";
import { showKeys } from "./views/keys.js";
import { showModels } from "./views/models.js";
import { showRequests } from "./views/requests.js";
import { showSignIn } from "./views/sign-in.js";
import { showUsage } from "./views/usage.js";

// Each is called with an empty element, the session, and a signal that fires when it is left.
const VIEWS = {
  Models: showModels,
  Usage: showUsage,
  Requests: showRequests,
  Chat: showChat,
  Batches: showBatches,
  Keys: showKeys,
};
const [nav, account, main] = ["nav", ".account", "main"].map((at) => document.querySelector(at));
const linkTo = (name) => `#${name.toLowerCase()}`;
const otherTabs = new BroadcastChannel(`tsvllm-sign-out ${location.pathname}`);

let session = null;
let leaving = new AbortController();

function emptyPage(title) {
  leaving.abort();
  leaving = new AbortController();
  document.title = `${title} · tsvllm`;
  main.replaceChildren(h("div.view"));
  return main.firstChild;
}

function showView() {
  if (!session) return;
  const names = Object.keys(VIEWS).filter((name) => name !== "Keys" || session.role === "admin");
  const current = names.find((name) => linkTo(name) === location.hash) ?? names[0];
  const tab = (name) =>
    h("a", { href: linkTo(name), "aria-current": name === current && "page" }, name);
  show(nav, names.map(tab));
  VIEWS[current](emptyPage(current), session, leaving.signal);
}

function signOut() {
  replaceKey(null);
  location.reload(); // nothing of this person's stays on the page, the chat included
}

function showAccount() {
  const onclick = () => {
    otherTabs.postMessage(null);
    signOut();
  };
  const name = h("span.who", { title: `Role: ${session.role}` }, session.name);
  show(account, hasKey() && session.name && [name, h("button.quiet", { onclick }, "Sign out")]);
}

function askForKey({ status, message }) {
  // The server's own words for a wrong key are meant for a program's author.
  const refusal = session
    ? "Your key has been revoked or replaced. Ask an admin for a new one."
    : "The server does not know this key. Check that you copied all of it, or ask an admin.";
  const problem = status === 401 && !message.includes("expired") ? refusal : message;
  session = null;
  show(nav);
  show(account);
  showSignIn(emptyPage("Sign in"), hasKey() ? problem : "", start);
  replaceKey(null);
}

async function start() {
  show(emptyPage("Loading"), placeholder());
  try {
    session = await getJson("api/session");
  } catch (error) {
    if (error.status === 401 || (error.status === 403 && hasKey())) askForKey(error);
    else show(emptyPage("No answer"), failure(error, start));
    return;
  }
  session.seesOthers = session.role === "admin" && session.name !== "";
  showAccount();
  showView();
}

function setUpTheme() {
  const style = document.documentElement.style;
  style.colorScheme = localStorage.getItem("tsvllm-theme") ?? "";
  document.querySelector(".theme").onclick = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    style.colorScheme = style.colorScheme ? "" : { dark: "light", light: "dark" }[system];
    localStorage.setItem("tsvllm-theme", style.colorScheme);
  };
}

otherTabs.onmessage = signOut;
addEventListener("hashchange", showView);
addEventListener("key-refused", (event) => session && askForKey(event.detail));
setUpTheme();
start();
