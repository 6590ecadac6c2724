// The keys of the keys file, which an admin adds, changes, rotates and revokes here.

import { getJson, postJson, replaceKey } from "../api.js";
import { h, show } from "../dom.js";
import { NONE, capitalized, date, whole } from "../format.js";
import { LiveView } from "../live.js";
import { banner, empty } from "../parts/notices.js";
import { budgetMeter, note, pill, rowButton, table } from "../parts/widgets.js";

const ROLES = ["user", "admin", "metrics"];

export function showKeys(root, session, signal) {
  async function edit(action, name, settings = {}) {
    const { secret } = await postJson("api/keys", { action, name, settings });
    if (secret) showSecret(name, secret);
    if (secret && name === session.name) replaceKey(secret);
    if (settings.role && name === session.name) location.reload(); // the views depend on the role
    view.refresh();
  }

  function actions(key, meanings) {
    const own = key.name === session.name ? " You are signed in with it." : "";
    const asking = (verb, effect) =>
      rowButton(verb, key.name, () => {
        if (confirm(`${verb} the key of ${key.name}?${own} ${effect}`))
          view.act(() => edit(verb.toLowerCase(), key.name));
      });
    return [
      rowButton("Change", key.name, () => showForm(key, meanings, edit)),
      asking("Rotate", "It stops working, and a new one takes over its settings and batches."),
      asking("Revoke", "It stops working, and its unfinished batches are cancelled."),
    ];
  }

  function draw({ keys, settings, why_locked }) {
    if (!keys.length) return empty("No named keys", why_locked || "Add one for each person.");
    const columns = [
      { name: "Key", kind: "wide", cell: describe },
      { name: "Role", cell: (key) => key.settings.role ?? "user" },
      { name: "Team", cell: (key) => key.settings.team ?? NONE },
      { name: "Models", cell: (key) => key.settings.models?.join(", ") ?? "all" },
      { name: "Budget", kind: "wide", cell: (key) => key.budgets.map(budgetMeter) },
      !why_locked && { name: "", kind: "actions", cell: (key) => actions(key, settings) },
    ];
    return [
      why_locked && banner(why_locked, null, "notice"),
      h("section.card", table(columns, keys, "name")),
    ];
  }

  const controls = (data) =>
    data?.why_locked === "" &&
    h("button.primary", { onclick: () => showForm(null, data.settings, edit) }, "Add a key");
  const fetch = () => getJson("api/keys");
  const view = new LiveView(root, { title: "Keys", controls, fetch, draw, everyMs: 5000, signal });
}

function describe({ name, expires_at, settings: { max_in_flight, tokens_per_minute, weight } }) {
  const hasExpired = expires_at > 0 && expires_at * 1000 <= Date.now();
  const limits = [
    max_in_flight && `${whole(max_in_flight)} at once`,
    tokens_per_minute && `${whole(tokens_per_minute)} tokens a minute`,
    weight && `weight ${weight}`,
    expires_at && `until ${date(expires_at)}`,
  ];
  const expired = hasExpired && [" ", pill("expired", "bad")];
  return [h("strong", name), expired, note(limits.filter(Boolean).join(" · "))];
}

// A dialog is outside the view, so that neither an update nor a refused key takes it away.
function showDialog(title, content, button, onsubmit) {
  const close = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const form = h("form", { onsubmit }, h("h1", title), content, h("div.controls", close, button));
  const dialog = document.body.appendChild(h("dialog.card", { "aria-label": title }, form));
  dialog.onclose = () => dialog.remove();
  dialog.showModal();
  return dialog;
}

// `key` is null for a new key.
function showForm(key, meanings, edit) {
  const before = (name) => [key?.settings[name] ?? (name === "role" ? "user" : "")].flat().join();
  const option = (role) => h("option", { selected: role === before("role") }, role);
  const field = ([name, meaning]) =>
    h(
      "label.field",
      capitalized(name.replaceAll("_", " ")),
      name === "role"
        ? h("select", { name }, ROLES.map(option))
        : h("input", { name, value: before(name), required: name === "name", autocomplete: "off" }),
      note(meaning),
    );
  const [problem, save] = [h("div"), h("button.primary", key ? "Save" : "Add")];
  async function onsubmit(event) {
    event.preventDefault();
    if (save.ariaDisabled) return;
    save.ariaDisabled = "true";
    const { name = key.name, ...typed } = Object.fromEntries(new FormData(event.target));
    // Only what was changed is sent, so that another admin's edit of the rest stays.
    const changed = Object.entries(typed).filter(([each, text]) => text !== before(each));
    try {
      await edit(key ? "set" : "add", name.trim(), Object.fromEntries(changed));
      dialog.close();
    } catch (error) {
      show(problem, banner(error.message));
      save.scrollIntoView({ block: "nearest" });
      save.ariaDisabled = null;
    }
  }
  const fields = Object.entries(key ? meanings : { name: "whom it is for", ...meanings });
  const content = [
    note("An empty field sets no limit."),
    h("div.fields", fields.map(field)),
    problem,
  ];
  const dialog = showDialog(key ? `Change ${key.name}` : "Add a key", content, save, onsubmit);
}

function showSecret(name, secret) {
  const onclick = () => navigator.clipboard.writeText(secret).then(() => show(copy, "Copied"));
  // A browser has no clipboard for a page that came over plain HTTP from another machine.
  const copy = navigator.clipboard && h("button.primary", { type: "button", onclick }, "Copy");
  const advice = note(
    "Copy it now. The server keeps only its digest, so it cannot be shown again.",
  );
  // The secret takes the focus, so that a second press of Enter cannot close the dialog.
  showDialog(`The key of ${name}`, [advice, h("code.secret", { tabindex: 0 }, secret)], copy);
}
