// One node: where it is on its way back, what to do next, and how it came to be there.
import { html } from "../lib.js";
import { UNFILTERED, gpuLink, incidentLink, link, poolLink, useRoute } from "../router.js";
import { apiUrl, useApi } from "../data.js";
import * as say from "../format.js";
import { Command, Facts, Heading, IncidentTag, Loaded, Panel, Prose, Stale, Time } from "../parts/widgets.js";
import { NodeReliability } from "../parts/lemons.js";
import { NodeState } from "../parts/node_state.js";
import { Table } from "../parts/table.js";

const SOURCES = { incident: "An incident", scheduler: "The scheduler", collector: "Its collector", automation: "Automation", person: "A person" };

function History({ detail: { cluster, history } }) {
  const rows = history.map((change, n) => ({ ...change, until: history[n - 1]?.at }));
  return html`<${Table} rows=${rows} empty="Nothing is recorded." columns=${[
    ["State", (change) => html`<${NodeState} state=${change.state} step=${change.step} />`, "plain"],
    ["From", (change) => html`<${Time} at=${change.at} /><p class="summary">${change.until ? `lasted ${say.age(change.at, change.until)}` : `for ${say.ageIn(cluster, change.at)}`}</p>`],
    ["By", (change) => html`<div class="place">${change.by || SOURCES[change.source]}</div>`],
    ["Why", (change) => html`<${Prose} text=${change.reason} />
      ${change.incident_ids.length > 0 && html`<p class="summary">${change.incident_ids.map((id) => html`<a href=${incidentLink(id)}>Incident ${id.slice(0, 6)}</a> `)}</p>`}`, "wide"],
  ]} />`;
}

function Detail({ detail }) {
  const { cluster, node, next_step: next, faulty_gpus: gpus } = detail;
  return html`<${Heading} title=${node} lead="A node in ${cluster}">
      <${Stale} cluster=${cluster} /><${NodeState} state=${detail.state} step=${detail.repair_step} />
      <a class="button" href=${link("/gpus", { cluster, project: null, q: node })}>Its GPUs</a>
      ${gpus.length > 0 && html`<a class="button" download href=${apiUrl("/node/report", { cluster, node })}>Export for a vendor return</a>`}
    <//>
    <div class="split">
      <div class="stack">
        <${Panel} title="Next step">
          <div class="stack"><p class="statement"><${Prose} text=${next.text} /></p>${next.command && html`<${Command} text=${next.command} />`}</div>
        <//>
        <${Panel} title="Faults">
          <${Table} rows=${detail.faults} empty="It has no open fault." columns=${[
            ["Incident", (fault) => html`<${IncidentTag} of=${{ id: fault.incident_id, kind: fault.kind, severity: fault.is_critical ? "critical" : "warning" }} />`, "plain"],
            ["What is wrong", (fault) => html`<${Prose} text=${fault.summary} />`, "wide plain"],
          ]} />
        <//>
        <${NodeReliability} cluster=${cluster} node=${node} />
        <${Panel} title="History"><${History} detail=${detail} /><//>
      </div>
      <div class="stack">
        <${Panel} title="Node">
          <${Facts} rows=${[
            [say.title(detail.state), html`since <${Time} at=${detail.since} />`],
            ["Out of service", detail.out_since && html`<${Time} at=${detail.out_since}>for ${say.ageIn(cluster, detail.out_since)}<//>`],
            ["Faulty GPUs", gpus.length > 0 && gpus.map((gpu) => html`<a href=${gpuLink(cluster, node, gpu.uuid ?? gpu.index)}>GPU ${gpu.index ?? gpu.pci}</a> `)],
            ["Scheduler", say.title(detail.scheduler ?? "none known")],
            ["Pool", html`<a href=${poolLink(cluster, detail.pool, UNFILTERED)}>${say.poolName(detail.pool)}</a>`],
            ["Project", detail.project],
          ]} />
        <//>
      </div>
    </div>`;
}

export function Node() {
  const { in: cluster = "", node = "" } = useRoute().query;
  return html`<${Loaded} from=${useApi("/node", { cluster, node })}>${(detail) => html`<${Detail} detail=${detail} />`}<//>`;
}
