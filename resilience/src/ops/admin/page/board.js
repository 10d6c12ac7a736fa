// Everything that shows a snapshot: the header, the cards in order, and the lists beside them.

const [policyCards, replicaCards] = [new Map(), new Map()];
const allCards = () => [...policyCards.values(), ...replicaCards.values()];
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
  write($("#history .count"), String(snapshot.events.length));
}

function updateCards(snapshot) {
  const [circuits, bulkheads, limits] = ["circuits", "bulkheads", "rate_limits"].map((list) => byName(snapshot[list]));
  const time = performance.now() / 1000;
  keepCards(replicaCards, snapshot.replica_sets, ReplicaSetCard, (card, set) => card.update(set, time));
  keepCards(policyCards, snapshot.policies, PolicyCard, (card, policy) => {
    const names = { ...policy, policy: policy.name };
    card.update(policy, time, {
      circuit: circuits.get(policy.circuit),
      critical: snapshot.critical.includes(policy.circuit),
      bulkhead: bulkheads.get(policy.bulkhead),
      limit: limits.get(policy.rate_limit),
      overrides: snapshot.overrides.filter((override) => KINDS.some((kind) => override[kind] === names[kind])),
    });
  });
}

const byName = (list) => new Map(list.map((item) => [item.name, item]));

// Leaves `cards` with one of this `Kind` for each item, and no other.
function keepCards(cards, items, Kind, update) {
  const wanted = byName(items);
  for (const [name, card] of cards) {
    if (wanted.has(name)) continue;
    screenWatcher.unobserve(card.element);
    cards.delete(name);
  }
  items.forEach((item, place) => {
    if (!cards.has(item.name)) {
      const card = new Kind(item.name);
      cards.set(item.name, card);
      cardOf.set(card.element, card);
      screenWatcher.observe(card.element);
    }
    update(Object.assign(cards.get(item.name), { place }), item);
  });
}

// Worst first, and by name among equals, so that a card moves only when its state does.
function arrangeCards() {
  const words = $("#filter").value.toLowerCase().split(/\s+/);
  const ordered = allCards().sort((a, b) => a.verdict.rank - b.verdict.rank || a.place - b.place);
  for (const card of ordered) {
    const hidden = !words.every((word) => card.text.includes(word));
    if (card.element.hidden !== hidden) card.element.hidden = hidden;
  }
  arrange($("#cards"), ordered.map((card) => card.element));
  $("#nothing").hidden = ordered.some((card) => !card.element.hidden);
  write($("#nothing"), ordered.length > 0 ? "Nothing matches the filter." : "This registry has no policies yet.");
}

// Makes `wanted` the children, moving only those that are out of place. The keyboard's focus stays, or goes to the panel.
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
  if (focused === document.activeElement) return;
  const panel = parent.closest("[tabindex]");
  (focused.isConnected ? focused : panel?.checkVisibility() ? panel : $("main")).focus({ preventScroll: true });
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
  const troubled = allCards().map((card) => card.verdict).filter(({ tone }) => tone !== "good");
  const groups = Map.groupBy(troubled.sort((a, b) => a.rank - b.rank), ({ label }) => label);
  const counts = [...groups].map(([label, verdicts]) => `${verdicts.length} ${/keys|replicas/.test(label) ? `with ${label}` : label}`);
  const sets = replicaCards.size > 0 ? [counted(replicaCards.size, "replica set")] : [];
  write($("#summary"), [counted(policyCards.size, "policy", "policies"), ...sets, ...counts].join(" · "));
  // Health is the circuits' word, and a policy can fail every call with none open.
  const failing = status === "healthy" && troubled.find(({ label }) => ["failing", "rejecting", "stalled"].includes(label));
  const [tone, headline] = failing ? [failing.tone, `calls ${failing.label === "rejecting" ? "rejected" : failing.label}`] : [STATUS_TONES[status], spaced(status)];
  write(toned($("#health"), tone), headline);
  $("#health").hidden = false;
  document.title = `${counts[0] ?? spaced(status)} · ${location.host}`;
}

// Each is a line, with the rest of a long one folded away.
function showAlerts(alerts) {
  showList($("#alerts"), alerts.filter(Boolean), ({ text, more }) => lines(text, more), ({ text, more, dismiss }) => {
    const item = element("li", more ? element("details", element("summary", text), element("p", more)) : element("span", text));
    if (dismiss) item.append(Object.assign(element("button", "Dismiss"), { onclick: dismiss }));
    return item;
  });
}

const usersOf = (kind, name) => [...policyCards.values()].filter((card) => card.policy[kind] === name).map((card) => card.name);

// Empty for what is one policy's alone.
function reachOf(kind, name) {
  const users = usersOf(kind, name);
  const isShared = users.length > 1 || (users.length === 1 && users[0] !== name);
  return isShared ? `The ${spaced(kind)} ${name} reaches ${counted(users.length, "policy", "policies")}: ${listed(users)}.` : "";
}

const keyOfOverride = (override) => `override ${override.run} ${override.id}`;

function changesIn({ circuits, overrides }) {
  const forces = circuits.filter(({ force }) => force).map(({ name, state, force }) => ({
    key: `circuit ${name}`,
    name,
    what: `is ${spaced(state)}`,
    terms: termsOf(force),
    button: "Reset",
    undo: () => askToSteer(name, "reset"),
  }));
  return [...forces, ...overrides.map((override) => ({
    key: keyOfOverride(override),
    name: targetOf(override),
    what: settingOf(override),
    terms: lines(termsOf(override), reachOf(kindOf(override), targetOf(override))),
    button: "Withdraw",
    undo: () => withdraw(override),
  }))];
}

const LINGER_MS = 3000;
let shownChanges = [];

// One that has ended keeps its place for a moment, so that the next does not slide under the pointer.
function showChanges(snapshot) {
  const changes = changesIn(snapshot);
  const [keys, now] = [new Set(changes.map(({ key }) => key)), performance.now()];
  write($("#changes .count"), String(changes.length));
  shownChanges.forEach((change, place) => {
    const endedAt = change.endedAt ?? now;
    if (!keys.has(change.key) && now - endedAt < LINGER_MS) changes.splice(place, 0, { ...change, endedAt });
  });
  shownChanges = changes;
  const make = ({ name, button, undo }) => toned(element("li", element("span", element("b", name), ""), undoButton(button, name, undo)), "hand");
  showList($("#change-list"), changes, ({ key }) => key, make, (item, { what, terms, endedAt }) => {
    write(item.firstChild.lastChild, ` ${lines(what, terms)}`);
    item.classList.toggle("ended", endedAt !== undefined);
    item.lastChild.ariaDisabled = endedAt !== undefined;
  });
}

// It takes no second click, whatever row that was meant for.
function undoButton(label, subject, undo) {
  const button = Object.assign(element("button", label), { type: "button", ariaLabel: `${label}: ${subject}` });
  button.onclick = async ({ detail }) => {
    if (detail > 1 || button.ariaDisabled === "true" || button.ariaBusy === "true") return;
    button.ariaBusy = true;
    await undo();
    button.ariaBusy = false;
  };
  return button;
}

function aboutChange({ to, cause, keyed, key, reason, recent_failures }) {
  const why = cause === "forced" ? reason : because(cause);
  const subject = keyed ? `has ${key ? `the key ${key}, which` : "a key that"} is` : "is";
  return lines(`${subject} ${spaced(to)}${why ? `: ${why}` : ""}`, sharesOf(recent_failures), recent_failures.last_error);
}

const EVENTS = {
  state_changed: (event) => [STATE_TONES[event.to], event.circuit, aboutChange(event)],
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

