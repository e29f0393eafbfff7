// The sides of each model that has canaries, one under the other.

import { count, figure, fullName, h, pill, seconds, table } from "./dom.js";

const share = (part) => (part == null ? "–" : `${figure(part * 100)}%`);

export const sides = (rows) => table(
  ["Model", "Side", ">Share", ">Workers", ">Attempts", ">Errors", ">Abandoned",
    ">First token, p50", ">First token, p90", ">Mean time"],
  rows.map((row) => h("tr", { "data-key": JSON.stringify([row.model, row.side]) },
    h("td.lead", fullName(row.model)),
    h("td.wordy", fullName(row.side)),
    h("td.number", share(row.share)),
    h("td.number", row.available_workers || !row.share ? count(row.available_workers) : pill("warn", "none")),
    h("td.number", count(row.attempts)),
    h("td.number", share(row.errors)),
    h("td.number", share(row.abandoned)),
    h("td.number", seconds(row.ttft_p50)),
    h("td.number", seconds(row.ttft_p90)),
    h("td.number", seconds(row.mean_secs)))));
