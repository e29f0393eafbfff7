// The findings, the pools and the workers.

import {
  bar, button, count, h, host, pager, percent, pill, plural, seconds, table, words,
} from "./dom.js";

const LEVELS = { critical: "bad", warning: "warn", info: "info" };
const STATUSES = { ready: "good", degraded: "warn", unhealthy: "bad", asleep: "info", draining: "info", pending: "grey" };

export function headline({ findings }) {
  const problems = findings.filter((finding) => finding.level !== "info");
  if (!problems.length) return { tone: "good", text: "All is well" };
  const tone = LEVELS[problems[0].level];
  if (tone === "bad") return { tone, text: problems[0].title };
  return { tone, text: `${plural(problems.length, "problem")} to look at` };
}

export function findings(board) {
  const { tone, text } = headline(board);
  const { available, workers } = board.fleet;
  return h(`div.findings.${tone}`,
    h("header",
      h("span.sign", { "aria-hidden": "true" }, tone === "good" ? "✓" : "!"),
      h("h2", { "aria-live": "polite" }, text),
      h("p", `${count(available)} of ${plural(workers, "worker")} available`)),
    board.findings.length > 0 && h("ul", board.findings.map((finding) =>
      h("li", { "data-key": finding.code },
        pill(LEVELS[finding.level], finding.level),
        h("div",
          h("p", h("b", finding.title), " ", h("span.muted", finding.detail)),
          finding.remedy && h("p.remedy", finding.remedy)),
        finding.search && button("plain", "findWorkers", finding.search, "Show")))));
}

export function pools({ fleet }) {
  return [
    fleet.pools.map(({ model, framework, role, statuses, in_flight }) => {
      const found = Object.keys(STATUSES).filter((status) => statuses[status]);
      const size = found.reduce((sum, status) => sum + statuses[status], 0);
      return button("pool", "findWorkers", `${model} ${framework} ${role}`.slice(-200), [
        h("span.clip", h("b", model), h("span.muted", ` ${framework} · ${role}`)),
        bar(found.map((status) => [STATUSES[status], statuses[status] / size])),
        h("small.muted", found.map((status) => `${count(statuses[status])} ${status} · `).join(""),
          `${count(in_flight)} running`),
      ], { "data-key": `${model} ${framework} ${role}` });
    }),
    fleet.hidden_pools > 0 && h("p.muted", `and ${plural(fleet.hidden_pools, "more pool")}`),
  ];
}

export function workers({ workers: page, view }) {
  if (!page.total) return h("p.empty", view.worker_search ? "No worker matches." : "No workers yet.");
  const headings = ["Worker", "Status", "Breaker", ">Running", ">Backlog", "KV use", "Feed",
    ">Prefill speed", ">Cached: predicted / reported", ">Came true", ">Action"];
  return [table(headings, page.rows.map(workerRow)), pager("workerPage", page)];
}

function workerRow(worker) {
  const { id, url, speed, breaker, draining } = worker;
  const about = [`#${id}`, ...worker.models, worker.role !== "regular" && worker.role,
    worker.ranks > 1 && `${worker.ranks} ranks`,
    ...Object.entries(worker.labels).map((label) => label.join("="))].filter(Boolean).join(" · ");
  const trouble = worker.status === "degraded" ? worker.degraded.detail
    : worker.status !== "ready" && worker.last_error;
  const verb = draining ? "Resume" : "Drain";
  return h("tr", { "data-key": id },
    h("td", h("div.clip.name", { title: `${url}\n${about}` }, h("b", host(url)), h("small.muted", ` ${about}`))),
    h("td", h("div.clip.name", { title: trouble },
      pill(STATUSES[worker.status], worker.status), trouble && h("small.muted", ` ${trouble}`))),
    h(breaker === "closed" ? "td.muted" : "td.bad", words(breaker)),
    h("td.number", count(worker.in_flight)),
    h("td.number", seconds(worker.backlog_secs)),
    h("td", kvUse(worker)),
    h("td", feed(worker)),
    h("td.number", { title: "Learned; 1× is the reference engine" },
      speed.evidence > 0 ? `${(1 / speed.slowness).toFixed(2)}×` : "–"),
    h("td.number", { title: "Cached tokens, summed over the replies that reported a figure" },
      `${count(worker.predicted_cached_tokens)} / ${count(worker.reported_cached_tokens)}`),
    h("td.number", { title: "Recent replies whose cached tokens were as predicted" },
      percent(worker.prediction_accuracy)),
    h("td.number", button("plain", verb.toLowerCase(), id, verb, { "aria-label": `${verb} ${url}` })));
}

/** The fullest rank as the engine reports it, else what the router has booked. */
function kvUse({ reported_load, active_tokens, kv_capacity_tokens, ranks }) {
  if (!reported_load.length && !kv_capacity_tokens) return "–";
  const used = reported_load.length
    ? Math.max(...reported_load.map((rank) => rank.kv_usage))
    : active_tokens / (kv_capacity_tokens * ranks);
  return h("div.gauge", bar([[used > 0.9 ? "warn" : "blue", used]]), percent(used));
}

function feed({ feed: status, feed_trusted }) {
  if (!status) return h("span.muted", "none");
  const tone = status.state === "down" ? "bad" : feed_trusted ? "good" : "warn";
  const remark = feed_trusted ? `lag ${seconds(status.lag_secs)}` : "not trusted";
  return h("span", { title: status.detail || null },
    h(`i.${tone}`), status.state, status.state === "live" && h("small.muted", ` ${remark}`));
}
