// The latest requests that read something again, each with its cause.

const ROWS = 8;

function missRow(request) {
  const who = quiet(facts(request.client, request.backend), " ", chainLink(request.chain));
  return eventRow(`${request.at} ${request.id}`, clock(request.at), tag(request.cause), make("span", {}, request.explanation), who);
}

addSection({
  id: "misses",
  title: "Recent misses",
  path: `requests?reread=true&limit=${ROWS}`,
  draw(answer, stats) {
    const misses = inStillOrder("misses", answer.items, ROWS);
    const causes = Object.entries(stats.misses).map(([cause, times]) => `${words(cause)} ${count(times)}`);
    const rows = misses.length ? misses.map(missRow) : [empty("Nothing has been read twice.")];
    return make("ol", { class: "card rows" }, rows, causes.length && make("li", { class: "quiet" }, `Since the start: ${facts(...causes)}`));
  },
});
