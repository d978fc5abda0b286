// The fleet at a glance.
import { html } from "../lib.js";
import { here, incidentLink, link, poolLink, useRoute } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Bar, Check, Empty, Hung, Loaded, Panel, Problem, Prose, Search, Severity, Spark, Stale, Tabs } from "../parts/widgets.js";
import { PoolCard, PoolLedger, noPool } from "../parts/pools.js";
import { Silenced } from "../parts/incident_list.js";
import { NodeCounts } from "../parts/node_state.js";
import { Pager } from "../parts/table.js";
import { Legend, NodeCard } from "../parts/topology.js";
import { AllocatedDialog, IdleDialog, UtilizationDialog, WaitingDialog } from "./drilldowns.js";

const DIALOGS = { allocated: AllocatedDialog, utilization: UtilizationDialog, idle: IdleDialog, waiting: WaitingDialog, ledger: PoolLedger };
const NODES_PER_PAGE = 60;
const LISTED = 6;
const ALERTS_LISTED = 4;
const CAUSES_LISTED = 2;

const Card = ({ name, title, value, unit, share, children }) =>
  html`<a class="card" id="card-${name}" href=${here({ show: name })}>
    <h2>${title}</h2>
    <p class="value"><b>${value}</b> <span>${unit}</span></p>
    ${share !== undefined ? html`<${Bar} share=${share} />` : html`<span class="bar blank" aria-hidden="true" />`}
    <p class="note">${children}</p>
  </a>`;

/** Each part is [count, words], and is left out if it counts nothing. */
const besides = (...parts) => parts.map(([count, words]) => count > 0 && `; ${say.number(count)} ${words}`);
const LAST_SEEN = "as last seen in a stale cluster";

function Cards({ loading, allocated, utilization: use, idle, waiting, not_free: notFree, last_known: lastKnown }) {
  const otherUnits = besides(
    [notFree.unavailable, "unavailable"],
    [notFree.unknown, "that may be held"],
    [notFree.stale, "vacant in a stale cluster"],
    [lastKnown.allocated_units, `allocated ${LAST_SEEN}`],
  );
  const hasSm = use.sm_activity_gpus > 0;
  const activity = hasSm ? use.sm_activity_pct : use.utilization_pct;
  const causes = Object.entries(waiting.causes).map(([cause, count]) => `${say.cause(cause)} (${count})`);
  const others = causes.length > CAUSES_LISTED ? [`and ${say.counted(causes.length - CAUSES_LISTED, "other cause")}`] : [];
  const notes = [
    hasSm && `Over ${say.counted(use.sm_activity_gpus, "GPU")}`,
    use.utilization_gpus > 0 &&
      (hasSm
        ? `${say.number(use.utilization_gpus)} more at ${say.percent(use.utilization_pct)} plain utilisation`
        : `Over ${say.counted(use.utilization_gpus, "GPU")}, which report no SM activity`),
    use.unmeasured_gpus > 0 && `${say.number(use.unmeasured_gpus)} with no reading`,
  ];
  return html`<div class="cards" aria-busy=${loading}>
    <${Card} name="allocated" title="Allocated" value=${say.number(allocated.units)} unit="of ${say.counted(allocated.total_units, "unit")}"
      share=${allocated.units / allocated.total_units}>
      ${say.number(allocated.free_units)} free, costing ${say.hourly(allocated.free_usd_per_hour)}${otherUnits}
    <//>
    <${Card} name="utilization" title="Utilisation" value=${say.percent(activity)} share=${activity / 100}
      unit=${activity == null ? "" : hasSm ? "SM activity" : "plain utilisation"}>
      ${notes.filter(Boolean).join("; ") || "No readings"}
    <//>
    <${Card} name="idle" title="Idle" value=${say.number(idle.units)} unit="${idle.units === 1 ? "unit" : "units"}, losing ${say.hourly(idle.usd_per_hour)}"
      share=${idle.units / allocated.units}>
      ${idle.units ? `No compute for 10 min, in ${say.counted(idle.workloads, "workload")}` : "Nothing has been held idle for 10 min"}${besides([lastKnown.idle_units, LAST_SEEN])}
    <//>
    <${Card} name="waiting" title="Waiting" value=${say.number(waiting.count)}
      unit=${waiting.mean_wait_s == null ? "" : `for ${say.duration(waiting.mean_wait_s)} on average`}>
      ${say.capital([...causes.slice(0, CAUSES_LISTED), ...others].join(", ")) || "Nothing waits for a GPU"}${besides([lastKnown.waiting, LAST_SEEN])}
    <//>
  </div>`;
}

