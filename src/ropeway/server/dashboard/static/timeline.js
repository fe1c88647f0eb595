// A lane for each request, oldest at the top, with now at the right edge.

const LANE_PX = { most: 20, leastWithLabel: 10, least: 4 };
const TICK_S = { 10: 2, 30: 5, 120: 20 };

let laneNodes = new Map();
let tabStopId = null;

const wasCutShort = (request) => ![null, "stop", "length"].includes(request.outcome);
const wasTurnedAway = (request) => request.outcome === "rejected" && request.total_ms === 0;

function requestsInView({ requests, nowS, spanS }) {
  return requests.filter((request) => (request.ended_s ?? nowS) > nowS - spanS);
}

function drawTimeline(view) {
  const inView = requestsInView(view);
  const candidates = inView.filter((request) => !wasTurnedAway(request));
  const heightPx = byId("lanes").clientHeight;
  const shown = mostRecent(candidates, Math.floor(heightPx / LANE_PX.least), view);
  const lanePx = Math.min(LANE_PX.most, Math.floor(heightPx / shown.length));
  byId("chart").classList.toggle("dense", lanePx < LANE_PX.leastWithLabel);
  byId("lanes").style.setProperty("--lane", `${lanePx}px`);
  laneNodes = new Map(shown.map((request) => [request.id, drawLane(request, view)]));
  const hadFocus = byId("lanes").contains(document.activeElement);
  arrange(byId("lanes"), [...laneNodes.values()]);
  const tabStop = laneNodes.get(tabStopId) ?? laneNodes.get(view.explainedId) ?? byId("lanes").lastChild;
  for (const lane of laneNodes.values()) lane.tabIndex = lane === tabStop ? 0 : -1;
  if (hadFocus) tabStop?.focus({ preventScroll: true });
  byId("no-requests").hidden = shown.length > 0;
  drawAxis(view.spanS);

  const notes = [
    [candidates.length - shown.length, "earlier not shown"],
    [view.unlistedCount, "more waiting"],
    [inView.length - candidates.length, "turned away by a full queue"],
  ];
  const said = notes.filter(([number]) => number > 0).map(([n, text]) => `${count(n)} ${text}`);
  setText(byId("lanes-note"), said.join(" · "));
}

/** The lanes are one stop for Tab, and the arrow keys move among them. */
function listenToLanes(onChoice) {
  const lanes = byId("lanes");
  const idAt = (event) => event.target.closest(".lane")?.dataset.id;
  let pressedId;
  // A lane may move from under the pointer before the button comes up. A scroll makes no click.
  lanes.addEventListener("pointerdown", (event) => (pressedId = idAt(event)));
  lanes.addEventListener("click", (event) => onChoice(event.detail ? pressedId : idAt(event)));
  lanes.addEventListener("focusin", (event) => {
    tabStopId = idAt(event);
    for (const lane of lanes.children) lane.tabIndex = lane === event.target ? 0 : -1;
  });
  lanes.addEventListener("keydown", (event) => {
    const { previousSibling: ArrowUp, nextSibling: ArrowDown } = event.target;
    const next = { ArrowUp, ArrowDown, Home: lanes.firstChild, End: lanes.lastChild }[event.key];
    if (next !== undefined) event.preventDefault();
    next?.focus();
  });
}

/** The one being explained, the open ones and those that ended last, still in order of arrival. */
function mostRecent(requests, limit, { nowS, explainedId }) {
  const endS = (request) => (request.id === explainedId ? nowS + 1 : (request.ended_s ?? nowS));
  const byEnd = requests.toSorted((a, b) => endS(b) - endS(a));
  const kept = new Set(byEnd.slice(0, limit));
  return requests.filter((request) => kept.has(request));
}

function drawLane(request, { nowS, spanS, selectedId, explainedId, ownIds }) {
  const lane = laneNodes.get(request.id) ?? newLane(request);
  const isOwn = ownIds.has(request.id);
  lane.classList.toggle("mine", isOwn);
  lane.classList.toggle("explained", request.id === explainedId);
  const name = isOwn ? "yours" : request.is_foreign ? "other" : request.id.slice(0, 6);
  setText(lane.querySelector(".label span"), name);
  lane.setAttribute("aria-pressed", request.id === selectedId);
  lane.title = `${name}, ${stateOf(request)}`;
  lane.setAttribute("aria-label", lane.title);

  const place = (timeS) => Math.max(0, 100 * (1 - (nowS - timeS) / spanS));
  const endS = request.ended_s ?? nowS;
  const bars = request.changes
    .map(([fromS, phase], index) => [phase, place(fromS), place(request.changes[index + 1]?.[0] ?? endS)])
    .filter(([, from, to]) => to > from);
  if (wasCutShort(request)) bars.push(["cut", place(endS), place(endS)]);
  const nodes = bars.map(([kind, from, to]) => {
    const bar = element("i", kind);
    bar.style.left = `${from}%`;
    bar.style.width = `${to - from}%`;
    return bar;
  });
  lane.lastChild.replaceChildren(...nodes);
  return lane;
}

function newLane({ id, priority }) {
  const tag = element("em", "", priority === "normal" ? "" : priority);
  const label = element("span", "label", element("span"), tag);
  const lane = element("button", "lane", label, element("span", "track"));
  Object.assign(lane.dataset, { id, priority });
  return lane;
}

function drawAxis(spanS) {
  const ticks = [];
  for (let agoS = spanS - TICK_S[spanS]; agoS >= 0; agoS -= TICK_S[spanS]) {
    const tick = element("span", "", element("small", "", agoS ? `−${agoS} s` : "now"));
    tick.style.left = `${100 * (1 - agoS / spanS)}%`;
    ticks.push(tick);
  }
  byId("axis").replaceChildren(...ticks);
}
