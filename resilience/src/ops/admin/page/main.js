// Talks to the endpoints, which lie under the page's own path, and asks for a snapshot every second.

const BASE = location.origin + location.pathname.replace(/\/*$/, "/");
const POLL_MS = 1000;
const OVERDUE_MS = 1500;
const TIMEOUT_MS = 10000;
const MOST_LOST = 200;

// A browser that blocks storage throws, and then only asks again after a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let token = withStorage((storage) => storage.getItem(BASE));
function rememberToken(given) {
  token = given;
  withStorage((storage) => storage.setItem(BASE, given));
}

async function request(method, path, body, bearer = token) {
  const headers = { ...(bearer && { Authorization: `Bearer ${bearer}` }), ...(body && { "Content-Type": "application/json" }) };
  const sent = fetch(BASE + path, { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) });
  const response = await sent.catch((failure) => {
    const what = failure.name === "TimeoutError" ? `no reply in ${TIMEOUT_MS / 1000} s` : "the connection failed";
    throw new Error(method === "GET" ? what : `${what}; the change may have been made all the same`);
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `the server answered ${response.status}`), { status: response.status });
}

// In the query, since a browser removes `.` and `..` from a path.
const named = (path, name) => `${path}?${new URLSearchParams({ name })}`;

// `current` is the latest snapshot, and `restart` the alert that stays until it is dismissed.
let [timer, latest, lastHeard, current, restart] = [undefined, 0];

// Only the latest request counts, so that an older answer cannot undo what the operator has just seen.
async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const overdue = setTimeout(() => lastHeard > Date.now() - OVERDUE_MS || showSilence("no reply yet"), OVERDUE_MS);
  const answer = await request("GET", "snapshot").catch((failure) => failure);
  clearTimeout(overdue);
  if (mine !== latest) return;
  if (answer.status === 401) {
    setLive(false);
    return askForToken();
  }
  timer = setTimeout(refresh, POLL_MS);
  if (answer instanceof Error) return showSilence(answer.message);
  setLive(true);
  // An id holds only within one run of the service.
  answer.overrides.forEach((override) => (override.run = answer.started));
  if (current && current.started !== answer.started) noteRestart(answer);
  [current, lastHeard] = [answer, Date.now()];
  show(current);
  showAlerts(alertsIn(current));
  refreshSettings();
}

function setLive(isLive) {
  document.body.classList.toggle("stale", !isLive);
  write(toned($("#pulse"), isLive ? "good" : "bad"), isLive ? "live" : "not connected");
  if (isLive) return;
  $("#health").hidden = true;
  document.title = `not connected · ${location.host}`;
}

function showSilence(why) {
  setLive(false);
  showAlerts([{ text: `The service does not answer (${why}).${lastHeard ? ` This is how it was at ${clockTime.format(lastHeard)}.` : ""}` }]);
}

function noteRestart(snapshot) {
  const kept = new Set(changesIn(snapshot).map(({ key }) => key));
  const lost = [...(restart?.lost ?? []), ...changesIn(current).filter(({ key }) => !kept.has(key))].slice(-MOST_LOST);
  const loss = lost.length > 0 ? ` It has lost ${counted(lost.length, "force or override", "forces and overrides")}.` : "";
  restart = {
    lost,
    text: `The service restarted at ${clockTime.format(new Date(snapshot.started))}, or another instance is answering.${loss}`,
    more: lines(...lost.map(({ name, what }) => `${name} ${what}`)),
    dismiss() {
      restart = undefined;
      showAlerts(alertsIn(current));
    },
  };
  shownChanges = [];
  allCards().forEach((card) => (card.samples = []));
}

function alertsIn({ reload_error, redis_reachable, bulkheads, unknown_critical, policies }) {
  const removed = policies.filter((policy) => policy.removed).map(({ name }) => name);
  return [
    restart,
    reload_error && { text: "The latest configuration was refused, so an older one is in force.", more: reload_error },
    removed.length > 0 && { text: `No longer in the file, but still in use under the last settings: ${listed(removed)}.` },
    redis_reachable === false && { text: "Redis cannot be reached. Shared circuits and limits are on their own." },
    ...bulkheads.filter(({ stuck }) => stuck).map(({ name }) => ({ text: `The bulkhead ${name} is full of calls that do not end.` })),
    ...unknown_critical.map((name) => ({ text: `The circuit ${name} is called critical, but does not exist.` })),
  ];
}

$("#cards").addEventListener("click", ({ target }) => {
  const [action, card] = [target.dataset.action, cardOf.get(target.closest(".card"))];
  if (action === "settings") openSettings(card);
  else if (action) askToSteer(card.circuit.name, action);
});
$("#filter").addEventListener("input", arrangeCards);
$("#settings [name=option]").addEventListener("input", showReach);
$("#skip").addEventListener("click", () => $("#changes summary").focus());
// The second half of a double click must not confirm the dialog that the first half opened.
$("#steer [name=confirm]").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
new ResizeObserver(() => document.documentElement.style.setProperty("--top", `${$("#top").offsetHeight}px`)).observe($("#top"));
// On a phone the lists come before the cards.
$("#history").open = !matchMedia("(max-width: 800px)").matches;
// There is nothing to see without the token, so its dialog comes back if it is dismissed.
$("#login").addEventListener("close", refresh);
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, dialog")) return;
  event.preventDefault();
  $("#filter").select();
  $("#filter").focus();
});
refresh();
