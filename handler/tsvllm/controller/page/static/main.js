// Finds out who is signed in, and shows the view that the address names.

import { forgetKey, getJson, hasKey } from "./api.js";
import { h, show } from "./dom.js";
import { failure, placeholder } from "./parts/notices.js";
import { showBatches } from "./views/batches.js";
import { showChat } from "./views/chat.js";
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
};
const [nav, account, main] = ["nav", ".account", "main"].map((at) => document.querySelector(at));
const linkTo = (name) => `#${name.toLowerCase()}`;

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
  const names = Object.keys(VIEWS);
  const current = names.find((name) => linkTo(name) === location.hash) ?? names[0];
  const tab = (name) =>
    h("a", { href: linkTo(name), "aria-current": name === current && "page" }, name);
  show(nav, names.map(tab));
  VIEWS[current](emptyPage(current), session, leaving.signal);
}

function showAccount() {
  const signOut = () => {
    forgetKey();
    location.reload(); // nothing of this person's stays on the page, the chat included
  };
  const name = h("span.who", { title: `Role: ${session.role}` }, session.name);
  show(
    account,
    hasKey() && session.name && [name, h("button.quiet", { onclick: signOut }, "Sign out")],
  );
}

function askForKey(problem) {
  session = null;
  show(nav);
  show(account);
  showSignIn(emptyPage("Sign in"), hasKey() ? problem : "", start);
  forgetKey();
}

async function start() {
  show(emptyPage("Loading"), placeholder());
  try {
    session = await getJson("api/session");
  } catch (error) {
    if (error.status === 401 || error.status === 403) askForKey(error.message);
    else show(emptyPage("No answer"), failure(error, start));
    return;
  }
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

addEventListener("hashchange", showView);
addEventListener("key-refused", (event) => session && askForKey(event.detail));
setUpTheme();
start();
