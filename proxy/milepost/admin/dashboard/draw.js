// Turn the admin API's answers into nodes.

const PERIOD = 10; // seconds between points of the timeline
const MAX_JOINED_SECONDS = 60; // points that lie further apart have a gap between them
const MIN_SPARED_SECONDS = 0.05; // less than this, either way, is shown as none
const WAITS_FOR = {
  slot: (backend) => `Waits for a free slot on ${backend}.`,
  kv_pool: (backend) => `Waits for running requests to leave room in the KV pool of ${backend}.`,
  admission: (backend) => `Waits so that conversations in progress stay in the cache of ${backend}.`,
  probe: (backend) => `Waits while the store tests the slot files of ${backend}.`,
  model: (backend) => `Waits for its turn to have the model loaded: ${backend}.`,
  backend: () => "Held until a backend can serve it.",
};
const PHASES = {
  preparing: "Getting its cache ready.",
  prefilling: "Reading the prompt.",
  writing: "Writing the reply.",
  running: "The engine is working on it.",
  stuck: "The engine is frozen.",
};

const tag = (kind, text = words(kind)) => make("span", { class: `tag ${kind}` }, text);
const empty = (message) => make("li", { class: "quiet" }, message);
const clientOf = (item) => item.client ?? "Unknown client";
const chainLink = (id) => make("button", { class: "link", "data-chain": id, title: `Show the requests of ${id}` }, id.slice(0, 8));
const eventRow = (key, when, label, ...rest) => make("li", { class: "event", "data-key": key }, quiet(when), label, ...rest);
const spared = (seconds) => duration(Math.abs(seconds) < MIN_SPARED_SECONDS ? 0 : seconds);

function figures(stats) {
  const figure = (kind, label, value, note) => make("div", { class: `card ${kind}` }, make("span", {}, label), make("strong", {}, value), quiet(note));
  const { seconds, since } = stats.total;
  const hasRestarted = stats.total.requests > stats.requests;
  const sparedNote = since === null ? "compared with a direct connection" : facts(`since ${day(since)}, compared with direct`, hasRestarted && `${spared(stats.seconds_saved)} since the last start`);
  return [
    figure(seconds <= -MIN_SPARED_SECONDS ? "spared loss" : "spared", "Waiting spared", spared(seconds), sparedNote),
    figure("", "Tokens reused", percent(stats.reuse), `${count(stats.tokens_saved)} more than direct`),
    figure("", "Requests served", count(stats.requests), `${whole(stats.failed)} failed · ${whole(stats.waiting)} waiting`),
    stats.store_bytes !== null && figure("", "Saved on disk", size(stats.store_bytes), `of ${size(stats.store_budget)}`),
  ];
}

// Split the timeline into runs of periods that follow each other.
function runsOf(periods) {
  const runs = [];
  for (const period of periods) {
    const previous = runs.at(-1)?.at(-1);
    if (!previous || period.at - previous.at > MAX_JOINED_SECONDS) runs.push([]);
    runs.at(-1).push(period);
  }
  return runs;
}

