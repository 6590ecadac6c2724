// The small pieces that several views are made of.

import { h } from "../dom.js";
import { NONE, dayAndTime, whole } from "../format.js";

// `tone` is warning or fault.
export const note = (text, tone = "plain") => text && h(`div.note.${tone}`, text);

export function card(title, aside, ...content) {
  return h("section.card", h("header", h("h2", title), aside), content);
}

export function tile(label, figure, note = "") {
  return h("div.card.tile", h("span.label", label), h("strong", figure), h("span.note", note));
}

// `tone` is good, busy, bad or idle.
export const pill = (text, tone) => h(`span.pill.${tone}`, text);

// A row of buttons, of which one is pressed.
export function choice(label, options, chosen, choose) {
  const button = (option) =>
    h(
      "button",
      { "aria-pressed": String(option === chosen), onclick: () => choose(option) },
      option,
    );
  return h("div.choice", { role: "group", "aria-label": label }, options.map(button));
}

// A bar of coloured parts. `amounts` has one for each colour, and `total` fills the bar.
export function meter(amounts, total, label) {
  const part = ([colour, amount]) =>
    h(`span.${colour}`, { style: { width: `${(100 * amount) / (total || 1)}%` } });
  return h("div.meter", { role: "img", "aria-label": label }, Object.entries(amounts).map(part));
}

export function budgetMeter({ span, tokens, used, resets_at }) {
  const left = Math.max(0, tokens - used);
  const period = span === "day" ? "today" : "this month";
  const text = `${whole(used)} used and ${whole(left)} left of ${whole(tokens)} tokens ${period}`;
  return h(
    "div.phases",
    meter({ [left ? "prompt" : "failed"]: tokens - left }, tokens, text),
    note(text),
    !left && note(`Requests are refused until ${dayAndTime(resets_at)}.`, "fault"),
  );
}

// Each column is { name, cell(row), kind }, where a kind is number, time, wide or actions.
// The field `idField` tells the rows apart.
// On a narrow screen a row becomes a block, and each of its cells shows its column's name.
export function table(columns, rows, idField) {
  const shown = columns.filter(Boolean);
  const heading = ({ name, kind }) => h("th", { scope: "col", class: kind }, name);
  const cells = (row) =>
    shown.map(({ name, kind, cell }) => h("td", { class: kind, "data-name": name }, cell(row)));
  const line = (row) => h("tr", { "data-id": row[idField] }, cells(row));
  return h("table.data", h("thead", h("tr", shown.map(heading))), h("tbody", rows.map(line)));
}

// A key's name may be a long mail address, which is best broken between its parts.
const inParts = (name) => name.split(/(?=[@.])/).map((part) => [part, h("wbr")]);
export const keyColumn = { name: "Key", cell: ({ key }) => inParts(key || NONE) };

export const rowButton = (verb, subject, onclick) =>
  h("button", { "data-id": verb, "aria-label": `${verb} ${subject}`, onclick }, verb);

export const ROWS_AT_A_TIME = 50;

// `setLimit` is called with the number of rows to show.
export function showMore(shown, total, setLimit) {
  const onclick = () => setLimit(shown + 4 * ROWS_AT_A_TIME);
  const button = h("button.quiet", { onclick }, `Show more (${total - shown} left)`);
  return shown < total && h("footer", button);
}
