// Each model's working set against its caches' capacity, and who waits in the router.

import { bar, count, fullName, h, percent, pill, plural, requestLink, seconds, table, words } from "./dom.js";

const REASONS = {
  cache_pressure: "cold prompt: it would evict returning contexts",
  workers_full: "the workers are full, and it waits for its turn",
  overload: "no worker has room",
  late_binding: "its best worker is still prefilling",
};

export const whyWaiting = (reason) => (reason ? REASONS[reason] ?? words(reason) : "behind other requests");

export const workingSet = ({ working_set_tokens: needed, capacity_tokens: capacity }) => (capacity
  ? `${count(needed)} of ${count(capacity)} tokens (${percent(needed / capacity)})`
  : "the caches' capacity is not known yet, so no cold prompt is held");

const advice = (needed) => needed !== 0 && (needed > 0
  ? `About ${plural(needed, "more worker")} would end the waiting.`
  : `At this load, ${plural(-needed, "worker")} could go.`);

export const workingSets = ({ models, hidden_models }) => [
  models.map((each) => {
    const { model, working_set_tokens: needed, capacity_tokens: capacity, held_requests: held } = each;
    const whole = Math.max(needed, capacity);
    return h("div.fit", { "data-key": model },
      h("p.wraps", h("b", model)),
      h("p.muted", `Working set: ${workingSet(each)}`),
      capacity > 0 && bar([["blue", Math.min(needed, capacity) / whole], ["warn", (needed - capacity) / whole]]),
      h("p", held > 0 && [pill("warn", `${count(held)} held`), " "], advice(each.workers_needed)));
  }),
  hidden_models > 0 && h("p.muted", `and ${plural(hidden_models, "more model")}`),
];

export function waiting({ waiting: list, queued }) {
  if (!list.length) return h("p.empty", "No request is waiting.");
  return [
    table(["Request", "Model", "Session", ">Tokens", ">Waited", "Why"], list.map((each) => {
      const { request_id: id, session } = each;
      return h("tr", { "data-key": id },
        h("td.wordy", requestLink(id)),
        h("td.wordy", fullName(each.model)),
        h("td.muted", { title: session }, session?.slice(0, 8) ?? "–"),
        h("td.number", count(each.prompt_tokens)),
        h("td.number", seconds(each.waited_secs)),
        h("td.wordy", fullName(whyWaiting(each.reason))));
    })),
    queued > list.length && h("div.pager", h("span.muted", `The ${list.length} that have waited longest, of ${count(queued)}`)),
  ];
}
