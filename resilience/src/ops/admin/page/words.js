// How numbers, times and the endpoints' terms are put into words, and words into the page.

const $ = (selector, within = document) => within.querySelector(selector);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function toned(made, tone) {
  if (made.dataset.tone !== tone) made.dataset.tone = tone;
  return made;
}

// Leaves equal text alone, so that a selection in it survives.
function write(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

const spaced = (term) => term.replaceAll("_", " ");
const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const amount = (number) => compact.format(Math.round(number * 10) / 10);
const latencyOf = (seconds) => (seconds === null ? "–" : seconds < 1 ? `${amount(seconds * 1000)} ms` : `${amount(seconds)} s`);
const clockTime = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

function span(seconds) {
  const whole = Math.ceil(seconds);
  const parts = [[Math.floor(whole / 86400), "d"], [Math.floor(whole / 3600) % 24, "h"], [Math.floor(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([count]) => count > 0);
  return first < 0 ? "0s" : parts.slice(first, first + 2).filter(([count]) => count > 0).map((part) => part.join("")).join(" ");
}

const STATE_TONES = { open: "bad", forced_open: "bad", forced_closed: "hand", closed: "good" };
const STATUS_TONES = { healthy: "good", degraded: "warn", not_ready: "bad" };
const CAUSES = {
  failure_ratio: "too many calls failed",
  failure_count: "failures reached their limit",
  consecutive_failures: "too many failures in a row",
  outage: "every call failed",
  stalled: "calls got no answer",
  slow_calls: "too many calls were slow",
  probe_failed: "a probe failed",
  probes_succeeded: "the probes succeeded",
  forced: "it was forced",
  reset: "it was reset, or its force ended",
  fleet: "the fleet's circuit opened",
};
const because = (cause) => CAUSES[cause] ?? spaced(cause);

const percent = (share) => `${Math.max(1, Math.round(share * 100))}%`;
const sharesOf = ({ kinds }) => kinds.map(({ kind, share }) => `${kind} ${percent(share)}`).join(", ");
const lines = (...parts) => parts.filter(Boolean).join("\n");

function listed(names, most = 5) {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${(names.length - most).toLocaleString("en")} more` : "");
}

const KINDS = ["policy", "circuit", "bulkhead", "rate_limit"];
const kindOf = (override) => KINDS.find((kind) => kind in override);
const targetOf = (override) => override[kindOf(override)];
const settingOf = (override) => `${override.option} = ${JSON.stringify(override.value)}`;
const termsOf = ({ seconds_left, reason }) => `${span(seconds_left)} left${reason ? ` · ${reason}` : ""}`;

