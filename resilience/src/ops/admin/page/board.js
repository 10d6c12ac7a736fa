// Everything that shows a snapshot: the header, the cards in order, and the lists beside them.

const cards = new Map();
const cardOf = new WeakMap();

const screenWatcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const card = cardOf.get(target);
    card.onScreen = isIntersecting;
    if (isIntersecting) card.draw();
  }
}, { rootMargin: "300px" });

function show(snapshot) {
  updateCards(snapshot);
  arrangeCards();
  showSummary(snapshot.status);
  showChanges(snapshot);
  showList($("#events"), snapshot.events, (event) => JSON.stringify(event), eventItem);
}

function updateCards(snapshot) {
  const byName = (list) => new Map(list.map((item) => [item.name, item]));
  const [policies, circuits, bulkheads, limits] = ["policies", "circuits", "bulkheads", "rate_limits"].map((list) => byName(snapshot[list]));
  for (const [name, card] of cards) {
    if (policies.has(name)) continue;
    screenWatcher.unobserve(card.element);
    card.element.remove();
    cards.delete(name);
  }
  const time = performance.now() / 1000;
  snapshot.policies.forEach((policy, place) => {
    if (!cards.has(policy.name)) {
      const card = new Card(policy.name);
      cards.set(policy.name, card);
      cardOf.set(card.element, card);
      screenWatcher.observe(card.element);
    }
    const names = { ...policy, policy: policy.name };
    cards.get(policy.name).update(policy, {
      place,
      circuit: circuits.get(policy.circuit),
      bulkhead: bulkheads.get(policy.bulkhead),
      limit: limits.get(policy.rate_limit),
      overrides: snapshot.overrides.filter((override) => KINDS.some((kind) => override[kind] === names[kind])),
    }, time);
  });
}

// Worst first, and by name among equals, so that a card moves only when its state does.
function arrangeCards() {
  const words = $("#filter").value.toLowerCase().split(/\s+/);
  const ordered = [...cards.values()].sort((a, b) => a.verdict.rank - b.verdict.rank || a.place - b.place);
  for (const card of ordered) {
    const hidden = !words.every((word) => card.text.includes(word));
    if (card.element.hidden !== hidden) card.element.hidden = hidden;
  }
  arrange($("#cards"), ordered.map((card) => card.element));
  $("#nothing").hidden = ordered.some((card) => !card.element.hidden);
  write($("#nothing"), cards.size > 0 ? "No policy matches the filter." : "This registry has no policies yet.");
}

// Makes `wanted` the children, moving only those that are out of place, and keeps the keyboard's focus.
function arrange(parent, wanted) {
  const [focused, kept] = [document.activeElement, new Set(wanted)];
  [...parent.children].filter((child) => !kept.has(child)).forEach((child) => child.remove());
  wanted.reduce((expected, child) => {
    // One that has moved far down would otherwise make all the others pass it.
    if (expected !== child && expected?.nextElementSibling === child) expected = child;
    if (expected === child) return child.nextElementSibling;
    parent.insertBefore(child, expected);
    return expected;
  }, parent.firstElementChild);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

// Items stay in the page for as long as their key does. `refresh` is for what changes meanwhile.
function showList(list, items, keyOf, make, refresh = () => {}) {
  const existing = new Map([...list.children].map((child) => [child.dataset.key, child]));
  arrange(list, items.map((item) => {
    const key = keyOf(item);
    const child = existing.get(key) ?? make(item);
    existing.delete(key);
    child.dataset.key = key;
    refresh(child, item);
    return child;
  }));
}

function showSummary(status) {
  const troubled = [...cards.values()].map((card) => card.verdict).filter(({ tone }) => tone !== "good");
  const groups = Map.groupBy(troubled.sort((a, b) => a.rank - b.rank), ({ label }) => label);
  const counts = [...groups].map(([label, verdicts]) => `${verdicts.length} ${label === "keys open" ? "with keys open" : label}`);
  write($("#summary"), [counted(cards.size, "policy", "policies"), ...counts].join(" · "));
  write(toned($("#health"), STATUS_TONES[status]), spaced(status));
  $("#health").hidden = false;
  document.title = `${counts[0] ?? spaced(status)} · ${location.host}`;
}

function showAlerts(alerts) {
  showList($("#alerts"), alerts.filter(Boolean), String, (alert) => element("li", alert));
}

function showChanges({ circuits, overrides }) {
  const forces = circuits.filter(({ force }) => force).map(({ name, state, force }) => ({
    key: `circuit ${name}`,
    name,
    text: ` is ${spaced(state)}\n${termsOf(force)}`,
    button: "Reset",
    undo: () => askToSteer(name, "reset"),
  }));
  const settings = overrides.map((override) => ({
    key: `override ${override.id}`,
    name: targetOf(override),
    text: ` ${settingOf(override)}\n${termsOf(override)}`,
    button: "Withdraw",
    undo: () => withdraw(override),
  }));
  const make = ({ name, button, undo }) => {
    const undoer = Object.assign(element("button", button), { onclick: undo, ariaLabel: `${button}: ${name}` });
    return toned(element("li", element("span", element("b", name), ""), undoer), "hand");
  };
  $("#changes").hidden = forces.length + settings.length === 0;
  showList($("#change-list"), [...forces, ...settings], ({ key }) => key, make, (item, { text }) => write(item.firstChild.lastChild, text));
}

const EVENTS = {
  state_changed: ({ circuit, to, cause, keyed }) =>
    [STATE_TONES[to], circuit, `${keyed ? "has a key that is" : "is"} ${spaced(to)}${cause === "forced" ? "" : `: ${because(cause)}`}`],
  reloaded: ({ source, changes }) => ["good", "Applied", `${source}, with ${counted(changes, "change")}`],
  reload_failed: ({ error }) => ["bad", "Refused", error],
  override_ended: ({ override, how, error }) =>
    [error ? "warn" : "hand", targetOf(override), `${settingOf(override)} ${how}${error ? `: ${error}` : ""}`],
};

function eventItem(event) {
  const [[tone, subject, rest], at] = [EVENTS[event.event](event), new Date(event.at)];
  const isToday = at.toDateString() === new Date().toDateString();
  const time = Object.assign(element("time", isToday ? clockTime.format(at) : at.toLocaleDateString()), { dateTime: event.at, title: event.at });
  return toned(element("li", time, element("span", element("b", subject), ` ${rest}`)), tone);
}

