// One policy: its last minute, how bad things are, and the card that shows both.

const HISTORY_SECONDS = 60;
const RATE_SECONDS = 5;
// Longer, so that one bad second does not make a card jump about.
const JUDGED_SECONDS = 15;
const FAILING_SHARE = 0.05;

const CUT_SHORT = ["timed_out", "deadline_exceeded", "injected"];

// The metrics count an attempt that timed out among the rejections. To someone on call, it has failed.
function withTimeoutsAsFailures(policy) {
  const cut = CUT_SHORT.reduce((sum, kind) => sum + (policy.rejections[kind] ?? 0), 0);
  return { ...policy, failed: policy.failed + cut, rejected: policy.rejected - cut };
}

class Card {
  // Counters at past moments, oldest first.
  samples = [];
  // When its circuit was last known to refuse calls, or to change. What came before says nothing of the present.
  judgedFrom = -Infinity;
  onScreen = false;

  constructor(name) {
    this.name = name;
    this.element = $("#card").content.firstElementChild.cloneNode(true);
    this.element.ariaLabel = name;
    // A long name breaks between the parts of its path.
    $(".name", this.element).append(...name.split(/(?<=::|[./])/).flatMap((part) => [part, element("wbr")]));
  }

  // `states` has the circuit, the bulkhead, the rate limit and the overrides that bear on the policy.
  update(counts, states, time) {
    const policy = withTimeoutsAsFailures(counts);
    const last = this.samples.at(-1)?.policy;
    const restarted = last && ["succeeded", "failed", "rejected"].some((counter) => policy[counter] < last[counter]);
    if (restarted) this.samples = [];
    this.samples.push({ time, policy });
    while (this.samples.length > 2 && this.samples[1].time <= time - HISTORY_SECONDS) this.samples.shift();
    const wasDown = this.isDown();
    Object.assign(this, states, { policy });
    this.judgedFrom = wasDown && !this.isDown() ? time : Math.max(this.judgedFrom, time - (this.circuit?.age_seconds ?? Infinity));
    this.verdict = this.judge();
    this.text = [this.name, policy.circuit, policy.bulkhead, policy.rate_limit, this.verdict.label, sharesOf(this.failures())].join(" ").toLowerCase();

    // Off the screen only the state is kept up, which is what makes a thousand cards cheap.
    toned(this.element, this.verdict.tone);
    write(toned($(".state", this.element), this.verdict.tone), this.verdict.label);
    if (this.onScreen || !last) this.draw();
  }

  isDown() {
    return Boolean(this.circuit && (this.circuit.state.endsWith("open") || this.circuit.keys_open > 0));
  }

  // A circuit that is open knows why, though this policy may not be the one that opened it.
  failures() {
    return (this.isDown() ? this.circuit : this.policy).recent_failures;
  }

  // The growth per second of a counter, over about the last `seconds`, but not from before `earliest`.
  rate(read, seconds, earliest = -Infinity) {
    const to = this.samples.at(-1);
    const from = this.samples.find(({ time }) => time >= Math.max(to.time - seconds - 0.5, earliest)) ?? to;
    return from === to ? 0 : (read(to.policy) - read(from.policy)) / (to.time - from.time);
  }

  // A lower rank is worse.
  judge() {
    const { policy, circuit, bulkhead, limit } = this;
    const [succeeded, failed, rejected] = ["succeeded", "failed", "rejected"].map((counter) =>
      this.rate((counters) => counters[counter], JUDGED_SECONDS, this.judgedFrom));
    this.badShare = (failed + rejected) / (succeeded + failed + rejected) || 0;
    const state = (rank) => ({ rank, label: spaced(circuit.state), tone: STATE_TONES[circuit.state] });

    // A probe can come with every snapshot, and must not make the card flicker.
    if (circuit?.state === "open" || circuit?.state === "half_open") return { rank: 0, label: "open", tone: "bad" };
    if (bulkhead?.stuck) return { rank: 0, label: "stuck", tone: "bad" };
    if (circuit?.state === "forced_open") return state(1);
    if (circuit?.keys_open > 0) return { rank: 2, label: "keys open", tone: "warn" };
    if (this.badShare >= FAILING_SHARE) {
      const [rank, tone] = this.badShare >= 0.5 ? [1, "bad"] : [3, "warn"];
      return { rank, tone, label: failed >= rejected ? "failing" : "rejecting" };
    }
    if (policy.stalled > 0) return { rank: 3, label: "stalled", tone: "warn" };
    if (bulkhead?.queued > 0 || limit?.queued > 0) return { rank: 3, label: "queueing", tone: "warn" };
    if (policy.removed) return { rank: 4, label: "not in file", tone: "warn" };
    if (circuit?.state === "forced_closed") return state(4);
    const rank = this.overrides.length > 0 ? 5 : policy.succeeded + policy.failed + policy.rejected > 0 ? 6 : 7;
    return { rank, label: circuit ? "closed" : "ok", tone: "good" };
  }

