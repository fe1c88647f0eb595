// The figures, the KV cache, the queue and the models.

const PRIORITIES = ["critical", "high", "normal", "background"];
const MAX_SLOT_CELLS = 96;
const LEAST_QUEUE_SCALE = 8; // or one waiting request would fill its bar

function drawModelChoice(models, shownName) {
  const label = ({ name, is_loaded: isLoaded }) => [name, isLoaded ? name : `${name} (not loaded)`];
  drawOptions(byId("model-choice"), models.map(label), shownName);
  setText(byId("model-name"), models.length === 1 ? models[0].name : "");
}

/** A row for each language model, which a click watches. `metrics` are those of all. */
function drawServed(models, shownName, metrics) {
  const list = byId("served-list");
  byId("served").hidden = models.length < 2;
  while (list.children.length > models.length) list.lastChild.remove();
  models.forEach((model, index) => {
    const row = list.children[index] ?? list.appendChild(element("button", "", element("span"), element("small")));
    const now = (name) => total({ metrics }, `ropeway_${name}`, { model: model.name });
    const waiting = now("requests_waiting") + now("model_requests_waiting");
    const notes = [
      model.task !== "generation" && model.task,
      model.is_loaded ? `${count(now("requests_running"))} running` : model.has_failed ? "failed to load" : "not loaded",
      waiting && `${count(waiting)} waiting`,
    ];
    row.value = row.title = model.name;
    row.setAttribute("aria-pressed", model.name === shownName);
    setText(row.firstChild, model.name);
    setText(row.lastChild, notes.filter(Boolean).join(" · "));
  });
}

function drawFigures(recording, view, maxInFlight) {
  const outputRate = (state) =>
    recording.growth("ropeway_generated_tokens_total", {}, state).perSecond;
  setText(byId("output-rate"), rate(outputRate(recording.latest)));
  drawSpark(byId("output-spark"), recording.series(view.spanS, outputRate));
  const runningIn = (state) => total(state, "ropeway_requests_running");
  setText(byId("running"), count(runningIn(recording.latest)));
  setText(byId("running-limit"), `of ${count(maxInFlight)}`);
  drawSpark(byId("running-spark"), recording.series(view.spanS, runningIn), maxInFlight);

  const requests = requestsInView(view);
  const begun = requests.filter((request) => request.first_token_ms !== null);
  const waitsMs = begun.map((request) => request.first_token_ms);
  drawMedian("first-token", waitsMs, waitsMs);
  const streams = begun.filter((request) => request.completion_tokens > 1);
  drawMedian(
    "token-gap",
    streams.map((request) => request.decode_ms / (request.completion_tokens - 1)),
    streams.map((request) => request.longest_gap_ms),
  );
  const sum = (field) => begun.reduce((tokens, request) => tokens + request[field], 0);
  drawShare("cache-hits", sum("cached_tokens"), sum("prompt_tokens"));
  const grown = (name) => recording.growth(`ropeway_${name}_tokens_total`, {}, undefined, view.spanS);
  drawShare("draft-hits", grown("accepted").amount, grown("drafted").amount);
}

