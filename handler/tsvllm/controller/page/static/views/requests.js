// The requests that are open now, and those that have ended, with their times and their errors.

import { getJson } from "../api.js";
import { h } from "../dom.js";
import { clock, counted, day, duration, whole } from "../format.js";
import { LiveView } from "../live.js";
import { legend } from "../parts/charts.js";
import { empty } from "../parts/notices.js";
import {
  ROWS_AT_A_TIME,
  card,
  choice,
  keyColumn,
  meter,
  note,
  pill,
  showMore,
  table,
} from "../parts/widgets.js";

const CLIENT_LEFT = 499;
const LISTS = ["Latest", "Slowest", "Failed"];
const PHASES = [
  { name: "Model wait", colour: "model-wait", field: "model_wait_ms" },
  { name: "Queue", colour: "queue", field: "queue_ms" },
  { name: "Prompt", colour: "prompt", field: "prompt_ms" },
  { name: "Output", colour: "output", field: "output_ms" },
];

export function showRequests(root, session, signal) {
  const chosen = { list: "Latest", words: [], rows: ROWS_AT_A_TIME };

  function choose(changes) {
    Object.assign(chosen, changes);
    if (changes.rows) view.redraw();
    else view.reload();
  }

  // One busy key can fill the latest rows, so the server is also asked for the key or the id that
  // a word may be.
  async function fetch() {
    const fields = session.seesOthers ? ["id", "key"] : ["id"];
    const exact = chosen.words.slice(0, 3).flatMap((word) => fields.map((f) => ({ [f]: word })));
    const failed = chosen.list === "Failed" && { failed: 1 };
    const ask = (query) => getJson(`api/requests?${new URLSearchParams({ ...query, ...failed })}`);
    const replies = await Promise.all([{}, ...exact].map(ask));
    const rows = replies.flatMap(({ rows }) => rows.filter((row) => matches(row, chosen.words)));
    const distinct = new Map(rows.map((row) => [`${row.id} ${row.time}`, row]));
    const figure = chosen.list === "Slowest" ? "total_ms" : "time";
    return [replies[0].open, [...distinct.values()].sort((a, b) => b[figure] - a[figure])];
  }

  let typing = 0;
  function oninput({ target }) {
    clearTimeout(typing);
    typing = setTimeout(() => choose({ words: target.value.match(/\S+/g) ?? [] }), 250);
  }

  function togglePause() {
    view.isPaused = !view.isPaused;
    view.redraw();
    view.refresh();
  }

  const placeholder = "Key, model, status or id";
  const controls = () => [
    h("input", { type: "search", "aria-label": "Filter", placeholder, oninput }),
    choice("List", LISTS, chosen.list, (list) => choose({ list })),
    h("button", { onclick: togglePause }, view.isPaused ? "Resume" : "Pause"),
  ];

  function ended(found) {
    if (!found.length && (chosen.words.length || chosen.list === "Failed"))
      return empty("No such request", "To find an older one, enter its whole id or its key.");
    if (!found.length) return empty("No requests yet", "Each one is shown here when it ends.");
    const more = showMore(chosen.rows, found.length, (rows) => choose({ rows }));
    const rows = table(columns(session), found.slice(0, chosen.rows), "id");
    return card(counted(found.length, "request"), legend(PHASES), rows, more);
  }

  const draw = ([open, found]) => [openNow(open), ended(found)];
  const options = { title: "Requests", controls, fetch, draw, everyMs: 3000, signal };
  const view = new LiveView(root, options);
}

function openNow(open) {
  const chip = ({ key, interactive, batch }) =>
    h(
      "span.chip",
      key,
      " ",
      h("b", whole(interactive)),
      batch > 0 && ` + ${whole(batch)} of batches`,
    );
  const chips = open.length ? open.map(chip) : note("None");
  return h("section.card.open", { "aria-label": "Open now" }, h("h2", "Open now"), chips);
}

// A short word would be found in many an id by chance, and a number in many an error.
function matches({ id, key, model, route, status, error }, words) {
  const has = (text, word) => text.toLowerCase().includes(word.toLowerCase());
  const isFound = (word) =>
    /^[1-5]\d\d$/.test(word)
      ? [String(status), key].includes(word)
      : has(`${key} ${model} ${route} ${error ?? ""}`, word) || (word.length >= 8 && has(id, word));
  return words.every((word) => word === id || isFound(word));
}

const columns = (session) => [
  { name: "Request", kind: "wide", cell: describe },
  { name: "Time", kind: "time", cell: ({ time }) => [clock(time), note(day(time))] },
  session.seesOthers && keyColumn,
  { name: "Status", cell: statusPill },
  { name: "Prompt", kind: "number", cell: promptTokens },
  { name: "Output", kind: "number", cell: ({ output }) => whole(output) },
  { name: "Took", kind: "wide", cell: details },
];

function describe({ model, route, id }) {
  return [h("strong", model), " ", h("span.note", route), h("div.note.id", id)];
}

function promptTokens({ prompt, cached }) {
  return [whole(prompt), cached > 0 && note(`${whole(cached)} cached`)];
}

function statusPill({ status }) {
  if (status === CLIENT_LEFT) return pill("client left", "idle");
  return pill(String(status), status < 400 ? "good" : "bad");
}

function details(request) {
  const noticeable = PHASES.filter(({ field }) => request[field] >= 0.5);
  const text = noticeable
    .map(({ name, field }) =>
      `${name.toLowerCase()} ${duration(request[field])}`.replaceAll(" ", "\u00a0"),
    )
    .join(" · ");
  const amounts = Object.fromEntries(PHASES.map(({ colour, field }) => [colour, request[field]]));
  const took = h("strong", duration(request.total_ms));
  return [
    text ? h("div.took", took, meter(amounts, request.total_ms, text)) : took,
    note(text),
    request.status !== CLIENT_LEFT && note(request.error, "fault"),
  ];
}
