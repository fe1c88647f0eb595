// A lane for each request, oldest at the top, with now at the right edge.

const LANE_PX = { most: 20, leastWithLabel: 10, least: 4 };
const TICK_S = { 10: 2, 30: 5, 120: 20 };

let laneNodes = new Map();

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
  arrange(byId("lanes"), [...laneNodes.values()]);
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
  const name = request.is_foreign ? "other" : request.id.slice(0, 6);
  setText(lane.querySelector(".label span"), isOwn ? "yours" : name);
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
