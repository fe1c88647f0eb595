// The chat box. It is a client like any other, and its conversation lives only in this tab.

const CHAT_MAX_TOKENS = 512;
const CONNECTION_LOST = "The connection to the server was lost.";
const PLAIN_WORDS = {
  context_length_exceeded: "That is past the model’s maximum context length. Shorten it, or clear the conversation.",
  queue_full: "The server is too busy to take this. Try again in a moment.",
  admission_timeout: "It waited too long for its turn. Try again, or raise its priority.",
  shutting_down: "The server is shutting down.",
  invalid_api_key: "The server no longer accepts your key.",
};

class Chat {
  /** What the latest message is called, until its request's id is known. */
  messageName = "";
  /** By the name that a request gives: the model, or for an adapter the one that it adapts. */
  #models = new Map();
  #name = null;
  #messages = [];
  #running = null;
  #listeners;

  constructor(listeners) {
    this.#listeners = listeners;
    byId("chat-form").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else if (byId("chat-input").value.trim()) this.#send(byId("chat-input").value);
    });
    // The second click of a double one would land on Stop.
    byId("chat-send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    byId("chat-input").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#running) byId("chat-form").requestSubmit();
    });
    byId("chat-clear").addEventListener("click", () => this.clear());
    byId("chat-model").addEventListener("change", ({ target }) => {
      this.#name = target.value;
      listeners.onModel(this.#models.get(this.#name).name);
    });
  }

  /** Lists the models that generate text, and turns to the one that is watched if that does. */
  offer(models, watchedName) {
    const generating = models.filter(({ task }) => task === "generation");
    this.#models = new Map(generating.flatMap((model) => [model.name, ...model.adapters].map((name) => [name, model])));
    const names = [...this.#models.keys()];
    if (this.#models.get(this.#name)?.name !== watchedName) {
      this.#name = [watchedName, this.#name, names[0]].find((name) => this.#models.has(name));
    }
    drawOptions(byId("chat-model"), names.map((name) => [name, name]), this.#name);
    byId("chat").hidden = !names.length && !byId("chat-log").children.length;
  }

  clear() {
    this.#running?.abort();
    this.#messages = [];
    byId("chat-log").replaceChildren();
  }

  async #send(text) {
    const [log, input, messages] = [byId("chat-log"), byId("chat-input"), this.#messages];
    const question = { role: "user", content: text };
    const [reasoning, answer] = [element("p", "reasoning"), element("div", "assistant")];
    const note = (kind, words) => {
      answer.after(element("p", kind, words));
      log.scrollTop = log.scrollHeight;
    };
    log.append(element("p", "user", text), reasoning, answer);
    log.scrollTop = log.scrollHeight;
    input.value = "";
    this.#running = new AbortController();
    setText(byId("chat-send"), "Stop");
    let content = "";
    try {
      let ending = null;
      for await (const event of events(await this.#ask([...messages, question]))) {
        if (event.error) throw new Refusal(200, event.error);
        const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
        const { text: continuation, delta = {}, finish_reason: reason } = event.choices[0];
        reasoning.textContent += delta.reasoning_content ?? "";
        content += continuation ?? delta.content ?? "";
        answer.replaceChildren(...markdown(content));
        ending ??= reason;
        if (isFollowing) log.scrollTop = log.scrollHeight;
      }
      if (!ending) throw new Error("The stream ended early.");
      if (ending === "length") note("note", `Cut short: it reached ${CHAT_MAX_TOKENS} tokens, or the end of the context.`);
    } catch (error) {
      if (error.name === "AbortError") note("note", "Stopped.");
      else {
        note("error", error instanceof Refusal ? (PLAIN_WORDS[error.code] ?? error.message) : CONNECTION_LOST);
        input.value ||= text;
      }
    }
    if (content) messages.push(question, { role: "assistant", content });
    else answer.remove();
    [this.#running, this.messageName] = [null, ""];
    setText(byId("chat-send"), "Send");
  }

  async #ask(messages) {
    const model = this.#models.get(this.#name);
    if (!model) throw new Refusal(0, { message: "This server has no model that generates text." });
    this.#listeners.onModel(model.name); // Its lane is with its model's.
    // A model without a template continues each message by itself.
    const [path, prompt] = model.has_chat_template
      ? ["v1/chat/completions", { messages }]
      : ["v1/completions", { prompt: messages.at(-1).content }];
    const priority = byId("chat-priority").value;
    this.messageName = crypto.getRandomValues(new Uint32Array(4)).join("-");
    const response = await call(path, {
      method: "POST",
      headers: { "content-type": "application/json", "x-dashboard-chat": this.messageName },
      body: JSON.stringify({ ...prompt, model: this.#name, priority, max_tokens: CHAT_MAX_TOKENS, stream: true }),
      signal: this.#running.signal,
    });
    this.#listeners.onRequest(response.headers.get("x-request-id"));
    return response;
  }
}
