// What each model is doing, and how fast the server has been in the last five minutes.

import { getJson, postJson } from "../api.js";
import { h } from "../dom.js";
import {
  NONE,
  clock,
  counted,
  dayAndTime,
  duration,
  memory,
  percent,
  short,
  sum,
  whole,
} from "../format.js";
import { LiveView } from "../live.js";
import { legend, lineChart } from "../parts/charts.js";
import { empty } from "../parts/notices.js";
import { card, note, pill, table, tile } from "../parts/widgets.js";

const TONES = {
  ready: "good",
  loading: "busy",
  rebuilding: "busy",
  draining: "busy",
  failed: "bad",
};

export function showModels(root, session, signal) {
  const isAdmin = session.role === "admin";
  const changing = new Set();

  async function change(model, verb) {
    if (changing.has(model.name)) return;
    changing.add(model.name);
    view.redraw();
    await view.act(() => postJson(`api/${verb}`, { model: model.name }));
    changing.delete(model.name);
    view.redraw();
  }

  function button(model) {
    if (model.remote) return null; // it holds no memory here
    const verb = ["unloaded", "asleep", "failed"].includes(model.state) ? "Load" : "Unload";
    const onclick = () => change(model, verb.toLowerCase());
    // Unlike `disabled`, this leaves the keyboard's focus on the button.
    const busy = changing.has(model.name) && "true";
    return h(
      "button",
      { onclick, "aria-label": `${verb} ${model.name}`, "aria-disabled": busy },
      verb,
    );
  }

  const columns = (models) => [
    { name: "Model", kind: "wide", cell: describe },
    { name: "State", cell: (model) => pill(model.state, TONES[model.state] ?? "idle") },
    isAdmin && {
      name: "Host",
      cell: ({ remote, hosts, devices }) =>
        remote ? [remote, note("remote")] : [hosts.join(", ") || NONE, note(devices.join(", "))],
    },
    isAdmin && { name: "Memory", kind: "number", cell: (model) => memory(model.memory_bytes) },
    { name: "Running", kind: "number", cell: (model) => whole(model.running) },
    { name: "Waiting", kind: "number", cell: (model) => whole(model.waiting) },
    {
      name: "Cache hits",
      kind: "number",
      cell: ({ cache_hit_rate: rate }) => (rate === null ? NONE : percent(rate)),
    },
    models.some((model) => model.tokens_per_step) && {
      name: "Tokens a step",
      kind: "number",
      cell: ({ tokens_per_step: tokens }) => (tokens === null ? NONE : tokens.toFixed(1)),
    },
    isAdmin && { name: "", kind: "actions", cell: button },
  ];
  const draw = ({ models, speeds }) => {
    if (!models.length) return noModels(isAdmin);
    return [
      tiles(models, speeds, isAdmin),
      charts(speeds, isAdmin),
      h("section.card", table(columns(models), models, "name")),
    ];
  };
  const fetch = () => getJson("api/models");
  const view = new LiveView(root, { title: "Models", fetch, draw, everyMs: 2000, signal });
}

function describe(model) {
  const { cause, last_fault, last_fault_at } = model;
  const tone = model.state === "failed" ? "fault" : "warning";
  return [
    h("strong", model.name),
    note(model.other_names.length > 0 && `Also ${model.other_names.join(", ")}`),
    note(model.step),
    note(cause !== last_fault && cause, tone),
    note(last_fault && `Last fault, ${dayAndTime(last_fault_at)}: ${last_fault}`, tone),
  ];
}

function noModels(isAdmin) {
  if (isAdmin) return empty("No models", "Add one with ", h("code", "tsvllm add MODEL"), ".");
  return empty("No models", "None of this server's models is open to your key.");
}

function tiles(models, speeds, isAdmin) {
  const ready = models.filter((model) => model.state === "ready");
  return h(
    "div.tiles",
    tile("Ready", whole(ready.length), `of ${counted(models.length, "model")}`),
    tile("Running", whole(sum(models, (model) => model.running)), "requests now"),
    tile("Waiting", whole(sum(models, (model) => model.waiting)), "requests now"),
    tile(isAdmin ? "Output" : "Your output", short(speeds.at(-1).output_per_s), "tokens a second"),
  );
}

function charts(speeds, isAdmin) {
  const labels = speeds.map((point) => clock(point.at));
  const line = (name, colour, field) => ({ name, colour, values: speeds.map((at) => at[field]) });
  const tokens = [
    line("Prompt", "prompt", "prompt_per_s"),
    line("Output", "output", "output_per_s"),
  ];
  const waits = [line("Slowest", "queue", "ttft_max_ms"), line("Mean", "prompt", "ttft_mean_ms")];
  const chart = (title, series, scale) =>
    card(
      isAdmin ? title : `Your ${title.toLowerCase()}`,
      legend(series),
      lineChart({ labels, series, ...scale }),
    );
  return h(
    "div.pair",
    chart("Tokens a second", tokens, { format: short, leastTop: 10 }),
    chart("Time to first token", waits, { format: duration, leastTop: 100 }),
  );
}
