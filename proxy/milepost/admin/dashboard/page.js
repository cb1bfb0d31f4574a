"use strict";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;
const STALE_MS = 3 * REFRESH_MS;
const TYPING_MS = 200;
const PAGE = 15; // rows
const PERIOD = 10; // seconds between points of the timeline
const SVG_TAGS = new Set(["svg", "line", "circle", "polyline", "text", "title"]);
const BASE = location.pathname.replace(/\/*$/, "/");
const WAITS_FOR = {
  slot: "Waits for a free slot on",
  kv_pool: "Waits for running requests to leave room in the KV pool of",
  admission: "Waits so that conversations in progress stay in the cache of",
  probe: "Waits while the store tests the slot files of",
  model: "Waits for its turn to have the model loaded:",
};
const byId = (id) => document.getElementById(id);

// What the user has asked to see. `chains` and `requests` are those lists' offsets.
const view = { search: "", pinned: false, chains: 0, chain: "", requests: 0 };
let refreshes = 0;
let drawnAt = null;
let typing;

// Children are appended as nodes or text, never as markup.
function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

// Untouched while nothing has changed, so that selections stay. The focus moves to the button that does the same.
function fill(id, children) {
  const next = make("div", {}, children);
  if (next.innerHTML === byId(id).innerHTML) return;
  const purpose = ({ dataset, textContent }) => dataset.path ?? dataset.chain ?? textContent;
  const focused = byId(id).contains(document.activeElement) && purpose(document.activeElement);
  byId(id).replaceChildren(...next.childNodes);
  [...byId(id).querySelectorAll("button")].find((button) => purpose(button) === focused)?.focus({ preventScroll: true });
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const count = (number) => compact.format(number);
const whole = (number) => number.toLocaleString("en");
const facts = (...parts) => parts.filter(Boolean).join(" · ");
const percent = (share) => (share === null ? "–" : `${(share * 100).toFixed(share > 0 && share < 1 ? 1 : 0)}%`);
const words = (name) => name.replaceAll("_", " ");
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

function clock(seconds) {
  const time = new Date(seconds * 1000);
  return time.toDateString() === new Date().toDateString() ? time.toLocaleTimeString("en-GB") : time.toLocaleString("en-GB");
}

function duration(seconds) {
  if (seconds < 0) return `-${duration(-seconds)}`;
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
  const signal = method === "GET" ? AbortSignal.timeout(TIMEOUT_MS) : null; // a drain or a pin waits for its saves
  const response = await fetch(BASE + path, { method, signal, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

function figures(stats) {
  const figure = (label, value, note) => make("div", { class: "card" }, make("span", {}, label), make("strong", {}, value), make("span", { class: "quiet" }, note));
  return [
    figure("Reused", percent(stats.reuse), `${count(stats.tokens_reused)} tokens in all`),
    figure("Milepost's gain", count(stats.tokens_saved), "tokens, compared with direct"),
    figure("Time gained", duration(stats.seconds_saved), "of prefill"),
    figure("Prediction error", percent(stats.prediction_error), "of prompt tokens"),
    figure("Requests", count(stats.requests), `${whole(stats.waiting)} waiting`),
    stats.store_bytes !== null && figure("Slot files", size(stats.store_bytes), `of ${size(stats.store_budget)}`),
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

const chainLink = (id) => make("button", { class: "link", "data-chain": id, title: `Show the requests of ${id}` }, id.slice(0, 8));
const empty = (message) => make("li", { class: "quiet" }, message);
const eventRow = (when, tag, ...rest) => make("li", { class: "event" }, make("span", { class: "quiet" }, when), make("span", { class: `tag ${tag}` }, words(tag)), ...rest);

function track(chain, longest) {
  const at = (position) => `${((position / longest) * 100).toFixed(2)}%`;
  const line = (kind, end) => make("line", { class: kind, x1: 0, x2: at(end), y1: 9, y2: 9 });
  const held = Math.max(0, ...chain.holders.map((holder) => holder.tokens));
  const marks = new Set(chain.holders.flatMap((holder) => holder.checkpoints));
  return make("svg", { height: 18, role: "img", "aria-label": `${chain.tokens} tokens, ${plural(chain.saved.length, "saved file")}` },
    line("cold", chain.tokens), line("held", held), line("root", Math.min(chain.root, held)),
    [...marks].map((mark) => make("line", { class: "tick", x1: at(mark), x2: at(mark), y1: 2, y2: 16 }, make("title", {}, `checkpoint at ${mark}`))),
    chain.saved.map((file) => make("circle", { class: "file", cx: at(file.position), cy: 9, r: 4.5 }, make("title", {}, `${size(file.bytes)} saved at ${file.position}`))));
}

function chainRow(tag, chain, longest) {
  const pin = { "data-path": `chains/${chain.id}/pin`, "data-method": chain.pinned ? "DELETE" : "PUT", "aria-pressed": chain.pinned };
  const known = facts(chain.last_used ? clock(chain.last_used) : "not used since the start", chain.model, chain.backend, chain.tenant,
    chain.requests && plural(chain.requests, "request"), chain.pinned_until && `pinned until ${clock(chain.pinned_until)}`);
  return make(tag, { class: "chain" }, chainLink(chain.id),
    chain.tokens ? track(chain, longest) : make("span", { class: "quiet" }, "not cached"),
    make("span", { class: "facts quiet" }, known),
    make("span", { class: "length" }, chain.tokens && count(chain.tokens)), make("button", pin, chain.pinned ? "Unpin" : "Pin"));
}

function backendCard(backend) {
  const drained = backend.state.startsWith("drain");
  const action = { "data-path": `backends/${encodeURIComponent(backend.name)}/${drained ? "resume" : "drain"}`, "data-method": "POST" };
  const busy = backend.slots ? `${backend.in_flight} of ${plural(backend.slots, "slot")} busy` : `${backend.in_flight} running`;
  return make("article", { class: "card backend" },
    make("div", { class: "backend-head" }, make("h3", {}, backend.name), make("span", { class: `tag ${backend.state}` }, backend.state), make("button", action, drained ? "Resume" : "Drain")),
    make("p", { class: "quiet" }, facts(backend.engine, backend.models.join(", "), busy, plural(backend.conversations, "conversation"),
      backend.prefill_rate && `${count(backend.prefill_rate)} tokens/s prefill`)));
}

function waitingRow(waiting) {
  const request = facts(waiting.id, waiting.model, waiting.tenant, waiting.prompt_tokens && `${count(waiting.prompt_tokens)} tokens`);
  return eventRow(duration(waiting.seconds), waiting.reason, make("span", {}, `${WAITS_FOR[waiting.reason]} ${waiting.backend}.`), make("span", { class: "quiet" }, request));
}

function missRow(request) {
  return eventRow(clock(request.at), request.cause, make("span", {}, request.explanation),
    make("span", { class: "quiet" }, `${request.model} on ${request.backend} `, chainLink(request.chain)));
}

function requestRow(request) {
  const reuse = request.actual_reuse === null ? `about ${whole(request.predicted_reuse)}` : whole(request.actual_reuse);
  const outcome = facts(`${reuse} of ${whole(request.prompt_tokens)} tokens reused`, request.tokens_saved && `gain ${whole(request.tokens_saved)}`,
    request.first_token_seconds !== null && `first token in ${duration(request.first_token_seconds)}`, request.steps.join(", "));
  return eventRow(clock(request.at), request.cause ?? "hit", make("span", {}, outcome), make("span", { class: "quiet" }, facts(request.backend, request.id)),
    request.tokens_lost && make("p", { class: "quiet" }, `${request.explanation} ${request.fix ?? ""}`));
}

// `name` is the list's offset in `view`.
function pager(name, page) {
  const offset = view[name];
  const turn = (label, to, possible) => make("button", { "data-list": name, "data-offset": to, ...(possible ? {} : { disabled: "" }) }, label);
  const range = `${whole(offset + 1)}–${whole(offset + page.items.length)} of ${whole(page.total)}`;
  fill(`${name}-pager`, page.total <= PAGE ? [] : [make("span", { class: "quiet" }, range), turn("Previous", Math.max(offset - PAGE, 0), offset), turn("Next", offset + PAGE, page.next)]);
}

function drawFleet({ stats, backends, queue, misses }) {
  const sharing = { local: "one process", shared: `${plural(stats.replicas, "replica")} on Redis`, offline: "Redis is unreachable" };
  byId("summary").textContent = facts(plural(backends.total, "backend"), `steering: ${stats.steer}`, sharing[stats.state]);
  fill("figures", figures(stats));
  chart("reuse", stats, "reuse", (share) => `${Math.round(share * 100)}%`, 1);
  chart("first-token", stats, "first_token_seconds", duration);
  byId("findings-section").hidden = !stats.findings.length;
  fill("findings", stats.findings.map(finding));
  byId("queue-section").hidden = !queue.total;
  byId("queue-count").textContent = queue.next ? `the first ${queue.items.length} of ${whole(queue.total)}` : "";
  fill("queue", queue.items.map(waitingRow));
  fill("backends", backends.items.map(backendCard));
  fill("causes", Object.entries(stats.misses).map(([cause, times]) => make("span", {}, `${words(cause)} ${count(times)}`)));
  fill("misses", misses.items.length ? misses.items.map(missRow) : empty("Nothing has been read twice."));
}

function drawConversations({ chains, opened, requests }) {
  const longest = Math.max(...chains.items.map((chain) => chain.tokens));
  const none = view.search || view.pinned ? "No conversation matches." : "There are no conversations yet.";
  fill("chains", chains.items.length ? chains.items.map((chain) => chainRow("li", chain, longest)) : empty(none));
  pager("chains", chains);
  byId("detail").hidden = !view.chain;
  if (!view.chain) return;
  const chain = opened.items.find((each) => each.id === view.chain);
  byId("detail-title").textContent = `Conversation ${view.chain}`;
  fill("detail-chain", chain ? chainRow("div", chain, chain.tokens) : "Milepost has forgotten it.");
  fill("requests", requests.items.length ? requests.items.map(requestRow) : empty("None of the recent requests is of this conversation."));
  pager("requests", requests);
}

function say(message) {
  byId("notice").hidden = !message;
  byId("notice").textContent = message;
}

// A refusal stays until the next action, since a refresh would wipe a notice before it had been read.
async function act(path, method) {
  byId("refusal").hidden = true;
  try {
    await call(path, method);
  } catch (error) {
    byId("refusal").textContent = error.message;
    byId("refusal").hidden = false;
  }
  await refresh();
}

// This goes by the clock, since a Milepost that is frozen gives neither an answer nor an error.
function markStale() {
  const stale = drawnAt !== null && !byId("board").hidden && Date.now() - drawnAt > STALE_MS;
  const message = stale ? `This page is stale: Milepost last answered at ${clock(drawnAt / 1000)}. Trying again.` : "";
  if (byId("stale").textContent !== message) byId("stale").textContent = message;
  byId("stale").hidden = !stale;
  byId("board").classList.toggle("stale", stale);
}

async function load() {
  const list = (path, query) => `${path}?${new URLSearchParams({ limit: PAGE, ...query })}`;
  const paths = {
    stats: "stats",
    backends: "backends?limit=1000",
    queue: list("queue"),
    misses: "requests?reread=true&limit=8",
    chains: list("chains", { offset: view.chains, search: view.search, pinned: view.pinned }),
    ...(view.chain && { opened: list("chains", { search: view.chain }), requests: list("requests", { offset: view.requests, chain: view.chain }) }),
  };
  return Object.fromEntries(await Promise.all(Object.entries(paths).map(async ([name, path]) => [name, await call(path)])));
}

async function refresh() {
  const number = ++refreshes;
  try {
    const answers = await load();
    if (number !== refreshes) return; // a later one, perhaps for another search, is under way
    const overrun = ["chains", "requests"].find((name) => view[name] && answers[name]?.items.length === 0);
    if (overrun) return show({ [overrun]: 0 });
    [byId("login").hidden, byId("board").hidden] = [true, false];
    say("");
    drawFleet(answers);
    drawConversations(answers);
    drawnAt = Date.now();
  } catch (error) {
    if (number === refreshes) failed(error);
  }
  markStale();
}

function failed(error) {
  if (error.status === 401) {
    [byId("login").hidden, byId("board").hidden] = [false, true];
    say(sessionStorage.getItem("milepost-key") ? "That is not the admin key." : "");
    sessionStorage.removeItem("milepost-key");
  } else if (error.status || drawnAt === null) {
    say(error.status ? error.message : "Milepost does not answer. Trying again.");
  }
}

function show(changes) {
  Object.assign(view, changes);
  return refresh();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!/^[ -~]+$/.test(byId("key").value)) return say("That is not the admin key.");
  sessionStorage.setItem("milepost-key", byId("key").value.trim());
  refresh();
});

byId("board").addEventListener("click", async (event) => {
  const { path, method, list, offset, chain } = event.target.dataset;
  if (path) act(path, method);
  if (list) show({ [list]: Number(offset) });
  if (chain === undefined) return;
  await show({ chain, requests: 0 });
  byId(chain ? "detail-title" : "search").focus({ preventScroll: true });
  if (chain) byId("detail").scrollIntoView();
});

byId("search").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => show({ search: byId("search").value, chains: 0 }), TYPING_MS);
});
byId("pinned").addEventListener("change", () => show({ pinned: byId("pinned").checked, chains: 0 }));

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

document.addEventListener("visibilitychange", () => document.hidden || !byId("login").hidden || refresh());
setInterval(() => document.hidden || markStale(), REFRESH_MS / 2);
addEventListener("hashchange", takeKeyFromLink);
takeKeyFromLink();
follow();