function drawMedian(id, typicalMs, longestMs) {
  const sorted = typicalMs.toSorted((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  setText(byId(id), duration(sorted.length ? (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2 : null));
  setText(byId(`${id}-note`), sorted.length ? `median; worst ${duration(Math.max(...longestMs))}` : "");
}

function drawShare(id, tokens, ofTokens) {
  setText(byId(id), percent(tokens, ofTokens));
  setText(byId(`${id}-note`), ofTokens ? `of ${counted(ofTokens, "token")}` : "");
}

function drawKvCache(state) {
  const [pages, used, cached] = ["", "_used", "_cached"].map((kind) =>
    total(state, `ropeway_kv_pages${kind}`),
  );
  setText(byId("kv-total"), `${count(used)} of ${counted(pages, "page")}`);
  // Rounded as running sums, so that they add up to 100.
  const [usedShare, filledShare] = [used, used + cached].map((n) => Math.round((100 * n) / (pages || 1)));
  const shares = { used: usedShare, cached: filledShare - usedShare, free: 100 - filledShare };
  for (const [kind, share] of Object.entries(shares)) {
    setText(byId(`kv-${kind}`), `${share}%`);
    byId(`kv-${kind}-bar`)?.style.setProperty("width", `${share}%`);
  }
}

function drawQueue(state) {
  const depths = PRIORITIES.map((priority) => total(state, "ropeway_queue_depth", { priority }));
  const scale = Math.max(LEAST_QUEUE_SCALE, ...depths);
  PRIORITIES.forEach((priority, index) => {
    const row = byId("queue").children[index] ?? byId("queue").appendChild(newQueueRow(priority));
    row.querySelector("i").style.width = `${(100 * depths[index]) / scale}%`;
    setText(row.lastChild, count(depths[index]));
  });
  const depth = total(state, "ropeway_queue_depth");
  setText(byId("queue-note"), depth ? `${count(depth)} waiting` : "empty");
}

function newQueueRow(priority) {
  const meter = element("div", "meter", element("i"));
  const row = element("div", "", element("span", "", priority), meter, element("b"));
  row.dataset.priority = priority;
  return row;
}

function drawModels(recording, spanS, hasEngine) {
  const state = recording.latest;
  // The language model has lanes, so it is listed only while it holds sequences.
  const isListed = ({ model }) =>
    !isLanguageModel(state, model) || ["open", "parked"].some((kind) => total(state, `ropeway_sequence_${kind}`, { model }));
  const models = (state.metrics.nv_inference_count ?? []).filter(isListed);
  byId("repository").hidden = hasEngine && !models.length;
  byId("no-models").hidden = models.length > 0;
  const cards = models.map(({ model, version }) => modelCard(recording, spanS, { model, version }));
  const withSlotsFirst = (a, b) => b.dataset.slots - a.dataset.slots;
  byId("models").replaceChildren(...cards.sort(withSlotsFirst));
}

/** It alone has sequences and no slots. */
function isLanguageModel({ metrics }, model) {
  const has = (name) => metrics[name]?.some((sample) => sample.model === model);
  return has("ropeway_sequence_open") && !has("ropeway_sequence_slots");
}

function modelCard(recording, spanS, labels) {
  const now = (name) => total(recording.latest, `ropeway_sequence_${name}`, labels);
  const grown = (name, state) => recording.growth(`nv_inference_${name}`, labels, state);
  const [slots, used, backlog, open, parked] = ["slots", "slots_used", "backlog", "open", "parked"].map(now);
  const cellCount = Math.min(slots, MAX_SLOT_CELLS);
  const cells = Array.from({ length: cellCount }, (_, index) =>
    element("i", index < (used * cellCount) / slots ? "used" : "free"),
  );
  const spark = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  spark.classList.add("spark");
  drawSpark(spark, recording.series(spanS, (state) => grown("request_success", state).perSecond));
  const batches = grown("exec_count").amount;
  const notes = [
    `${rate(grown("request_success").perSecond)} requests/s`,
    batches && `${(grown("count").amount / batches).toFixed(1)} a batch`,
    backlog && `${count(backlog)} waiting for a slot`,
    parked && `${count(parked)} on disk`,
  ];
  const name = element("h3", "", labels.model + (labels.version === "1" ? "" : ` v${labels.version}`));
  const withoutSlots = open || parked ? `${count(open)} open` : "no slots";
  const use = element("span", "", slots ? `${count(used)} of ${count(slots)}` : withoutSlots);
  const card = element(
    "div",
    "model",
    element("div", "heading", name, use),
    element("div", "slots", ...cells),
    spark,
    element("small", "", notes.filter(Boolean).join(" · ")),
  );
  card.dataset.slots = Math.sign(slots);
  return card;
}
