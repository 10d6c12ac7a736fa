// What the cards of policies and of replica sets have in common: a last minute of counters, and a verdict.

const HISTORY_SECONDS = 60;
const RATE_SECONDS = 5;
// Longer, so that one bad second does not make a card jump about.
const JUDGED_SECONDS = 15;
const FAILING_SHARE = 0.05;

// A lower rank is worse.
const verdictOfShare = (share, label) => share >= FAILING_SHARE && (share >= 0.5 ? { rank: 1, tone: "bad", label } : { rank: 3, tone: "warn", label });

class Card {
  // Counters at past moments, oldest first.
  samples = [];
  // When it was last known to be down, or to change. What came before says nothing of the present.
  judgedFrom = -Infinity;
  onScreen = false;

  constructor(template, name, label = name) {
    this.name = name;
    this.element = $(template).content.firstElementChild.cloneNode(true);
    this.element.ariaLabel = label;
    // A long name breaks between the parts of its path.
    this.part(".name").append(...name.split(/(?<=::|[./])/).flatMap((part) => [part, element("wbr")]));
  }

  part(selector) {
    return $(selector, this.element);
  }

  // The history starts afresh if one of the `totals` has fallen.
  addSample(counts, totals, time) {
    const last = this.samples.at(-1)?.counts;
    if (last && totals.some((total) => counts[total] < last[total])) this.samples = [];
    this.samples.push({ time, counts });
    while (this.samples.length > 2 && this.samples[1].time <= time - HISTORY_SECONDS) this.samples.shift();
  }

  // The growth per second of a counter, over about the last `seconds`, but not from before `earliest` or before it was there.
  rate(read, seconds, earliest = -Infinity) {
    const to = this.samples.at(-1);
    const since = Math.max(to.time - seconds - 0.5, earliest);
    const from = this.samples.find(({ time, counts }) => time >= since && read(counts) !== undefined) ?? to;
    return from === to ? 0 : Math.max(0, read(to.counts) - read(from.counts)) / (to.time - from.time);
  }

  // A dash until there are two samples.
  rateInWords(read) {
    return this.samples.length > 1 ? amount(this.rate(read, RATE_SECONDS)) : "–";
  }

  // The filter matches the name, the verdict and the `terms`.
  setVerdict(verdict, terms) {
    const isNew = !this.verdict;
    this.verdict = verdict;
    this.text = [this.name, verdict.label, ...terms].join(" ").toLowerCase();
    // Off the screen only the state is kept up, which is what makes a thousand cards cheap.
    toned(this.element, verdict.tone);
    write(toned(this.part(".state"), verdict.tone), verdict.label);
    if (this.onScreen || isNew) this.draw();
  }
}

