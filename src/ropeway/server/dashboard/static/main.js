// Polls the server while the tab is visible, and joins the parts.

const POLL_MS = 250;
const RETRY_MS = 1000;
const POLL_TIMEOUT_MS = 10000;
const ENGINE_STATES = {
  live: "Live",
  unloaded: "Not loaded",
  draining: "Shutting down",
  stopped: "The engine has stopped",
};

let recording = new Recording();
let engine = null;
let chosenModel = null; // Until there is one, the server picks a model that is loaded.
let isPaused = false;
const view = { requests: [], nowS: 0, unlistedCount: 0, spanS: 30, selectedId: null, ownIds: new Set() };
let source = null; // The process, the model and the load that the recording is of.
let allMetrics = {};
const chat = new Chat({ onRequest: markAsOwn, onModel: (name) => (chosenModel = name) });

function markAsOwn(id) {
  if (!id || view.ownIds.has(id)) return;
  view.ownIds.add(id);
  view.selectedId = id;
}

function forgetRecording() {
  [recording, engine, source, view.requests, laneNodes] = [new Recording(), null, null, [], new Map()];
  setPaused(false);
}

function setPaused(value) {
  isPaused = value;
  setText(byId("pause"), isPaused ? "Resume" : "Pause");
}

function watch(name) {
  chosenModel = name;
  chat.offer(engine?.models ?? [], name);
}

function draw() {
  const state = recording.latest;
  if (!state) return;
  if (!isPaused) {
    view.requests = recording.requests;
    view.nowS = state.now_s;
    view.unlistedCount = engine?.unlisted_count;
  }
  byId("board").hidden = false;
  byId("board").classList.toggle("no-engine", !engine);
  drawModelChoice(engine?.models ?? [], chosenModel ?? engine?.model);
  drawServed(engine?.models ?? [], chosenModel ?? engine?.model, allMetrics);
  drawModels(recording, view.spanS, Boolean(engine));
  if (!engine) return;
  drawFigures(recording, view, engine.max_in_flight);
  drawKvCache(state);
  drawQueue(state);
  const explainedId = drawDetail(view); // first, since the lanes share the height that it leaves
  drawTimeline({ ...view, explainedId });
}

function setStatus(state, text) {
  byId("status").dataset.state = state;
  setText(byId("status"), text);
}

async function poll() {
  if (document.hidden) return document.addEventListener("visibilitychange", poll, { once: true });
  let state;
  try {
    const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
    const query = new URLSearchParams({ after: engine?.cursor ?? 0, model: chosenModel ?? "", chat: chat.messageName });
    state = await (await call(`dashboard/state?${query}`, { signal })).json();
  } catch (error) {
    if (error.status === 401) return askForKey();
    setStatus("lost", error instanceof Refusal ? error.message : "The server is not answering");
    return setTimeout(poll, RETRY_MS);
  }
  const { model, load_id: loadId, models = [] } = state.timeline ?? {};
  const latestSource = JSON.stringify([state.process_id, model, loadId]);
  if (source && source !== latestSource) {
    forgetRecording(); // Its cursor and its counters were another's.
    return poll();
  }
  setTimeout(poll, POLL_MS);
  [engine, source, allMetrics] = [state.timeline, latestSource, state.metrics];
  if (!models.some(({ name }) => name === chosenModel)) chosenModel = null;
  chat.offer(models, chosenModel ?? model);
  markAsOwn(state.chat_request_id);
  recording.add(withoutOtherEngines(state));
  byId("forget-key").hidden = !sessionStorage.getItem(KEY_ITEM);
  setStatus(engine?.state ?? "live", ENGINE_STATES[engine?.state ?? "live"]);
  draw();
}

/** The repository's cards are for all models, and the rest of the page is for one. */
function withoutOtherEngines(state) {
  const isForAll = (name) => /^(nv|ropeway_sequence)_/.test(name);
  const own = (samples) => samples.filter(({ model }) => model === state.timeline?.model);
  const metrics = Object.entries(state.metrics).map(([name, all]) => [name, isForAll(name) ? all : own(all)]);
  return { ...state, metrics: Object.fromEntries(metrics) };
}

function askForKey(wasRefused = Boolean(sessionStorage.getItem(KEY_ITEM))) {
  sessionStorage.removeItem(KEY_ITEM);
  forgetRecording();
  chat.clear();
  setStatus("locked", "Locked");
  drawModelChoice([]);
  setText(byId("gate-error"), wasRefused ? "The server does not accept that key." : "");
  byId("board").hidden = byId("forget-key").hidden = true;
  byId("gate").hidden = false;
  byId("key").focus();
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey(true); // No header could carry it.
  sessionStorage.setItem(KEY_ITEM, key);
  byId("gate").hidden = true;
  poll();
});

byId("forget-key").addEventListener("click", () => {
  sessionStorage.removeItem(KEY_ITEM);
  location.reload();
});

listenToLanes((id) => {
  view.selectedId = id === view.selectedId ? null : id;
  draw();
});

byId("spans").addEventListener("click", ({ target }) => {
  if (!target.dataset.span) return;
  view.spanS = Number(target.dataset.span);
  for (const button of byId("spans").children) button.setAttribute("aria-pressed", button === target);
  draw();
});

byId("model-choice").addEventListener("change", ({ target }) => watch(target.value));
byId("served-list").addEventListener("click", ({ target }) => watch(target.closest("button")?.value ?? chosenModel));

byId("pause").addEventListener("click", () => {
  setPaused(!isPaused);
  draw();
});

poll();
