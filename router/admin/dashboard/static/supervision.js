// The supervision tree and the crash timeline.

import { spanOf } from "./charts.js";
import { age, button, clock, count, h, pager, pill, plural, rate, table, words } from "./dom.js";

const CRASHES_LISTED = 4;
const HEADINGS = ["Actor", "State", ">Up", ">Restarts", ">Mailbox", ">Msg/s", ">Action"];

const withBelow = (actor) => [actor, ...actor.below];

export const shownActors = ({ actors }) => [...actors.singles, ...actors.groups.flatMap((g) => g.rows)].flatMap(withBelow);

export function tree({ actors: { singles, groups }, view }) {
  const rows = [singles.map((actor) => actorRow(actor, actor.parent ? 1 : 0)), groups.map((group) => groupRows(group, view))];
  const open = groups.find((group) => group.kind === view.actor_kind);
  return [table(HEADINGS, rows), open && pager("actorPage", open)];
}

function groupRows(group, view) {
  const open = group.kind === view.actor_kind;
  const size = group.total === group.count ? "" : `${count(group.total)} of `;
  return [
    h("tr", { "data-key": `group ${group.kind}` },
      h("td.depth1",
        button("fold", "openGroup", open ? "" : group.kind, group.kind, { "aria-expanded": `${open}` }),
        h("small.muted", ` ${size || "× "}${count(group.count)}`)),
      h("td", group.restarting ? state("warn", `${count(group.restarting)} restarting`) : state("good", "running")),
      h("td"),
      h("td.number", count(group.restarts)),
      h("td.number", count(group.mailbox)),
      h("td.number", rate(group.rate)),
      h("td")),
    group.rows.map((actor) => [actorRow(actor, 2), actor.below.map((child) => actorRow(child, 3))]),
  ];
}

const state = (tone, text) => [h(`i.${tone}`), text];

function actorRow(actor, depth) {
  const { name, last_error } = actor;
  return h("tr", { "data-key": name },
    h(`td.depth${depth}`,
      h("div.clip.actor", { title: actor.worker ?? name }, name),
      last_error && button("link.clip.actor.error", "showError", name, last_error)),
    h("td", actor.state === "running" && !actor.restarting ? state("good", "running") : state("warn", "restarting")),
    h("td.number", age(actor.uptime_secs)),
    h("td.number", count(actor.restarts)),
    h("td.number", { title: `Holds ${count(actor.mailbox_capacity)}; ${count(actor.dropped)} refused` },
      count(actor.mailbox)),
    h("td.number", rate(actor.rate)),
    h("td.number", depth > 0 && button("plain", "restart", name, "Restart", { "aria-label": `Restart ${name}` })));
}

export const lastError = (actor) => [
  actor.worker && h("p.muted", `It serves ${actor.worker}.`),
  h("pre", actor.last_error),
  actor.last_traceback ? h("pre", actor.last_traceback) : h("p.muted", "An expected failure has no traceback."),
];

const toneOf = ({ reason }) => (reason === "drill" || reason === "operator" ? "info" : "bad");

export function crashes({ crashes: all, points, now }) {
  const span = points.length ? spanOf(points) : 60;
  const recent = all.filter((crash) => crash.at > now - span);
  return [
    h("h3", "Crashes and restarts ", h("small.muted", `${plural(recent.length, "event")} in the last ${age(span)}`)),
    h("svg.timeline", { "aria-hidden": "true" },
      h("line.grid", { x2: "100%", y1: "50%", y2: "50%" }),
      recent.map((crash) =>
        h(`circle.${toneOf(crash)}`, { cx: `${(100 - ((now - crash.at) / span) * 100).toFixed(1)}%`, cy: "50%", r: 5 },
          h("title", `${clock(crash.at)} ${crash.actor}: ${crash.error}`)))),
    h("div.axis", h("span", `${age(span)} ago`), h("span", "now")),
    h("ul.events", all.slice(-CRASHES_LISTED).reverse().map((crash) =>
      h("li", { "data-key": crash.at, title: crash.error },
        h("time.muted", clock(crash.at)),
        pill(toneOf(crash), words(crash.reason)),
        h("span.clip", crash.actor, h("span.muted", ` ${crash.error.slice(crash.reason.length + 2)}`))))),
  ];
}
