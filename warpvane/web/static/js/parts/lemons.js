// Nodes that fail more than their load explains, and how often each model fails.
import { html } from "../lib.js";
import { incidentLink, nodeLink } from "../router.js";
import { useApi, useFiltered } from "../data.js";
import * as say from "../format.js";
import { Empty, Facts, Loaded, Panel, Prose, Tag } from "./widgets.js";
import { Table } from "./table.js";

const against = (value, expected, digits = 1) =>
  html`${say.number(value, digits)}${expected != null && html`<p class="summary">${expected > 0 && expected < 0.1 ? "under 0.1" : say.number(expected, 1)} expected</p>`}`;
const days = ({ since, until }) => say.duration((new Date(until) - new Date(since)) / 1000);

const Evidence = ({ rank }) => html`${rank.evidence.join(" ")}${rank.action && html`<p class="remark advice"><${Prose} text=${rank.action} /></p>`}`;

export function Lemons({ found, withOthers = false }) {
  const empty = found.nodes_compared ? `No lemon among ${say.counted(found.nodes_compared, "node")}.` : "No node has a peer to be tested against.";
  const table = (rows) => html`<${Table} rows=${rows} empty=${empty} columns=${[
    ["Node", (rank) => html`<a class="name" href=${nodeLink(rank.cluster, rank.node)}>${rank.node}</a>
      <p class="summary">${rank.is_lemon && rank.gpu && `GPU ${rank.gpu.label}, `}${rank.cluster}</p>`, "plain"],
    ["Evidence", (rank) => html`<${Evidence} rank=${rank} />`, "wide plain"],
    ["Failures", (rank) => against(rank.failures, rank.expected_failures), "number"],
    ["Other failed jobs", (rank) => against(rank.failed_jobs, rank.expected_failed_jobs), "number"],
    ["Hours out", (rank) => against(rank.out_of_service_hours, rank.expected_out_of_service_hours), "number"],
  ]} />`;
  return html`<${Panel} title="Lemons" tools=${html`<span class="muted">Against peers under the same load, over ${days(found)}</span>`}>
    ${table(found.lemons)}
    ${withOthers && found.others.length > 0 && html`<details><summary>The next worst, which are not shown to be lemons</summary>${table(found.others)}</details>`}
    ${found.notes.map((note) => html`<p class="summary">${note}</p>`)}
  <//>`;
}

// To the nearest minute, as the text and the exported page have it.
const taken = (seconds) => say.duration(seconds < 60 ? seconds : 60 * Math.round(seconds / 60));
export const usualTime = ({ count, median_s: median, p90_s: slow }) =>
  count > 1 ? `${taken(median)} median, ${count < 10 ? "all" : "nine in ten"} within ${taken(slow)}` : taken(median);

export const repairFacts = ({ returned, still_out: out, longest_still_out_s: longest }) => [
  ["Time to repair", returned.count ? `${usualTime(returned)}, from ${say.counted(returned.count, "repair")}` : "No node came back from a failure"],
  ["Still out", out > 0 && `${say.counted(out, "node")}, for up to ${say.duration(longest)}`],
];

export const BetweenFailures = ({ found, children }) =>
  html`<${Panel} title="Time between failures" tools=${html`<span class="muted">GPU-hours in service, over ${days(found)}</span>`}>
    <${Table} rows=${found.models} empty="No node has reported in this period." columns=${[
      ["Model", (each) => say.model(each.model), "wide plain"],
      ["GPUs", (each) => say.number(each.gpus), "number"],
      ["Failures", (each) => say.number(each.failures), "number"],
      ["Mean", (each) => say.number(each.mtbf_gpu_hours), "number"],
      ["95% interval", (each) => (each.failures ? `${say.number(each.low_gpu_hours)} to ${say.number(each.high_gpu_hours)}` : `over ${say.number(each.low_gpu_hours)}`), "number"],
    ]} />
    ${children}
  <//>`;

/** Lemons go above `children`, which may be a long list. With none, that is said below. */
export function FleetReliability({ children }) {
  const answer = useFiltered("/lemons", {}, { slow: true });
  const hasLemons = answer.data?.lemons.length > 0;
  return html`<div class="stack">
    ${hasLemons && html`<${Lemons} found=${answer.data} withOthers />`}
    ${children}
    <${Loaded} from=${answer}>${(found) => html`<div class="stack">
      ${!hasLemons && html`<${Lemons} found=${found} withOthers />`}
      <${BetweenFailures} found=${found}><${Facts} rows=${repairFacts(found.repair)} /><//>
    </div>`}<//>
  </div>`;
}

export function NodeReliability({ cluster, node }) {
  const found = useApi("/node/reliability", { cluster, node }, { slow: true });
  const rank = found.data;
  return html`<${Panel} title="Last 30 days" tools=${rank?.is_lemon && html`<${Tag} tone="critical">Lemon<//>`}>
    ${found.error && !found.error.isOutage ? html`<${Empty}>${say.capital(found.error.message)}.<//>` : html`<${Loaded} from=${found}>
      ${() => html`<div class="stack">
        <div><${Evidence} rank=${rank} /></div>
        ${rank.incident_ids.length > 0 && html`<p class="summary">${rank.incident_ids.map((id) => html`<a href=${incidentLink(id)}>Incident ${id.slice(0, 6)}</a> `)}</p>`}
      </div>`}
    <//>`}
  <//>`;
}