function Alerts({ counts = {} }) {
  const query = { state: "open", symptoms: "false", limit: ALERTS_LISTED };
  const critical = useFiltered("/incidents", { ...query, severity: "critical" }).data?.items ?? [];
  const newest = useFiltered("/incidents", { ...query, severity: "warning" }).data?.items ?? [];
  const shown = [...critical, ...newest.filter((each) => each.severity !== "critical")].slice(0, ALERTS_LISTED);
  const bySeverity = Object.entries(counts).filter(([, count]) => count).map(([severity, count]) => `${say.number(count)} ${severity}`);
  return html`<${Panel} title="Open incidents" class="alerts" tools=${html`<a href=${link("/incidents")}>${bySeverity.join(", ") || "None"} →</a>`}>
    ${shown.length > 0 &&
    html`<ul>
      ${shown.map(
        (each) => html`<li key=${each.id}>
          <a href=${incidentLink(each.id)} title=${each.summary}>
            <${Severity} of=${each.severity} /><b>${say.incidentTitle(each)} <${Silenced} of=${each} /></b>
            <span class="text"><${Prose} text=${each.summary} /></span>
            <span class="number">${each.usd_per_hour > 0 && say.hourly(each.usd_per_hour, each.currency)}</span>
            <span class="number muted">${say.age(each.opened_at)}</span>
          </a>
        </li>`,
      )}
    </ul>`}
  <//>`;
}

/** Nodes come sorted by cluster and domain. A domain of one node needs no frame. */
function groups(nodes) {
  const keyOf = (node) => JSON.stringify([node.cluster, node.nvlink_domain]);
  const found = new Map();
  for (const node of nodes) {
    const isShared = node.nvlink_domain && nodes.some((other) => other !== node && keyOf(other) === keyOf(node));
    const group = { cluster: node.cluster, domain: isShared ? node.nvlink_domain : "", nodes: [] };
    const key = JSON.stringify([group.cluster, group.domain]);
    found.set(key, found.get(key) ?? group).get(key).nodes.push(node);
  }
  return [...found];
}

