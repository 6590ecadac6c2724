// What a view shows in place of its data, or above it.

import { h } from "../dom.js";

export function placeholder() {
  const blocks = Array.from({ length: 5 }, () => h("div"));
  return h("div.placeholder", { role: "status", "aria-label": "Loading" }, blocks);
}

export function empty(title, ...advice) {
  return h("section.card.empty", h("h2", title), h("p", advice));
}

export function failure(error, retry) {
  const again = h("button", { onclick: retry }, "Try again");
  return h(
    "section.card.empty",
    { role: "alert" },
    h("h2", "This could not be loaded"),
    h("p", error.message),
    again,
  );
}

// `tone` is error or notice.
export function banner(text, button = null, tone = "error") {
  const role = tone === "error" ? "alert" : "status";
  return h(`div.banner.${tone}`, { role }, h("span", text), button);
}
