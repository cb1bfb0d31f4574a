// Build nodes, and change the page without moving what the user is pointing at.

const SVG_TAGS = new Set(["svg", "line", "circle", "polyline", "text", "title"]);
const TOUCH_HOLD_MS = 5000; // a finger does not hover, so its last touch stands in for that
const byId = (id) => document.getElementById(id);

// Children are appended as nodes or text, never as markup. Empty ones, and null attributes, are left out.
function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

const quiet = (...children) => make("span", { class: "quiet" }, ...children);

function table(headings, rows) {
  const row = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell === 0 ? "0" : cell)));
  const body = make("tbody", {}, rows.map((cells) => row("td", cells)));
  return make("div", { class: "table" }, make("table", {}, make("thead", {}, row("th", headings)), body));
}

// Give an element these children. Its nodes are changed in place, so a click, a selection or the focus outlasts a refresh.
function fill(id, children) {
  morphChildren(byId(id), make("div", {}, children));
}

// A node with a `data-key` is matched by that, and any other by its place.
function morphChildren(parent, model) {
  const keyOf = (node) => node?.dataset?.key;
  const keyed = new Map([...parent.childNodes].filter(keyOf).map((node) => [keyOf(node), node]));
  const wanted = [...model.childNodes];
  wanted.forEach((next, index) => {
    const here = parent.childNodes[index] ?? null;
    let node = keyOf(next) ? keyed.get(keyOf(next)) : here;
    keyed.delete(keyOf(next));
    if (node?.nodeName === next.nodeName && keyOf(node) === keyOf(next)) morph(node, next);
    else node = next;
    if (node !== here) parent.insertBefore(node, here);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function morph(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  morphChildren(node, model);
}

// The element under the pointer.
let pointed = null;
let touchTimer;

document.addEventListener("pointerover", (event) => {
  clearTimeout(touchTimer);
  pointed = event.target;
});
document.addEventListener("pointerout", (event) => {
  if (event.pointerType === "touch") touchTimer = setTimeout(() => (pointed = null), TOUCH_HOLD_MS);
  else if (!event.relatedTarget) pointed = null;
});

function isInUse(list) {
  return list.contains(pointed) || list.querySelector(":focus-visible") !== null;
}

// The items that each list shows, by its element's id.
const shownItems = new Map();

// Return the items that a list should show. While it is in use its rows keep their places, and new ones join at its end.
function inStillOrder(id, items, maxRows) {
  let ordered = items;
  if (shownItems.has(id) && isInUse(byId(id))) {
    const latest = new Map([...shownItems.get(id), ...items].map((item) => [item.id, item]));
    ordered = [...latest.values()].slice(0, maxRows);
  }
  shownItems.set(id, ordered);
  return ordered;
}

// Run `draw`, and make up for whatever it adds or removes above the row under the pointer.
function keepingStill(draw) {
  const row = pointed?.closest("[data-key]");
  const top = row?.getBoundingClientRect().top;
  const focused = document.activeElement;
  for (const section of byId("board").children) section.style.paddingTop = "";
  document.body.style.minHeight = "";
  draw();
  if (focused.isConnected && document.activeElement !== focused) focused.focus({ preventScroll: true });
  if (!row?.isConnected || !row.offsetParent) return;

  const shift = () => row.getBoundingClientRect().top - top;
  document.body.style.minHeight = `${Math.ceil(scrollY + shift() + innerHeight)}px`; // room to scroll that far
  scrollBy(0, shift());
  if (shift() < -1) row.closest("#board > *").style.paddingTop = `${-shift()}px`; // the page is at its top already
}
