// Cost over time, by state.
import { html } from "../lib.js";
import { session } from "../data.js";
import { money, title } from "../format.js";
import { Chart } from "./chart.js";

const STYLES = {
  busy: { colour: "series-1" },
  idle: { colour: "series-2", hatch: 1 },
  unallocated: { colour: "series-grey" },
  unavailable: { colour: "critical", hatch: -1 },
  unmeasured: { colour: "series-4", hatch: 1 },
};

/** Every step of the period, also those with no cost, so that the axis is the period however little is booked. */
function steps(items, stepS, period) {
  if (!items.length) return [];
  const seconds = (time) => new Date(time) / 1000;
  const [first, last] = [items[0], items.at(-1)].map((each) => seconds(each.starts_at));
  const [since, until] = period?.map(seconds) ?? [first - stepS, last + 2 * stepS];
  // Rounded, since a day on which the clocks change is an hour longer or shorter.
  const slot = (at) => Math.round((at - first) / stepS);
  const [from, to] = [Math.min(slot(since), 0), Math.max(slot(until), slot(last) + 1)];
  const bySlot = new Map(items.map((each) => [slot(seconds(each.starts_at)), { at: seconds(each.starts_at), usd: each.usd }]));
  return Array.from({ length: to - from }, (_, n) => bySlot.get(from + n) ?? { at: first + (from + n) * stepS, usd: {} });
}

/** A chart for each currency, since their amounts share no axis. `period` is its first moment and its end. */
export function Spending({ items, states = Object.keys(STYLES), daily, period, height = 200, empty = "Nothing is booked in this period." }) {
  const { billing_timezone: zone, currency: present } = session.get().me;
  const currencies = items.length ? [...new Set(items.map((each) => each.currency))] : [present];
  const stepS = daily ? 86_400 : 3600;
  return currencies.map((currency) => {
    const own = steps(items.filter((each) => each.currency === currency), stepS, period);
    const series = states.map((state) => ({ name: title(state), values: own.map((each) => each.usd[state]), ...STYLES[state] }));
    return html`<${Chart} key=${currency} title=${currencies.length > 1 && `Booked in ${currency}`} times=${own.map((each) => each.at)}
      stacked=${stepS} height=${height} zone=${zone} empty=${empty} series=${series.filter(({ values }) => values.some(Boolean))}
      format=${(value) => (value == null ? "" : money(value, currency))} tick=${(value) => money(value, currency, value % 1 ? 2 : 0)} />`;
  });
}
