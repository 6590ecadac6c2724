// Batches of OpenAI's and of Anthropic's API. An admin sees those of every key.

import { download, getJson, postJson } from "../api.js";
import { h } from "../dom.js";
import { dayAndTime, whole } from "../format.js";
import { LiveView } from "../live.js";
import { empty } from "../parts/notices.js";
import {
  ROWS_AT_A_TIME,
  keyColumn,
  meter,
  note,
  pill,
  rowButton,
  showMore,
  table,
} from "../parts/widgets.js";

const PROBLEMS_IN_SIGHT = 3;
const TONES = { completed: "good", failed: "bad", expired: "bad", cancelled: "idle" };

export function showBatches(root, session, signal) {
  let limit = ROWS_AT_A_TIME;

  function actions({ id, key, status, downloads }) {
    const question = `Cancel ${key ? `${key}'s` : "the"} batch ${id}? The results so far are kept.`;
    const cancel = () => confirm(question) && view.act(() => postJson("api/cancel", id));
    const save = ([label, path]) =>
      rowButton(label, id, () =>
        view.act(() => download(`..${path}`, `${id}-${label.toLowerCase()}.jsonl`)),
      );
    return [
      ["validating", "in_progress"].includes(status) && rowButton("Cancel", id, cancel),
      Object.entries(downloads).map(save),
    ];
  }

  const columns = [
    { name: "Batch", kind: "wide", cell: describe },
    session.seesOthers && keyColumn,
    {
      name: "Status",
      cell: ({ status }) => pill(status.replace("_", " "), TONES[status] ?? "busy"),
    },
    { name: "Created", kind: "time", cell: (batch) => dayAndTime(batch.created_at) },
    { name: "Progress", kind: "wide", cell: progress },
    { name: "", kind: "actions", cell: actions },
  ];

  function draw({ batches, total }) {
    if (!total) {
      const advice = "A batch runs when the models have time to spare. Start one with ";
      return empty("No batches yet", advice, h("code", "tsvllm batch FILE --output OUT"), ".");
    }
    const more = showMore(batches.length, total, (rows) => {
      limit = rows;
      view.refresh();
    });
    return h("section.card", table(columns, batches, "id"), more);
  }

  const fetch = () => getJson(`api/batches?limit=${limit}`);
  const view = new LiveView(root, { title: "Batches", fetch, draw, everyMs: 3000, signal });
}

function describe({ id, status, endpoint, model, metadata, problems }) {
  const lines = problems.map((text) => note(text, status === "failed" ? "fault" : "warning"));
  const rest = lines.splice(PROBLEMS_IN_SIGHT);
  return [
    h("div.id", id),
    note([model, endpoint, metadata?.description].filter(Boolean).join(" · ")),
    lines,
    rest.length > 0 && h("details.note", h("summary", `${rest.length} more`), rest),
  ];
}

function progress({ total, succeeded, failed, not_run }) {
  const counts = [
    `${whole(succeeded)} of ${whole(total)} done`,
    failed && `${whole(failed)} failed`,
    not_run && `${whole(not_run)} not run`,
  ];
  const text = counts.filter(Boolean).join(", ");
  return (
    total > 0 && h("div.phases", meter({ output: succeeded, failed }, total, text), note(text))
  );
}
