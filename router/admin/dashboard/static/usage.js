// The tokens that each key has used.

import { count, fullName, h, table } from "./dom.js";

export function usage({ rows, total }) {
  if (!rows.length) return h("p.empty", "No tokens have been used yet.");
  const name = (text) => h("td.wordy", fullName(text));
  return [
    table(["Key", "Model", ">Prompt", ">Of it, cached", ">Completion", ">Estimated"], rows.map((row) =>
      h(row.model === null ? "tr.total" : "tr", { "data-key": JSON.stringify([row.key, row.model]) },
        name(row.key || "(no key)"),
        name(row.model ?? "all its models"),
        h("td.number", count(row.prompt)),
        h("td.number", count(row.cached)),
        h("td.number", count(row.completion)),
        h("td.number.muted", { title: "Prompt and completion tokens that the engine did not report" },
          count(row.estimated))))),
    total > rows.length && h("div.pager",
      h("span.muted", `The first ${rows.length} rows of ${count(total)}; /metrics has them all`)),
  ];
}
