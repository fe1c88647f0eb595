// What the page remembers of the states that it has polled. All are of one load of one model,
// and times are its server's.

const PHASES = ["waiting", "prefill", "decode", "preempted"];
const HISTORY_S = 125;
const MAX_ENDED_REQUESTS = 5000;
const RATE_WINDOW_S = 3;

/** The sum of a metric's samples, of those with these labels. */
function total(state, name, labels = {}) {
  const wanted = Object.entries(labels);
  return (state.metrics[name] ?? [])
    .filter((sample) => wanted.every(([label, value]) => sample[label] === value))
    .reduce((sum, sample) => sum + sample.value, 0);
}

class Recording {
  /** The last state, and one from each second before it. */
  states = [];
  #ended = new Map();
  #open = [];

  get latest() {
    return this.states.at(-1);
  }

  add({ timeline, ...state }) {
    if (this.states.length > 1 && this.latest.now_s - this.states.at(-2).now_s < 1) this.states.pop();
    this.states.push(state);
    this.states = this.states.filter((each) => each.now_s > state.now_s - HISTORY_S);

    const requests = timeline?.requests ?? [];
    const isOpen = (request) => request.ended_s === null;
    this.#open = requests.filter(isOpen);
    for (const request of requests) if (!isOpen(request)) this.#ended.set(request.id, request);
    for (const [id, request] of this.#ended) {
      const isOld = request.ended_s < state.now_s - HISTORY_S;
      if (isOld || this.#ended.size > MAX_ENDED_REQUESTS) this.#ended.delete(id);
    }
  }

  /** In order of arrival. */
  get requests() {
    return [...this.#ended.values(), ...this.#open].sort((a, b) => a.number - b.number);
  }

  /** How much a counter grew in the seconds up to a state, and how fast. */
  growth(name, labels, state = this.latest, windowS = RATE_WINDOW_S) {
    const before = this.states.find((each) => each.now_s >= state.now_s - windowS);
    const amount = Math.max(0, total(state, name, labels) - total(before, name, labels));
    return { amount, perSecond: amount && amount / (state.now_s - before.now_s) };
  }

  /** Points for `drawSpark`. */
  series(spanS, read) {
    const startS = this.latest.now_s - spanS;
    return this.states
      .filter((state) => state.now_s >= startS)
      .map((state) => [(state.now_s - startS) / spanS, read(state)]);
  }
}
