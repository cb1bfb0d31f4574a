// Numbers, times and sizes, as a person reads them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const count = (number) => compact.format(number);
const whole = (number) => number.toLocaleString("en");
const facts = (...parts) => parts.filter(Boolean).join(" · ");
const words = (name) => name.replaceAll("_", " ");
const plural = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const day = (seconds) => new Date(seconds * 1000).toLocaleDateString("en-GB", { day: "numeric", month: "short" });

function percent(share) {
  if (share === null) return "–";
  const digits = share > 0 && share < 1 ? 1 : 0;
  return `${(share * 100).toFixed(digits)}%`;
}

function clock(seconds) {
  const time = new Date(seconds * 1000);
  if (time.toDateString() === new Date().toDateString()) return time.toLocaleTimeString("en-GB");
  return `${day(seconds)}, ${time.toLocaleTimeString("en-GB", { timeStyle: "short" })}`;
}

function duration(seconds) {
  if (Math.abs(seconds) < 0.0005) return "0 s";
  if (seconds < 0) return `−${duration(-seconds)}`;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${+seconds.toFixed(1)} s`;
  const rounded = Math.round(seconds);
  if (rounded < 100) return `${rounded} s`;
  if (rounded < 3600) return `${Math.floor(rounded / 60)} min ${rounded % 60} s`.replace(" 0 s", "");
  return `${Math.floor(rounded / 3600)} h ${Math.floor((rounded % 3600) / 60)} min`.replace(" 0 min", "");
}

// Milepost's clock at the last refresh. The browser's may be set otherwise.
let serverNow = Date.now() / 1000;

function ago(seconds) {
  const minutes = Math.floor((serverNow - seconds) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return `${plural(Math.floor(minutes / (24 * 60)), "day")} ago`;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  const number = bytes / 1024 ** power;
  return `${+number.toFixed(number < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
