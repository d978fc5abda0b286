// What GPU time cost, over time and by who held it.
import { html } from "../lib.js";
import { poolLink, useRoute, workloadLink } from "../router.js";
import { apiUrl, session, useFiltered } from "../data.js";
import * as say from "../format.js";
import { Bar, Heading, Loaded, Panel, Select, Tabs } from "../parts/bits.js";
import { Spending } from "../parts/spending.js";
import { Pager, Table } from "../parts/table.js";

const GROUPINGS = [[null, "Team"], ...["project", "pool", "namespace", "workload", "user", "cost-centre", "model", "cluster"].map((each) => [each, say.title(each)])];

function periods() {
  const now = new Date();
  const months = Array.from({ length: 13 }, (_, back) => new Date(Date.UTC(now.getFullYear(), now.getMonth() - back)));
  const name = (date) => date.toLocaleDateString("en-GB", { month: "long", year: "numeric", timeZone: "UTC" });
  const recent = [["1", "Last 24 hours"], ["7", "Last 7 days"], ["", "Last 30 days"], ["90", "Last 90 days"]];
  return [...recent, ...months.map((date) => [date.toISOString().slice(0, 7), name(date)])];
}

function Name({ by, line: { group, cost } }) {
  if (!group) return "Total";
  if (by === "workload" && group.workload) return html`<a href=${workloadLink(group)}>${say.job(group)}</a> <span class="muted">${group.cluster}</span>`;
  if (by === "pool") return html`<a href=${poolLink(group.cluster, group.pool)}>${say.poolName(group.pool)}</a> <span class="muted">${group.cluster}</span>`;
  const name = Object.values(group).at(-1);
  const isNobodys = !cost.busy_usd && !cost.idle_usd && cost.unallocated_usd > 0;
  const lacking = `No ${say.words(by)}${cost.unallocated_usd > 0 && by !== "project" ? ", or held by nobody" : ""}`;
  return name || html`<span class="muted">${isNobodys ? "Held by nobody" : lacking} ${by === "workload" && `in ${group.cluster}`}</span>`;
}

function Totals({ cost }) {
  const card = (title, amount, note) => html`<div class="card">
    <h2>${title}</h2>
    <p class="value"><b>${say.money(amount, undefined, amount < 1000 ? 2 : 0)}</b> <span>${!note && cost.total_usd > 0 && say.percent((100 * amount) / cost.total_usd)}</span></p>
    ${note ? html`<p class="note">${note}</p>` : html`<${Bar} share=${amount / cost.total_usd} />`}
  </div>`;
  return html`<div class="cards">
    ${card("Total", cost.total_usd, `${say.capital(cost.source)} · ${say.number(cost.gpu_hours)} GPU-hours`)}
    ${card("Busy", cost.busy_usd)}${card("Held idle", cost.idle_usd)}${card("Unallocated", cost.unallocated_usd)}
  </div>`;
}

export function Cost() {
  const { by = "team", period = "30", page, cluster, project } = useRoute().query;
  const span = period.includes("-") ? { month: period } : { days: period };
  const statement = useFiltered("/cost", { ...span, by, cursor: page, limit: 50 }, { slow: true });
  const history = useFiltered("/cost/history", { ...span, limit: 1000 }, { slow: true });
  const daily = !(span.days <= 8);
  const amount = (heading, pick) => [heading, ({ cost }) => say.money(pick(cost)), "number"];
  const { data } = statement;
  const zone = session.get().me.billing_timezone;
  return html`<${Heading} title="Cost" lead=${data && `${say.moment(data.since, zone)} to ${say.moment(data.until, zone)}, in ${zone}.`}>
      <${Select} name="period" label="Period" options=${periods()} />
      <a class="button" download href=${apiUrl("/cost/export", { ...span, by, cluster, project })}>Export CSV</a>
    <//>
    <${Loaded} from=${statement}>
      ${({ cost, lines }) => html`<div class="stack">
        <${Totals} cost=${cost} />
        <${Panel} title=${daily ? "By the day" : "By the hour"}>
          <${Loaded} from=${history}>${({ items }) => html`<${Spending} items=${items} daily=${daily} />`}<//>
        <//>
        <${Panel} title="Statement" tools=${html`<${Tabs} name="by" label="Group by" options=${GROUPINGS} />`}>
          <${Table} rows=${lines.items} footer=${{ cost }} empty="Nothing is booked in this period." columns=${[
            [say.title(by), (line) => html`<${Name} by=${by} line=${line} />`, "wide"],
            ["Share", (line) => line.group && html`<${Bar} share=${line.cost.total_usd / cost.total_usd} />`],
            amount("Total", (own) => own.total_usd),
            amount("Busy", (own) => own.busy_usd),
            amount("Idle", (own) => own.idle_usd),
            amount("Unallocated", (own) => own.unallocated_usd),
            cost.unavailable_usd !== 0 && amount("Unavailable", (own) => own.unavailable_usd),
            cost.unmeasured_usd !== 0 && amount("Unmeasured", (own) => own.unmeasured_usd),
            ["GPU-hours", (line) => say.number(line.cost.gpu_hours), "number"],
            ["Used", ({ cost: own }) => say.percent(own.requested_gpu_hours ? (100 * own.used_gpu_hours) / own.requested_gpu_hours : null), "number"],
            ["kWh", (line) => say.number(line.cost.energy_kwh), "number"],
            ["Source", (line) => html`<span class="muted">${say.capital(line.cost.source)}</span>`],
          ]} />
          <${Pager} page=${lines} />
        <//>
      </div>`}
    <//>`;
}
