// Keeps a view up to date: it fetches, draws, and fetches again while the tab can be seen.

import { h, show } from "./dom.js";
import { banner, failure, placeholder } from "./parts/notices.js";

export class LiveView {
  isPaused = false; // it then fetches only when it is asked to
  #root;
  #options;
  #data = null;
  #fetchError = null;
  #outcome = null; // the text and the tone of what came of the last action
  #fetches = 0;
  #timer = 0;

  // `fetch()` gives the data, from which `draw(data)` makes elements. `controls(data)` go by the
  // title, and are drawn also while the data is null.
  constructor(root, options) {
    [this.#root, this.#options] = [root, options];
    const { signal } = options;
    document.addEventListener("visibilitychange", () => this.#poll(), { signal });
    queueMicrotask(() => this.reload()); // by then, the callbacks can refer to this view
  }

  // For a change of what is asked, after which the old data must not stand for the new.
  reload() {
    this.#data = this.#fetchError = null;
    this.redraw();
    this.refresh();
  }

  async refresh() {
    const { fetch, everyMs, signal } = this.#options;
    clearTimeout(this.#timer);
    if (signal.aborted) return;
    const number = ++this.#fetches;
    const [data, error] = await fetch().then(
      (fresh) => [fresh, null],
      (why) => [this.#data, why],
    );
    if (number !== this.#fetches) return; // a later fetch has overtaken this one
    [this.#data, this.#fetchError] = [data, error];
    this.#timer = setTimeout(() => this.#poll(), everyMs);
    this.redraw();
  }

  #poll() {
    if (!document.hidden && !this.isPaused) this.refresh();
  }

  // Does what a button asks for. Its error, or any text that it returns, shows until dismissed.
  async act(action) {
    this.#outcome = await action().then(
      (text) => text && { text, tone: "notice" },
      (error) => ({ text: error.message }),
    );
    this.redraw();
    await this.refresh();
  }

  redraw() {
    const { title, controls, draw } = this.#options;
    show(
      this.#root,
      h("div.heading", h("h1", title), h("div.controls", controls?.(this.#data))),
      h("div.banners", this.#banners()),
      this.#data ? draw(this.#data) : this.#withoutData(),
    );
  }

  #withoutData() {
    return this.#fetchError ? failure(this.#fetchError, () => this.reload()) : placeholder();
  }

  #banners() {
    const again = h("button", { onclick: () => this.refresh() }, "Try again");
    const dismiss = h("button", { onclick: () => this.act(async () => {}) }, "Dismiss");
    const stale = this.#data && this.#fetchError;
    return [
      stale && banner(`${stale.message} What you see may be out of date.`, again),
      this.#outcome && banner(this.#outcome.text, dismiss, this.#outcome.tone),
    ];
  }
}
