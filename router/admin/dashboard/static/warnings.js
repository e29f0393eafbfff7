// What an operator should know before a change that loses something.

const RESTART_LOSES = {
  selector: "Sessions forget their workers, stored responses forget their owners, and the policies lose what they have learned, unless another replica remembers. Open requests carry on.",
  limiter: "Every key's counts of requests and tokens start again, unless another replica remembers them.",
  reservations: "Every reservation of the selection API is freed.",
  historian: "All recorded decisions and their explanations are lost.",
  indexer: "The model's approximate index is lost. Workers with a feed send their caches again.",
  load_tracker: "The worker's learned speed and the checks of its replies are lost.",
  worker: "The worker's learned speed is lost, and it is routed approximately until its feed is back.",
  subscriber: "The worker is routed approximately until its feed is back. Without a bridge or a replay endpoint, the blocks that it holds now stay unknown.",
  gateway_process: "Every request and connection that this process holds is broken off.",
  remote_index: "The requests that wait for the remote index go on without it.",
};

export const restartWarning = (name) => RESTART_LOSES[name.split(":")[0]];

/** `unseen` drains have been sent from this page, but the board does not show them yet. */
export function drainWarning({ available, role, peers }, unseen, clustered) {
  const models = Object.keys(peers).filter((model) => peers[model] <= unseen);
  if (!available || !models.length) return null;
  const kind = role === "regular" ? "worker" : `${role} worker`;
  const certain = models.some((model) => peers[model] === 0);
  return `This ${certain ? "is" : "may be"} the last available ${kind} of ${models.join(", ")}. `
    + `New requests that need one will get 503${clustered ? ", on every replica," : ""} until one is resumed or added. `
    + "Open requests finish.";
}
