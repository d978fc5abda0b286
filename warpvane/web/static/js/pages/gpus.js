// The inventory of GPUs.
import { html } from "../lib.js";
import { gpuLink, here, poolLink, useRoute, workloadLink } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Bar, Heading, Hung, IncidentTag, Panel, Search, Select, Stale, Tabs, Time } from "../parts/widgets.js";
import { PagedTable, Table } from "../parts/table.js";

const KINDS = [[null, "All"], ["full", "Full"], ["mig", "Partitioned"], ["time_sliced", "Time-sliced"]];
const STATES = [["", "Any state"], ["free", "With a free unit"], ["idle", "Held idle"], ["incident", "With an incident"]];
const SORTS = [["", "By node"], ["activity", "Least active first"], ["temperature", "Hottest first"], ["memory", "Fullest memory first"]];

function Allocations({ gpu }) {
  const held = gpu.units.filter((unit) => unit.occupants.length);
  if (gpu.kind !== "full") return `${held.length} of ${say.counted(gpu.units.length, say.unitKind(gpu.units[0] ?? gpu).replace(/^[TP]/, (first) => first.toLowerCase()))}`;
  if (!held.length) return html`<span class="muted">${say.capital(gpu.units[0].state)}</span>`;
  const [who] = held[0].occupants;
  return html`<a href=${workloadLink({ ...who, cluster: gpu.cluster })}>${say.job(who)}</a>`;
}

const Former = ({ page }) =>
  html`<${Panel} title="Cards that are no longer in service">
    <${Table} rows=${page.former} columns=${[
      ["Card", (card) => html`<a class="name" href=${gpuLink(card.cluster, card.node, card.id)}>${card.serial ?? card.uuid}</a>
        ${card.serial && card.uuid && html`<p class="summary">${card.uuid}</p>`}`, "wide plain"],
      ["Model", (card) => say.model(card.model)],
      ["Last in", (card) => html`${card.node} · ${card.index ?? "?"} <span class="muted">${card.cluster}</span>`],
      ["Left", (card) => (card.seen_until ? html`<${Time} at=${card.seen_until} />` : "Its cluster no longer reports")],
    ]} />
    ${page.former_total > page.former.length &&
    html`<p class="muted">These are the latest ${page.former.length} of ${say.number(page.former_total)}. Type more of the serial to narrow them.</p>`}
  <//>`;

export function Gpus() {
  const { kind, state, sort, job, q, page, cluster, project } = useRoute().query;
  const found = useFiltered("/gpus", { kind, state, sort, job, q, cursor: page });
  const isNarrowed = kind || state || job || q || page || cluster || project;
  const hasFormer = found.data?.former.length > 0;
  const noMatch = hasFormer ? "No GPU in service matches these filters." : "No GPU matches these filters.";
  return html`<${Heading} title="GPUs" lead=${found.data && `${say.counted(found.data.total, "GPU")}. Activity is SM activity, or plain utilisation where it is starred.`} />
    <div class="stack"><section class="panel">
      <header class="controls">
        <${Tabs} name="kind" label="How they are divided" options=${KINDS} />
        <${Select} name="state" label="State" options=${STATES} /><${Select} name="sort" label="Order" options=${SORTS} />
        ${job && html`<a class="button" href=${here({ job: null })} title="Show all">Held by ${job.replace(/^\//, "")} ✕</a>`}
        <span class="spacer" /><${Search} label="Node, UUID, serial or workload" />
      </header>
      <${PagedTable} from=${found} empty=${isNarrowed ? noMatch : "No GPUs have reported yet."} columns=${[
        ["GPU", (gpu) => html`<a class="name" href=${gpuLink(gpu.cluster, gpu.node, gpu.id)}>${gpu.node} · ${gpu.index ?? "?"}</a>`, "plain"],
        ["Model", (gpu) => say.model(gpu.model)],
        ["Pool", (gpu) => html`<a href=${poolLink(gpu.cluster, gpu.pool)}>${say.poolName(gpu.pool)}</a> <span class="muted">${gpu.cluster}</span> <${Stale} cluster=${gpu.cluster} />`],
        ["Held by", (gpu) => html`<${Allocations} gpu=${gpu} />`, "wide"],
        ["Activity", (gpu) => gpu.units.some((unit) => unit.hung) ? html`<${Hung} />` : html`<span class="activity"><${Bar} share=${gpu.activity_pct / 100} />${say.percent(gpu.activity_pct)}${gpu.basis === "utilization" && gpu.activity_pct != null && "*"}</span>`],
        ["Memory", (gpu) => say.gib(gpu.memory_used_mib), "number"],
        ["Temp.", (gpu) => say.measure(gpu.temperature_c, "°C"), "number"],
        ["Power", (gpu) => say.measure(gpu.power_w, "W"), "number"],
        ["Incident", (gpu) => gpu.incidents.slice(0, 1).map((mark) => html`<${IncidentTag} of=${mark} />`), "plain"],
      ]} />
    </section>
    ${hasFormer && html`<${Former} page=${found.data} />`}</div>`;
}
