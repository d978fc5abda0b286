// What GPU time cost, over time and by team, workload and so on.
import { html } from "../lib.js";
import { link, poolLink, useRoute, workloadLink } from "../router.js";
import { apiUrl, session, useFiltered } from "../data.js";
import * as say from "../format.js";
import { Bar, Heading, Loaded, Panel, Select, Tabs, Tag } from "../parts/widgets.js";
import { BUSY_NOTE, goodputPercent } from "../parts/goodput.js";
import { Spending } from "../parts/spending.js";
import { PagedTable, Pager, Table } from "../parts/table.js";

const GROUPINGS = [[null, "Team"], ...["project", "pool", "namespace", "workload", "user", "cost-centre", "model", "cluster"].map((each) => [each, say.title(each)])];
const SHARING = { shared: "Unallocated cost is shared out among those who held the same model in the same pool.", mixed: "Some months share out unallocated cost." };

function periods() {
  const now = new Date();
  const months = Array.from({ length: 13 }, (_, back) => new Date(Date.UTC(now.getFullYear(), now.getMonth() - back)).toISOString().slice(0, 7));
  const recent = [["1", "Last 24 hours"], ["7", "Last 7 days"], ["", "Last 30 days"], ["90", "Last 90 days"]];
  return [...recent, ...months.map((month) => [month, say.month(month)])];
}

const hasAdjustments = (statement) => Object.keys(statement.adjustments_usd).length > 0;
/** Less than nothing is owed back. */
const net = (amount, currency) => (amount < 0 ? `${say.money(-amount, currency)} credit` : say.money(amount, currency));
const Pool = ({ cluster, pool }) => html`<a href=${poolLink(cluster, pool)}>${say.poolName(pool)}</a> <span class="muted">${cluster}</span>`;

function Name({ by, line: { group, placeholders = {} } }) {
  if (!group) return "Total";
  if (by === "workload" && group.workload) return html`<a href=${workloadLink(group)}>${say.job(group)}</a> <span class="muted">${group.cluster}</span>`;
  if (by === "pool") return html`<${Pool} ...${group} />`;
  const key = Object.keys(group).at(-1);
  return group[key] || html`<span class="muted">${placeholders[key]} ${by === "workload" && `in ${group.cluster}`}</span>`;
}

function Totals({ statement, goodput }) {
  const { cost, usage } = statement;
  const money = (amount) => say.money(amount, cost.currency, Math.abs(amount) < 1000 ? 2 : 0);
  const card = (title, amount, note) => html`<div class="card">
    <h2>${title}</h2>
    <p class="value"><b>${money(amount)}</b> <span>${!note && usage.total_usd > 0 && say.percent((100 * amount) / usage.total_usd)}</span></p>
    ${note ? html`<p class="note">${note}</p>` : html`<${Bar} share=${amount / usage.total_usd} />`}
  </div>`;
  const hours = usage.gpu_hours ? `${say.capital(usage.source)} · ${say.number(usage.gpu_hours, 1)} GPU-hours` : "No GPU time is booked";
  return html`<div class="cards totals">
    ${card(hasAdjustments(statement) ? "This period" : "Total", usage.total_usd, hours)}
    ${hasAdjustments(statement) && card("Net total", cost.total_usd, `With ${money(cost.total_usd - usage.total_usd)} of adjustments`)}
    ${card("Busy or hung", usage.busy_usd)}${card("Held idle", usage.idle_usd)}${card("Unallocated", usage.unallocated_usd)}
    ${goodput?.goodput != null && html`<a class="card" href=${link("/goodput")}>
      <h2>Goodput</h2>
      <p class="value"><b>${goodputPercent(goodput.goodput)}</b> <span>of held time</span></p>
      <p class="note">${say.money(goodput.lost_usd, goodput.currency, goodput.lost_usd < 1000 ? 2 : 0)} was lost, hangs included</p>
    </a>`}
  </div>`;
}

function cause({ kind, made_at: at, made_by: by, reason }) {
  const day = say.day(at, session.get().me.billing_timezone);
  return kind === "reprice" ? `It was repriced on ${day}${by && ` by ${by}`}${reason && `: “${reason}”`}.` : `Data for it arrived late, most recently on ${day}.`;
}

