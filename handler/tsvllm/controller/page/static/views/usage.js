// Requests and tokens over time, and by key, model or day.

import { download, getJson } from "../api.js";
import { h } from "../dom.js";
import { NONE, dayAndTime, percent, short, sum, utcDay, whole } from "../format.js";
import { LiveView } from "../live.js";
import { barChart, legend } from "../parts/charts.js";
import { empty } from "../parts/notices.js";
import { ROWS_AT_A_TIME, card, choice, meter, showMore, table, tile } from "../parts/widgets.js";

const RANGES = { "24 hours": "24h", "7 days": "7d", "30 days": "30d", "1 year": "1y" };
const GROUPS = { Key: "key", Model: "model", "Key and model": "key,model", Day: "day" };
const STEPS = {
  hour: { seconds: 3600, label: dayAndTime },
  day: { seconds: 86400, label: utcDay },
};
const PARTS = [
  { name: "Cached", colour: "cached", of: (row) => row.cached },
  { name: "New prompt", colour: "prompt", of: (row) => row.prompt - row.cached },
  { name: "Output", colour: "output", of: (row) => row.output },
];

const tokensOf = (row) => row.prompt + row.output;

export function showUsage(root, session, signal) {
  const groups = session.role === "admin" && session.name ? Object.keys(GROUPS) : ["Model", "Day"];
  const chosen = { range: "7 days", group: groups[0], rows: ROWS_AT_A_TIME };
  const address = (by) => `api/usage?since=${RANGES[chosen.range]}&by=${by}`;

  function choose(changes) {
    Object.assign(chosen, { rows: ROWS_AT_A_TIME }, changes);
    view.redraw();
    view.refresh();
  }

  async function fetch() {
    const step = chosen.range === "24 hours" ? "hour" : "day";
    const by = GROUPS[chosen.group];
    const overTime = getJson(address(step));
    return Promise.all([
      getJson("api/session"),
      overTime,
      by === step ? overTime : getJson(address(by)),
    ]);
  }

  function groupedCard(report) {
    const rows = inOrder(report);
    const save = () =>
      download(`${address(report.by)}&format=csv`, `usage-by-${report.by.join("-")}.csv`);
    const controls = h(
      "div.controls",
      choice("Group by", groups, chosen.group, (group) => choose({ group })),
      h("button", { onclick: () => view.act(save) }, "Download CSV"),
    );
    const more = showMore(rows.length - chosen.rows, () =>
      choose({ rows: chosen.rows + 4 * ROWS_AT_A_TIME }),
    );
    return card("Breakdown", controls, table(columns(report), rows.slice(0, chosen.rows)), more);
  }

  const view = new LiveView(root, {
    title: session.role === "admin" ? "Usage" : "Your usage",
    controls: () =>
      choice("Period", Object.keys(RANGES), chosen.range, (range) => choose({ range })),
    fetch,
    draw: ([own, overTime, grouped]) => [
      tiles(overTime.rows),
      budgets(own),
      overTime.rows.length
        ? [charts(overTime), groupedCard(grouped)]
        : empty(
            "No usage in this period",
            "Each request is counted here, by its key and its model.",
          ),
    ],
    everyMs: 60_000,
    signal,
  });
  view.refresh();
}

function tiles(rows) {
  const [requests, prompt, cached, output] = ["requests", "prompt", "cached", "output"].map(
    (figure) => sum(rows, (row) => row[figure]),
  );
  const each = (tokens) => (requests ? `${whole(tokens / requests)} a request` : "");
  return h(
    "div.tiles",
    tile("Requests", short(requests)),
    tile("Prompt tokens", short(prompt), each(prompt)),
    tile(
      "From the cache",
      prompt ? percent(cached / prompt) : NONE,
      prompt ? `${short(cached)} tokens` : "",
    ),
    tile("Output tokens", short(output), each(output)),
  );
}

function budgets(session) {
  const budget = ({ span, tokens, used, resets_at }) => {
    const spent = `${whole(used)} of ${whole(tokens)} tokens`;
    return card(
      span === "day" ? "Your budget today" : "Your budget this month",
      h("span.note", `Starts again ${dayAndTime(resets_at)}`),
      h(
        "div.budget",
        meter([[used < tokens ? "prompt" : "failed", Math.min(used, tokens)]], tokens, spent),
        spent,
      ),
    );
  };
  return session.budgets.length > 0 && h("div.pair", session.budgets.map(budget));
}

// A report has no row for an hour or a day in which nothing was used, and a chart needs one.
function charts({ since, until, by: [step], rows }) {
  const { seconds, label } = STEPS[step];
  const numberOf = (date) => Math.floor(Date.parse(date) / 1000 / seconds);
  const byNumber = new Map(rows.map((row) => [numberOf(row[step]), row]));
  const numbers = Array.from(
    { length: numberOf(until) - numberOf(since) + 1 },
    (_, n) => numberOf(since) + n,
  );
  const labels = numbers.map((number) => label(number * seconds));
  const valuesOf = (figure) =>
    numbers.map((number) => (byNumber.has(number) ? figure(byNumber.get(number)) : 0));
  const tokens = PARTS.map((part) => ({ ...part, values: valuesOf(part.of) }));
  const requests = [
    { name: "Requests", colour: "prompt", values: valuesOf((row) => row.requests) },
  ];
  const chart = (series) => barChart({ labels, series, format: short, leastTop: 10 });
  return h(
    "div.pair",
    card(`Tokens by ${step}`, legend(tokens), chart(tokens)),
    card(
      `Requests by ${step}`,
      step === "day" && h("span.note", "Days are in UTC"),
      chart(requests),
    ),
  );
}

function inOrder({ by, rows }) {
  return by[0] === "day" ? rows.toReversed() : rows.toSorted((a, b) => tokensOf(b) - tokensOf(a));
}

function columns({ by, rows }) {
  const title = (word) => word[0].toUpperCase() + word.slice(1);
  const total = sum(rows, tokensOf);
  const most = rows.reduce((highest, row) => Math.max(highest, tokensOf(row)), 0);
  const share = (row) => {
    const text = percent(tokensOf(row) / (total || 1));
    return h(
      "div.share",
      meter(
        PARTS.map((part) => [part.colour, part.of(row)]),
        most,
        text,
      ),
      text,
    );
  };
  return [
    ...by.map((name) => ({
      name: title(name),
      kind: "wide",
      cell: (row) => h("strong", row[name] || NONE),
    })),
    ...["requests", "prompt", "cached", "output"].map((name) => ({
      name: title(name),
      kind: "number",
      cell: (row) => whole(row[name]),
    })),
    { name: "Share of tokens", kind: "wide", cell: share },
  ];
}
