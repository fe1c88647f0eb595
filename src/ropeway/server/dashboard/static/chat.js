// The chat box. It is a client like any other, and its conversation lives only in this tab.

const CHAT_MAX_TOKENS = 512;

class Chat {
  /** A model without a template continues each message by itself. */
  hasTemplate = true;
  model = null;
  #messages = [];
  #running = null;
  #onRequest;

  constructor(onRequest) {
    this.#onRequest = onRequest;
    byId("chat-form").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else if (byId("chat-input").value.trim()) this.#send(byId("chat-input").value);
    });
    byId("chat-input").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#running) byId("chat-form").requestSubmit();
    });
    byId("chat-clear").addEventListener("click", () => this.clear());
  }

  clear() {
    this.#running?.abort();
    this.#messages = [];
    byId("chat-log").replaceChildren();
  }

  async #send(text) {
    const [log, input, messages] = [byId("chat-log"), byId("chat-input"), this.#messages];
    const question = { role: "user", content: text };
    const [reasoning, answer] = [element("p", "reasoning"), element("p", "assistant")];
    log.append(element("p", "user", text), reasoning, answer);
    log.scrollTop = log.scrollHeight;
    input.value = "";
    this.#running = new AbortController();
    setText(byId("chat-send"), "Stop");
    try {
      for await (const event of events(await this.#ask([...messages, question]))) {
        if (event.error) throw new Error(event.error.message);
        const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
        const { text: continuation, delta = {} } = event.choices[0];
        reasoning.textContent += delta.reasoning_content ?? "";
        answer.textContent += continuation ?? delta.content ?? "";
        if (isFollowing) log.scrollTop = log.scrollHeight;
      }
    } catch (error) {
      if (error.name !== "AbortError") {
        answer.after(element("p", "error", error.message));
        log.scrollTop = log.scrollHeight;
        input.value ||= text;
      }
    }
    if (answer.textContent) messages.push(question, { role: "assistant", content: answer.textContent });
    else answer.remove();
    this.#running = null;
    setText(byId("chat-send"), "Send");
  }

  async #ask(messages) {
    const [path, prompt] = this.hasTemplate
      ? ["v1/chat/completions", { messages }]
      : ["v1/completions", { prompt: messages.at(-1).content }];
    const priority = byId("chat-priority").value;
    const response = await call(path, {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ ...prompt, model: this.model, priority, max_tokens: CHAT_MAX_TOKENS, stream: true }),
      signal: this.#running.signal,
    });
    this.#onRequest(response.headers.get("x-request-id"));
    return response;
  }
}
