// How much of the held GPU time did useful work, and what the rest was lost to.
import { html } from "../lib.js";
import { here, useRoute, workloadLink } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Bar, Empty, Heading, Loaded, Panel, Select, Tabs } from "../parts/widgets.js";
import { Chart } from "../parts/chart.js";
import { CAUSES, GoodputBar, Losses, causesIn, centsByCause, goodputPercent, linesInCents } from "../parts/goodput.js";
import { Pager, Table } from "../parts/table.js";

const PERIODS = [["1", "Last 24 hours"], ["", "Last 7 days"], ["30", "Last 30 days"], ["90", "Last 90 days"]];
const GROUPINGS = [[null, "Team"], ["workload", "Workload"], ["run", "Run"], ["cluster", "Cluster"]];
const DAY_S = 86_400;

function Totals({ found }) {
  const card = (title, value, unit, below) => html`<div class="card"><h2>${title}</h2><p class="value"><b>${value}</b> <span>${unit}</span></p>${below}</div>`;
  const note = (text) => html`<p class="note">${text}</p>`;
  const others = Object.keys(found.lost_in_other_currencies).length > 0 && `, and ${say.moneys(found.lost_in_other_currencies)} besides`;
  return html`<div class="cards totals">
    ${card("Goodput", goodputPercent(found.goodput), "", html`<${Bar} share=${found.goodput} />`)}
    ${card("Lost", say.money(found.lost_usd, found.currency, found.lost_usd < 1000 ? 2 : 0), "",
      note([`${say.number(found.lost_gpu_hours, 1)} GPU-hours`, found.unpriced && ", some at the fallback price", others]))}
    ${card("Useful", say.number(found.useful_gpu_hours, 1), "GPU-hours", note(`Of ${say.number(found.held_gpu_hours, 1)} that were held`))}
    ${card("Unmeasured", say.number(found.unmeasured_gpu_hours, 1), "GPU-hours", note("Counted as neither useful nor lost"))}
  </div>`;
}

function Days({ found }) {
  // Each day is already one of the billing time zone's, so it is drawn as it is named.
  const byTime = new Map(found.lines.items.map((line) => [new Date(line.group.day) / 1000, line]));
  const [first, last] = [Math.min(...byTime.keys()), Math.max(...byTime.keys())];
  const times = Array.from({ length: Math.max((last - first) / DAY_S + 1, 0) }, (_, n) => first + n * DAY_S);
  const series = Object.keys(CAUSES).filter((cause) => found.lost_usd_by_cause[cause] > 0)
    .map((cause) => ({ ...CAUSES[cause], values: times.map((at) => byTime.get(at)?.lost_usd_by_cause[cause]) }));
  return html`<${Chart} times=${times} series=${series} stacked=${DAY_S} height=${220} zone="UTC" empty="Nothing was lost in this period."
    format=${(value) => (value == null ? "" : say.money(value, found.currency))} tick=${(value) => say.money(value, found.currency, value % 1 ? 2 : 0)} />`;
}

function Name({ by, group }) {
  if (!group) return "Total";
  if (by === "team") return html`<a href=${here({ team: group.team || null, by: "workload", page: null })}>${group.team || "(no team)"}</a>`;
  if (by === "cluster") return group.cluster;
  const name = group.workload ? html`<a href=${workloadLink(group)}>${say.job(group)}</a>` : say.job(group);
  return html`${name} <span class="muted">${group.run ?? group.cluster}</span>`;
}

function Lines({ found, by }) {
  const money = (amount) => (amount ? say.money(amount, found.currency) : "");
  const { items, total } = found.lines;
  return html`<${Table} rows=${items.length === total ? linesInCents(found.lost_usd, items) : items} footer=${found} empty="No GPU was held in this period." columns=${[
      [say.title(by), (line) => html`<${Name} by=${by} group=${line.group} />`, "wide plain"],
      ["Goodput", (line) => html`<${GoodputBar} of=${line.goodput} />`],
      ["GPU-hours", (line) => say.number(line.held_gpu_hours, 1), "number"],
      ["Lost", (line) => say.money(line.lost_usd, found.currency), "number"],
      ...causesIn(found).map((cause) => [CAUSES[cause].name, (line) => money(centsByCause(line)[cause]), "number"]),
    ]} />
    <${Pager} page=${found.lines} />`;
}

export function Goodput() {
  const { query } = useRoute();
  const { period: days = "7", team, page } = query;
  const by = GROUPINGS.some(([value]) => value === query.by) ? query.by : "team";
  const lines = useFiltered("/goodput", { days, by, team, cursor: page, limit: 50 }, { slow: true });
  const daily = useFiltered("/goodput", { days, by: "day", team, limit: 1000 }, { slow: true });
  return html`<${Heading} title="Goodput" lead="The share of held GPU time that did useful work${team ? `, for team ${team}` : ""}. What was lost is part of the cost, not an addition.">
      ${team && html`<a class="button" href=${here({ team: null, by: null, page: null })}>All teams</a>`}
      <${Select} name="period" label="Period" options=${PERIODS} />
    <//>
    <div class="stack">
      <${Loaded} from=${daily}>${(found) => (found.held_gpu_hours
        ? html`<div class="stack">
          <${Totals} found=${found} />
          <div class="split">
            <${Panel} title="Lost by the day"><${Days} found=${found} /><//>
            <${Panel} title="Lost by cause"><${Losses} of=${found} /><//>
          </div>
        </div>`
        : html`<${Empty}>No GPU was held in this period.<//>`)}<//>
      <${Panel} title="Who lost most" tools=${html`<${Tabs} name="by" label="Group by" options=${GROUPINGS} />`}>
        <${Loaded} key=${by} from=${lines}>${(found) => html`<${Lines} found=${found} by=${by} />`}<//>
      <//>
    </div>`;
}
