// What each of the overview's cards opens.
import { html } from "../lib.js";
import { go, here, link, poolLink, useRoute, workloadLink } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Loaded, Stale, Tabs, Tag } from "../parts/bits.js";
import { Dialog } from "../parts/dialog.js";
import { Spending } from "../parts/spending.js";
import { PagedTable } from "../parts/table.js";

const close = () => go(here({ show: null, tab: null, dialog_page: null }));
const usePage = (path, query) => useFiltered(path, { ...query, limit: 50, cursor: useRoute().query.dialog_page });
const List = (props) => html`<${PagedTable} name="dialog_page" ...${props} />`;

const POOL = [
  "Pool",
  (row) => (row.pool == null ? "Fits no pool" : html`<a href=${poolLink(row.cluster, row.pool, { q: row.workload || null })}>${say.poolName(row.pool)}</a> <span class="muted">${row.cluster}</span> <${Stale} cluster=${row.cluster} />`),
];
const WORKLOAD = ["Workload", (row) => html`<a class="name" href=${workloadLink(row)}>${say.job(row)}</a>`, "wide"];
const UNITS = ["Units", (row) => say.number(row.units), "number"];
const GPUS = ["GPUs", (row) => say.number(row.gpus, 2), "number"];
const LOSS = ["Loss", (row) => say.hourly(row.usd_per_hour), "number"];

const Free = () =>
  html`<${List} from=${usePage("/free")} empty="No unit is free." columns=${[
    POOL,
    ["Model", (row) => say.model(row.model)],
    ["Unit", (row) => `${say.UNIT_KINDS[row.kind]} ${row.profile}`],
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
    ["Each", (row) => say.hourly(row.usd_per_hour), "number"],
    ["Source", (row) => (!row.priced ? html`<${Tag} tone="warning">No price; the fallback<//>` : row.is_default ? `${row.cloud} on-demand, ${row.dated}` : "Your settings")],
  ]} />`;

export function AllocatedDialog() {
  const { tab } = useRoute().query;
  const tabs = [[null, "Free inventory"], ["model", "Loss by model"], ["project", "Loss by project"], ["prices", "Prices"]];
  return html`<${Dialog} title="What is free, and what that costs" onClose=${close}
    lead="A unit is a full GPU, a MIG slice or a time slice. Those on cordoned or silent nodes are not free.">
    <${Tabs} name="tab" label="Views" options=${tabs} reset=${{ dialog_page: null, page: useRoute().query.page }} />
    ${tab === "prices" ? html`<${Prices} />` : ["model", "project"].includes(tab) ? html`<${Losses} key=${tab} by=${tab} />` : html`<${Free} />`}
  <//>`;
}

function Minute({ value }) {
  const look = value == null ? "unknown" : value <= 2 ? "idle" : `running level-${Math.min(Math.floor(value / 20), 4)}`;
  return html`<span class="unit ${look}">${say.number(value)}</span>`;
}

export function UtilizationDialog() {
  const minutes = Array.from({ length: 10 }, (_, n) => [n === 9 ? "Now" : `−${9 - n}`, (row) => html`<${Minute} value=${row.minutes[n]} />`, "minute"]);
  return html`<${Dialog} title="Each workload's last ten minutes" onClose=${close}
    lead="Percent activity by the minute. The least active come first: they are the ones to reclaim.">
    <${List} from=${usePage("/workloads", { sort: "activity" })} empty="Nothing holds a GPU." columns=${[
      WORKLOAD,
      POOL,
      GPUS,
      ["Cost", (row) => say.hourly(row.usd_per_hour), "number"],
      ...minutes,
      ["Metric", (row) => html`<span class="muted">${say.BASES[row.basis]}${row.shared && ", shared"}</span>`],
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
  html`<${Dialog} title="Work that waits for GPUs" lead="In each pool's order: by priority, and then by age." onClose=${close}>
    <${List} from=${usePage("/work", { state: "waiting" })} empty="Nothing waits." columns=${[
      ["Work", (row) => html`<b>${say.job(row)}</b><p class="summary">${row.name}</p>`],
      POOL,
      ["Wants", (row) => say.requests(row.requests)],
      ["Priority", (row) => say.number(row.priority), "number"],
      ["Waited", (row) => say.ageIn(row.cluster, row.since), "number"],
      ["Cause", (row) => html`<b>${say.capital(say.cause(row.cause))}</b><p class="summary">${row.detail}</p>`, "wide"],
    ]} />
  <//>`;
