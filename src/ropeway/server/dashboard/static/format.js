// The scripts are joined into one module, in the order that page.py lists them.
// Text reaches the page only through text nodes, so nothing is ever read as markup.

const byId = (id) => document.getElementById(id);
const NONE = "–";

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that a selection in it survives a refresh. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes `nodes` the children, moving as few as it can so that focus and clicks survive. */
function arrange(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

/** `options` are [value, label]. They change in place, or a list that is open would close. */
function drawOptions(select, options, chosen) {
  select.hidden = options.length < 2;
  select.length = options.length;
  options.forEach(([value, label], index) => {
    select.options[index].value = value;
    setText(select.options[index], label);
  });
  if (select.value !== chosen) select.value = chosen;
}

const count = (value) => Math.round(value).toLocaleString("en");
const counted = (value, noun) => `${count(value)} ${noun}${Math.round(value) === 1 ? "" : "s"}`;
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : NONE);
const rate = (value) => (value > 0 && value < 10 ? value.toFixed(1) : count(value));

function duration(ms) {
  if (ms === null || ms === undefined) return NONE;
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  const seconds = Math.round(ms / 1000);
  if (seconds < 100) return `${(ms / 1000).toFixed(1)} s`;
  return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

/** `points` are [x, value], with x from 0 to 1. */
function drawSpark(svg, points, top = Math.max(...points.map(([, value]) => value))) {
  svg.setAttribute("viewBox", "0 0 1 1");
  svg.setAttribute("preserveAspectRatio", "none");
  const line = points.map(([x, value]) => `${x},${1 - value / (top || 1)}`);
  const area = points.length ? [`${points[0][0]},1`, ...line, `${points.at(-1)[0]},1`] : [];
  const shapes = Object.entries({ polygon: area, polyline: line }).map(([tag, corners]) => {
    const shape = document.createElementNS(svg.namespaceURI, tag);
    shape.setAttribute("points", corners.join(" "));
    return shape;
  });
  svg.replaceChildren(...shapes);
}
