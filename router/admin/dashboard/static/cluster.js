// The store and the replicas.

import { age, count, fullName, h, pill, seconds, table, words } from "./dom.js";

const TONES = { live: "good", connecting: "grey", silent: "warn", unknown: "grey" };
const state = (name) => pill(TONES[name] ?? "bad", words(name));

export const store = (cluster) => [h("span.muted", `Store ${cluster.store} `), state(cluster.state)];

export function replicas(cluster) {
  if (!cluster.replicas.length) return h("p.empty", "No replica has been heard of.");
  return table(["Replica", "State", ">Running", ">Lag", ">Last heard"], cluster.replicas.map((replica) => {
    const shown = cluster.state === "live" ? replica.state : "unknown";
    const live = shown === "live";
    return h("tr", { "data-key": replica.name },
      h("td.lead", fullName(replica.name, replica.is_self && h("span.muted", " (this one)"))),
      h("td", state(shown)),
      h("td.number", count(live ? replica.in_flight : null)),
      h("td.number", seconds(live ? replica.lag_secs : null)),
      h("td.number", `${age(replica.heard_secs_ago)} ago`));
  }));
}