function chart(width, stats, field, label, fixedTop) {
  const [height, left, top, bottom] = [116, 56, 10, 96];
  const periods = stats.timeline.filter((period) => period[field] !== null && period.at > stats.now - 3600);
  const end = Math.floor(stats.now / PERIOD) * PERIOD;
  const span = Math.max(Math.ceil((end - (periods[0]?.at ?? end)) / 60) * 60, 60);
  const highest = Math.max(...periods.map((period) => period[field]), 0.01);
  const unit = 10 ** Math.floor(Math.log10(highest));
  const most = fixedTop ?? Math.ceil(highest / unit) * unit;
  const x = (period) => width - ((end - period.at) / span) * (width - left);
  const y = (value) => bottom - (value / most) * (bottom - top);

  const levels = [0, most / 2, most].flatMap((value) => [
    make("line", { class: "grid", x1: left, x2: width, y1: y(value), y2: y(value) }),
    make("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  const lines = runsOf(periods).map((run) => make("polyline", { class: "trend", points: run.map((period) => [x(period), y(period[field])]).join(" ") }));
  const radius = periods.length > 40 ? 1.5 : 3;
  const dots = periods.map((period) => make("circle", { class: "point", cx: x(period), cy: y(period[field]), r: radius }, make("title", {}, `${clock(period.at)}: ${label(period[field])}`)));
  return make("svg", { height, role: "img", "aria-label": words(field) }, levels,
    make("text", { x: left, y: height - 2 }, `${span / 60} min ago`),
    make("text", { x: width, y: height - 2, "text-anchor": "end" }, "now"),
    lines, dots);
}

function finding(found) {
  const extent = found.backend ?? facts(found.client, `${found.count} times`, `${count(found.tokens_lost)} tokens read again`);
  return make("div", { class: "card finding" }, make("div", { class: "heading" }, make("h3", {}, found.title), quiet(extent)), make("p", {}, found.fix));
}

const about = (request, backend) => quiet(facts(request.user, request.client, request.tenant, request.prompt_tokens && `${count(request.prompt_tokens)} tokens`, backend));

function runningRow(request) {
  let state = make("span", {}, PHASES[request.phase]);
  if (request.progress !== null) {
    const left = request.seconds_left !== null && `about ${duration(Math.ceil(request.seconds_left))} left`;
    const done = `${Math.floor(request.progress * 100)}% of ${count(request.prompt_tokens - request.reused_tokens)} new tokens`;
    state = make("span", { class: "progress" }, make("progress", { value: request.progress, "aria-label": "Prefill" }), make("span", {}, facts(done, left)));
  }
  return eventRow(null, duration(Math.floor(request.seconds)), tag(request.phase), state, about(request, request.backend));
}

function waitingRow(request) {
  const label = request.reason === "backend" ? tag("held") : tag("waiting");
  return eventRow(null, duration(Math.floor(request.seconds)), label, make("span", {}, WAITS_FOR[request.reason](request.backend)), about(request));
}

function failureRow(failure) {
  const label = tag("failed", failure.status === 200 ? "broke off" : `error ${failure.status}`);
  return eventRow(null, clock(failure.at), label, make("span", { title: `Request ${failure.id}` }, failure.explanation), quiet(facts(failure.client, failure.backend, failure.path)));
}

function track(chain, longest) {
  const at = (position) => `${((position / longest) * 100).toFixed(2)}%`;
  const line = (kind, end) => make("line", { class: kind, x1: 0, x2: at(end), y1: 9, y2: 9 });
  const held = Math.max(0, ...chain.holders.map((holder) => holder.tokens));
  const marks = new Set(chain.holders.flatMap((holder) => holder.checkpoints));
  return make("svg", { height: 18, role: "img", "aria-label": `${chain.tokens} tokens, ${plural(chain.saved.length, "saved file")}` },
    line("cold", chain.tokens), line("held", held), line("root", Math.min(chain.root, held)),
    [...marks].map((mark) => make("line", { class: "tick", x1: at(mark), x2: at(mark), y1: 3, y2: 15 }, make("title", {}, `checkpoint at ${whole(mark)}`))),
    chain.saved.map((file) => make("circle", { class: "file", cx: at(file.position), cy: 9, r: 4.5 }, make("title", {}, `${size(file.bytes)} saved at ${whole(file.position)}`))));
}

function chainFacts(chain) {
  const lastUse = chain.last_used ? ago(chain.last_used) : "not used since the start";
  const pinEnd = chain.pinned_until && `pinned until ${clock(chain.pinned_until)}`;
  return facts(lastUse, chain.turns && plural(chain.turns, "turn"), chain.started && `began ${clock(chain.started)}`, chain.model, chain.tenant, pinEnd);
}

function chainRow(element, chain, longest) {
  const disabled = chain.deleted ? "" : null;
  const pin = { "data-path": `chains/${chain.id}/pin`, "data-method": chain.pinned ? "DELETE" : "PUT", "aria-pressed": chain.pinned, disabled };
  const name = make("div", { class: "name" }, make("strong", {}, clientOf(chain)), chainLink(chain.id), chain.side && tag("side", "side request"));
  let cache = quiet(chain.deleted ? "deleted" : "not cached");
  if (chain.tokens && !chain.deleted) cache = track(chain, longest);
  const tokens = chain.tokens || chain.prompt_tokens;
  return make(element, { class: chain.deleted ? "chain deleted" : "chain", "data-key": chain.id },
    make("div", { class: "who" }, name, make("div", { class: "facts quiet", title: chainFacts(chain) }, chainFacts(chain))),
    make("div", { class: "cache" }, cache),
    make("div", { class: "length" }, make("div", {}, tokens ? `${count(tokens)} tokens` : "–"), quiet(chain.bytes ? `${size(chain.bytes)} on disk` : "not on disk")),
    make("div", { class: "actions" }, make("button", pin, chain.pinned ? "Unpin" : "Pin"), make("button", { "data-delete": chain.id, class: "danger", disabled }, "Delete")));
}

function backendCard(backend) {
  const drained = backend.state.startsWith("drain");
  const action = { "data-path": `backends/${encodeURIComponent(backend.name)}/${drained ? "resume" : "drain"}`, "data-method": "POST" };
  const busy = backend.slots ? `${backend.in_flight} of ${plural(backend.slots, "slot")} busy` : `${backend.in_flight} running`;
  return make("article", { class: "card backend", "data-key": backend.name },
    make("div", { class: "backend-head" }, make("h3", {}, backend.name), tag(backend.state), make("button", action, drained ? "Resume" : "Drain")),
    make("p", { class: "quiet" }, facts(backend.engine, backend.models.join(", "), busy, plural(backend.conversations, "conversation"),
      backend.prefill_rate && `${count(backend.prefill_rate)} tokens/s prefill`)));
}

// One turn of an opened conversation. Its bar is to the scale of the `slowest`.
function requestRow(request, slowest) {
  const reuse = request.actual_reuse === null ? `about ${whole(request.predicted_reuse)}` : whole(request.actual_reuse);
  const seconds = request.first_token_seconds;
  const gain = Math.abs(request.seconds_saved) >= MIN_SPARED_SECONDS && `spared ${duration(request.seconds_saved)}`;
  const outcome = facts(`first token in ${duration(seconds)}`, `${reuse} of ${whole(request.prompt_tokens)} tokens reused`, gain, request.steps.join(", "));
  const isSlowest = request.id === slowest.id && request.at === slowest.at;
  const bar = make("progress", { value: seconds / (slowest.first_token_seconds || 1), "aria-label": "Time to the first token" });
  return eventRow(null, clock(request.at), tag(request.cause ?? "hit"),
    make("span", { class: isSlowest ? "progress slowest" : "progress" }, bar, make("span", {}, outcome, " ", isSlowest && tag("slow", "slowest"))),
    quiet(facts(request.backend, request.id)),
    request.tokens_lost && make("p", { class: "quiet" }, `${request.explanation} ${request.fix ?? ""}`));
}
