// Each user's usage. It is hidden while nobody has any.

const VIEWS = {
  "30 days": { days: 30, by_day: false },
  "7 days": { days: 7, by_day: false },
  Today: { days: 1, by_day: false },
  "By day": { days: 30, by_day: true },
};
const MAX_ROWS = 200;
const [FIRST_VIEW] = Object.keys(VIEWS);
let chosen = FIRST_VIEW;

function viewButton(name) {
  const button = make("button", { "aria-pressed": name === chosen }, name);
  button.addEventListener("click", () => {
    chosen = name;
    refresh();
  });
  return button;
}

function usageRow(usage) {
  const who = [usage.tenant, usage.user].filter(Boolean).join("/") || "no user named";
  const about = usage.estimated_requests ? "~" : "";
  return [
    facts(usage.day, who),
    whole(usage.requests),
    whole(usage.failed_requests),
    about + whole(usage.prompt_tokens),
    about + whole(usage.cached_tokens),
    about + whole(usage.output_tokens),
    duration(usage.wait_seconds / usage.requests),
  ];
}

addSection({
  id: "usage",
  title: "Usage",
  get path() {
    return `usage?${new URLSearchParams({ limit: MAX_ROWS, ...VIEWS[chosen] })}`;
  },
  draw(usage) {
    if (!usage.total && chosen === FIRST_VIEW) return null;
    const headings = ["User", "Requests", "Failed", "Prompt tokens", "Cached", "Output tokens", "Mean wait"];
    const note = facts("Days are in UTC", usage.next && `the first ${MAX_ROWS} of ${whole(usage.total)}`,
      usage.items.some((item) => item.estimated_requests) && "~ includes answers that the engine did not count");
    return make("div", { class: "card" },
      make("div", { class: "filters" }, Object.keys(VIEWS).map(viewButton), make("span", { class: "quiet" }, note)),
      table(headings, usage.items.map(usageRow)));
  },
});
