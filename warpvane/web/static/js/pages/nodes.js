// Every node, by its state.
import { html } from "../lib.js";
import { nodeLink, poolLink, useRoute } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Heading, Prose, Search, Stale, Tabs, Time } from "../parts/widgets.js";
import { FleetReliability } from "../parts/lemons.js";
import { NodeState, STATE_TONES } from "../parts/node_state.js";
import { PagedTable } from "../parts/table.js";

function Why({ node: { state, faults, reason, by, source } }) {
  if (state === "in_service") return html`<span class="muted">${say.UNKNOWN}</span>`;
  const change = html`<${Prose} text=${reason} />${by && ` By ${by}.`}`;
  if (!faults.length) return change;
  return html`<${Prose} text=${faults[0].summary} />${source !== "incident" && html`<p class="summary">${change}</p>`}`;
}

export function Nodes() {
  const { state, q, page, cluster, project } = useRoute().query;
  const found = useFiltered("/node-states", { state, q, cursor: page });
  const counts = found.data?.counts;
  const total = counts && Object.values(counts).reduce((sum, count) => sum + count);
  const tabs = [[null, "All", total], ...Object.keys(STATE_TONES).map((each) => [each, say.title(each), counts?.[each]])];
  return html`<${Heading} title="Nodes" lead="Each node's way out of service and back. Failed nodes come first." />
    <${FleetReliability}><section class="panel">
      <header class="controls">
        <${Tabs} name="state" label="State" options=${tabs} />
        <span class="spacer" /><${Search} label="Node or pool" />
      </header>
      <${PagedTable} from=${found} empty=${state || q || page || cluster || project ? "No node matches these filters." : "No node has reported yet."} columns=${[
        ["Node", (node) => html`<a class="name" href=${nodeLink(node.cluster, node.node)}>${node.node}</a>`, "plain"],
        ["State", (node) => html`<${NodeState} state=${node.state} step=${node.repair_step} />`, "plain"],
        ["Why", (node) => html`<${Why} node=${node} />`, "wide"],
        ["Pool", (node) => html`<a href=${poolLink(node.cluster, node.pool)}>${say.poolName(node.pool)}</a> <span class="muted">${node.cluster}</span> <${Stale} cluster=${node.cluster} />`],
        ["Since", (node) => html`<${Time} at=${node.since} />`],
        ["Out for", (node) => say.ageIn(node.cluster, node.out_since), "number"],
      ]} />
    </section><//>`;
}
