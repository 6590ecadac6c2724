// The Markdown that models write, as elements. HTML stays text, and no image is ever fetched.
// A reply is drawn while it streams, so any text must give something sensible.

import { h } from "../dom.js";

const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( ?\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// Each reader takes the lines of one block off the front of `lines`.
const BLOCKS = [
  [(lines) => FENCE.test(lines[0]), readCode],
  [(lines) => HEADING.test(lines[0]), readHeading],
  [(lines) => RULE.test(lines[0]), (lines) => lines.shift() && h("hr")],
  [(lines) => QUOTE.test(lines[0]), readQuote],
  [(lines) => ITEM.test(lines[0]), readList],
  [(lines) => lines[0].includes("|") && TABLE_RULE.test(lines[1] ?? ""), readTable],
];

export const markdown = (text) => blocks(text.split(/\r\n|[\r\n\u2028\u2029]/), 0);

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [h("p", lines.join("\n"))];
  const found = [];
  while (lines.length) {
    if (lines[0].trim()) found.push((readerFor(lines) ?? readParagraph)(lines, depth + 1));
    else lines.shift();
  }
  return found;
}

const readerFor = (lines) => BLOCKS.find(([starts]) => starts(lines))?.[1];
const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

function readParagraph(lines) {
  const text = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !readerFor(lines))];
  return h("p", inline(text.join("\n")));
}

function readCode(lines) {
  const opening = lines.shift();
  const [, fence] = opening.match(FENCE);
  const code = takeWhile(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  return h(
    "pre",
    { tabindex: 0 },
    h("code", code.map((line) => outdent(line, indentOf(opening))).join("\n")),
  );
}

function readHeading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return h(`h${Math.min(marks.length + 2, 6)}`, inline(text)); // the page has the first two levels
}

function readQuote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line));
  return h(
    "blockquote",
    blocks(
      quoted.map((line) => line.replace(QUOTE, "")),
      depth,
    ),
  );
}

function readList(lines, depth) {
  const [, indent, start] = lines[0].match(ITEM);
  const items = [];
  for (let item; (item = lines[0]?.match(ITEM)) && !item[2] === !start;) {
    const first = lines.shift().slice(item[0].length);
    const more = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    items.push(
      h("li", blocks([first, ...more.map((line) => outdent(line, item[0].length))], depth)),
    );
  }
  return h(start ? "ol" : "ul", { start }, items);
}

function readTable(lines) {
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
  const row = (tag, line) =>
    h(
      "tr",
      cells(line).map((cell) => h(tag, inline(cell.trim()))),
    );
  const [head] = lines.splice(0, 2);
  const body = takeWhile(lines, (line) => line.includes("|"));
  return h(
    "table",
    h("thead", row("th", head)),
    h(
      "tbody",
      body.map((line) => row("td", line)),
    ),
  );
}

// The lengths are bounded, or a long text full of unclosed marks would take minutes.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|[\]#])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{1,999})\]\((?<href>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
    /(?<bare>https?:\/\/[^\s<>()]{0,2000}[\w/])/,
    /(?<bold>\*\*|\b__)(?<strong>\S.{0,999}?)\k<bold>(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<slant>[*_])(?<em>[^\s*_].{0,999}?)(?<!\s)\k<slant>(?!\w)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

function inline(text) {
  const parts = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    parts.push(text.slice(done, match.index), inlineElement(match.groups));
    done = match.index + match[0].length;
  }
  return [...parts, text.slice(done)];
}

function inlineElement({ escaped, code, label, href, bare, strong, del, em }) {
  if (escaped) return escaped;
  if (code) return h("code", code);
  if (href ?? bare)
    return h("a", { href: href ?? bare, target: "_blank", rel: "noreferrer" }, label ?? bare);
  return h(strong ? "strong" : del ? "del" : "em", inline(strong ?? del ?? em));
}
