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
  const wanted = h("div", flatten(children));
  updateChildren(parent, wanted);
}

function updateChildren(node, wanted) {
  const present = [...node.childNodes];
  const children = [...wanted.childNodes];
  present.slice(children.length).forEach((extra) => extra.remove());
  children.forEach((child, index) =>
    present[index] ? update(present[index], child) : node.append(child),
  );
}

function update(node, wanted) {
  if (node.nodeName !== wanted.nodeName) {
    node.replaceWith(wanted);
  } else if (node instanceof Text) {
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
