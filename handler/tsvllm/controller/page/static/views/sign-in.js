// Asks for a key, on a server that has keys.

import { saveKey } from "../api.js";
import { h } from "../dom.js";
import { banner } from "../parts/notices.js";

export function showSignIn(root, problem, onSaved) {
  const key = h("input", { type: "password", required: true, autocomplete: "off" });
  const remember = h("input", { type: "checkbox" });
  const onsubmit = (event) => {
    event.preventDefault();
    saveKey(key.value.trim(), remember.checked);
    onSaved();
  };
  root.append(
    h(
      "form.card.sign-in",
      { onsubmit },
      h("h1", "Sign in"),
      h("p.note", "This server needs a key. If you have none, ask its admin for one."),
      problem && banner(problem),
      h("label.field", "API key", key),
      h("label.check", remember, "Remember it on this device"),
      h("button.primary", "Sign in"),
    ),
  );
  key.focus();
}
