// Goodput and its causes of loss, for the pages that show what GPU time was spent on.
import { html } from "../lib.js";
import * as say from "../format.js";
import { Bar } from "./widgets.js";
import { Table } from "./table.js";

export const CAUSES = {
  start_up: { name: "Start-up", colour: "series-grey" },
  idle: { name: "Idleness", colour: "series-2", hatch: 1 },
  hang: { name: "Hang", colour: "critical" },
  slowdown: { name: "Slowdown", colour: "series-4", hatch: -1 },
  hardware: { name: "Hardware fault", colour: "series-1", hatch: 1 },
  redone: { name: "Redone work (estimate)", colour: "series-3" },
};
export const BUSY_NOTE = "Busy and utilisation go by the GPU's own reading, which is 100% while a job hangs. Goodput leaves that time out.";

/** Only time with no loss at all reads as 100%. */
export const goodputPercent = (share) => say.percent(share == null ? null : share === 1 ? 100 : Math.min(100 * share, 99));
export const GoodputBar = ({ of: share }) =>
  share == null ? say.UNKNOWN : html`<span class="activity"><${Bar} share=${share} />${goodputPercent(share)}</span>`;
export const causesIn = (found) =>
  Object.keys(CAUSES).filter((cause) => found.lost_gpu_hours_by_cause[cause] > 0).toSorted((one, other) => found.lost_usd_by_cause[other] - found.lost_usd_by_cause[one]);

/** Rounds amounts so that they add up to their rounded total, as the text and the exported page do. */
export function inCents(total, amounts) {
  const CENT = 10_000;
  const millionths = amounts.map((amount) => Math.round(1e6 * amount));
  const cents = millionths.map((each) => Math.floor(each / CENT));
  const missing = Math.round(Math.round(1e6 * total) / CENT) - cents.reduce((sum, each) => sum + each, 0);
  const order = [...cents.keys()].filter((n) => millionths[n]).toSorted((one, other) => (millionths[other] % CENT) - (millionths[one] % CENT));
  for (const n of order.slice(0, Math.max(missing, 0))) cents[n] += 1;
  return cents.map((each) => each / 100);
}
export function centsByCause(found) {
  const causes = Object.keys(CAUSES);
  const cents = inCents(found.lost_usd, causes.map((cause) => found.lost_usd_by_cause[cause]));
  return Object.fromEntries(causes.map((cause, n) => [cause, cents[n]]));
}
/** For all the lines of a total. */
export const linesInCents = (total, lines) => inCents(total, lines.map((line) => line.lost_usd)).map((amount, n) => ({ ...lines[n], lost_usd: amount }));

export function Losses({ of: found }) {
  const measured = found.useful_gpu_hours + found.lost_gpu_hours;
  const lost = centsByCause(found);
  const rows = causesIn(found).map((cause) => [CAUSES[cause].name, found.lost_gpu_hours_by_cause[cause], lost[cause]]);
  return html`<${Table} rows=${rows} footer=${["Lost", found.lost_gpu_hours, found.lost_usd]} empty="No time was lost." columns=${[
    ["Cause", ([name]) => name, "plain"],
    ["Time", ([, hours]) => html`<span title="${say.number(hours, 2)} GPU-hours">${1000 * hours < measured ? "<0.1" : say.number((100 * hours) / measured, 1)}%</span>`, "number"],
    ["Cost", ([, , amount]) => say.money(amount, found.currency), "number"],
  ]} />`;
}
