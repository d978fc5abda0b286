// One card: what it is doing, and its record.
import { html } from "../lib.js";
import { gpuLink, nodeLink, poolLink, useRoute, workloadLink, UNFILTERED } from "../router.js";
import { apiUrl, useApi } from "../data.js";
import * as say from "../format.js";
import { Facts, Heading, IncidentTag, Loaded, Panel, Tabs, Time } from "../parts/widgets.js";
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
        [gpu.priced ? "Rate" : "Rate (no price)", `${say.price(gpu.usd_per_hour)}/h`],
      ].map((pair) => pair && html`<div><dt>${pair[0]}</dt><dd>${pair[1]}</dd></div>`)}
    </dl>
  </section>`;

const Allocations = ({ gpu }) =>
  html`<${Table} rows=${gpu.units} columns=${[
    ["Unit", (unit) => unit.profile || say.unitKind(unit)],
    ["Held by", (unit) => unit.occupants.map((who) => html`<a href=${workloadLink({ ...who, cluster: gpu.cluster })} title=${who.pod}>${say.job(who)}</a> `), "wide"],
    ["State", (unit) => say.capital(unit.state)],
    gpu.kind === "mig" && ["Activity", (unit) => say.percent(unit.activity_pct), "number"],
  ]} />`;

const place = (placement) => `${placement.node} · ${placement.index ?? "?"}`;
const OtherCard = ({ card }) =>
  html`<a href=${gpuLink(card.cluster, card.node, card.id)}><code>${card.serial ?? card.uuid ?? say.model(card.model)}</code></a>`;

/** The title names a slot, which another card may have by now. */
function Whereabouts({ detail: { node, placements, replaced_by: next }, here }) {
  const [last] = placements;
  const link = last && last !== here && html`<a href=${gpuLink(last.cluster, last.node, last.record_id)}>${place(last)}</a> in ${last.cluster}`;
  return html`<section class="panel" aria-label="Whereabouts">
    <p class="statement">
      This card ${here?.seen_until ? html`has been gone from ${node} since <${Time} at=${here.seen_until} />` : `is no longer in ${node}`}.
      ${link && html` ${last.seen_until ? "It was last in" : "It is now in"} ${link}.`}
      ${next && html` Card <${OtherCard} card=${next} /> took its slot.`}
    </p>
  </section>`;
}

// An incident opens with its first GPU and loses money for all of them, so neither is this card's.
const Began = ({ of }) =>
  of.is_shared
    ? html`<${Time} at=${of.started_at} /><p class="summary">or later</p>`
    : html`<${Time} at=${of.started_at} /><p class="summary">${of.resolved_at ? "lasted" : "for"} ${say.age(of.started_at, of.resolved_at)}</p>`;
const incidentsOfCard = () =>
  incidentColumns(true).map((column) => {
    if (column[0] === "Opened") return ["Began", (each) => html`<${Began} of=${each} />`];
    return column[0] === "Lost" ? ["Incident's loss", ...column.slice(1)] : column;
  });

function History({ target, hasLeft }) {
  const { hours = 6 } = useRoute().query;
  const trace = useApi("/gpu/history", { ...target, hours }, { slow: true });
  return html`<${Panel} title=${hasLeft ? "History, up to when it left" : "History"} tools=${html`<${Tabs} name="hours" label="Period" options=${PERIODS} />`}>
    <${Loaded} from=${trace}>${(found) => html`<${Traces} trace=${found} />`}<//>
  <//>`;
}

function Detail({ detail }) {
  const { now: gpu, card, cluster, node, id } = detail;
  const target = { cluster, node, id };
  const here = detail.placements.find((placement) => placement.cluster === cluster && placement.node === node);
  const hasLeft = !gpu || Boolean(here?.seen_until);
  const slot = `${node} · GPU ${card.index ?? "?"}`;
  return html`<${Heading} title=${gpu ? slot : `Card ${card.serial ?? card.uuid ?? id}`} lead="${say.model(card.model)}${gpu ? "" : `, formerly ${slot}`} in ${cluster}">
      ${gpu?.incidents.map((mark) => html`<${IncidentTag} of=${mark} />`)}
      <a class="button" download href=${apiUrl("/gpu/report", target)}>Export for a vendor return</a>
      <a class="button" download href=${apiUrl("/gpu/history/export", { ...target, hours: useRoute().query.hours ?? 6 })}>Metrics as CSV</a>
    <//>
    <div class="split">
      <div class="stack">
        ${hasLeft ? html`<${Whereabouts} detail=${detail} here=${here} />` : html`<${Now} gpu=${gpu} detail=${detail} />`}
        <${History} target=${target} hasLeft=${hasLeft} />
        <${Panel} title="Incidents"><${Table} rows=${detail.incidents} columns=${incidentsOfCard()} empty="No incident has blamed this card." /><//>
        ${detail.has_xids && html`<${Panel} title="Xids"><${Table} rows=${detail.xids} columns=${XID_COLUMNS} empty="It has logged no Xid." /><//>`}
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
            ["Node", gpu && html`<a href=${nodeLink(cluster, node)}>${node}</a>`],
            ["Pool", gpu && html`<a href=${poolLink(cluster, gpu.pool, UNFILTERED)}>${say.poolName(gpu.pool)}</a>`],
            ["Project", gpu?.project],
            ["It replaced", detail.replaced && html`<${OtherCard} card=${detail.replaced} />`],
          ]} />
        <//>
        ${gpu && html`<${Panel} title="Units"><${Allocations} gpu=${gpu} /><//>`}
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
            ["Node", (placement) => html`${place(placement)}${placement.cluster !== cluster && html` <span class="muted">${placement.cluster}</span>`}`, "wide"],
            ["From", (placement) => html`<${Time} at=${placement.seen_from} />`],
            ["Until", (placement) => (placement.seen_until ? html`<${Time} at=${placement.seen_until} />` : "Now")],
          ]} />
        <//>
      </div>
    </div>`;
}

export function Gpu() {
  const { in: cluster = "", node = "", id = "" } = useRoute().query;
  return html`<${Loaded} from=${useApi("/gpu", { cluster, node, id })}>${(detail) => html`<${Detail} detail=${detail} />`}<//>`;
}
