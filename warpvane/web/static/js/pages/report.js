// What a lead sends upwards: goodput, money lost, lemons, and how soon people answered.
import { html } from "../lib.js";
import { incidentLink, useRoute } from "../router.js";
import { apiUrl, useFiltered } from "../data.js";
import * as say from "../format.js";
import { Bar, Facts, Heading, Loaded, Panel, Prose, Tabs } from "../parts/widgets.js";
import { Chart, inUnit } from "../parts/chart.js";
import { CAUSES, causesIn, centsByCause, linesInCents } from "../parts/goodput.js";
import { BetweenFailures, Lemons, repairFacts, usualTime } from "../parts/lemons.js";
import { Table } from "../parts/table.js";

const PERIODS = [["1", "24 h"], [null, "7 days"], ["30", "30 days"], ["90", "90 days"]];
const DAY_S = 86_400;

const share = (goodput) => (goodput == null ? say.UNKNOWN : `${(100 * goodput).toFixed(1)}%`);
const amounts = (own, currency, others) =>
  say.moneys({ [currency]: own, ...Object.fromEntries(Object.entries(others).filter(([, amount]) => amount)) });

function Days({ report: { days, currency } }) {
  // A day is a date in the billing zone, which the axis shows as it is. One with no data keeps its place.
  const byTime = new Map(days.map((each) => [new Date(`${each.group.day}T00:00Z`) / 1000, each]));
  const [first, last] = [Math.min(...byTime.keys()), Math.max(...byTime.keys())];
  const times = days.length ? Array.from({ length: (last - first) / DAY_S + 1 }, (_, n) => first + n * DAY_S) : [];
  const lines = times.map((at) => byTime.get(at));
  const losses = Object.entries(CAUSES).map(([cause, style]) => ({ ...style, values: lines.map((each) => each?.lost_usd_by_cause[cause]) }));
  const shared = { times, stacked: DAY_S, zone: "UTC", height: 180, empty: "Nothing was measured in this period." };
  return html`<${Panel} title="By the day"><div class="charts">
    <${Chart} title="Goodput" ...${shared} ...${inUnit("%")} format=${(value) => (value == null ? "" : share(value / 100))}
      series=${[{ name: "Goodput", values: lines.map((each) => (each?.goodput == null ? null : 100 * each.goodput)) }]} />
    <${Chart} title="Lost, in ${currency}" ...${shared} series=${losses.filter(({ values }) => values.some(Boolean))}
      format=${(value) => (value == null ? "" : say.money(value, currency))} tick=${(value) => say.money(value, currency, value % 1 ? 2 : 0)} />
  </div><//>`;
}

function Losses({ report }) {
  const { currency, lost_usd: total, lost_gpu_hours_by_cause: hours } = report;
  const lost = centsByCause(report);
  const inOthers = (cause) => Object.fromEntries(Object.entries(report.other_currencies_by_cause).map(([code, own]) => [code, own[cause]]));
  return html`<div class="halves">
    <${Panel} title="Lost by cause"><${Table} rows=${causesIn(report)} empty="Nothing was lost." columns=${[
      ["Cause", (cause) => CAUSES[cause].name, "wide plain"],
      ["Share", (cause) => html`<${Bar} share=${lost[cause] / total} />`],
      ["Lost", (cause) => amounts(lost[cause], currency, inOthers(cause)), "number"],
      ["GPU-hours", (cause) => say.number(hours[cause], 1), "number"],
    ]} /><//>
    <${Panel} title="Lost by team"><${Table} rows=${linesInCents(total, report.teams)} empty="No team held a GPU." columns=${[
      ["Team", (team) => team.group.team || "(no team)", "wide plain"],
      ["Share", (team) => html`<${Bar} share=${team.lost_usd / total} />`],
      ["Lost", (team) => amounts(team.lost_usd, currency, team.lost_in_other_currencies), "number"],
      ["Goodput", (team) => share(team.goodput), "number"],
    ]} /><//>
  </div>`;
}

const Incidents = ({ incidents }) =>
  html`<${Panel} title="Costliest incidents"><${Table} rows=${incidents} empty="No incident cost anything in this period." columns=${[
    ["Incident", (each) => html`<a class="name" href=${incidentLink(each.id)}>${say.title(each.kind)}</a><p class="summary">${each.resolved_at ? say.day(each.started_at) : "Still open"}</p>`, "plain"],
    ["What happened", (each) => html`<${Prose} text=${each.summary} />`, "wide plain"],
    ["Whose", (each) => html`${each.workload || each.cluster}<p class="summary">${each.team}</p>`],
    ["Lost", (each) => say.money(each.lost_usd, each.currency), "number"],
  ]} /><//>`;

function Response({ report: { response, repair, reclaimed } }) {
  const timed = (times, none) => (times.count ? `${usualTime(times)}, from ${say.counted(times.count, "alert")}` : none);
  return html`<div class="stack">
    <${Panel} title="Response"><${Facts} rows=${[
      ["Alerts", `${say.number(response.alerts)}, with ${say.number(response.still_open)} still open`],
      ["Time to acknowledge", timed(response.to_acknowledge, "None was acknowledged")],
      ["Time to end", timed(response.to_resolve, "None has ended")],
      ...repairFacts(repair),
    ]} /><//>
    <${Panel} title="Reclaimed"><${Facts} rows=${[
      ["Freed", reclaimed.evictions ? `${say.counted(reclaimed.freed_gpus, "GPU")}, in ${say.counted(reclaimed.evictions, "eviction")}` : "No GPU"],
      ["Their unused time had cost", reclaimed.evictions > 0 && say.moneys(reclaimed.idle_per_hour, say.hourly)],
      ["Waiting work started", reclaimed.evictions > 0 && `after ${say.number(reclaimed.placed)} of them`],
      ["Cordoned", reclaimed.cordons > 0 && say.counted(reclaimed.cordons, "faulty node")],
    ]} /><//>
  </div>`;
}

export function Report() {
  const { days, cluster, project } = useRoute().query;
  const found = useFiltered("/report", { days }, { slow: true });
  const { since, until, timezone: zone } = found.data ?? {};
  return html`<${Heading} title="Report" lead=${since && `${say.moment(since, zone)} to ${say.moment(until, zone)}, in ${zone}.`}>
      <${Tabs} name="days" label="Period" options=${PERIODS} />
      <a class="button" download href=${apiUrl("/report/export", { days, cluster, project })}>Export as one page</a>
    <//>
    <${Loaded} from=${found}>${(report) => html`<div class="stack">
      <section class="panel" aria-label="Summary"><p class="statement"><b>${report.headline}</b></p></section>
      ${report.notes.map((note) => html`<p class="remark" role="note">${note}</p>`)}
      <${Days} report=${report} />
      <${Losses} report=${report} />
      <${Incidents} incidents=${report.incidents} />
      <${Lemons} found=${report.reliability} />
      <div class="halves"><${BetweenFailures} found=${report.reliability} /><${Response} report=${report} /></div>
    </div>`}<//>`;
}