const Adjustments = ({ statement: { cost, adjustments_usd: amounts, adjustment_causes: causes } }) =>
  Object.entries(amounts).map(
    ([month, amount]) => html`<p class="remark" role="note">
      <b>This period includes an adjustment of ${say.money(amount, cost.currency)} for ${say.month(month)}.</b>
      ${" "}That month is closed, so changes to it are posted here. ${causes.filter((each) => each.for_month === month).map(cause).join(" ")}
    </p>`,
  );

function Lines({ statement, goodput, by, pageName }) {
  const key = (line) => JSON.stringify(Object.values(line.group ?? {}));
  const shares = new Map(goodput && [goodput, ...goodput.lines.items].map((line) => [key(line), line.goodput]));
  const { cost, usage, lines, adjustments_usd: adjustments } = statement;
  const own = (line) => line.usage ?? line.cost;
  const amount = (heading, name) => [heading, (line) => say.money(own(line)[name], cost.currency), "number"];
  const isAdjusted = hasAdjustments(statement);
  return html`<${Table} rows=${lines.items} footer=${{ cost, usage, adjustments_usd: adjustments }} empty="Nothing is booked in this period." columns=${[
      [say.title(by), (line) => html`<${Name} by=${by} line=${line} />`, "wide plain"],
      !isAdjusted && ["Share", (line) => line.group && html`<${Bar} share=${line.cost.total_usd / cost.total_usd} />`],
      amount(isAdjusted ? "This period" : "Total", "total_usd"),
      ...Object.keys(adjustments).map((month) => [`Adjustment for ${say.month(month)}`, (line) => say.money(line.adjustments_usd?.[month] ?? 0, cost.currency), "number"]),
      isAdjusted && ["Net total", (line) => html`<b>${net(line.cost.total_usd, cost.currency)}</b>`, "number"],
      amount("Busy", "busy_usd"),
      amount("Idle", "idle_usd"),
      amount("Unallocated", "unallocated_usd"),
      usage.unavailable_usd !== 0 && amount("Unavailable", "unavailable_usd"),
      usage.unmeasured_usd !== 0 && amount("Unmeasured", "unmeasured_usd"),
      ["GPU-hours", (line) => say.number(own(line).gpu_hours, 1), "number"],
      ["Utilisation", (line) => say.percent(own(line).requested_gpu_hours ? (100 * own(line).used_gpu_hours) / own(line).requested_gpu_hours : null), "number"],
      goodput?.goodput != null && ["Goodput", (line) => goodputPercent(shares.get(key(line))), "number"],
      ["kWh", (line) => say.number(own(line).energy_kwh), "number"],
      lines.items.some((line) => line.cost.source !== cost.source) && ["Source", (line) => html`<span class="muted">${say.capital(line.cost.source)}</span>`],
    ]} />
    <${Pager} page=${lines} name=${pageName} />`;
}

function Rates({ span, currency, isAdjusted }) {
  const name = `rates_${currency}_page`;
  const rates = useFiltered("/cost/rates", { ...span, currency, cursor: useRoute().query[name], limit: 20 }, { slow: true });
  const time = (row) => (row.for_month ? `${say.month(row.for_month)}, ${row.gpu_hours < 0 ? "taken back" : "booked anew"}` : "This period");
  return html`<${Panel} title="Rates" tools=${html`<span class="muted">As they were booked</span>`}>
    <${PagedTable} from=${rates} name=${name} empty="No rate was used in this period." columns=${[
      ["Pool", (row) => html`<${Pool} ...${row} />`, "wide plain"],
      ["Model", (row) => `${say.model(row.model)}${row.capacity && `, ${say.words(row.capacity)}`}`],
      isAdjusted && ["Hours of", time],
      ["Per GPU-hour", (row) => html`${!row.priced && html`<${Tag} tone="warning">No price: the fallback<//> `}${say.price(row.per_gpu_hour, currency)}`, "number"],
      ["GPU-hours", (row) => say.number(row.gpu_hours, 2), "number"],
      ["Cost", (row) => say.money(row.amount, currency), "number"],
    ]} />
  <//>`;
}

