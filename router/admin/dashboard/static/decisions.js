// Recent decisions, and what came of each.

import { bar, clock, count, fullName, h, host, percent, pill, requestLink, seconds, table, words } from "./dom.js";

const RESULTS = { ok: "good", running: "info", cancelled: "grey", declined: "bad", failed: "bad" };
const SILENCES = { timeout: "timed out", connection: "no connection" };

export const named = ({ url, rank }) => host(url) + (rank ? ` rank ${rank}` : "");
export const cachedShare = (tokens, decision) => Math.min(1, tokens / (decision.prompt_tokens || 1));
export const toneOf = ({ outcome }) => RESULTS[outcome?.result] ?? "bad";

export function result(decision) {
  if (!decision.chosen) return pill("bad", decision.basis === "client_left" ? "abandoned" : "refused");
  const { result: name, reply } = decision.outcome;
  if (toneOf(decision) !== "bad") return pill(toneOf(decision), name);
  return pill("bad", +reply >= 400 ? `error ${reply}` : SILENCES[reply] ?? (reply ? "broke off" : "failed"));
}

export function decisions(list, notable) {
  if (!list.length) return h("p.empty", notable ? "No request has been slow or has failed." : "No request has been routed yet.");
  return table(["Request", "Sent to", ">Tokens", "Cached", ">Wait", "Result"], list.map((decision) => {
    const { request_id: id, chosen, role, outcome } = decision;
    const share = cachedShare(decision.cached_tokens, decision);
    const answered = outcome?.first_token_secs ?? outcome?.duration_secs;
    return h("tr", { "data-key": `${id} ${role}` },
      h("td.wordy", requestLink(id), h("small.muted", clock(decision.at))),
      h("td.wordy", chosen
        ? fullName(named(chosen), role !== "regular" && h("small.muted", ` ${role}`),
          decision.moved && h("small.muted", " moved"))
        : fullName(h("span.muted", words(decision.basis)))),
      h("td.number", count(decision.prompt_tokens)),
      h("td", chosen && h("div.gauge.short", bar([["warm", share]]), percent(share))),
      h("td.number", { title: `Until the first token, or the end. Queued for ${seconds(decision.queued_secs)} of it.` },
        decision.held_for === "cache_pressure" && h("small.muted", "held "),
        seconds(chosen && answered == null ? null : decision.queued_secs + (answered ?? 0))),
      h("td", result(decision)));
  }));
}
