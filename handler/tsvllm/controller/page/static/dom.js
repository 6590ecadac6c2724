// Builds elements. A string always becomes a text node: nothing on this page is parsed as HTML.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onkeydown", "onsubmit"];

const isShown = (value) => value !== false && value !== null && value !== undefined;
const flatten = (children) =>
  children.flat(Infinity).filter((child) => isShown(child) && child !== "");

// h("a.quiet", { href }, "text", child, [more]). The attributes may be left out.
export function h(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes).filter(([, each]) => isShown(each))) {
    if (HANDLERS.includes(name)) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...flatten(children));
  return node;
}

// Gives `parent` these children by changing only what differs, so that the focus, a selection
// and an opened <details> outlast each update.
export function show(parent, ...children) {
  const focused = document.activeElement;
  updateChildren(parent, h("div", flatten(children)));
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true }); // it has moved
}

// An element with a `data-id`, such as a row or its button, is never reused for another id.
// Otherwise a new row would turn the focused button into that of another batch.
function byIdentity(parent) {
  const counts = new Map();
  const entry = (node) => {
    const kind = `${node.nodeName} ${node.dataset?.id}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return [`${counts.get(kind)} ${kind}`, node];
  };
  return new Map([...parent.childNodes].map(entry));
}

function updateChildren(parent, wanted) {
  const [present, children] = [byIdentity(parent), byIdentity(wanted)];
  for (const [identity, node] of present) if (!children.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, child] of children) {
    const kept = present.get(identity);
    if (kept) update(kept, child);
    if (kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? child, next);
  }
}

function update(node, wanted) {
  if (node instanceof Text) {
    if (node.data !== wanted.data) node.data = wanted.data;
  } else {
    updateAttributes(node, wanted);
    updateChildren(node, wanted);
  }
}

function updateAttributes(node, wanted) {
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else if (name === "style")
      node.style.cssText = value; // the page's policy forbids the attribute
    else node.setAttribute(name, value);
  }
  for (const name of HANDLERS) node[name] = wanted[name];
}
