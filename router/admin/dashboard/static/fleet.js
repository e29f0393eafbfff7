// The findings, the pools, the workers and their sources.

import {
  bar, button, control, count, fullName, h, host, pager, percent, pill, plural, seconds, table, words,
} from "./dom.js";

const LEVELS = { error: "bad", warning: "warn", info: "info" };
const STATUSES = { ready: "good", degraded: "warn", unhealthy: "bad", asleep: "info", draining: "info", pending: "grey" };

const SOURCE_STATES = { live: "good", starting: "grey" };

function toneOf({ headline, findings }) {
  return headline === "All is well" ? "good" : LEVELS[findings[0].level];
}

export function findings(board) {
  const tone = toneOf(board);
  const { available, workers } = board.fleet;
  return h(`div.findings.${tone}`,
    h("header",
      h("span.sign", { "aria-hidden": "true" }, { good: "✓", info: "i" }[tone] ?? "!"),
      h("h2", { "aria-live": "polite" }, board.headline),
      h("p", `${count(available)} of ${plural(workers, "worker")} available`)),
    board.findings.length > 0 && h("ul", board.findings.map((finding) =>
      h("li", { "data-key": finding.cause },
        pill(LEVELS[finding.level], finding.level === "error" ? "critical" : finding.level),
        h("div",
          h("p", h("b", finding.title), " ", h("span.muted", finding.detail)),
          finding.remedy && h("p.remedy", finding.remedy)),
        finding.subject && button("plain", "showFinding", finding.subject, "Show")))));
}

export function pools({ fleet }) {
  return [
    fleet.pools.map(({ model, framework, role, statuses, in_flight }) => {
      const found = Object.keys(STATUSES).filter((status) => statuses[status]);
      const size = found.reduce((sum, status) => sum + statuses[status], 0);
      return button("pool", "findWorkers", `${model} ${framework} ${role}`.slice(-200), [
        h("span.wraps", h("b", model), h("span.muted", ` ${framework} · ${role}`)),
        bar(found.map((status) => [STATUSES[status], statuses[status] / size])),
        h("small.muted", found.map((status) => `${count(statuses[status])} ${status} · `).join(""),
          `${count(in_flight)} running`),
      ], { "data-key": `${model} ${framework} ${role}` });
    }),
    fleet.hidden_pools > 0 && h("p.muted", `and ${plural(fleet.hidden_pools, "more pool")}`),
  ];
}

export function workers(board) {
  const { workers: page, view } = board;
  if (!page.total) return h("p.empty", view.worker_search ? "No worker matches." : "No workers yet.");
  const headings = ["Worker", "Status", ">Running", ">Backlog", "KV use", ">KV tokens: nominal / kept", "Feed",
    ">Prefill speed", ">Cached: predicted / reported", ">Came true", ...(board.may_change ? [">Action"] : [])];
  return [table(headings, page.rows.map((worker) => workerRow(worker, board))), pager("workerPage", page)];
}

function workerRow(worker, board) {
  const { id, url, speed } = worker;
  const about = [`#${id}`, ...worker.models, worker.role !== "regular" && worker.role,
    worker.ranks > 1 && `${worker.ranks} ranks`,
    ...Object.entries(worker.labels).map((label) => label.join("="))].filter(Boolean).join(" · ");
  return h("tr", { "data-key": url },
    h("td.lead", fullName(h("b", host(url)), h("small.muted.about", about))),
    h("td.wordy", status(worker)),
    h("td.number", count(worker.in_flight)),
    h("td.number", seconds(worker.backlog_secs)),
    h("td", kvUse(worker)),
    h("td.number.wordy", { title: "A rank's KV cache as stated, and what it really keeps over all its tiers" },
      `${count(worker.kv_capacity_tokens)} / ${count(worker.kept_tokens)}`),
    h("td.wordy", feed(worker)),
    h("td.number", { title: "Learned; 1× is the reference engine" },
      speed.evidence > 0 ? `${(1 / speed.slowness).toFixed(2)}×` : "–"),
    h("td.number.wordy", { title: "Cached tokens, summed over the replies that reported a figure" },
      `${count(worker.predicted_cached_tokens)} / ${count(worker.reported_cached_tokens)}`),
    h("td.number", { title: "Recent replies whose cached tokens were as predicted" },
      percent(worker.prediction_accuracy)),
    board.may_change && h("td.number.action", !worker.withdrawn && controls(worker, board)));
}

const controls = ({ url, draining, moving, idle }, board) => h("div.controls", draining
  ? [control(board, "resume", url, "Resume"), !moving && !idle && control(board, "move", url, "Move streams")]
  : [control(board, "drain", url, "Drain"), control(board, "drainAndMove", url, "Drain and move")]);

function status({ status: name, breaker, degraded, last_error, rejects_with, withdrawn, origin, moving, idle, idle_unknown }) {
  const trouble = name === "degraded" ? degraded.detail : name !== "ready" && last_error;
  const remark = withdrawn ? `withdrawn by its source (${origin})` : trouble || idle_unknown;
  return h("div.status",
    pill(STATUSES[name], name), " ",
    idle ? [pill("good", "idle"), " "] : moving && [pill("info", "moving streams"), " "],
    rejects_with && [pill("bad", `answers ${rejects_with}`), " "],
    breaker !== "closed" && pill("bad", `breaker ${words(breaker)}`),
    remark && h("small.muted.remark", { title: remark }, remark));
}

export const sources = (list) => table(["Source", "Kind", "State", ">Workers", "Problem"], list.map((source) =>
  h("tr", { "data-key": source.name },
    h("td.lead", fullName(h("b", source.place), h("small.muted", ` ${source.name}`))),
    h("td", source.origin),
    h("td", pill(SOURCE_STATES[source.state] ?? "bad", source.state)),
    h("td.number", count(source.workers)),
    h("td.prose", source.finding ? fullName(source.finding.detail) : "–"))));

/** The fullest rank as the engine reports it, else what the router has booked. */
function kvUse({ reported_load, active_tokens, kv_capacity_tokens, ranks }) {
  if (!reported_load.length && !kv_capacity_tokens) return "–";
  const used = reported_load.length
    ? Math.max(...reported_load.map((rank) => rank.kv_usage))
    : active_tokens / (kv_capacity_tokens * ranks);
  return h("div.gauge", bar([[used > 0.9 ? "warn" : "blue", used]]), percent(used));
}

function feed({ feed: status, feed_trusted, checkpoints }) {
  if (!status) return h("span.muted", "none");
  const tone = status.state === "down" ? "bad" : feed_trusted ? "good" : "warn";
  const trusted = checkpoints === "presumed" ? "no checkpoints" : `lag ${seconds(status.lag_secs)}`;
  const remark = feed_trusted ? trusted : "not trusted";
  return h("span", { title: status.detail || null },
    h(`i.${tone}`), status.state, status.state === "live" && h("small.muted", ` ${remark}`));
}
