// One reply of a model in the chat: it streams in, times itself, and can be drawn at any moment.

import { errorOf, events, post, postJson } from "../api.js";
import { h } from "../dom.js";
import { duration, short, whole } from "../format.js";

// A model that is served with no reasoning parser leaves these tags in its text.
const THINKING = /^\s*<think>(.*?)(?:<\/think>(.*))?$/s;
const PARSER_PATIENCE_MS = 5000;

// The server parses Markdown into a tree. If it cannot, the text is shown as it is.
const unparsed = (text) => [["div", { class: "unparsed" }, [text]]];
const parse = (text) =>
  postJson("api/markdown", text, AbortSignal.timeout(PARSER_PATIENCE_MS)).catch(() =>
    unparsed(text),
  );
const element = (node) => (Array.isArray(node) ? h(node[0], node[1], node[2].map(element)) : node);

export class Reply {
  error = null;
  #onChange;
  #stopping = new AbortController();
  #content = "";
  #reasoningField = "";
  #trees = { answer: [], reasoning: null };
  #usage = {};
  #wasCut = false;
  #times = { sent: performance.now(), first: 0, last: 0 };
  #isOpen = true;

  constructor(model, onChange) {
    [this.model, this.#onChange] = [model, onChange];
  }

  get answer() {
    const inline = this.#content.match(THINKING);
    return inline ? (inline[2] ?? "").trimStart() : this.#content.trim() && this.#content;
  }

  get #reasoning() {
    return (this.#reasoningField || this.#content.match(THINKING)?.[1] || "").trim();
  }

  get wasStopped() {
    return this.#stopping.signal.aborted;
  }

  stop() {
    this.#stopping.abort();
  }

  async receive(request) {
    const streaming = { model: this.model, stream: true, stream_options: { include_usage: true } };
    const drawing = this.#drawWhileOpen();
    try {
      const body = { ...request, ...streaming };
      const reply = await post("../v1/chat/completions", body, this.#stopping.signal);
      for await (const chunk of events(reply)) this.#add(chunk);
    } catch (error) {
      this.error = this.wasStopped ? null : error;
    }
    this.#isOpen = false;
    await drawing;
    this.#trees.reasoning = this.#reasoning && (await parse(this.#reasoning));
    this.#onChange();
  }

  // The pause grows with the text, so that a long reply takes no more of the server's time.
  async #drawWhileOpen() {
    for (let parsed = ""; this.#isOpen || parsed !== this.answer;) {
      if (parsed !== this.answer) this.#trees.answer = await parse((parsed = this.answer));
      if (!this.#isOpen) continue;
      this.#onChange();
      await new Promise((done) => setTimeout(done, 80 + parsed.length / 50));
    }
  }

  #add({ error, usage, choices }) {
    if (error) throw errorOf(error.message ? error : { message: error });
    const { delta, finish_reason } = choices?.[0] ?? {};
    const content = delta?.content ?? "";
    const reasoning = delta?.reasoning ?? delta?.reasoning_content ?? "";
    if (content || reasoning) {
      this.#times.last = performance.now();
      this.#times.first ||= this.#times.last;
    }
    this.#content += content;
    this.#reasoningField += reasoning;
    this.#usage = usage ?? this.#usage;
    this.#wasCut ||= finish_reason === "length";
  }

  // `status` is the model's row, as the server last gave it.
  draw(status) {
    const summary = h("summary", this.#isOpen && !this.answer ? "Thinking…" : "Reasoning");
    const reasoning = (this.#trees.reasoning || unparsed(this.#reasoning)).map(element);
    const isWaiting = this.#isOpen && !this.#times.first;
    return [
      h("div.speaker", this.model),
      this.#reasoning && h("details.reasoning", summary, h("div.markdown", reasoning)),
      h("div.markdown.answer", this.#trees.answer.map(element)),
      isWaiting && h("div.waiting", this.#whyWaiting(status ?? {})),
      !this.#isOpen && h("div.note.timings", this.#timings().filter(Boolean).join(" · ")),
    ];
  }

  #whyWaiting({ state = "ready", step, last_load_s }) {
    const soFar = `${whole((performance.now() - this.#times.sent) / 1000)} s so far.`;
    if (state === "ready") return `Waiting for the model: ${soFar}`;
    const doing = state === "rebuilding" ? "Restarting the model" : "Loading the model";
    const guess = last_load_s
      ? `Its last load took ${whole(last_load_s)} s.`
      : "This can take minutes.";
    return `${doing}${step ? ` (${step})` : ""}: ${soFar} ${guess}`;
  }

  #timings() {
    const { sent, first, last } = this.#times;
    const { prompt_tokens: prompt, completion_tokens: output } = this.#usage;
    const cached = this.#usage.prompt_tokens_details?.cached_tokens;
    return [
      first && `first token in ${duration(first - sent)}`,
      output > 1 && last > first && `${short((1000 * (output - 1)) / (last - first))} tokens/s`,
      prompt && `${whole(prompt)} tokens in${cached ? ` (${whole(cached)} cached)` : ""}`,
      output && `${whole(output)} out`,
      this.#wasCut && "cut at the length limit",
      this.wasStopped && "stopped",
    ];
  }
}
