// One reply of a model in the chat: it streams in, times itself, and can be drawn at any moment.

import { events, post } from "../api.js";
import { h } from "../dom.js";
import { duration, short, whole } from "../format.js";
import { markdown } from "../parts/markdown.js";
import { banner } from "../parts/notices.js";

// A model that is served with no reasoning parser leaves these tags in its text.
const THINKING = /^\s*<think>(.*?)(?:<\/think>(.*))?$/s;

export class Reply {
  #model;
  #content = "";
  #reasoning = "";
  #usage = null;
  #ending = "";
  #error = "";
  #times = { sent: performance.now(), first: 0, last: 0 };
  #isOpen = true;

  constructor(model) {
    this.#model = model;
  }

  get answer() {
    const inline = this.#content.match(THINKING);
    return inline ? (inline[2] ?? "").trimStart() : this.#content;
  }

  async receive(request, signal, onChange) {
    const body = {
      ...request,
      model: this.#model,
      stream: true,
      stream_options: { include_usage: true },
    };
    try {
      for await (const chunk of events(await post("../v1/chat/completions", body, signal))) {
        this.#add(chunk);
        onChange();
      }
    } catch (error) {
      if (signal.aborted) this.#ending = "stopped";
      else this.#error = error.message;
    }
    this.#isOpen = false;
    onChange();
  }

  #add({ error, usage, choices }) {
    if (error) throw new Error(error.message ?? error);
    const { delta, finish_reason } = choices?.[0] ?? {};
    const [content, reasoning] = [
      delta?.content ?? "",
      delta?.reasoning ?? delta?.reasoning_content ?? "",
    ];
    if (content || reasoning) {
      this.#times.last = performance.now();
      this.#times.first ||= this.#times.last;
    }
    this.#content += content;
    this.#reasoning += reasoning;
    this.#usage = usage ?? this.#usage;
    if (finish_reason === "length") this.#ending = "cut at the length limit";
  }

  draw() {
    const reasoning = (this.#reasoning || this.#content.match(THINKING)?.[1] || "").trim();
    const summary = h("summary", this.#isOpen && !this.answer ? "Thinking…" : "Reasoning");
    return [
      h("div.speaker", this.#model),
      reasoning && h("details.reasoning", summary, h("div.markdown", markdown(reasoning))),
      h("div.markdown.answer", markdown(this.answer)),
      this.#isOpen &&
        !this.#times.first &&
        h("div.waiting", { role: "status" }, "Waiting for the model…"),
      this.#error && banner(this.#error),
      !this.#isOpen && h("div.note.timings", this.#timings().filter(Boolean).join(" · ")),
    ];
  }

  #timings() {
    const { sent, first, last } = this.#times;
    const {
      prompt_tokens: prompt,
      completion_tokens: output,
      prompt_tokens_details,
    } = this.#usage ?? {};
    const cached = prompt_tokens_details?.cached_tokens;
    return [
      first && `first token in ${duration(first - sent)}`,
      output > 1 && last > first && `${short((1000 * (output - 1)) / (last - first))} tokens/s`,
      prompt && `${whole(prompt)} tokens in${cached ? ` (${whole(cached)} cached)` : ""}`,
      output && `${whole(output)} out`,
      this.#ending,
    ];
  }
}