/** All that the period holds in one currency. */
function Booked({ statement, span, by, pageName, namesCurrency }) {
  const { currency } = statement.cost;
  const history = useFiltered("/cost/history", { ...span, currency, limit: 1000 }, { slow: true });
  // It comes apart, so that the statement needn't wait for it. Its hours are those of every currency.
  const { data: goodput } = useFiltered("/goodput", { ...span, by, limit: 1000 }, { slow: true });
  const daily = !(span.days <= 8);
  const firstPages = Object.fromEntries([statement.cost, ...statement.other_currencies].map((each) => [`${each.currency}_page`, null]));
  const empty = statement.usage.total_usd ? "The hours of this period are past their retention. Its totals are kept." : "No GPU time cost anything in this period.";
  return html`<section class="stack" aria-label="Booked in ${currency}">
    ${namesCurrency && html`<h2 class="currency">Booked in ${currency}</h2>`}
    <${Adjustments} statement=${statement} />
    ${statement.adjusted_later_usd !== 0 && html`<p class="remark" role="note">
      <b>This month was adjusted by ${say.money(statement.adjusted_later_usd, currency)} after it was closed.</b> The figures below stay as they were settled, and a later month's statement has the adjustment.
    </p>`}
    <${Totals} statement=${statement} goodput=${goodput?.currency === currency && goodput} />
    <${Panel} title=${daily ? "By the day" : "By the hour"} tools=${hasAdjustments(statement) && html`<span class="muted">Without adjustments</span>`}>
      <${Loaded} from=${history}>${({ items }) => html`<${Spending} items=${items} daily=${daily} period=${[statement.since, statement.until]} empty=${empty} />`}<//>
    <//>
    <${Panel} title="Statement" tools=${html`<${Tabs} name="by" label="Group by" options=${GROUPINGS} reset=${firstPages} />`}>
      <${Lines} statement=${statement} goodput=${goodput} by=${by} pageName=${pageName} />
      ${statement.usage.busy_usd > 0 && html`<p class="muted">${BUSY_NOTE}</p>`}
      ${SHARING[statement.unallocated] && html`<p class="muted">${SHARING[statement.unallocated]}</p>`}
    <//>
    <${Rates} span=${span} currency=${currency} isAdjusted=${hasAdjustments(statement)} />
  </section>`;
}

function OtherCurrency({ currency, span, by }) {
  const pageName = `${currency}_page`;
  const statement = useFiltered("/cost", { ...span, by, currency, cursor: useRoute().query[pageName], limit: 50 }, { slow: true });
  return html`<${Loaded} from=${statement}>${(data) => html`<${Booked} statement=${data} span=${span} by=${by} pageName=${pageName} namesCurrency />`}<//>`;
}

function Currencies({ statement, span, by }) {
  const { cost, other_currencies: others } = statement;
  const totals = Object.fromEntries([cost, ...others].map((each) => [each.currency, each.total_usd]));
  return html`<div class="stack">
    ${others.length > 0 && html`<p class="remark" role="note"><b>This period cost ${say.moneys(totals)}.</b> Each currency is shown apart, since Warpvane knows no exchange rate.</p>`}
    <${Booked} statement=${statement} span=${span} by=${by} pageName="page" namesCurrency=${others.length > 0} />
    ${others.map(({ currency }) => html`<${OtherCurrency} key=${currency} currency=${currency} span=${span} by=${by} />`)}
  </div>`;
}

export function Cost() {
  const { by = "team", period = "30", page, cluster, project } = useRoute().query;
  const span = period.includes("-") ? { month: period } : { days: period };
  const statement = useFiltered("/cost", { ...span, by, cursor: page, limit: 50 }, { slow: true });
  const { data } = statement;
  const zone = session.get().me.billing_timezone;
  const exported = (more) => apiUrl("/cost/export", { ...span, cluster, project, ...more });
  return html`<${Heading} title="Cost" lead=${data && `${say.moment(data.since, zone)} to ${say.moment(data.until, zone)}, in ${zone}.`}>
      <${Select} name="period" label="Period" options=${periods()} />
      <a class="button" download href=${exported({ by })}>Export CSV</a>
      <a class="button" download href=${exported({ format: "focus" })} title="CSV in the FinOps FOCUS 1.2 format">Export FOCUS</a>
    <//>
    <${Loaded} from=${statement}>${(found) => html`<${Currencies} statement=${found} span=${span} by=${by} />`}<//>`;
}
