// Requests and tokens over time, and by key, model or day.

import { download, getJson } from "../api.js";
import { h } from "../dom.js";
import { NONE, capitalized, dayAndTime, percent, short, sum, utcDay, whole } from "../format.js";
import { LiveView } from "../live.js";
import { barChart, legend } from "../parts/charts.js";
import { empty } from "../parts/notices.js";
import {
  ROWS_AT_A_TIME,
  budgetMeter,
  card,
  choice,
  meter,
  showMore,
  table,
  tile,
} from "../parts/widgets.js";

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
  const groups = session.seesOthers ? Object.keys(GROUPS) : ["Model", "Day"];
  const chosen = { range: "7 days", group: groups[0], rows: ROWS_AT_A_TIME };
  const address = (by) => `api/usage?since=${RANGES[chosen.range]}&by=${by}`;

  function choose(changes) {
    Object.assign(chosen, { rows: ROWS_AT_A_TIME }, changes);
    if (changes.range) view.reload();
    else view.redraw();
  }

  // Every grouping comes at once, so that a switch between them has nothing to wait for.
  function fetch() {
    const step = chosen.range === "24 hours" ? "hour" : "day";
    const paths = [step, ...groups.map((group) => GROUPS[group])].map(address);
    return Promise.all(["api/session", ...paths].map(getJson));
  }

  function groupedCard(report) {
    const rows = inOrder(report);
    const [from, to] = [report.since, report.until].map((moment) => moment.split("T")[0]);
    const fileName = `usage-by-${report.by.join("-")}-${from}-to-${to}.csv`;
    const save = () => download(`${address(report.by)}&format=csv`, fileName);
    const controls = h(
      "div.controls",
      choice("Group by", groups, chosen.group, (group) => choose({ group })),
      h("button", { onclick: () => view.act(save) }, "Download CSV"),
    );
    const more = showMore(chosen.rows, rows.length, (count) => choose({ rows: count }));
    return card("Breakdown", controls, table(columns(report), rows.slice(0, chosen.rows)), more);
  }

  const draw = ([{ budgets }, overTime, ...grouped]) => [
    tiles(overTime.rows),
    budgets.length > 0 && h("div.pair", budgets.map(budgetCard)),
    overTime.rows.length
      ? [charts(overTime), groupedCard(grouped[groups.indexOf(chosen.group)])]
      : empty("No usage in this period", "Each request is counted here, by its key and its model."),
  ];
  const title = session.role === "admin" ? "Usage" : "Your usage";
  const controls = () =>
    choice("Period", Object.keys(RANGES), chosen.range, (range) => choose({ range }));
  const view = new LiveView(root, { title, controls, fetch, draw, everyMs: 60_000, signal });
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

function budgetCard(budget) {
  const renewal = h("span.note", `Starts again ${dayAndTime(budget.resets_at)}`);
  return card(`Your budget for the ${budget.span}`, renewal, h("div.budget", budgetMeter(budget)));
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
  const total = sum(rows, tokensOf);
  const most = rows.reduce((highest, row) => Math.max(highest, tokensOf(row)), 0);
  const share = (row) => {
    const text = percent(tokensOf(row) / (total || 1));
    const amounts = Object.fromEntries(PARTS.map((part) => [part.colour, part.of(row)]));
    return h("div.share", meter(amounts, most, text), text);
  };
  return [
    ...by.map((name) => ({
      name: capitalized(name),
      kind: "wide",
      cell: (row) => h("strong", row[name] || NONE),
    })),
    ...["requests", "prompt", "cached", "output"].map((name) => ({
      name: capitalized(name),
      kind: "number",
      cell: (row) => whole(row[name]),
    })),
    { name: "Share of tokens", kind: "wide", cell: share },
  ];
}
