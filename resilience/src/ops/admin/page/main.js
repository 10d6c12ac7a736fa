// Talks to the endpoints, which lie under the page's own path, and asks for a snapshot every second.

const BASE = location.origin + location.pathname.replace(/\/*$/, "/");
const POLL_MS = 1000;
const TIMEOUT_MS = 10000;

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
  const response = await fetch(BASE + path, { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `the server answered ${response.status}`), { status: response.status });
}

let [timer, latest, lastHeard] = [undefined, 0, undefined];

// Only the latest request counts, so that an older answer cannot undo what the operator has just seen.
async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const answer = await request("GET", "snapshot").catch((failure) => failure);
  if (mine !== latest) return;
  timer = setTimeout(refresh, POLL_MS);
  const failed = answer instanceof Error;
  document.body.classList.toggle("stale", failed);
  write(toned($("#pulse"), failed ? "bad" : "good"), failed ? "not connected" : "live");
  if (!failed) {
    lastHeard = new Date();
    show(answer);
    showAlerts([
      answer.reload_error && `The latest configuration was refused, so an older one is in force: ${answer.reload_error}`,
      answer.redis_reachable === false && "Redis cannot be reached. Shared circuits and limits are on their own.",
      ...answer.bulkheads.filter(({ stuck }) => stuck).map(({ name }) => `The bulkhead ${name} is full of calls that do not end.`),
      ...answer.unknown_critical.map((name) => `The circuit ${name} is called critical, but does not exist.`),
    ]);
    return;
  }
  $("#health").hidden = true;
  document.title = `not connected · ${location.host}`;
  if (answer.status === 401) {
    clearTimeout(timer);
    askForToken();
  } else {
    showAlerts([`The service does not answer (${answer.message}).${lastHeard ? ` This is how it was at ${clockTime.format(lastHeard)}.` : ""}`]);
  }
}

$("#cards").addEventListener("click", ({ target }) => {
  const [action, card] = [target.dataset.action, cardOf.get(target.closest(".card"))];
  if (action === "settings") openSettings(card);
  else if (action) askToSteer(card.circuit.name, action);
});
$("#filter").addEventListener("input", arrangeCards);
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
