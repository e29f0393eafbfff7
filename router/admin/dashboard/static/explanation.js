// One request: each attempt and leg, why its worker won, and what came of it.

import { cachedShare, named, result, toneOf } from "./decisions.js";
import {
  bar, clock, control, count, figure, fullName, h, host, percent, pill, plural, seconds, table, words,
} from "./dom.js";
import { whyWaiting, workingSet } from "./pressure.js";

const TONES = ["blue", "warm", "violet", "teal", "red", "grey", "warn", "good"];
const REASONS = {
  session_elsewhere: "the session is bound to another worker",
  other_side: "the conversation belongs to another side (shares)",
  share_is_zero: "its label has a share of 0",
  failed_this_request: "already failed this request",
  label_missing: "lacks a required label",
  other_transport: "cannot take this request over its transport",
  adapter_missing: "does not list the adapter",
};
const PHASES = {
  reading: ["teal", "Reading and tokenizing"],
  waiting: ["warn", "Waiting in the router"],
  prefill: ["violet", "Until the first token"],
  decoding: ["blue", "Decoding"],
  answering: ["blue", "Prefill and decoding"],
  failed_attempt: ["red", "A failed attempt"],
  retrying: ["grey", "Before the retry"],
  moving: ["warm", "Moving"],
};
const CAUSES = {
  drain: "its worker is being drained",
  worker_failed: "its worker broke off",
  worker_timeout: "its worker fell silent",
  worker_error: "its worker sent an error",
  worker_unhealthy: "its worker is unhealthy",
};

const facts = (pairs) =>
  h("dl", pairs.filter(Boolean).map(([name, value]) => h("div", h("dt.muted", name), h("dd", value))));

