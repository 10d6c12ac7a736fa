// The dialog with a policy's options, their origins and its open keys. It follows the snapshots while it is open.

// `0`, `false` and `[502]` are JSON; `2s` is meant as a string.
function parseValue(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text.trim();
  }
}

const KEYS_LISTED = 200;
// What is most likely to be the cause comes first.
const LAYERS = ["override", "environment", "file", "code", "defaults", "built_in"];

// The open dialog's policy, the order in which it first showed the options, and whether a request is out.
let viewing;

function openSettings({ name }) {
  const dialog = $("#settings");
  viewing = { name, order: new Set(), isLoading: false };
  write($("h2", dialog), name);
  showSettings({}, []);
  openDialog(dialog, async ({ option, value, ttl, reason }) => {
    const reply = await request("POST", "overrides", { policy: name, option: option.trim(), value: parseValue(value), ttl, reason });
    const reach = reachOf(kindOf(reply), targetOf(reply)).slice(0, -1);
    report(`${targetOf(reply)} has ${settingOf(reply)} for ${span(reply.seconds_left)}`, { ...reply, note: reach.replace("The", "the") });
  });
  showReach();
  refreshSettings();
}

async function refreshSettings() {
  const [dialog, mine] = [$("#settings"), viewing];
  if (!dialog.open || mine.isLoading) return;
  mine.isLoading = true;
  const circuit = policyCards.get(mine.name)?.circuit;
  try {
    const [settings, keyed] = await Promise.all([
      request("GET", named("settings", mine.name)),
      circuit?.keys_open > 0 && request("GET", named("circuits", circuit.name)),
    ]);
    if (mine === viewing) showSettings(settings, keyed.open_keys ?? []);
  } catch (failure) {
    if (mine === viewing) write($(".keys", dialog), `These settings may be out of date: ${failure.message}.`);
  }
  mine.isLoading = false;
}

function showSettings(settings, openKeys) {
  const [dialog, card] = [$("#settings"), policyCards.get(viewing.name)];
  const byLayer = (a, b) => LAYERS.indexOf(settings[a].layer) - LAYERS.indexOf(settings[b].layer);
  Object.keys(settings).sort(byLayer).forEach((option) => viewing.order.add(option));
  const rows = [...viewing.order].filter((option) => option in settings).map((option) =>
    ({ option, ...settings[option], override: card?.overrides.find((override) => override.option === option) }));
  showList($("tbody", dialog), rows, ({ option, value, origin, override }) => JSON.stringify([option, value, origin, override && keyOfOverride(override)]), settingRow);
  showList($("datalist", dialog), Object.keys(settings), String, (option) => element("option", option));
  write($(".keys", dialog), openKeys.length > 0 ? `Open keys: ${listed(openKeys, KEYS_LISTED)}` : "");
  $(".fields", dialog).hidden = Boolean(card?.policy.removed);
  $(".removed", dialog).hidden = !card?.policy.removed;
}

function settingRow({ option, value, layer, origin, override }) {
  const row = element("tr", ...[option, JSON.stringify(value), origin].map((text) => element("td", text)));
  if (override) row.lastChild.append(" ", undoButton("Withdraw", option, () => withdraw(override)));
  return layer === "override" ? toned(row, "hand") : row;
}

// An option of a state goes to the state, and so to every policy that shares it.
function showReach() {
  const kind = $("#settings [name=option]").value.trim().split(".")[0];
  const name = KINDS.includes(kind) && policyCards.get(viewing.name)?.policy[kind];
  write($("#settings .reach"), name ? reachOf(kind, name) : "");
}

