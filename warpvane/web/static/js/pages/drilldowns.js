// What each of the overview's cards opens.
import { html } from "../lib.js";
import { go, here, link, poolLink, useRoute, workloadLink } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Hung, Loaded, Stale, Tabs, Tag } from "../parts/widgets.js";
import { Dialog } from "../parts/dialog.js";
import { alsoFits, noPool } from "../parts/pools.js";
import { Spending } from "../parts/spending.js";
import { PagedTable } from "../parts/table.js";

const close = () => go(here({ show: null, tab: null, dialog_page: null }));
const usePage = (path, query) => useFiltered(path, { ...query, limit: 50, cursor: useRoute().query.dialog_page });
const List = (props) => html`<${PagedTable} name="dialog_page" ...${props} />`;

const POOL = [
  "Pool",
  (row) => (row.pool == null ? noPool(row) : html`<a href=${poolLink(row.cluster, row.pool, { q: row.workload || null })}>${say.poolName(row.pool)}</a> <span class="muted">${row.cluster}</span> <${Stale} cluster=${row.cluster} />`),
];
const WORKLOAD = ["Workload", (row) => html`<a class="name" href=${workloadLink(row)}>${say.job(row)}</a> ${row.hung_units > 0 && html`<${Hung} />`}`, "wide"];
const UNITS = ["Units", (row) => say.number(row.units), "number"];
const GPUS = ["GPUs", (row) => say.number(row.gpus, 2), "number"];
const LOSS = ["Loss", (row) => say.hourly(row.usd_per_hour), "number"];

const Free = () =>
  html`<${List} from=${usePage("/free")} empty="No unit is free." columns=${[
    POOL,
    ["Model", (row) => say.model(row.model)],
    ["Unit", (row) => `${say.unitKind(row)} ${row.profile}`],
    ...[UNITS, GPUS, LOSS],
  ]} />`;

const Losses = ({ by }) =>
  html`<${List} from=${usePage("/losses", { by })} empty="No unit is free." columns=${[
    [say.title(by), (row) => (by === "model" ? say.model(row.name) : row.name || "(no project)"), "wide"],
    ...[UNITS, GPUS, LOSS],
    ["A month of it", (row) => say.money(row.usd_per_hour * 730, undefined, 0), "number"],
  ]} />`;

const Prices = () =>
  html`<${List} from=${usePage("/prices")} empty="No GPUs have reported." columns=${[
    POOL,
    ["Model", (row) => say.model(row.model)],
    ["Capacity", (row) => say.title(row.capacity || "on_demand")],
    GPUS,
    ["Each", (row) => `${say.price(row.usd_per_hour)}/h`, "number"],
    ["Source", (row) => (!row.priced ? html`<${Tag} tone="warning">No price; the fallback<//>` : row.is_default ? `${row.cloud} on-demand, ${row.dated}` : "Your settings")],
  ]} />`;

export function AllocatedDialog() {
  const { tab } = useRoute().query;
  const tabs = [[null, "Free inventory"], ["model", "Loss by model"], ["project", "Loss by project"], ["prices", "Prices"]];
  return html`<${Dialog} title="What is free, and what that costs" onClose=${close}
    lead="A unit is a full GPU, a MIG slice, a partition or a time slice. Those on cordoned, unready or silent nodes, on lost GPUs or in a stale cluster are not free.">
    <${Tabs} name="tab" label="Views" options=${tabs} reset=${{ dialog_page: null, page: useRoute().query.page }} />
    ${tab === "prices" ? html`<${Prices} />` : ["model", "project"].includes(tab) ? html`<${Losses} key=${tab} by=${tab} />` : html`<${Free} />`}
  <//>`;
}

function Minute({ value }) {
  const classes = value == null ? "unknown" : value <= 2 ? "idle" : `running level-${Math.min(Math.floor(value / 20), 4)}`;
  return html`<span class="unit ${classes}">${say.number(value)}</span>`;
}

