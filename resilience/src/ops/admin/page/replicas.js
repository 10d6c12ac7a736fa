// The card of a set of replicas. The snapshot lists only the first few, ejected ones before the rest.

const EJECTIONS_TOLD = 3;

class ReplicaSetCard extends Card {
  constructor(name) {
    super("#replica-set", name, `replicas of ${name}`);
  }

  update(set, time) {
    this.set = set;
    this.addSample(set, ["attempts", "failures"], time);
    if (set.ejected > 0) this.judgedFrom = time;
    const [attempts, failures] = ["attempts", "failures"].map((total) => this.rate((counts) => counts[total], JUDGED_SECONDS, this.judgedFrom));
    // An attempt is counted as it starts, and its failure later.
    this.badShare = Math.min(1, failures / attempts) || 0;
    this.setVerdict(this.judge(), ["replicas", ...set.replicas.map(({ name }) => name)]);
  }

  judge() {
    if (this.set.size === 0) return { rank: 1, label: "no replicas", tone: "bad" };
    if (this.set.ejected > 0) return { rank: 2, label: "replicas ejected", tone: "warn" };
    return verdictOfShare(this.badShare, "replicas failing") || { rank: 6, label: "serving", tone: "good" };
  }

  draw() {
    const { size, ejected, in_order, replicas } = this.set;
    const aboutEjection = ({ name, cause, ejected_seconds }) => `${name} was ejected ${span(Math.floor(ejected_seconds))} ago: ${because(cause)}.`;
    write(this.part(".why"), lines(
      `${(size - ejected).toLocaleString("en")} of ${counted(size, "replica")} in use${in_order ? ", in order of preference" : ""}.`,
      ...replicas.filter(({ cause }) => cause).slice(0, EJECTIONS_TOLD).map(aboutEjection),
      this.badShare >= FAILING_SHARE && `${percent(this.badShare)} of attempts fail.`,
    ));
    const row = () => element("tr", ...Array.from(this.part("thead tr").children, () => element("td")));
    showList(this.part("tbody"), replicas, ({ name }) => name, row, (row, replica) => this.drawReplica(row, replica));
    this.part(".scroll").hidden = size === 0;
    write(this.part(".notes"), size > replicas.length ? `and ${(size - replicas.length).toLocaleString("en")} more` : "");
  }

  drawReplica(row, { name, cause, latency_seconds, in_flight }) {
    const rateOf = (total) => this.rateInWords(({ replicas }) => replicas.find((replica) => replica.name === name)?.[total]);
    const cells = [cause ? `${name} (ejected)` : name, rateOf("attempts"), rateOf("failures"), latencyOf(latency_seconds), amount(in_flight)];
    cells.forEach((text, column) => write(row.children[column], text));
    toned(row, cause ? "bad" : "good");
  }
}

