// What an operator does. Each change to a circuit is confirmed in a dialog that names it, since cards move.

// Shows a dialog, and hands its fields to `submit`, which closes it by succeeding. A reply that comes once the operator has
// moved on touches no dialog.
function openDialog(dialog, submit) {
  const [form, error] = [$("form", dialog), $(".error", dialog)];
  const onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    write(error, "");
    form.ariaBusy = true;
    const failure = await submit(Object.fromEntries(new FormData(form))).then(() => null, (thrown) => thrown);
    if (!dialog.open || form.onsubmit !== onsubmit) return failure && toast(failure.message);
    form.ariaBusy = false;
    if (failure) write(error, failure.message);
    else dialog.close();
  };
  Object.assign(form, { onsubmit, ariaBusy: false }).reset();
  write(error, "");
  dialog.showModal();
}

let toastTimer;
function toast(text) {
  write($("#toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => write($("#toast"), ""), 8000);
}

async function report(done, { scope, note }) {
  toast(`${done}, ${scope === "fleet" ? "for the whole fleet" : "on this instance"}${note ? `: ${note}` : ""}.`);
  await refresh();
  // Its card has probably moved.
  $(".card :focus-visible")?.closest(".card").scrollIntoView({ block: "nearest" });
}

function askForToken() {
  if ($("#login").open) return;
  openDialog($("#login"), async (fields) => {
    await request("GET", "overrides", undefined, fields.token.trim());
    rememberToken(fields.token.trim());
    $("#login form").reset();
  });
}

const ACTIONS = {
  open: ["Force open", "Every call is refused until the force ends."],
  closed: ["Force closed", "Every call passes, whatever fails, until the force ends."],
  reset: ["Reset", "Any force ends, the circuit closes, and its counts start afresh."],
};

function effectOf(action, { mode }, isCritical) {
  if (action === "reset" && mode === "open") return 'Any force ends, but mode = "open" keeps the circuit open. To let calls pass, force it closed or override circuit.mode.';
  if (action === "reset" && mode === "closed") return 'Any force ends, and its counts start afresh. mode = "closed" keeps the circuit closed.';
  return ACTIONS[action][1] + (action === "open" && isCritical ? " The circuit is critical, so the service will fail its readiness probe." : "");
}

function askToSteer(name, action) {
  const circuit = current.circuits.find((circuit) => circuit.name === name);
  const [dialog, [verb], users] = [$("#steer"), ACTIONS[action], usersOf("circuit", name)];
  const reach = `${counted(users.length, "policy", "policies")} ${circuit.in_sync ? "across the fleet" : "on this instance"}`;
  write($("h2", dialog), `${verb}: ${name}`);
  write($(".effect", dialog), `${effectOf(action, circuit, current.critical.includes(name))} This affects ${reach}${users.length > 1 ? `: ${listed(users)}` : ""}.`);
  write($("[name=confirm]", dialog), verb);
  $("[name=ttl]", dialog).parentElement.hidden = action === "reset";
  openDialog(dialog, async ({ ttl, reason }) => {
    const [path, body] = action === "reset" ? ["reset", { reason }] : ["force", { state: action, ttl, reason }];
    const reply = await request("POST", named(`circuits/${path}`, name), body);
    report(`${name} is ${spaced(reply.state)}`, reply);
  });
}

async function withdraw(override) {
  try {
    const reply = await request("DELETE", `overrides/${override.id}?${new URLSearchParams({ started: override.run })}`);
    await report(`${settingOf(override)} is withdrawn from ${targetOf(override)}`, reply);
  } catch (failure) {
    toast(failure.message);
  }
}
