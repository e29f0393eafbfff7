// Recent decisions, and the explanation that each opens to.

import {
  bar, button, clock, count, figure, h, host, percent, pill, plural, seconds, table, words,
} from "./dom.js";
import { whyWaiting, workingSet } from "./pressure.js";

const TONES = ["blue", "warm", "violet", "teal", "red", "grey"];
const REASONS = {
  session_elsewhere: "the session is bound to another worker",
  other_side: "the conversation belongs to another side (shares)",
  share_is_zero: "its label has a share of 0",
  failed_this_request: "already failed this request",
  label_missing: "lacks a required label",
  other_transport: "cannot take this request over its transport",
  adapter_missing: "does not list the adapter",
};

const named = ({ url, rank }) => host(url) + (rank ? ` rank ${rank}` : "");
const cachedShare = (tokens, decision) => Math.min(1, tokens / (decision.prompt_tokens || 1));

export function decisions(list) {
  if (!list.length) return h("p.empty", "No request has been routed yet.");
  return table(["Time", "Request", "Sent to", ">Tokens", "Cached", ">Queued"], list.map((decision) => {
    const { request_id: id, chosen, role } = decision;
    const share = cachedShare(decision.cached_tokens, decision);
    return h("tr", { "data-key": id },
      h("td.muted", clock(decision.at)),
      h("td", button("link.clip.id", "explain", id, id, { title: `Explain ${id}` })),
      h("td", chosen
        ? h("div.clip.actor", named(chosen), role !== "regular" && h("small.muted", ` ${role}`))
        : pill("bad", words(decision.basis))),
      h("td.number", count(decision.prompt_tokens)),
      h("td", chosen && h("div.gauge", bar([["warm", share]]), percent(share))),
      h("td.number", decision.held_for === "cache_pressure" && h("small.muted", "held "),
        seconds(decision.queued_secs)));
  }));
}

const facts = (pairs) =>
  h("dl", pairs.filter(Boolean).map(([name, value]) => h("div", h("dt.muted", name), h("dd", value))));

export const explanation = ({ attempts, waiting, pressure }) => [
  pastAttempts(attempts),
  waiting && h("section.attempt",
    h("h3", "Still waiting ", pill("warn", whyWaiting(waiting.reason))),
    facts([
      ["Model", waiting.model],
      waiting.session && ["Session", waiting.session],
      ["Prompt tokens", count(waiting.prompt_tokens)],
      ["Waited", seconds(waiting.waited_secs)],
      waiting.reason === "cache_pressure" && ["Room that returning contexts would lose to it",
        `${percent(waiting.eviction_harm)} of what it needs`],
    ])),
  pressure && h("p.muted", `The model's working set now: ${workingSet(pressure)}.`),
];

const pastAttempts = (attempts) => attempts.map((attempt, at) =>
  h("section.attempt",
    h("h3", `Attempt ${at + 1} of ${attempts.length} `, attempt.chosen
      ? pill("good", `sent to ${named(attempt.chosen)}`)
      : pill("bad", `refused: ${words(attempt.basis)}`)),
    facts([
      ["Time", clock(attempt.at)],
      ["Model", attempt.model],
      attempt.session && ["Session", attempt.session],
      ["Role", attempt.role],
      attempt.chosen && ["Decided by", attempt.basis],
      ["Prompt tokens", count(attempt.prompt_tokens)],
      attempt.chosen && ["Best cached", count(attempt.best_cached_tokens)],
      attempt.transfer_hint && ["Told to copy",
        `${count(attempt.transfer_hint.tokens)} tokens from ${named(attempt.transfer_hint)}`],
      attempt.index_fallback && ["Cached tokens", "Guessed: the remote index did not answer"],
      ["Queued", seconds(attempt.queued_secs)],
      attempt.held_for && ["Why it waited", whyWaiting(attempt.held_for)],
    ]),
    attempt.chosen && candidates(attempt),
    attempt.excluded.map(({ reason, count: size, examples }) =>
      h("p", h("b", `${count(size)} excluded: ${REASONS[reason] ?? words(reason)}. `),
        h("span.muted", examples.map(named).join(", "), size > examples.length && ", …")))));

function candidates(attempt) {
  const { candidates: leading, targets } = attempt;
  const terms = Object.keys(leading[0].terms);
  const scored = terms.length > 0;
  const charges = (candidate) => terms.map((term) => Math.max(0, candidate.terms[term]));
  const most = Math.max(...leading.map((each) => charges(each).reduce((a, b) => a + b, 0)));
  const tone = (at) => TONES[at % TONES.length];
  const headings = ["Candidate", ">Cached tokens", ">Running",
    ...terms.map((term) => `>${words(term)}`), ...(scored ? [">Cost", "Made of"] : [])];
  return [
    table(headings, leading.map((candidate) =>
      h(candidate.chosen ? "tr.chosen" : "tr",
        h("td", named(candidate), " ", candidate.chosen && pill("good", "chosen")),
        h("td.number", count(candidate.facts.cached_tokens),
          h("small.muted", ` ${percent(cachedShare(candidate.facts.cached_tokens, attempt))}`)),
        h("td.number", count(candidate.facts.running)),
        terms.map((term) => h("td.number", figure(candidate.terms[term]))),
        scored && [
          h("td.number", h("b", figure(candidate.cost))),
          h("td.stack", bar(charges(candidate).map((charge, at) => [tone(at), charge / most]))),
        ]))),
    h("ul.legend",
      h("li.muted", `${count(leading.length)} of ${plural(targets, "target")}. `,
        scored ? "A lower cost is better." : "This choice used no costs."),
      terms.map((term, at) => h("li", h(`i.${tone(at)}`), words(term)))),
  ];
}
