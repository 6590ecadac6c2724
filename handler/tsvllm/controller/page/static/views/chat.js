// A conversation with any model. It lasts while other views are shown, and is stored nowhere.
// The log shows just what the next request sends: a question with no answer returns to the box.

import { getJson } from "../api.js";
import { h, show } from "../dom.js";
import { LiveView } from "../live.js";
import { banner, empty } from "../parts/notices.js";
import { note } from "../parts/widgets.js";
import { Reply } from "./reply.js";

const NEAR_THE_END_PX = 30;
const DOUBLE_CLICK_MS = 500;
const chats = new WeakMap(); // one for each session

export function showChat(root, session, signal) {
  if (!chats.has(session)) chats.set(session, new Chat());
  chats.get(session).showIn(root, signal);
}

// Gives each model that can chat by all its names, which are also those of presets and adapters.
async function chatModels() {
  const models = (await getJson("api/models")).models.filter((model) => model.can_chat);
  return new Map(models.flatMap((m) => [m.name, ...m.other_names].map((name) => [name, m])));
}

// The second click of a double click would stop the reply that the first has asked for. Not every
// pointer's clicks are counted in `detail`, so their times are compared too.
function firstClick(work) {
  let last = -Infinity;
  return ({ detail, timeStamp }) => {
    if (detail < 2 && timeStamp - last > DOUBLE_CLICK_MS) work();
    last = timeStamp;
  };
}

class Chat {
  #models = new Map();
  #chosen = "";
  #messages = [];
  #open = null; // the reply that is streaming
  #isFollowing = true;
  #system = h("textarea", { rows: 4, placeholder: "None" });
  #temperature = h("input", { type: "number", step: "any", placeholder: "The model's own" });
  #turns = h("div.turns");
  #log = h("div.log", { role: "log", tabindex: 0, "aria-label": "Conversation" }, this.#turns);
  #text = h("textarea", { rows: 1, "aria-label": "Message", placeholder: "Write a message" });
  #button = h("button.primary", "Send");
  #body = this.#build();

  showIn(root, signal) {
    root.append(h("div.live"), this.#body);
    const controls = (models) =>
      models ? models.size > 0 && this.#controls(models) : note("Listing the models…");
    const draw = (models) =>
      !models.size && empty("No model can chat", "Your key has no chat model here.");
    const options = { title: "Chat", controls, fetch: chatModels, draw, everyMs: 2000, signal };
    new LiveView(root.firstChild, options);
    const stopAtEscape = ({ key }) => key === "Escape" && this.#open?.stop();
    addEventListener("keydown", stopAtEscape, { signal });
    this.#isFollowing = true;
    this.#text.focus();
  }

  #controls(models) {
    const names = [...(this.#models = models).keys()];
    // One that is ready is chosen at first, so that the first message starts no load.
    if (!models.has(this.#chosen))
      this.#chosen = names.find((name) => models.get(name).state === "ready") ?? names[0];
    const option = ([name, { state }]) => {
      const mark = { ready: "loaded", unloaded: "not loaded" }[state] ?? state;
      return h("option", { value: name, selected: name === this.#chosen }, `${name} (${mark})`);
    };
    const onchange = (event) => (this.#chosen = event.target.value);
    return [
      // A list of other names is a new element, or the browser would keep its choice by position.
      h("select", { "aria-label": "Model", "data-id": names, onchange }, [...models].map(option)),
      h("button", { onclick: () => this.#clear() }, "New chat"),
    ];
  }

  #build() {
    this.#button.onclick = firstClick(() => (this.#open ? this.#open.stop() : this.#send()));
    this.#text.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!event.repeat) this.#send();
    };
    this.#log.ariaLive = "off"; // or a screen reader would read each token out
    this.#followTheEnd(this.#log);
    const settings = h(
      "details.card.settings",
      { open: matchMedia("(min-width: 761px)").matches },
      h("summary", "Settings"),
      h("label.field", "System prompt", this.#system),
      h("label.field", "Temperature", this.#temperature),
    );
    const composer = h("div.composer", this.#text, this.#button);
    return h("div.chat", h("section.card.conversation", this.#log, composer), settings);
  }

  // Keeps the newest text in sight, whatever grows or shrinks, until the reader scrolls up.
  #followTheEnd(log) {
    let top = 0;
    log.onscroll = () => {
      const isAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END_PX;
      this.#isFollowing = isAtTheEnd || (this.#isFollowing && log.scrollTop >= top);
      top = log.scrollTop;
    };
    const sizes = new ResizeObserver(() => this.#isFollowing && log.scrollTo(0, log.scrollHeight));
    [log, this.#turns].forEach((each) => sizes.observe(each));
  }

  #clear() {
    this.#open?.stop();
    this.#messages = [];
    this.#turns.replaceChildren();
    this.#text.focus();
  }

  async #send() {
    const content = this.#text.value.trim();
    if (!content || this.#open || !this.#chosen) return;
    const [history, question] = [this.#messages, { role: "user", content }];
    const system = this.#system.value.trim() && { role: "system", content: this.#system.value };
    const messages = [system, ...history, question].filter(Boolean);
    const temperature = this.#temperature.value ? this.#temperature.valueAsNumber : undefined;
    const [asked, article] = [h("article.question", content), h("article.reply")];
    const redraw = () => show(article, reply.draw(this.#models.get(reply.model)));
    const reply = new Reply(this.#chosen, redraw);
    this.#turns.querySelector(".unanswered")?.remove();
    this.#turns.append(asked, article);
    [this.#text.value, this.#button.textContent] = ["", "Stop"];
    [this.#open, this.#isFollowing] = [reply, true];
    await reply.receive({ messages, temperature });
    [this.#open, this.#button.textContent] = [null, "Send"];
    if (reply.answer && !reply.error) {
      history.push(question, { role: "assistant", content: reply.answer });
    } else if (history === this.#messages) {
      asked.remove();
      this.#text.value = [content, this.#text.value].filter(Boolean).join("\n\n");
      article.classList.add("unanswered");
      article.append(this.#whatNext(reply));
    }
  }

  #whatNext({ error, wasStopped }) {
    const button = (text, work) => h("button", { onclick: firstClick(work) }, text);
    const again = button("Send again", () => this.#send());
    const clear = button("Start a new chat", () => this.#clear());
    if (!error)
      return banner(wasStopped ? "You stopped it." : "The model gave no answer.", again, "notice");
    if (!error.isContextFull) return banner(error.message, again);
    if (this.#messages.length)
      return banner("With this message, the conversation is too long for the model.", clear);
    return banner("This message and the system prompt are too long for the model.", again);
  }
}
