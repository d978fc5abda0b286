// One workload: its allocations, its history and its baselines.
import { html } from "../lib.js";
import { UNFILTERED, link, poolLink, useRoute } from "../router.js";
import { useApi } from "../data.js";
import * as say from "../format.js";
import { Empty, Facts, Heading, Hung, Loaded, Panel, Spark, Tabs } from "../parts/widgets.js";
import { Chart, PERIODS, Traces, inUnit } from "../parts/chart.js";
import { GoodputBar, Losses, goodputPercent } from "../parts/goodput.js";
import { incidentColumns } from "../parts/incident_list.js";
import { Runs } from "../parts/runs.js";
import { PagedTable, Table } from "../parts/table.js";

const RUNS_LISTED = 5;
const HOURS = Array.from({ length: 24 }, (_, hour) => hour);
const median = (values) => values.toSorted((one, other) => one - other)[Math.floor(values.length / 2)];

/** A rule's name stays as the user wrote it. */
function ruleFact({ rule, metric, mean }) {
  const { name, unit } = say.metric(metric);
  return [`${name} (rule ${rule})`, say.figure(mean, unit)];
}

function Baseline({ baseline }) {
  const metrics = baseline.usual.map((each) => ({ ...each, ...say.metric(each.metric) }));
  const seasonal = metrics.filter((each) => each.hours.filter((value) => value != null).length > 3);
  return html`<${Panel} title="Baseline on ${say.model(baseline.model)}" tools=${html`<span class="muted">Learned from healthy time, up to ${say.moment(baseline.used_at)}</span>`}>
    <${Facts} class="across" rows=${[
      ...metrics.map((each) => [each.name, each.mean != null && `${say.figure(each.mean, each.unit)}${each.deviation ? ` ± ${say.figure(each.deviation, each.unit)}` : ""}`]),
      ...baseline.of_rules.map(ruleFact),
      [`Median of ${say.counted(baseline.runs.length, "run")}`, baseline.runs.length > 0 && say.duration(median(baseline.runs.map((run) => run.duration_s)))],
    ]} />
    <div class="charts">
      ${seasonal.map(
        (each) => html`<${Chart} key=${each.metric} title="${each.name} by hour of the day, UTC" times=${HOURS} xLabel=${(hour) => `${hour}:00`} ...${inUnit(each.unit)} height=${140}
          series=${[{ name: "Weekdays", values: each.hours.slice(0, 24) }, { name: "Weekends", values: each.hours.slice(24) }]} />`,
      )}
    </div>
  <//>`;
}

function Spent({ line: { cost, usage = cost, adjustments_usd: adjustments = {} }, namesCurrency }) {
  const money = (amount) => say.money(amount, cost.currency);
  return html`<${Panel} title="Last 30 days${namesCurrency ? `, booked in ${cost.currency}` : ""}" tools=${html`<span class="muted">${say.capital(cost.source)}</span>`}>
    <${Facts} rows=${[
      ["Cost", money(usage.total_usd)],
      ["Busy, hangs included", money(usage.busy_usd)],
      ["Idle", money(usage.idle_usd)],
      ["Unmeasured", usage.unmeasured_usd > 0 && money(usage.unmeasured_usd)],
      ["GPU-hours", say.number(usage.gpu_hours, 1)],
      ["Utilisation, hangs included", usage.requested_gpu_hours > 0 && say.percent((100 * usage.used_gpu_hours) / usage.requested_gpu_hours)],
      ["Energy", usage.energy_kwh != null && say.measure(usage.energy_kwh, "kWh", 1)],
      ...Object.entries(adjustments).map(([month, amount]) => [`Adjustment for ${say.month(month)}`, money(amount)]),
      ["With adjustments", usage !== cost && money(cost.total_usd)],
    ]} />
  <//>`;
}

function Useful({ target }) {
  const { data: found } = useApi("/goodput", { ...target, by: "run", days: 30, limit: RUNS_LISTED }, { slow: true });
  return found?.goodput != null && html`<${Panel} title="Goodput in 30 days" tools=${html`<${GoodputBar} of=${found.goodput} />`}>
    <${Losses} of=${found} />
    ${found.lines.total > 1 && html`<${Table} rows=${found.lines.items} columns=${[
      ["Run", (line) => line.group.run, "plain"],
      ["Goodput", (line) => goodputPercent(line.goodput), "number"],
      ["Lost", (line) => say.money(line.lost_usd, found.currency), "number"],
    ]} />`}
  <//>`;
}

function Detail({ detail }) {
  const { cluster, namespace, workload, holdings, baselines, costs_30_days: costs } = detail;
  const { hours = 6, page } = useRoute().query;
  const target = { cluster, namespace, workload };
  const trace = useApi("/workload/history", { ...target, hours }, { slow: true });
  const incidents = useApi("/incidents", { ...target, limit: 10, cursor: page });
  const [first] = holdings;
  const lead = [cluster, first?.team && `team ${first.team}`, first?.workload_class !== "unknown" && first?.workload_class];
  return html`<${Heading} title=${say.job(detail)} lead=${lead.filter(Boolean).join(" · ")}>
      <a class="button" href=${link("/pool", { cluster, namespace, workload })}>Its pods and jobs</a>
      <a class="button" href=${link("/gpus", { cluster, job: `${namespace}/${workload}` })}>Its GPUs</a>
    <//>
    <div class="split">
      <div class="stack">
        <${Runs} target=${target} />
        <${Panel} title="History" tools=${html`<${Tabs} name="hours" label="Period" options=${PERIODS} />`}>
          <${Loaded} from=${trace}>${(found) => html`<${Traces} trace=${found} />`}<//>
        <//>
        ${baselines.map((each) => html`<${Baseline} key=${each.model} baseline=${each} />`)}
        ${!baselines.length && html`<${Panel} title="Baseline"><${Empty}>None is stored yet. They are saved every 15 minutes, for workloads that have GPUs to themselves.<//><//>`}
        <${Panel} title="Incidents"><${PagedTable} from=${incidents} columns=${incidentColumns(true)} empty="No detector has reported on it. A run that fails is no incident by itself." /><//>
      </div>
      <div class="stack">
        <${Panel} title="Holds now">
          <${Table} rows=${holdings} empty="It holds no GPU." columns=${[
            ["Pool", (each) => html`<a href=${poolLink(cluster, each.pool, { ...UNFILTERED, namespace, workload })}>${say.poolName(each.pool)}</a>`, "wide"],
            ["GPUs", (each) => say.number(each.gpus, 2), "number"],
            ["Cost", (each) => say.hourly(each.usd_per_hour), "number"],
            ["10 min", (each) => each.hung_units ? html`<${Hung} />` : html`<${Spark} values=${each.minutes} />`],
          ]} />
        <//>
        <${Useful} target=${target} />
        ${costs.map((each) => html`<${Spent} key=${each.cost.currency} line=${each} namesCurrency=${costs.length > 1} />`)}
      </div>
    </div>`;
}

export function Workload() {
  const { in: cluster = "", namespace = "", name: workload = "" } = useRoute().query;
  return html`<${Loaded} from=${useApi("/workload", { cluster, namespace, workload })}>${(detail) => html`<${Detail} detail=${detail} />`}<//>`;
}
