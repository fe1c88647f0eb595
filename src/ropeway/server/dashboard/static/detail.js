// Why one request took as long as it did: the one selected, or else the slowest in view.
// Of other callers' requests, the server says too little to explain them.

const ENDINGS = {
  stop: "finished",
  length: "reached its token limit",
  aborted: "left by its client",
  rejected: "turned away by a full queue",
  timed_out: "timed out in the queue",
  closed: "ended by shutdown",
  failed: "failed",
};

const REASONS = {
  waiting: (request) =>
    "in the queue, where " +
    (request.queued_on_arrival ? `it found ${counted(request.queued_on_arrival, "other")}.` : "it found no other.") +
    shortage(request),
  prefill: (request) =>
    `in prefill. Its prompt has ${counted(request.prompt_tokens, "token")}, and the cache held ` +
    `${request.cached_tokens ? count(request.cached_tokens) : "none"} of them.` +
    sharing(request, "prefill"),
  decode: (request) =>
    `generating ${counted(request.completion_tokens, "token")}, at ` +
    `${rate((1000 * (request.completion_tokens - 1)) / request.decode_ms)} a second.` +
    sharing(request, "decode"),
  preempted: (request) =>
    `preempted, having given way ${request.preemptions > 1 ? `${count(request.preemptions)} times` : "once"}.` +
    shortage(request),
};

/** What kept it in the queue. */
function shortage(request) {
  const fullShare = percent(request.batch_full_ms, request.waiting_ms + request.preempted_ms);
  const otherwise = "waited for the next tick or for KV pages, or behind requests that did.";
  if (fullShare === "100%") return " Every place in the batch was taken.";
  if (fullShare === "0%") return ` The batch had a place free, but it ${otherwise}`;
  return ` For ${fullShare} of that, the batch was full. Otherwise it ${otherwise}`;
}

function sharing(request, phase) {
  const sharedMs = request[`${phase}_shared_ms`];
  return sharedMs ? ` For ${duration(sharedMs)}, others’ prompts were being read too.` : "";
}

function stateOf(request) {
  const state = request.outcome ? ENDINGS[request.outcome] : `now ${request.changes.at(-1)[1]}`;
  return `${request.priority} priority, ${state.replace(/now (prefill|decode)/, "now in $1")}`;
}

/** Returns the id of the request that it explains. */
function drawDetail(view) {
  const inView = requestsInView(view).filter((request) => !request.is_foreign);
  const selected = inView.find((request) => request.id === view.selectedId);
  const request = selected ?? greatest(inView, (each) => each.total_ms);
  byId("detail").hidden = !request?.total_ms;
  if (!request?.total_ms) return null;
  const spentMs = (phase) => request[`${phase}_ms`];
  const longest = greatest(PHASES, spentMs);
  setText(byId("detail-title"), selected ? "Selected" : "Slowest in view");
  setText(byId("detail-id"), request.id);
  setText(byId("detail-state"), stateOf(request));
  setText(
    byId("detail-why"),
    `Of its ${duration(request.total_ms)}, it spent ${percent(spentMs(longest), request.total_ms)} ` +
      REASONS[longest](request),
  );
  const shares = PHASES.filter(spentMs).map((phase) => {
    const share = element("i", phase);
    share.style.flexGrow = (100 * spentMs(phase)) / request.total_ms;
    return share;
  });
  byId("detail-bar").replaceChildren(...shares);
  const times = request.preemptions ? ` (${request.preemptions}×)` : "";
  const facts = {
    Waiting: duration(request.waiting_ms),
    Prefill: duration(request.prefill_ms),
    Decode: duration(request.decode_ms),
    Preempted: duration(request.preempted_ms) + times,
    "First token": duration(request.first_token_ms),
    "Longest gap": duration(request.longest_gap_ms),
    "Tokens in, out": `${count(request.prompt_tokens)} → ${count(request.completion_tokens)}`,
    "Mean batch": request.mean_batch?.toFixed(1) ?? NONE,
  };
  byId("detail-facts").replaceChildren(
    ...Object.entries(facts).map(([name, value]) =>
      element("div", "", element("dt", "", name), element("dd", "", value)),
    ),
  );
  return request.id;
}

function greatest(items, measure) {
  return items.reduce((best, item) => (measure(item) > measure(best) ? item : best), items[0]);
}
