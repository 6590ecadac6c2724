// The latest requests, each with where its time went.

import { getJson } from "../api.js";
import { h } from "../dom.js";
import { NONE, clock, counted, dayAndTime, duration, whole } from "../format.js";
import { LiveView } from "../live.js";
import { legend } from "../parts/charts.js";
import { empty } from "../parts/notices.js";
import { ROWS_AT_A_TIME, card, choice, meter, pill, showMore, table } from "../parts/widgets.js";

const CLIENT_LEFT = 499;
const PHASES = [
  { name: "Model wait", colour: "model-wait", field: "model_wait_ms" },
  { name: "Queue", colour: "queue", field: "queue_ms" },
  { name: "Prompt", colour: "prompt", field: "prompt_ms" },
  { name: "Output", colour: "output", field: "output_ms" },
];
const LISTS = {
  Latest: (requests) => requests,
  Slowest: (requests) => requests.toSorted((a, b) => b.total_ms - a.total_ms),
  Failed: (requests) => requests.filter((request) => request.status >= 400),
};

export function showRequests(root, session, signal) {
  const chosen = { list: "Latest", words: "", paused: false, rows: ROWS_AT_A_TIME };
  const showsKeys = session.role === "admin" && session.name !== "";
  let latest = null;

  function choose(changes) {
    Object.assign(chosen, changes);
    view.redraw();
  }

  const controls = () => [
    h("input", {
      type: "search",
      "aria-label": "Filter",
      placeholder: "Key, model, route or id",
      oninput: (event) => choose({ words: event.target.value }),
    }),
    choice("List", Object.keys(LISTS), chosen.list, (list) => choose({ list })),
    h(
      "button",
      { onclick: () => choose({ paused: !chosen.paused }) },
      chosen.paused ? "Resume" : "Pause",
    ),
  ];

  function draw({ requests }) {
    if (!requests.length)
      return empty("No requests yet", "The last thousand since the server started are shown here.");
    const found = LISTS[chosen.list](requests).filter((request) => matches(request, chosen.words));
    if (!found.length)
      return empty("No such request", `None of the last ${whole(requests.length)} matches.`);
    const more = showMore(found.length - chosen.rows, () =>
      choose({ rows: chosen.rows + 4 * ROWS_AT_A_TIME }),
    );
    const rows = table(columns(showsKeys), found.slice(0, chosen.rows));
    return card(counted(found.length, "request"), legend(PHASES), rows, more);
  }

  const fetch = async () =>
    (latest = chosen.paused && latest ? latest : await getJson("api/requests"));
  const view = new LiveView(root, {
    title: "Requests",
    controls,
    fetch,
    draw,
    everyMs: 3000,
    signal,
  });
  view.refresh();
}

function matches({ id, key, model, route, status }, words) {
  const text = [id, key, model, route, status].join(" ").toLowerCase();
  return words
    .toLowerCase()
    .split(/\s+/)
    .every((word) => text.includes(word));
}

const columns = (showsKeys) => [
  {
    name: "Model",
    kind: "wide",
    cell: ({ model, route, id }) => [h("strong", model), h("div.note", { title: id }, route)],
  },
  { name: "Time", cell: ({ at }) => h("span", { title: dayAndTime(at) }, clock(at)) },
  showsKeys && { name: "Key", cell: ({ key }) => key || NONE },
  { name: "Status", cell: statusPill },
  { name: "Prompt", kind: "number", cell: ({ prompt }) => whole(prompt) },
  { name: "Cached", kind: "number", cell: ({ cached }) => whole(cached) },
  { name: "Output", kind: "number", cell: ({ output }) => whole(output) },
  { name: "Took", kind: "number", cell: ({ total_ms }) => h("strong", duration(total_ms)) },
  { name: "Where the time went", kind: "wide", cell: phases },
];

function statusPill({ status }) {
  if (status === CLIENT_LEFT) return pill("client left", "idle");
  return pill(String(status), status < 400 ? "good" : "bad");
}

function phases(request) {
  const noticeable = PHASES.filter(({ field }) => request[field] >= 0.5);
  const text = noticeable
    .map(({ name, field }) => `${name.toLowerCase()} ${duration(request[field])}`)
    .join(" · ");
  const parts = PHASES.map(({ colour, field }) => [colour, request[field]]);
  return h("div.phases", meter(parts, request.total_ms, text), h("div.note", text));
}