  draw() {
    const part = (selector) => $(selector, this.element);
    write(part(".why"), lines(this.aboutCircuit(), this.aboutCalls()));
    const failures = this.failures();
    write(part(".causes"), failures.kinds.length > 0 ? `Of the failures: ${sharesOf(failures)}` : "");
    write(part(".detail"), lines(failures.last_key && `Last key: ${failures.last_key}`, failures.last_error && `Last error: ${failures.last_error}`));
    for (const counter of ["succeeded", "failed", "rejected", "retries"]) {
      const [shown, rate] = [part(`.rates .${counter} dd`), this.rate((policy) => policy[counter], RATE_SECONDS)];
      write(shown, this.samples.length > 1 ? amount(rate) : "–");
      shown.classList.toggle("zero", rate === 0);
    }
    this.drawHistory();

    const { circuit, bulkhead, limit } = this;
    part(".use").hidden = !bulkhead;
    if (bulkhead) {
      const { in_flight, queued, keys } = bulkhead;
      const slots = keys > 0 ? `${in_flight} in flight over ${counted(keys, "key")}` : `${in_flight} of ${bulkhead.limit} slots`;
      write(part(".slots"), queued > 0 ? `${slots}, ${queued} queued` : slots);
      const use = in_flight / (bulkhead.limit * Math.max(keys, 1));
      toned(part(".meter"), use >= 1 || queued > 0 ? "warn" : "good").firstChild.style.width = `${Math.min(use, 1) * 100}%`;
    }
    write(part(".waits"), this.aboutWaits());
    const keysShared = [circuit, limit].map((state) => state?.shared_keys).find((keys) => keys?.in_sync + keys?.alone > 0);
    write(part(".notes"), [
      this.policy.removed && "no longer in the file, but still in use",
      this.critical && "critical",
      circuit?.mode === "observe" && "only observes",
      circuit && circuit.name !== this.name && `circuit ${circuit.name}`,
      bulkhead && bulkhead.name !== this.name && `bulkhead ${bulkhead.name}`,
      (circuit?.in_sync === true || limit?.in_sync === true) && "shared with the fleet",
      keysShared && `${counted(keysShared.in_sync, "key")} in step${keysShared.alone > 0 ? `, ${keysShared.alone} alone` : ""}`,
      (circuit?.in_sync === false || limit?.in_sync === false) && "out of touch with the fleet",
      limit && limit.keys === 0 && counted(Math.floor(limit.tokens), "token"),
      limit?.keys > 0 && `${limit.keys_exhausted.toLocaleString("en")} of ${counted(limit.keys, "key")} out of tokens`,
      this.policy.budget !== null && this.policy.budget < 1 && "retry budget spent",
      ...this.overrides.map((override) => `override ${settingOf(override)}`),
    ].filter(Boolean).join(" · "));
    for (const action of ["open", "closed", "reset"]) part(`[data-action=${action}]`).hidden = !circuit;
  }

  aboutWaits() {
    const { policy, limit } = this;
    return [
      policy.stalled > 0 && `${counted(policy.stalled, "attempt")} stalled`,
      limit?.queued > 0 && `${limit.queued.toLocaleString("en")} queued for tokens`,
    ].filter(Boolean).join(" · ");
  }

  aboutCircuit() {
    if (!this.circuit) return "No circuit.";
    const { mode, state, cause, age_seconds, retry_after_seconds, refusing, force, window, keys, keys_open } = this.circuit;
    const age = span(Math.floor(age_seconds));
    if (force) return `Forced ${age} ago.\n${termsOf(force)}`;
    if (state.startsWith("forced")) return `Forced for ${age}, by ${state === `forced_${mode}` ? `mode = "${mode}"` : "the program"}.`;
    if (state === "half_open") return `Opened ${age} ago: ${because(cause)}.\nProbes are finding out whether it is back.`;
    if (state === "open") {
      const next = retry_after_seconds > 0 ? `Next probe in ${span(retry_after_seconds)}.` : "The next call is a probe.";
      return `Opened ${age} ago: ${because(cause)}.\n${next}${retry_after_seconds > 0 && !refusing ? " It only observes." : ""}`;
    }
    if (keys > 0 && (keys_open > 0 || window.calls === 0)) return `${keys_open.toLocaleString("en")} of ${counted(keys, "key")} open.`;
    if (window.calls === 0) return "No recent outcomes.";
    return `${counted(window.failures, "failure")} in ${counted(window.calls, "recent outcome")}.`;
  }

  aboutCalls() {
    if (this.badShare === 0 || this.circuit?.state.endsWith("open")) return "";
    const isCurrent = (kind) => this.rate((policy) => policy.rejections[kind] ?? 0, JUDGED_SECONDS, this.judgedFrom) > 0;
    const kinds = Object.keys(this.policy.rejections).filter(isCurrent).map(spaced).join(", ");
    const share = this.badShare < 0.01 ? "Under 1" : Math.round(this.badShare * 100);
    return `${share}% of calls end in an error${kinds ? ` (${kinds})` : ""}.`;
  }

  // Stacked areas: each outcome's path is drawn over the one that includes it.
  drawHistory() {
    const now = this.samples.at(-1).time;
    const steps = this.samples.slice(1).map((to, index) => {
      const from = this.samples[index];
      let total = 0;
      const stacked = (counter) => [counter, (total += (to.policy[counter] - from.policy[counter]) / (to.time - from.time))];
      const heights = Object.fromEntries(["succeeded", "failed", "rejected"].map(stacked));
      return { ...heights, ends: [from, to].map(({ time }) => (time - now + HISTORY_SECONDS).toFixed(2)) };
    });
    const top = Math.max(1, ...steps.map((step) => step.rejected));
    for (const path of this.element.querySelectorAll(".spark path")) {
      const line = steps.map((step) => `V${(30 - (29 * step[path.classList[0]]) / top).toFixed(1)}H${step.ends[1]}`);
      path.setAttribute("d", steps.length > 0 ? `M${steps[0].ends[0]} 30${line.join("")}V30Z` : "");
    }
  }
}

