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

export function Spending({ items, states = Object.keys(STYLES), daily, height = 200 }) {
  const times = items.map((each) => new Date(each.starts_at) / 1000);
  const series = states.map((state) => ({ name: title(state), values: items.map((each) => each.usd[state]), ...STYLES[state] }));
  return html`<${Chart} times=${times} stacked=${daily ? 86_400 : 3600} height=${height} zone=${session.get().me.billing_timezone} empty="Nothing is booked in this period."
    series=${series.filter(({ values }) => values.some(Boolean))}
    format=${(value) => (value == null ? "" : money(value))} tick=${(value) => money(value, undefined, value % 1 ? 2 : 0)} />`;
}
