// The Markdown that models write, as nodes. HTML stays text, and an image is only a link to it.

const MAX_NESTING = 8;
const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^#{1,6} +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]+)\]\((?<url>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)\)/,
    /(?<![\w*])\*\*(?<strong>\S(?:.*?\S)??)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.*?[^\s*_])??)\k<mark>(?![\w*])/,
    /~~(?<del>\S.*?)~~/,
  ].map(({ source }) => source).join("|"),
  "g",
);

function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_NESTING) return [element("p", "", lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const from = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(from, at);
  };
  const unindented = (line, width) => line.slice(Math.min(width, line.search(/\S|$/)));
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) at++;
    else if ((match = line.match(FENCE))) {
      at++;
      const code = takeWhile((next) => !next.trim().startsWith(match[2]));
      at++;
      nodes.push(element("pre", "", element("code", "", code.map((each) => unindented(each, match[1].length)).join("\n"))));
    } else if ((match = line.match(HEADING))) {
      at++;
      nodes.push(element("h3", "", ...inline(match[1])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", "", ...blocks(quoted, depth + 1)));
    } else if ((match = line.match(ITEM))) {
      at++;
      const [marker, indent, number] = match;
      const rest = takeWhile((next) => !next.trim() || next.search(/\S/) > indent.length);
      const own = [line.slice(marker.length), ...rest.map((each) => unindented(each, marker.length))];
      const tag = number ? "ol" : "ul";
      if (nodes.at(-1)?.localName !== tag) nodes.push(Object.assign(element(tag), number && { start: Number(number) }));
      nodes.at(-1).append(element("li", "", ...blocks(own, depth + 1)));
    } else if (startsTable()) {
      at += 2;
      const rows = takeWhile((next) => next.includes("|"));
      nodes.push(element("table", "", tableRow("th", line), ...rows.map((row) => tableRow("td", row))));
    } else {
      const paragraph = takeWhile((next) => next.trim() && !startsBlock(next) && !startsTable());
      nodes.push(element("p", "", ...inline(paragraph.join("\n"))));
    }
  }
  return nodes;
}

function tableRow(tag, line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", "", ...cells.map((cell) => element(tag, "", ...inline(cell.trim()))));
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), inlineNode(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function inlineNode({ escaped, code, label, url, ...spans }) {
  if (escaped) return escaped;
  if (code) return element("code", "", code);
  if (url) return Object.assign(element("a", "", label), { href: url, title: url, target: "_blank", rel: "noreferrer" });
  const tag = ["strong", "em", "del"].find((name) => spans[name]);
  return element(tag, "", ...inline(spans[tag]));
}
