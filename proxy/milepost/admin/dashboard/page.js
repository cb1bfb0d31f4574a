// Follow the admin API, and act on what the user does. `start` is called once every section has been added.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;
const STALE_MS = 3 * REFRESH_MS;
const TYPING_MS = 200;
const PAGE = 15; // rows
const FAILURES = 5; // rows
const FAILURE_SECONDS = 3600; // for which a failed request stays on the page
const BASE = location.pathname.replace(/\/*$/, "/");

// What the user has asked to see. `chains` and `requests` are those lists' offsets. It is kept in the address, for a reload.
const DEFAULT_VIEW = { search: "", pinned: false, chains: 0, chain: "", requests: 0 };
const view = { ...DEFAULT_VIEW };
const sections = [];
const pendingPaths = new Set(); // of the actions under way
let refreshes = 0;
let drawnAt = null;
let typing;

// Add a section at the page's end. `draw` takes the answer from `path` and the stats, and returns a node, or null to hide it.
function addSection(section) {
  sections.push(section);
  byId("board").append(make("section", { hidden: "" }, make("h2", {}, section.title), make("div", { id: section.id })));
}

async function call(path, method = "GET") {
  const key = sessionStorage.getItem("milepost-key");
  const signal = method === "GET" ? AbortSignal.timeout(TIMEOUT_MS) : null; // a drain or a pin waits for its saves
  const response = await fetch(BASE + path, { method, signal, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

// Show a message in one of the alerts, or with none, hide that. A screen reader reads it out whenever its text is set.
function alertWith(id, message) {
  if (byId(id).textContent !== (message ?? "")) byId(id).textContent = message;
  byId(id).hidden = !message;
}

// `name` is the list's offset in `view`.
function drawPager(name, page) {
  const offset = view[name];
  const turn = (label, to, possible) => make("button", { "data-list": name, "data-offset": to, disabled: possible ? null : "" }, label);
  const range = `${whole(offset + 1)}–${whole(offset + page.items.length)} of ${whole(page.total)}`;
  const pager = [quiet(range), turn("Previous", Math.max(offset - PAGE, 0), offset), turn("Next", offset + PAGE, page.next)];
  fill(`${name}-pager`, page.total > PAGE ? pager : []);
}

function drawNow({ stats, running, queue, failures }) {
  alertWith("outage", stats.outage);
  fill("figures", figures(stats));
  const more = (page) => page.next && empty(`and ${whole(page.total - page.items.length)} more`);
  const isIdle = !running.total && !queue.total;
  fill("running", [...running.items.map(runningRow), more(running), isIdle && empty("Nothing is running.")]);
  fill("queue", [...queue.items.map(waitingRow), more(queue)]);
  byId("findings-section").hidden = !stats.findings.length;
  fill("findings", stats.findings.map(finding));
  const recent = failures.items.filter((failure) => stats.now - failure.at < FAILURE_SECONDS);
  byId("failures-section").hidden = !recent.length;
  fill("failures", recent.map(failureRow));
}

function drawFleet({ stats, backends }) {
  const sharing = { shared: `${plural(stats.replicas, "replica")} on Redis`, offline: "Redis is unreachable" };
  byId("summary").textContent = facts(plural(backends.total, "backend"), `steering: ${stats.steer}`, sharing[stats.state], `version ${stats.version}`);
  fill("reuse", chart(byId("reuse").clientWidth, stats, "reuse", (share) => `${Math.round(share * 100)}%`, 1));
  fill("first-token", chart(byId("first-token").clientWidth, stats, "first_token_seconds", duration));
  fill("backends", backends.items.map(backendCard));
}

function drawConversations({ chains }) {
  const shown = inStillOrder("chains", chains.items, PAGE);
  const longest = Math.max(...shown.map((chain) => chain.tokens));
  const none = view.search || view.pinned ? "No conversation matches." : "There are no conversations yet.";
  fill("chains", shown.length ? shown.map((chain) => chainRow("li", chain, longest)) : empty(none));
  drawPager("chains", chains);
}

function drawDetail({ opened, requests, slowest }) {
  byId("detail").hidden = !view.chain;
  if (!view.chain) return;
  const chain = opened.items.find((item) => item.id === view.chain);
  const [slowestTurn] = slowest.items;
  shownItems.set("detail-chain", chain ? [chain] : []);
  byId("detail-title").textContent = `Conversation ${view.chain}`;
  fill("detail-chain", chain ? chainRow("div", chain, chain.tokens) : "Milepost has forgotten it.");
  byId("slowest").hidden = requests.total <= PAGE; // otherwise the list shows it
  fill("slowest", slowestTurn && requestRow(slowestTurn, slowestTurn));
  const rows = slowestTurn ? requests.items.map((request) => requestRow(request, slowestTurn)) : empty("None of the recent requests is of this conversation.");
  fill("requests", rows);
  drawPager("requests", requests);
}

function draw(answers) {
  serverNow = answers.stats.now;
  byId("login").hidden = true;
  byId("board").hidden = false;
  alertWith("notice", null);
  drawNow(answers);
  drawConversations(answers);
  drawDetail(answers);
  drawFleet(answers);
  for (const section of sections) {
    const node = section.draw(answers[`section ${section.id}`], answers.stats);
    byId(section.id).parentElement.hidden = !node;
    fill(section.id, node);
  }
}

async function load() {
  const list = (path, query) => `${path}?${new URLSearchParams({ limit: PAGE, ...query })}`;
  const paths = {
    stats: "stats",
    backends: "backends?limit=1000",
    running: list("running"),
    queue: list("queue"),
    failures: list("failures", { limit: FAILURES }),
    chains: list("chains", { offset: view.chains, search: view.search, pinned: view.pinned }),
  };
  if (view.chain) {
    paths.opened = list("chains", { search: view.chain });
    paths.requests = list("requests", { offset: view.requests, chain: view.chain });
    paths.slowest = list("requests", { limit: 1, slowest: true, chain: view.chain });
  }
  for (const section of sections) paths[`section ${section.id}`] = section.path;
  return Object.fromEntries(await Promise.all(Object.entries(paths).map(async ([name, path]) => [name, await call(path)])));
}

async function refresh() {
  const number = ++refreshes;
  try {
    const answers = await load();
    if (number !== refreshes) return; // a later one, perhaps for another search, is under way
    const overrun = ["chains", "requests"].find((name) => view[name] && answers[name]?.items.length === 0);
    if (overrun) return show({ [overrun]: 0 });
    keepingStill(() => draw(answers));
    drawnAt = Date.now();
  } catch (error) {
    if (number === refreshes) failed(error);
  }
  markStale();
}

function failed(error) {
  if (error.status === 401) {
    byId("login").hidden = false;
    byId("board").hidden = true;
    alertWith("notice", sessionStorage.getItem("milepost-key") ? "That is not the admin key." : null);
    sessionStorage.removeItem("milepost-key");
  } else if (error.status) {
    alertWith("notice", error.message);
  } else if (drawnAt === null) {
    alertWith("notice", "Milepost does not answer. Trying again.");
  }
}

// This goes by the clock, since a Milepost that is frozen gives neither an answer nor an error.
function markStale() {
  const stale = drawnAt !== null && !byId("board").hidden && Date.now() - drawnAt > STALE_MS;
  const message = stale ? `This page is stale: Milepost last answered at ${clock(drawnAt / 1000)}. Trying again.` : null;
  keepingStill(() => alertWith("stale", message));
  byId("board").classList.toggle("stale", stale);
}

function show(changes) {
  Object.assign(view, changes);
  if ("chains" in changes) shownItems.delete("chains"); // the user wants other rows, wherever the pointer is
  const query = new URLSearchParams(Object.entries(view).filter(([name, value]) => value !== DEFAULT_VIEW[name]));
  history.replaceState(null, "", `${location.pathname}${query.size ? "?" : ""}${query}`);
  return refresh();
}

function takeViewFromAddress() {
  const query = new URLSearchParams(location.search);
  const offset = (name) => Math.min(Math.max(parseInt(query.get(name)) || 0, 0), 1e6);
  view.search = (query.get("search") ?? "").slice(0, byId("search").maxLength);
  view.pinned = query.get("pinned") === "true";
  view.chain = query.get("chain")?.match(/^[0-9a-f]{16}$/)?.[0] ?? "";
  view.chains = offset("chains");
  view.requests = offset("requests");
  byId("search").value = view.search;
  byId("pinned").checked = view.pinned;
}

// Change a row that is being kept in its place, and that the next answer may no longer include.
function amendRow(id, changes) {
  Object.assign(shownItems.get("chains")?.find((chain) => chain.id === id) ?? {}, changes);
}

// Return the answer, or null for a refusal. That stays until the next action, since a refresh would wipe it unread.
async function act(path, method) {
  if (pendingPaths.has(path)) return null;
  pendingPaths.add(path);
  keepingStill(() => alertWith("refusal", null));
  try {
    return await call(path, method);
  } catch (error) {
    keepingStill(() => alertWith("refusal", error.message));
    return null;
  } finally {
    pendingPaths.delete(path);
  }
}

async function toggle(path, method) {
  const answer = await act(path, method);
  if (answer?.id) amendRow(answer.id, answer);
  await refresh();
}

function askToDelete(id) {
  const chain = [...(shownItems.get("chains") ?? []), ...(shownItems.get("detail-chain") ?? [])].find((item) => item.id === id);
  byId("confirm-what").textContent = facts(clientOf(chain), chainFacts(chain), chain.bytes && `${size(chain.bytes)} on disk`);
  byId("confirm").dataset.chain = id;
  byId("confirm").showModal();
}

async function openConversation(chain) {
  pointed = null; // the page is about to scroll
  await show({ chain, requests: 0 });
  byId(chain ? "detail-title" : "search").focus({ preventScroll: true });
  if (chain) byId("detail").scrollIntoView();
}

byId("board").addEventListener("click", (event) => {
  const { path, method, list, offset, chain, delete: doomed } = event.target.dataset;
  if (list) return show({ [list]: Number(offset) });
  if (event.detail > 1) return; // the second click of a double click would undo the first
  if (path) toggle(path, method);
  if (doomed) askToDelete(doomed);
  if (chain !== undefined) openConversation(chain);
});

byId("confirm-cancel").addEventListener("click", (event) => event.detail > 1 || byId("confirm").close());
byId("confirm-delete").addEventListener("click", async (event) => {
  if (event.detail > 1) return; // a double click on a row's Delete may end here
  const id = byId("confirm").dataset.chain;
  byId("confirm").close();
  if (await act(`chains/${id}`, "DELETE")) amendRow(id, { deleted: true, pinned: false, bytes: 0 });
  await show(view.chain === id ? { chain: "" } : {});
});

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!/^[ -~]+$/.test(byId("key").value)) return alertWith("notice", "That is not the admin key.");
  sessionStorage.setItem("milepost-key", byId("key").value.trim());
  refresh();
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
  history.replaceState(null, "", location.pathname + location.search);
  byId("login").hidden = true;
}

function start() {
  document.addEventListener("visibilitychange", () => document.hidden || !byId("login").hidden || refresh());
  setInterval(() => document.hidden || markStale(), REFRESH_MS / 2);
  addEventListener("hashchange", takeKeyFromLink);
  takeKeyFromLink();
  takeViewFromAddress();
  follow();
}
