// The figures, the KV cache, the queue and the repository's models.

const PRIORITIES = ["critical", "high", "normal", "background"];
const MAX_SLOT_CELLS = 96;
const LEAST_QUEUE_SCALE = 8; // or one waiting request would fill its bar

function drawFigures(recording, view, maxInFlight) {
  const now = (name) => total(recording.latest, `ropeway_${name}`);
  const outputRate = (state) =>
    recording.growth("ropeway_generated_tokens_total", {}, state).perSecond;
  setText(byId("output-rate"), rate(outputRate(recording.latest)));
  drawSpark(byId("output-spark"), recording.series(view.spanS, outputRate));
  setText(byId("running"), count(now("requests_running")));
  setText(byId("running-limit"), `of ${count(maxInFlight)}`);
  const running = recording.series(view.spanS, (state) => total(state, "ropeway_requests_running"));
  drawSpark(byId("running-spark"), running, maxInFlight);

  const waitsMs = requestsInView(view)
    .map((request) => request.first_token_ms)
    .filter((ms) => ms !== null)
    .sort((a, b) => a - b);
  setText(byId("first-token"), duration(waitsMs[Math.floor(waitsMs.length / 2)]));
  setText(byId("first-token-note"), waitsMs.length ? `median; worst ${duration(waitsMs.at(-1))}` : "");
  setText(byId("cache-hits"), percent(now("prefix_hit_tokens_total"), now("prefix_query_tokens_total")));
  setText(byId("draft-hits"), percent(now("accepted_tokens_total"), now("drafted_tokens_total")));
  setText(byId("draft-note"), `of ${counted(now("drafted_tokens_total"), "token")}`);
}

function drawKvCache(state) {
  const [pages, used, cached] = ["", "_used", "_cached"].map((kind) =>
    total(state, `ropeway_kv_pages${kind}`),
  );
  setText(byId("kv-total"), `${count(used)} of ${counted(pages, "page")}`);
  for (const [kind, number] of Object.entries({ used, cached, free: pages - used - cached })) {
    setText(byId(`kv-${kind}`), percent(number, pages));
    byId(`kv-${kind}-bar`)?.style.setProperty("width", `${(100 * number) / pages}%`);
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
  const models = recording.latest.metrics.nv_inference_count ?? [];
  byId("repository").hidden = hasEngine && !models.length;
  byId("no-models").hidden = models.length > 0;
  const cards = models.map(({ model, version }) => modelCard(recording, spanS, { model, version }));
  const withSlotsFirst = (a, b) => b.dataset.slots - a.dataset.slots;
  byId("models").replaceChildren(...cards.sort(withSlotsFirst));
}

function modelCard(recording, spanS, labels) {
  const now = (name) => total(recording.latest, `ropeway_sequence_${name}`, labels);
  const grown = (name, state) => recording.growth(`nv_inference_${name}`, labels, state);
  const [slots, used, backlog] = ["slots", "slots_used", "backlog"].map(now);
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
  ];
  const name = element("h3", "", labels.model + (labels.version === "1" ? "" : ` v${labels.version}`));
  const use = element("span", "", slots ? `${count(used)} of ${count(slots)}` : "no slots");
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
