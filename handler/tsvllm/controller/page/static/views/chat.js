// A conversation with any model. It lasts while other views are shown, and is stored nowhere.

import { getJson } from "../api.js";
import { h, show } from "../dom.js";
import { empty, failure, placeholder } from "../parts/notices.js";
import { Reply } from "./reply.js";

const NEAR_THE_END_PX = 80;
const chats = new WeakMap(); // one for each session

export async function showChat(root, session, signal) {
  const heading = h("div.heading", h("h1", "Chat"));
  root.replaceChildren(heading, placeholder());
  try {
    const names = await chatModels();
    if (signal.aborted) return;
    if (!names.length)
      return root.replaceChildren(
        heading,
        empty("No model can chat", "Your key has no chat model here."),
      );
    if (!chats.has(session)) chats.set(session, new Chat());
    chats.get(session).showIn(root, names);
  } catch (error) {
    root.replaceChildren(
      heading,
      failure(error, () => showChat(root, session, signal)),
    );
  }
}

// Those that are ready come first, so that the first message starts no load.
async function chatModels() {
  const [listed, { models }] = await Promise.all([getJson("../v1/models"), getJson("api/models")]);
  const modelOf = (name) =>
    models.find((model) => [model.name, ...model.other_names].includes(name));
  const isReady = (name) => modelOf(name)?.state === "ready";
  const names = listed.data.map(({ id }) => id).filter((name) => modelOf(name)?.can_chat ?? true);
  return names.sort((a, b) => isReady(b) - isReady(a));
}

class Chat {
  #messages = [];
  #stopping = null; // an AbortController, while a reply streams
  #model = h("select");
  #system = h("textarea", { rows: 4, placeholder: "None" });
  #temperature = h("input", {
    type: "number",
    min: 0,
    max: 2,
    step: "any",
    placeholder: "The model's own",
  });
  #log = h("div.log", {
    role: "log",
    tabindex: 0,
    "aria-label": "Conversation",
    "aria-live": "off",
  });
  #text = h("textarea", { rows: 1, "aria-label": "Message", placeholder: "Write a message" });
  #button = h("button.primary", "Send");
  #page = this.#build();

  showIn(root, names) {
    const chosen = this.#model.value;
    this.#model.replaceChildren(
      ...names.map((name) => h("option", { value: name, selected: name === chosen }, name)),
    );
    root.replaceChildren(...this.#page);
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#text.focus();
  }

  #build() {
    const onsubmit = (event) => {
      event.preventDefault();
      if (this.#stopping) this.#stopping.abort();
      else this.#send();
    };
    const onkeydown = (event) => {
      if (event.key === "Escape") this.#stopping?.abort();
      if (
        event.key === "Enter" &&
        event.target === this.#text &&
        !event.shiftKey &&
        !event.isComposing
      ) {
        event.preventDefault();
        if (!this.#stopping) this.#send();
      }
    };
    const settings = h(
      "details.card.settings",
      { open: matchMedia("(min-width: 761px)").matches },
      h("summary", "Settings"),
      h("label.field", "System prompt", this.#system),
      h("label.field", "Temperature", this.#temperature),
    );
    const newChat = h("button", { onclick: () => this.#clear() }, "New chat");
    const composer = h("form.composer", { onsubmit, onkeydown }, this.#text, this.#button);
    this.#model.ariaLabel = "Model";
    return [
      h("div.heading", h("h1", "Chat"), h("div.controls", this.#model, newChat)),
      h("div.chat", h("section.card.conversation", this.#log, composer), settings),
    ];
  }

  #clear() {
    this.#stopping?.abort();
    this.#messages = [];
    this.#log.replaceChildren();
    this.#text.focus();
  }

  async #send() {
    const content = this.#text.value.trim();
    if (!content) return;
    const [messages, question, reply] = [
      this.#messages,
      { role: "user", content },
      new Reply(this.#model.value),
    ];
    const system = this.#system.value.trim()
      ? [{ role: "system", content: this.#system.value }]
      : [];
    const temperature = this.#temperature.value ? this.#temperature.valueAsNumber : undefined;
    const article = h("article.reply", reply.draw());
    this.#log.append(h("article.question", content), article);
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#text.value = "";
    this.#stopping = new AbortController();
    this.#button.textContent = "Stop";
    const redraw = onceAFrame(() => this.#followingTheEnd(() => show(article, reply.draw())));
    await reply.receive(
      { messages: [...system, ...messages, question], temperature },
      this.#stopping.signal,
      redraw,
    );
    // Many chat templates refuse two questions in a row, so one with no answer is left out.
    if (reply.answer) messages.push(question, { role: "assistant", content: reply.answer });
    this.#stopping = null;
    this.#button.textContent = "Send";
  }

  // Keeps the newest text in sight, unless the reader has scrolled up.
  #followingTheEnd(change) {
    const log = this.#log;
    const wasAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END_PX;
    change();
    if (wasAtTheEnd) log.scrollTop = log.scrollHeight;
  }
}

function onceAFrame(work) {
  let frame = 0;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(work);
  };
}
