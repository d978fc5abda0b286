// One card: what it is doing, and its record.
import { html } from "../lib.js";
import { poolLink, useRoute, workloadLink, UNFILTERED } from "../router.js";
import { apiUrl, useApi } from "../data.js";
import * as say from "../format.js";
import { Facts, Heading, Loaded, Mark, Panel, Tabs, Time } from "../parts/bits.js";
import { PERIODS, Traces } from "../parts/chart.js";
import { incidentColumns } from "../parts/incident_list.js";
import { Table } from "../parts/table.js";
import { XID_COLUMNS } from "./incident.js";

const Now = ({ gpu, detail }) =>
  html`<section class="panel" aria-label="Now">
    <dl class="figures">
      ${[
        [say.BASES[gpu.basis], say.percent(gpu.activity_pct)],
        gpu.basis === "sm_activity" && ["Utilisation", say.percent(gpu.utilization_pct)],
        [`Memory, of ${say.gib(gpu.memory_total_mib)}`, say.gib(gpu.memory_used_mib)],
        ["Temperature", say.measure(gpu.temperature_c, "°C")],
        [detail.power_limit_w ? `Power, of ${say.measure(detail.power_limit_w, "W")}` : "Power", say.measure(gpu.power_w, "W")],
        ["SM clock", say.measure(detail.sm_clock_mhz, "MHz")],
        [gpu.priced ? "Rate" : "Rate (no price)", say.hourly(gpu.usd_per_hour)],
      ].map((pair) => pair && html`<div><dt>${pair[0]}</dt><dd>${pair[1]}</dd></div>`)}
    </dl>
  </section>`;

const Holders = ({ gpu }) =>
  html`<${Table} rows=${gpu.units} columns=${[
    ["Unit", (unit) => unit.profile || say.UNIT_KINDS[unit.kind]],
    ["Held by", (unit) => unit.occupants.map((who) => html`<a href=${workloadLink({ ...who, cluster: gpu.cluster })} title=${who.pod}>${say.job(who)}</a> `), "wide"],
    ["State", (unit) => say.capital(unit.state)],
    gpu.kind === "mig" && ["Activity", (unit) => say.percent(unit.activity_pct), "number"],
  ]} />`;

function History({ target }) {
  const { hours = 6 } = useRoute().query;
  const trace = useApi("/gpu/history", { ...target, hours }, { slow: true });
  return html`<${Panel} title="History" tools=${html`<${Tabs} name="hours" label="Period" options=${PERIODS} />`}>
    <${Loaded} from=${trace}>${(found) => html`<${Traces} trace=${found} />`}<//>
  <//>`;
}

function Detail({ detail }) {
  const { now: gpu, card, cluster, node, id } = detail;
  const target = { cluster, node, id };
  return html`<${Heading} title="${node} · GPU ${card.index ?? "?"}" lead="${say.model(card.model)} in ${cluster}${gpu ? "" : ". It is no longer there."}">
      ${gpu?.incidents.map((mark) => html`<${Mark} of=${mark} />`)}
      <a class="button" download href=${apiUrl("/gpu/report", target)}>Export for a vendor return</a>
      <a class="button" download href=${apiUrl("/gpu/history/export", { ...target, hours: useRoute().query.hours ?? 6 })}>Metrics as CSV</a>
    <//>
    <div class="split">
      <div class="stack">
        ${gpu && html`<${Now} gpu=${gpu} detail=${detail} />`}
        <${History} target=${target} />
        <${Panel} title="Incidents"><${Table} rows=${detail.incidents} columns=${incidentColumns(true)} empty="No incident has blamed this card." /><//>
        <${Panel} title="Xids"><${Table} rows=${detail.xids} columns=${XID_COLUMNS} empty="It has logged no Xid." /><//>
      </div>
      <div class="stack">
        <${Panel} title="Card">
          <${Facts} rows=${[
            ["Model", card.model],
            ["Serial", card.serial && html`<code>${card.serial}</code>`],
            ["UUID", card.uuid && html`<code>${card.uuid}</code>`],
            ["PCI", card.pci && html`<code>${card.pci}</code>`],
            ["Driver", card.driver],
            ["VBIOS", card.vbios],
            ["Pool", gpu && html`<a href=${poolLink(cluster, gpu.pool, UNFILTERED)}>${say.poolName(gpu.pool)}</a>`],
            ["Project", gpu?.project],
          ]} />
        <//>
        ${gpu && html`<${Panel} title="Units"><${Holders} gpu=${gpu} /><//>`}
        ${gpu && html`<${Panel} title="Processes">
          <${Table} rows=${detail.processes} empty="None is reported." columns=${[
            ["PID", (process) => process.pid],
            ["Program", (process) => process.program, "wide"],
            ["Memory", (process) => say.gib(process.memory_mib), "number"],
            ["Use", (process) => say.percent(process.utilization_pct), "number"],
          ]} />
        <//>`}
        <${Panel} title="Where it has been">
          <${Table} rows=${detail.placements} empty="Nothing is recorded." columns=${[
            ["Node", (stay) => `${stay.node} · ${stay.index ?? "?"}`, "wide"],
            ["From", (stay) => html`<${Time} at=${stay.seen_from}>${say.day(stay.seen_from)}<//>`],
            ["Until", (stay) => (stay.seen_until ? html`<${Time} at=${stay.seen_until}>${say.day(stay.seen_until)}<//>` : "Now")],
          ]} />
        <//>
      </div>
    </div>`;
}

export function Gpu() {
  const { in: cluster = "", node = "", id = "" } = useRoute().query;
  return html`<${Loaded} from=${useApi("/gpu", { cluster, node, id })}>${(detail) => html`<${Detail} detail=${detail} />`}<//>`;
}
