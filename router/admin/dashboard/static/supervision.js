// The supervision tree and the crash timeline.

import { spanOf } from "./charts.js";
import { age, button, clock, control, count, fullName, h, pager, pill, plural, rate, table, words } from "./dom.js";

const HEADINGS = ["Actor", "State", ">Up", ">Restarts", ">Mailbox", ">Msg/s"];

export function tree(board) {
  const { actors: { singles, groups }, view } = board;
  const rows = [singles.map((actor) => actorRow(actor, actor.parent ? 1 : 0, board)), groups.map((group) => groupRows(group, board))];
  const open = groups.find((group) => group.kind === view.actor_kind);
  return [table(board.may_change ? [...HEADINGS, ">Action"] : HEADINGS, rows), open && pager("actorPage", open)];
}

function groupRows(group, board) {
  const open = group.kind === board.view.actor_kind;
  const size = group.total === group.count ? "" : `${count(group.total)} of `;
  return [
    h("tr", { "data-key": `group ${group.kind}` },
      h("td.lead.depth1",
        button("fold", "openGroup", open ? "" : group.kind, group.kind, { "aria-expanded": `${open}` }),
        h("small.muted", ` ${size || "× "}${count(group.count)}`)),
      h("td", group.restarting ? state("warn", `${count(group.restarting)} restarting`) : state("good", "running")),
      h("td"),
      h("td.number", count(group.restarts)),
      h("td.number", count(group.mailbox)),
      h("td.number", rate(group.rate)),
      board.may_change && h("td")),
    group.rows.map((actor) => [actorRow(actor, 2, board), actor.below.map((child) => actorRow(child, 3, board))]),
  ];
}

const state = (tone, text) => [h(`i.${tone}`), text];

function actorRow(actor, depth, board) {
  const { name, last_error, crashes: traced } = actor;
  const [action, verb] = actor.state === "running" ? ["restart", "Restart"] : ["startNow", "Start"];
  return h("tr", { "data-key": name },
    h(`td.lead.depth${depth}`, { title: actor.worker },
      fullName(name, actor.kind === "worker" && h("small.muted.about", actor.worker)),
      (last_error || traced > 0) && button("link.clip.error", "showCrashes", name,
        [traced > 0 && `${plural(traced, "traceback")} · `, last_error], { title: last_error })),
    h("td", actor.state === "running" && !actor.restarting ? state("good", "running") : state("warn", "restarting")),
    h("td.number", age(actor.uptime_secs)),
    h("td.number", count(actor.restarts)),
    h("td.number", { title: `Holds ${count(actor.mailbox_capacity)}; ${count(actor.dropped)} refused` },
      count(actor.mailbox)),
    h("td.number", rate(actor.rate)),
    board.may_change && h("td.number.action", depth > 0 && control(board, action, name, verb)));
}

const message = (crash) => crash.error.slice(crash.reason.length + 2);
const moment = (at) => `${new Date(at * 1000).toLocaleDateString("en-CA")} ${clock(at)}`;

export const crashHistory = (list) => (list.length ? list.toReversed().map((crash) =>
  h("section.attempt",
    h("h3", h("time", moment(crash.at)), " ", pill(toneOf(crash), words(crash.reason))),
    h("p", message(crash)),
    crash.traceback && h("pre", crash.traceback))) : h("p.empty", "It has not crashed."));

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
    h("ul.events", all.toReversed().map((crash) =>
      h("li", { "data-key": `${crash.at} ${crash.actor}` },
        h("time.muted", { title: moment(crash.at) }, clock(crash.at)),
        pill(toneOf(crash), words(crash.reason)),
        button("link.wraps", "showCrashes", crash.actor, crash.actor),
        h("span.clip.muted", { title: crash.error }, message(crash), crash.traceback && " · has a traceback")))),
  ];
}