function Topology({ gpus = { full: 0, mig: 0, time_sliced: 0 } }) {
  const { kind, q, troubled, page } = useRoute().query;
  const nodes = useFiltered("/nodes", { kind, q, troubled: troubled != null, cursor: page, limit: NODES_PER_PAGE });
  const tabs = [[null, "All", gpus.full + gpus.mig + gpus.time_sliced], ["full", "Full", gpus.full], ["mig", "Partitioned", gpus.mig], ["time_sliced", "Time-sliced", gpus.time_sliced]];
  return html`<${Panel} title="Topology" class="topology" tools=${html`
    <${Tabs} name="kind" label="GPUs by how they are divided" options=${tabs} />
    <span class="spacer" /><${Check} name="troubled">With trouble<//><${Search} label="Find a node or workload" />`}>
    <${Legend} />
    <${Loaded} from=${nodes}>
      ${(found) => html`
        <div class="groups">
          ${groups(found.items).map(
            ([key, group]) => html`<section key=${key} class="group ${group.domain && "domain"}" style=${{ "--nodes": group.nodes.length }}>
              <h3>${group.cluster}${group.domain && html` <span title=${group.domain}>NVLink domain ${say.domain(group.domain)}</span>`}</h3>
              <div class="nodes">${group.nodes.map((node) => html`<${NodeCard} key=${node.name} node=${node} showsDomain=${!group.domain} />`)}</div>
            </section>`,
          )}
        </div>
        ${!found.items.length && html`<${Empty}>No node matches.<//>`}
        <${Pager} page=${found} />`}
    <//>
  <//>`;
}

function SideList({ title, from, more, empty, row }) {
  // That table also lists the workloads that are wholly idle.
  const tab = more === "utilization" ? "running" : null;
  const total = from.data?.total;
  return html`<${Panel} title=${title} class="side-list" tools=${total > 0 && html`<a href=${here({ show: more, tab })}>${total > LISTED ? `All ${say.number(total)}` : total} →</a>`}>
    <${Loaded} from=${from}>${({ items }) => (items.length ? html`<ul>${items.map(row)}</ul>` : html`<${Empty}>${empty}<//>`)}<//>
  <//>`;
}

const only = ({ namespace, workload }) => ({ namespace, workload });
const Row = ({ of, name = say.job(of), figure, note, children }) =>
  html`<li>
    <a href=${of.pool == null ? poolLink(null, null, only(of)) : poolLink(of.cluster, of.pool, only(of))}>
      <b title=${name}>${name}</b><span class="number">${figure}</span>
      <span class="muted"><${Stale} cluster=${of.cluster} /> ${of.pool == null ? noPool(of) : say.poolName(of.pool)} · ${note}</span><span class="number muted">${children}</span>
    </a>
  </li>`;

function Side() {
  const waiting = useFiltered("/work", { state: "waiting", limit: LISTED });
  const idle = useFiltered("/workloads", { state: "idle", sort: "idle_cost", limit: LISTED });
  const running = useFiltered("/workloads", { state: "running", limit: LISTED });
  return html`<aside aria-label="Workloads">
    <${SideList} title="Waiting" from=${waiting} more="waiting" empty="Nothing waits."
      row=${(each) => html`<${Row} of=${each} name="${each.namespace}/${each.name}" figure=${say.duration(each.waited_s)} note=${say.cause(each.cause)} />`} />
    <${SideList} title="Idle" from=${idle} more="idle" empty="Nothing is held idle."
      row=${(each) => html`<${Row} of=${each} figure=${say.hourly(each.idle_usd_per_hour)} note=${say.counted(each.idle_units, "unit")}>${say.ageIn(each.cluster, each.idle_since)}<//>`} />
    <${SideList} title="Running" from=${running} more="utilization" empty="Nothing runs."
      row=${(each) => html`<${Row} of=${each} figure=${each.hung_units ? html`<${Hung} />` : say.percent(each.activity_pct)} note=${say.counted(each.gpus, "GPU")}>${!each.hung_units && html`<${Spark} values=${each.minutes} />`}<//>`} />
  </aside>`;
}

function Pools() {
  const pools = useFiltered("/pools", { limit: 24, cursor: useRoute().query.pool_page });
  const unplaced = useFiltered("/work", { state: "waiting", unplaced: true, limit: 1 }).data?.total;
  const apart = unplaced > 0 && html`<a href=${here({ show: "waiting" })}>${say.number(unplaced)} more waiting in no pool's line →</a>`;
  return html`<${Panel} title="Pools" class="bare" tools=${apart}>
    <${Loaded} from=${pools}>
      ${(page) => html`<div class="pools">${page.items.map((pool) => html`<${PoolCard} key="${pool.cluster}/${pool.name}" pool=${pool} />`)}</div>
        <${Pager} page=${page} name="pool_page" />`}
    <//>
  <//>`;
}

function Nothing() {
  const { cluster, project } = useRoute().query;
  if (cluster || project) {
    return html`<div class="panel welcome"><h2>No GPUs match these filters</h2><p><a href=${here({ cluster: null, project: null })}>Show everything</a></p></div>`;
  }
  return html`<div class="panel welcome">
    <h2>No GPUs have reported yet</h2>
    <p>They appear here a minute or two after their first samples.</p>
    <ul>
      <li><code>warpvane collect</code> on each node and <code>warpvane process</code> feed this database.</li>
      <li><code>warpvane watch</code> does it all on one machine.</li>
      <li><code>warpvane demo</code> shows a simulated fleet.</li>
    </ul>
  </div>`;
}

export function Overview() {
  const { show } = useRoute().query;
  const { data, error, loading } = useFiltered("/overview");
  const Shown = Object.hasOwn(DIALOGS, show) && DIALOGS[show];
  document.title = "Overview · Warpvane";
  if (!data && error) return html`<${Problem} error=${error} />`;
  // The panels fetch their own lists, and need not wait for the cards.
  const isEmpty = data && !data.nodes && !data.waiting.count;
  return html`<h1 class="unseen">Overview</h1>
    ${data ? html`<${Cards} ...${data} loading=${loading} />` : html`<p class="empty" aria-busy="true">Loading…</p>`}
    ${isEmpty
      ? html`<${Nothing} />`
      : html`<div class="overview">
          <div class="stack"><${Alerts} counts=${data?.open_incidents} /><${NodeCounts} /><${Topology} gpus=${data?.gpus} /></div>
          <${Side} />
          <${Pools} />
        </div>`}
    ${Shown && html`<${Shown} />`}`;
}
