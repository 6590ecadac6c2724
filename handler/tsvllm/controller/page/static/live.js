// Keeps a view up to date: it fetches, draws, and fetches again while the tab can be seen.

import { h, show } from "./dom.js";
import { banner, failure, placeholder } from "./parts/notices.js";

export class LiveView {
  #root;
  #options;
  #data = null;
  #fetchError = null;
  #actionError = null;
  #fetches = 0;
  #timer = 0;

  // `fetch()` gives the data, from which `draw(data)` makes elements. `controls()` go by the title.
  constructor(root, { title, controls = () => [], fetch, draw, everyMs, signal }) {
    this.#root = root;
    this.#options = { title, controls, fetch, draw, everyMs, signal };
    document.addEventListener("visibilitychange", () => this.refresh(), { signal });
  }

  async refresh() {
    const { fetch, everyMs, signal } = this.#options;
    clearTimeout(this.#timer);
    if (signal.aborted || (document.hidden && this.#data)) return;
    if (!this.#fetches) this.redraw();
    const number = ++this.#fetches;
    const [data, error] = await fetch().then(
      (fresh) => [fresh, null],
      (why) => [this.#data, why],
    );
    if (number !== this.#fetches) return; // a later fetch has overtaken this one
    [this.#data, this.#fetchError] = [data, error];
    this.#timer = setTimeout(() => this.refresh(), everyMs);
    this.redraw();
  }

  // Does what a button asks for. If that fails, the reason stays on show until it is dismissed.
  async act(action) {
    this.#actionError = await action().then(
      () => null,
      (error) => error,
    );
    await this.refresh();
  }

  redraw() {
    const { title, controls, draw } = this.#options;
    show(
      this.#root,
      h("div.heading", h("h1", title), h("div.controls", controls())),
      h("div.banners", this.#banners()),
      this.#data ? draw(this.#data) : this.#withoutData(),
    );
  }

  #withoutData() {
    return this.#fetchError ? failure(this.#fetchError, () => this.refresh()) : placeholder();
  }

  #banners() {
    const dismiss = () => this.act(async () => {});
    return [
      this.#data &&
        this.#fetchError &&
        banner(`${this.#fetchError.message} What you see may be out of date.`),
      this.#actionError &&
        banner(this.#actionError.message, h("button.quiet", { onclick: dismiss }, "Dismiss")),
    ];
  }
}