/** How the card's figures come from the rows, which hold no free GPU. */
function UtilizationSums() {
  const use = useFiltered("/overview").data?.utilization;
  const parts = use && [
    use.sm_activity_gpus > 0 && `${say.percent(use.sm_activity_pct)} SM activity over ${say.counted(use.sm_activity_gpus, "GPU")}`,
    use.utilization_gpus > 0 && `${say.percent(use.utilization_pct)} plain utilisation over ${say.counted(use.utilization_gpus, "GPU")}`,
  ].filter(Boolean);
  return parts?.length > 0 &&
    html`<p class="muted">The card has ${parts.join(" and ")}, free ones included. A MIG slice or a partition counts by its share of its GPU, and a time slice shows its whole GPU's activity.</p>`;
}

export function UtilizationDialog() {
  const state = useRoute().query.tab === "running" ? "running" : null;
  const minutes = Array.from({ length: 10 }, (_, n) => [n === 9 ? "Now" : `−${9 - n}`, (row) => html`<${Minute} value=${row.minutes[n]} />`, "minute"]);
  return html`<${Dialog} title="Each workload's last ten minutes" onClose=${close}
    lead="Percent activity by the minute. The least active come first: they are the ones to reclaim.">
    <${UtilizationSums} />
    <${Tabs} name="tab" label="State" options=${[[null, "All"], ["running", "Running"]]} reset=${{ dialog_page: null, page: useRoute().query.page }} />
    <${List} from=${usePage("/workloads", { sort: "activity", state })} empty=${state ? "Nothing runs." : "Nothing holds a GPU."} columns=${[
      WORKLOAD,
      POOL,
      GPUS,
      ["Cost", (row) => say.hourly(row.usd_per_hour), "number"],
      ["Metric", (row) => html`<span class="muted">${say.BASES[row.basis]}${row.shared && ", shared"}</span>`],
      ...minutes,
    ]} />
  <//>`;
}

export function IdleDialog() {
  const history = useFiltered("/cost/history", { days: 7, limit: 1000 }, { slow: true });
  return html`<${Dialog} title="Held, and idle" lead="Units with an occupant and no compute for ten minutes or more." onClose=${close}>
    <${List} from=${usePage("/workloads", { state: "idle", sort: "idle_cost" })} empty="Nothing is held idle now." columns=${[
      WORKLOAD,
      POOL,
      ["Team", (row) => row.team],
      ["Idle units", (row) => `${row.idle_units} of ${row.units}`, "number"],
      ["Idle for", (row) => say.ageIn(row.cluster, row.idle_since), "number"],
      ["Loss", (row) => say.hourly(row.idle_usd_per_hour), "number"],
    ]} />
    <h3>What idle time cost, by the hour, for 7 days</h3>
    <${Loaded} from=${history}>${({ items }) => html`<${Spending} items=${items} states=${["idle"]} height=${150} />`}<//>
    <p class="muted">The ledger counts short pauses too. <a href=${link("/incidents", { kind: "idle_holding", state: "all" })}>Past idle-holding incidents →</a></p>
  <//>`;
}

export const WaitingDialog = () =>
  html`<${Dialog} title="Work that waits for GPUs" lead="Each pool has its own line, by priority and then by age. The first of each line come first." onClose=${close}>
    <${List} from=${usePage("/work", { state: "waiting" })} empty="Nothing waits." columns=${[
      ["In line", (row) => (row.pool == null ? say.UNKNOWN : html`<span class="position">${row.position}</span>`)],
      ["Work", (row) => html`<b>${say.job(row)}</b><p class="summary">${row.name}</p>`],
      ["Pool", (row) => html`${POOL[1](row)}${row.other_pools.length > 0 && html`<p class="summary">${alsoFits(row)}</p>`}`],
      ["Wants", (row) => say.requests(row.requests)],
      ["Priority", (row) => say.number(row.priority), "number"],
      ["Waited", (row) => say.duration(row.waited_s), "number"],
      ["Cause", (row) => html`<b>${say.capital(say.cause(row.cause))}</b><p class="summary">${row.detail}</p>`, "wide"],
    ]} />
  <//>`;
