// The card of a policy.

const CUT_SHORT = ["timed_out", "deadline_exceeded", "injected"];

// The metrics count an attempt that timed out among the rejections. To someone on call, it has failed.
function withTimeoutsAsFailures(policy) {
  const cut = CUT_SHORT.reduce((sum, kind) => sum + (policy.rejections[kind] ?? 0), 0);
  return { ...policy, failed: policy.failed + cut, rejected: policy.rejected - cut };
}

// Empty unless the circuit or the rate limit is `shared`.
function aboutSharing(kind, state) {
  if (!state?.shared_keys) return "";
  const { in_sync, alone } = state.shared_keys;
  const keys = [in_sync > 0 && `${counted(in_sync, "key")} in step`, alone > 0 && `${counted(alone, "key")} alone`].filter(Boolean).join(", ");
  return `${kind} ${state.in_sync ? "shared" : "out of touch"} with the fleet${keys && `: ${keys}`}`;
}

class PolicyCard extends Card {
  constructor(name) {
    super("#policy", name);
  }

  // `states` has the circuit, the bulkhead, the rate limit and the overrides that bear on the policy.
  update(counts, time, states) {
    const [policy, wasDown] = [withTimeoutsAsFailures(counts), this.isDown()];
    this.addSample(policy, ["succeeded", "failed", "rejected"], time);
    Object.assign(this, states, { policy });
    this.judgedFrom = wasDown && !this.isDown() ? time : Math.max(this.judgedFrom, time - (this.circuit?.age_seconds ?? Infinity));
    this.setVerdict(this.judge(), [policy.circuit, policy.bulkhead, policy.rate_limit, sharesOf(this.failures())]);
  }

  isDown() {
    return Boolean(this.circuit && (this.circuit.state.endsWith("open") || this.circuit.keys_open > 0));
  }

  // A circuit that is open knows why, though this policy may not be the one that opened it.
  failures() {
    return (this.isDown() ? this.circuit : this.policy).recent_failures;
  }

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
    if (this.badShare >= FAILING_SHARE) return verdictOfShare(this.badShare, failed >= rejected ? "failing" : "rejecting");
    if (policy.stalled > 0) return { rank: 3, label: "stalled", tone: "warn" };
    if (bulkhead?.queued > 0 || limit?.queued > 0 || policy.patient_waiters > 0) return { rank: 3, label: "queueing", tone: "warn" };
    if (policy.removed) return { rank: 4, label: "not in file", tone: "warn" };
    if (circuit?.state === "forced_closed") return state(4);
    const rank = this.overrides.length > 0 ? 5 : policy.succeeded + policy.failed + policy.rejected > 0 ? 6 : 7;
    return { rank, label: circuit ? "closed" : "ok", tone: "good" };
  }

  draw() {
    const part = (selector) => this.part(selector);
    write(part(".why"), lines(this.aboutCircuit(), this.aboutCalls()));
    const failures = this.failures();
    write(part(".causes"), failures.kinds.length > 0 ? `Failed attempts: ${sharesOf(failures)}` : "");
    write(part(".detail"), lines(failures.last_key && `Last key: ${failures.last_key}`, failures.last_error && `Last error: ${failures.last_error}`));
    for (const counter of ["succeeded", "failed", "rejected", "retries"]) {
      const [shown, read] = [part(`.rates .${counter} dd`), (policy) => policy[counter]];
      write(shown, this.rateInWords(read));
      shown.classList.toggle("zero", this.rate(read, RATE_SECONDS) === 0);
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
    write(part(".priorities"), this.aboutPriorities());
    write(part(".fleet"), lines(aboutSharing("circuit", circuit), aboutSharing("rate limit", limit)));
    write(part(".notes"), [
      this.policy.removed && "no longer in the file, but still in use",
      this.critical && "critical",
      circuit?.mode === "observe" && "only observes",
      circuit && circuit.name !== this.name && `circuit ${circuit.name}`,
      bulkhead && bulkhead.name !== this.name && `bulkhead ${bulkhead.name}`,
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
      policy.patient_waiters > 0 && `${counted(policy.patient_waiters, "call")} waiting with patience`,
    ].filter(Boolean).join(" · ");
  }

  // From the highest down, leaving out those that have had no recent call.
  aboutPriorities() {
    return ["high", "normal", "low"].flatMap((priority) => {
      const [calls, shed] = ["calls", "shed"].map((total) => this.rate(({ priorities }) => priorities[priority]?.[total], RATE_SECONDS));
      return calls > 0 ? `${priority} priority: ${amount(calls)}/s, ${shed > 0 ? percent(shed / calls) : "none"} shed` : [];
    }).join("\n");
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
    return `The circuit counts ${counted(window.failures, "failure")} in ${counted(window.calls, "recent outcome")}.`;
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
      const stacked = (counter) => [counter, (total += (to.counts[counter] - from.counts[counter]) / (to.time - from.time))];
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

