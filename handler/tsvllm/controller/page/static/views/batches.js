// Batches, from the routes that OpenAI's client uses. An admin sees those of every key.

import { download, getJson, post } from "../api.js";
import { h } from "../dom.js";
import { dayAndTime, whole } from "../format.js";
import { LiveView } from "../live.js";
import { empty } from "../parts/notices.js";
import { meter, pill, table } from "../parts/widgets.js";

const LISTED = 100;
const TONES = { completed: "good", failed: "bad", expired: "bad", cancelled: "idle" };

export function showBatches(root, session, signal) {
  const showsKeys = session.role === "admin" && session.name !== "";
  const button = (text, batch, action) =>
    h("button", { "aria-label": `${text}: ${batch.id}`, onclick: () => view.act(action) }, text);

  function actions(batch) {
    const isOwn = !showsKeys || batch.key === session.name; // only its owner may read a file
    const save = (text, file) =>
      file &&
      isOwn &&
      button(text, batch, () =>
        download(`../v1/files/${file}/content`, `${batch.id}-${text.toLowerCase()}.jsonl`),
      );
    const cancel = async () => {
      if (confirm(`Cancel ${batch.id}? The results so far are kept.`))
        await post(`../v1/batches/${batch.id}/cancel`);
    };
    const canCancel = ["validating", "in_progress"].includes(batch.status);
    return [
      canCancel && button("Cancel", batch, cancel),
      save("Errors", batch.error_file_id),
      save("Results", batch.output_file_id),
    ];
  }

  const columns = [
    { name: "Batch", kind: "wide", cell: describe },
    showsKeys && { name: "Key", cell: (batch) => batch.key },
    {
      name: "Status",
      cell: ({ status }) => pill(status.replace("_", " "), TONES[status] ?? "busy"),
    },
    { name: "Created", cell: (batch) => dayAndTime(batch.created_at) },
    { name: "Progress", kind: "wide", cell: progress },
    { name: "", kind: "actions", cell: actions },
  ];

  function draw({ data, has_more }) {
    if (!data.length) {
      const command = h("code", "tsvllm batch FILE --output OUT");
      return empty(
        "No batches yet",
        "A batch runs when the models have time to spare. Start one with ",
        command,
        ".",
      );
    }
    return h(
      "section.card",
      table(columns, data),
      has_more && h("footer.note", `These are the latest ${LISTED}.`),
    );
  }

  const fetch = () => getJson(`../v1/batches?limit=${LISTED}${showsKeys ? "&all_keys=true" : ""}`);
  const view = new LiveView(root, { title: "Batches", fetch, draw, everyMs: 3000, signal });
  view.refresh();
}

function describe({ id, status, endpoint, model, metadata, errors }) {
  const problem = errors?.data?.[0];
  return [
    h("div.id", id),
    h("div.note", [model, endpoint, metadata?.description].filter(Boolean).join(" · ")),
    problem &&
      h(
        status === "failed" ? "div.note.fault" : "div.note.warning",
        problem.message,
      ),
  ];
}

function progress({ request_counts }) {
  const { total = 0, completed = 0, failed = 0 } = request_counts ?? {};
  if (!total) return null;
  const text = `${whole(completed)} of ${whole(total)} done${failed ? `, ${whole(failed)} failed` : ""}`;
  return h(
    "div.phases",
    meter(
      [
        ["output", completed],
        ["failed", failed],
      ],
      total,
      text,
    ),
    h("div.note", text),
  );
}
