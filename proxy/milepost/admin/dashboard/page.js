"use strict";

const REFRESH_MS = 2000;
const CHAINS_SHOWN = 7; // for each backend
const PERIOD = 10; // seconds between points of the timeline
const SVG_TAGS = new Set(["svg", "line", "circle", "polyline", "text", "title"]);
const BASE = location.pathname.replace(/\/*$/, "/");
const byId = (id) => document.getElementById(id);

// Children are appended as nodes or text, never as markup.
function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

// Untouched while nothing has changed, so that selections and focus stay.
function fill(id, children) {
  const next = make("div", {}, children);
  if (next.innerHTML !== byId(id).innerHTML) byId(id).replaceChildren(...next.childNodes);
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const count = (number) => compact.format(number);
const percent = (share) => (share === null ? "–" : `${(share * 100).toFixed(share > 0 && share < 1 ? 1 : 0)}%`);
const words = (name) => name.replaceAll("_", " ");
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

async function call(path, method = "GET") {
  const key = sessionStorage.getItem("milepost-key");
  const response = await fetch(BASE + path, { method, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

function figures(stats) {
  const figure = (label, value) => make("div", { class: "card" }, make("span", { class: "quiet" }, label), make("strong", {}, value));
  return [
    figure("Reuse", percent(stats.reuse)),
    figure("Tokens saved", count(stats.tokens_saved)),
    figure("Time saved", duration(stats.seconds_saved)),
    figure("Prediction error", percent(stats.prediction_error)),
    figure("Requests", count(stats.requests)),
    stats.store_bytes === null ? figure("Waiting", String(stats.waiting)) : figure(`Saved, of ${size(stats.store_budget)}`, size(stats.store_bytes)),
  ];
}

function chart(id, stats, field, label, fixedTop) {
  const [width, height, left, top, bottom] = [byId(id).clientWidth || 400, 116, 48, 10, 96];
  const periods = stats.timeline.filter((period) => period[field] !== null && period.at > stats.now - 3600);
  const end = Math.floor(stats.now / PERIOD) * PERIOD;
  const span = Math.max(end - (periods[0]?.at ?? end), 60);
  const highest = Math.max(...periods.map((period) => period[field]), 0.01);
  const unit = 10 ** Math.floor(Math.log10(highest));
  const most = fixedTop ?? Math.ceil(highest / unit) * unit;
  const points = periods.map((period) => [width - ((end - period.at) / span) * (width - left), bottom - (period[field] / most) * (bottom - top)]);
  const levels = [0, 0.5, 1].flatMap((share) => {
    const y = bottom - share * (bottom - top);
    return [make("line", { class: "grid", x1: left, x2: width, y1: y, y2: y }), make("text", { x: left - 8, y: y + 4, "text-anchor": "end" }, label(share * most))];
  });
  const dots = points.map(([cx, cy], at) => make("circle", { class: "point", cx, cy, r: points.length > 40 ? 1 : 3 }, make("title", {}, label(periods[at][field]))));
  fill(id, make("svg", { height, role: "img", "aria-label": words(field) }, levels,
    make("text", { x: left, y: height - 2 }, `${duration(span)} ago`),
    make("text", { x: width, y: height - 2, "text-anchor": "end" }, "now"),
    make("polyline", { class: "trend", points: points.join(" ") }), dots));
}

function finding(found) {
  const extent = found.backend ?? `${found.count} times, ${count(found.tokens_lost)} tokens read again`;
  return make("div", { class: "card finding" }, make("div", { class: "heading" }, make("h3", {}, found.title), make("span", { class: "quiet" }, extent)), make("p", {}, found.fix));
}

function chainRow(chain, backend, longest) {
  const at = (position) => `${((position / longest) * 100).toFixed(2)}%`;
  const line = (kind, end) => make("line", { class: kind, x1: 0, x2: at(end), y1: 9, y2: 9 });
  const holder = chain.holders.find((each) => each.backend === backend);
  const files = chain.saved.filter((file) => file.backends.includes(backend));
  const reach = Math.max(holder?.tokens ?? 0, ...files.map((file) => file.position));
  const drawing = make("svg", { height: 18, role: "img", "aria-label": `${reach} tokens, ${files.length} saved files` },
    line("cold", reach),
    holder ? [line("held", holder.tokens), line("root", Math.min(chain.root, holder.tokens))] : [],
    (holder?.checkpoints ?? []).map((mark) => make("line", { class: "tick", x1: at(mark), x2: at(mark), y1: 2, y2: 16 }, make("title", {}, `checkpoint at ${mark}`))),
    files.map((file) => make("circle", { class: "file", cx: at(file.position), cy: 9, r: 4.5 }, make("title", {}, `${size(file.bytes)} saved at ${file.position}`))));
  const pin = { "data-path": `chains/${chain.id}/pin`, "data-method": chain.pinned ? "DELETE" : "PUT", "aria-pressed": chain.pinned };
  return make("div", { class: "chain" }, make("code", { title: chain.id }, chain.id.slice(0, 6)), drawing,
    make("span", { class: "length" }, count(reach)), make("button", pin, chain.pinned ? "Unpin" : "Pin"));
}

function backendCard(backend, chains) {
  const longest = Math.max(...chains.map((chain) => chain.tokens), 1);
  const held = chains.filter((chain) => chain.holders.some((holder) => holder.backend === backend.name));
  const saved = chains.filter((chain) => !chain.holders.length && chain.saved.some((file) => file.backends.includes(backend.name)));
  // Side requests are many and short, and would crowd out the conversations.
  const own = [...held, ...saved].sort((a, b) => b.pinned - a.pinned || b.tokens - a.tokens);
  const drained = backend.state.startsWith("drain");
  const action = { "data-path": `backends/${encodeURIComponent(backend.name)}/${drained ? "resume" : "drain"}`, "data-method": "POST" };
  const facts = [
    backend.engine,
    backend.models.join(", "),
    backend.slots ? `${backend.in_flight} of ${plural(backend.slots, "slot")} busy` : `${backend.in_flight} running`,
    backend.prefill_rate && `reads ${count(backend.prefill_rate)} tokens/s`,
  ];
  return make("article", { class: "card backend" },
    make("div", { class: "backend-head" }, make("h3", {}, backend.name), make("span", { class: `tag ${backend.state}` }, backend.state), make("button", action, drained ? "Resume" : "Drain")),
    make("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    own.slice(0, CHAINS_SHOWN).map((chain) => chainRow(chain, backend.name, longest)),
    !own.length && make("p", { class: "quiet" }, "Nothing is cached here yet."),
    own.length > CHAINS_SHOWN && make("p", { class: "quiet" }, `and ${own.length - CHAINS_SHOWN} more`));
}

function miss(request) {
  const time = new Date(request.at * 1000).toLocaleTimeString("en-GB");
  return make("li", { title: request.id }, make("span", { class: "quiet" }, time), make("span", { class: "tag" }, words(request.cause)),
    make("span", {}, request.explanation), make("span", { class: "quiet" }, `${request.model} on ${request.backend}`));
}

function draw(stats, backends, chains, misses) {
  const sharing = { local: "one process", shared: `${plural(stats.replicas, "replica")} on Redis`, offline: "Redis is unreachable" };
  byId("summary").textContent = `${plural(backends.total, "backend")} · ${plural(chains.total, "chain")} · steering: ${stats.steer} · ${sharing[stats.state]}`;
  fill("figures", figures(stats));
  chart("reuse", stats, "reuse", (share) => `${Math.round(share * 100)}%`, 1);
  chart("first-token", stats, "first_token_seconds", duration);
  byId("findings-section").hidden = !stats.findings.length;
  fill("findings", stats.findings.map(finding));
  fill("backends", backends.items.map((backend) => backendCard(backend, chains.items)));
  fill("causes", Object.entries(stats.misses).map(([cause, times]) => make("span", {}, `${words(cause)} ${count(times)}`)));
  fill("misses", misses.items.length ? misses.items.map(miss) : make("li", { class: "quiet empty" }, "Nothing has been read twice."));
}

function say(message) {
  byId("notice").hidden = !message;
  byId("notice").textContent = message;
}

async function refresh() {
  try {
    const answers = await Promise.all(["stats", "backends?limit=1000", "chains?limit=200", "requests?reread=true&limit=8"].map((path) => call(path)));
    [byId("login").hidden, byId("board").hidden] = [true, false];
    say("");
    draw(...answers);
  } catch (error) {
    if (error.status !== 401) return say(error.status ? error.message : "Milepost does not answer. Trying again.");
    [byId("login").hidden, byId("board").hidden] = [false, true];
    say(sessionStorage.getItem("milepost-key") ? "That is not the admin key." : "");
    sessionStorage.removeItem("milepost-key");
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!/^[ -~]+$/.test(byId("key").value)) return say("That is not the admin key.");
  sessionStorage.setItem("milepost-key", byId("key").value.trim());
  refresh();
});

byId("board").addEventListener("click", (event) => {
  const { path, method } = event.target.dataset;
  if (path) call(path, method).then(refresh, (error) => say(error.message));
});

async function follow() {
  if (!document.hidden && byId("login").hidden) await refresh();
  setTimeout(follow, REFRESH_MS);
}

// The link that `milepost serve` prints has the key in its fragment, which a browser sends to no server.
function takeKeyFromLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  sessionStorage.setItem("milepost-key", key);
  history.replaceState(null, "", location.pathname);
  byId("login").hidden = true;
}

addEventListener("hashchange", takeKeyFromLink);
takeKeyFromLink();
follow();