export const explanation = ({ attempts, waiting, pressure, moves, open, timelines }, board) => [
  timelines.map((each) => timeline(each, timelines.length > 1)),
  open.length > 0 && h("section.attempt", h("h3", "Open now"), openRequests(open, board)),
  moves.length > 0 && h("section.attempt", h("h3", "Moves"), moveTable(moves)),
  grouped(attempts).map((legs, at, all) => attempt(legs, at, all.length)),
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

function timeline({ began, total_secs: total, phases, is_open: isOpen, status, error }, isOneOfSeveral) {
  const tone = (phase) => PHASES[phase.name][0];
  return h("section.attempt.timeline",
    h("h3", isOneOfSeveral && `The request of ${clock(began)}: `, `${isOpen ? "Open for" : "Took"} ${seconds(total)} `,
      error && pill("bad", `${status} ${words(error)}`)),
    bar(phases.map((phase) => [tone(phase), phase.secs / total])),
    facts(phases.map((phase) => [[h(`i.${tone(phase)}`), PHASES[phase.name][1]], seconds(phase.secs)])));
}

const openRequests = (open, board) =>
  table(["Worker", "Key", ">Open for", ...(board.may_change ? [">Action"] : [])], open.map((each) => h("tr",
    h("td.lead", each.worker ? fullName(host(each.worker)) : "none yet"),
    h("td.wordy", each.key ?? "–"),
    h("td.number", seconds(each.age_secs)),
    board.may_change && h("td.number.action",
      control(board, "endRequest", `${each.request_id} ${each.handle}`, "End")))));

const moveTable = (moves) => table(["From", "To", "Cause", ">Gap"], moves.map((move) => h("tr",
  h("td.lead", fullName(host(move.left))),
  h("td.wordy", move.obstacle ? pill("warn", `declined: ${words(move.obstacle)}`) : move.to ? fullName(host(move.to)) : "nothing was left"),
  h("td.wordy", CAUSES[move.cause] ?? words(move.cause)),
  h("td.number", seconds(move.gap_secs)))));

/** The legs of each attempt. */
function grouped(legs) {
  const attempts = [];
  for (const leg of legs) {
    if (leg.further_leg && attempts.length) attempts.at(-1).push(leg);
    else attempts.push([leg]);
  }
  return attempts;
}

function attempt(legs, at, total) {
  const { attempt: number, moved } = legs[0];
  const first = at ? "Another request with this id" : total > 1 ? "First attempt" : "One attempt";
  return h("section.attempt",
    h("h3", moved ? `A move, since ${CAUSES[moved] ?? words(moved)}` : number > 1 ? `Attempt ${number}, a retry` : first,
      legs.length > 1 && `, in ${legs.length} legs`),
    legs.map(leg));
}

function leg(decision) {
  const { chosen, role, outcome, transfer_hint: hint } = decision;
  const reported = (name, value, format) => value != null && [name, format(value)];
  return h(`div.leg.${toneOf(decision)}`,
    h("h4", role !== "regular" && `The ${role} leg: `, chosen ? `sent to ${named(chosen)} ` : "not sent ", result(decision)),
    h("p.why", decision.why),
    facts([
      ["Time", clock(decision.at)],
      ["Model", decision.model],
      decision.session && ["Session", decision.session],
      chosen && ["Policy", decision.basis],
      ["Prompt tokens", count(decision.prompt_tokens)],
      chosen && ["Cached: predicted", count(decision.cached_tokens)],
      reported("Cached: reported", outcome?.cached_tokens, count),
      chosen && ["Cached: best candidate", count(decision.best_cached_tokens)],
      hint && ["Told to copy", `${count(hint.tokens)} tokens from ${named(hint)}`],
      decision.index_fallback && ["Cached tokens", "Guessed: the remote index did not answer"],
      decision.held_for && ["Why it waited", whyWaiting(decision.held_for)],
      reported("Output tokens", outcome?.output_tokens, count),
    ]),
    chosen && candidates(decision),
    decision.excluded.map(({ reason, count: size, examples }) =>
      h("p", h("b", `${count(size)} excluded: ${REASONS[reason] ?? words(reason)}. `),
        h("span.muted", examples.map(named).join(", "), size > examples.length && ", …"))));
}

function candidates(decision) {
  const { candidates: leading, targets, cost_unit: unit, term_meanings: meanings } = decision;
  const terms = Object.keys(leading[0].terms);
  const scored = terms.length > 0;
  const tone = (at) => TONES[at % TONES.length];
  // Charges and credits, each as a positive size.
  const sizes = (candidate, sign) => terms.map((term) => Math.max(0, sign * candidate.terms[term]));
  const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  const most = Math.max(...leading.flatMap((each) => [sum(sizes(each, 1)), sum(sizes(each, -1))]));
  const drawn = (candidate, sign) => bar(sizes(candidate, sign).map((size, at) => [tone(at), size / most]));
  const [scale, symbol] = unit !== "seconds" ? [1, unit] : most < 1 ? [1000, "ms"] : [1, "s"];
  const amount = (cost) => [figure(cost * scale), symbol && h("small.muted", ` ${symbol}`)];
  const headings = ["Candidate", ">Cached tokens", ">Running",
    ...terms.map((term) => `>Cost of ${words(term)}`), ...(scored ? [">Total cost", "Made of"] : [])];
  return [
    table(headings, leading.map((candidate) =>
      h(candidate.chosen ? "tr.chosen" : "tr",
        h("td.lead", fullName(named(candidate), " ", candidate.chosen && pill("grey", "chosen"))),
        h("td.number", count(candidate.facts.cached_tokens),
          h("small.muted", ` ${percent(cachedShare(candidate.facts.cached_tokens, decision))}`)),
        h("td.number", count(candidate.facts.running)),
        terms.map((term) => h("td.number", amount(candidate.terms[term]))),
        scored && [
          h("td.number", h("b", amount(candidate.cost))),
          h("td.stack", drawn(candidate, 1),
            sum(sizes(candidate, -1)) > 0 && h("div.credit", { title: "Credits, which are taken off" }, drawn(candidate, -1))),
        ]))),
    h("p.muted.small", `${count(leading.length)} of ${plural(targets, "target")}. `,
      scored ? "A lower cost is better. " : "This choice used no costs.",
      unit === "seconds" && "A cost is an estimate of time lost, to compare workers by; it is no forecast of latency. ",
      leading.some((each) => sum(sizes(each, -1)) > 0) && "A hatched bar is a credit, which is taken off."),
    scored && h("ul.meanings", terms.map((term, at) =>
      h("li", h(`i.${tone(at)}`), h("b", words(term)), meanings[term] && h("span.muted", ` ${meanings[term]}`)))),
  ];
}
