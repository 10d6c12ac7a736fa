// What an operator does. Each change to a circuit is confirmed in a dialog that names it, since cards move.

// Shows a dialog, and hands its fields to `submit`, whose failure it shows.
function openDialog(dialog, submit) {
  const [form, error] = [$("form", dialog), $(".error", dialog)];
  form.reset();
  write(error, "");
  form.onsubmit = (event) => {
    event.preventDefault();
    write(error, "");
    submit(Object.fromEntries(new FormData(form))).catch((failure) => write(error, failure.message));
  };
  dialog.showModal();
}

let toastTimer;
function toast(text) {
  write($("#toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => write($("#toast"), ""), 8000);
}

function report(done, { scope, note }) {
  toast(`${done}, ${scope === "fleet" ? "for the whole fleet" : "on this instance"}${note ? `: ${note}` : ""}.`);
  refresh();
}

function askForToken() {
  if ($("#login").open) return;
  openDialog($("#login"), async (fields) => {
    await request("GET", "overrides", undefined, fields.token.trim());
    rememberToken(fields.token.trim());
    $("#login form").reset();
    $("#login").close();
  });
}

const ACTIONS = {
  open: ["Force open", "Every call is refused until the force ends."],
  closed: ["Force closed", "Every call passes, whatever fails, until the force ends."],
  reset: ["Reset", "Any force ends, the circuit closes, and its counts start afresh."],
};

function askToSteer(name, action) {
  const [dialog, [verb, effect]] = [$("#steer"), ACTIONS[action]];
  const users = [...cards.values()].filter((card) => card.circuit?.name === name);
  const reach = users[0]?.circuit.in_sync ? "across the fleet" : "on this instance";
  write($("h2", dialog), `${verb}: ${name}`);
  write($(".effect", dialog), `${effect} This affects ${counted(users.length, "policy", "policies")} ${reach}.`);
  write($("[name=confirm]", dialog), verb);
  $("[name=ttl]", dialog).parentElement.hidden = action === "reset";
  openDialog(dialog, async ({ ttl, reason }) => {
    const [path, body] = action === "reset" ? ["reset", { reason }] : ["force", { state: action, ttl, reason }];
    const reply = await request("POST", `circuits/${encodeURIComponent(name)}/${path}`, body);
    dialog.close();
    report(`${name} is ${spaced(reply.state)}`, reply);
  });
}

async function withdraw(override) {
  try {
    report(`${settingOf(override)} is withdrawn`, await request("DELETE", `overrides/${override.id}`));
  } catch (failure) {
    toast(failure.message);
  }
}

// `0`, `false` and `[502]` are JSON; `2s` is meant as a string.
function parseValue(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text.trim();
  }
}

const KEYS_LISTED = 200;

function openSettings(card) {
  const dialog = $("#settings");
  const load = async () => {
    const [settings, circuit] = await Promise.all([
      request("GET", `settings/${encodeURIComponent(card.name)}`),
      card.circuit?.keys_open > 0 && request("GET", `circuits/${encodeURIComponent(card.circuit.name)}`),
    ]);
    if ($("h2", dialog).textContent === card.name) showSettings(dialog, settings, circuit.open_keys ?? []);
  };
  write($("h2", dialog), card.name);
  showSettings(dialog, {}, []);
  openDialog(dialog, async ({ option, value, ttl, reason }) => {
    const reply = await request("POST", "overrides", { policy: card.name, option: option.trim(), value: parseValue(value), ttl, reason });
    dialog.close();
    report(`${targetOf(reply)} has ${settingOf(reply)} for ${span(reply.seconds_left)}`, reply);
  });
  load().catch((failure) => write($(".error", dialog), failure.message));
}

// What is most likely to be the cause comes first.
const LAYERS = ["override", "environment", "file", "code", "defaults", "built_in"];

function showSettings(dialog, settings, openKeys) {
  const rows = Object.entries(settings).sort(([, a], [, b]) => LAYERS.indexOf(a.layer) - LAYERS.indexOf(b.layer));
  $("tbody", dialog).replaceChildren(...rows.map(([option, { value, layer, origin }]) => {
    const row = element("tr", ...[option, JSON.stringify(value), origin].map((text) => element("td", text)));
    return layer === "override" ? toned(row, "hand") : row;
  }));
  $("datalist", dialog).replaceChildren(...Object.keys(settings).map((option) => element("option", option)));
  const more = openKeys.length > KEYS_LISTED ? ` and ${openKeys.length - KEYS_LISTED} more` : "";
  write($(".keys", dialog), openKeys.length > 0 ? `Open keys: ${openKeys.slice(0, KEYS_LISTED).join(", ")}${more}` : "");
}

