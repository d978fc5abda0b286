// A pool's card, and its ledger.
import { html } from "../lib.js";
import { go, here, poolLink, useRoute } from "../router.js";
import { staleness, useApi } from "../data.js";
import * as say from "../format.js";
import { Bar, Tag, Time } from "./widgets.js";
import { Dialog } from "./dialog.js";
import { PagedTable } from "./table.js";

const POOLS_NAMED = 2;
const AMOUNTS = {
  cpu: ["CPU", (cores) => say.number(cores)],
  memory: ["RAM", (bytes) => say.number(bytes / 2 ** 30), " GiB"],
  gpu_memory_mib: ["GPU memory", (mib) => say.number(mib / 1024), " GiB"],
};

/** Work whose cause is unknown was never tried against the nodes, and may well fit some. */
export const noPool = (work) => (work.cause === "unknown" ? "Pool not known" : "Fits no pool");

/** Waiting work is counted in one pool, though others may be able to take it. */
export function alsoFits({ other_pools: pools }) {
  const named = pools.slice(0, POOLS_NAMED).map(say.poolName).join(", ");
  return `Also fits ${named}${pools.length > POOLS_NAMED ? ` and ${pools.length - POOLS_NAMED} more` : ""}`;
}

function Resource({ name, used, total, unit: part }) {
  const [label, amount, unit = ""] = AMOUNTS[name] ?? [part ? `${say.capital(part)}s` : say.resourceName(name), (count) => say.number(count, 1)];
  return html`<li>
    <span title=${name === "cpu" || name === "memory" ? "Counts only what pods with GPUs ask for" : name}>${label}</span><${Bar} share=${used / total} /><span>${amount(used)} / ${amount(total)}${unit}</span>
  </li>`;
}

export const PoolWarning = ({ text }) => html`<${Tag} tone=${text.includes("critical") ? "critical" : "warning"}>${text}<//>`;

export function PoolCard({ pool }) {
  const about = [pool.project, `${pool.gpus} × ${pool.models.map(say.model).join(", ") || "GPU"}`].filter(Boolean).join(" · ");
  const isStale = staleness.use().clusters.includes(pool.cluster);
  return html`<article class="pool ${isStale ? "stale" : ""}" aria-label="Pool ${pool.name}">
    <header>
      <h3><a href=${poolLink(pool.cluster, pool.name)}>${say.poolName(pool.name)}</a> <span class="muted">${pool.cluster}</span>${isStale && html` <${Tag}>Stale<//>`}</h3>
      <p title=${about}>${about}</p>
    </header>
    <dl class="figures">
      <div><dt>Running</dt><dd>${say.number(pool.running)}</dd></div>
      <div><dt>Waiting</dt><dd>${say.number(pool.waiting)}</dd></div>
      <div><dt>Allocated</dt><dd>${say.percent(pool.units ? (100 * pool.allocated_units) / pool.units : null)}</dd></div>
      <div class="cost">
        <dt>${say.capital(pool.cost.source)}</dt>
        <dd>
          <a href=${here({ show: "ledger", of: JSON.stringify([pool.cluster, pool.name]) })} title="Accumulated cost. Opens the pool's ledger.">
            ${say.booked(pool.cost, (value, currency) => say.money(value, currency, value < 1000 ? 2 : 0))}
          </a>
        </dd>
      </div>
    </dl>
    <ul class="resources">${pool.resources.map((each) => html`<${Resource} ...${each} />`)}</ul>
    ${pool.warnings.length > 0 &&
    html`<footer>${pool.warnings.map((text) => html`<${PoolWarning} text=${text} />`)}</footer>`}
  </article>`;
}

export const closeDialog = () => go(here({ show: null, of: null, dialog_page: null }));

/** What the URL's `of` names, as a list. */
export function useSubject() {
  const { of } = useRoute().query;
  try {
    return Array.from(JSON.parse(of), String);
  } catch {
    return [];
  }
}

export function PoolLedger() {
  const [cluster = "", pool = ""] = useSubject();
  const entries = useApi("/pool/ledger", { cluster, pool, cursor: useRoute().query.dialog_page }, { slow: true });
  const gpus = (entry) => Object.entries(entry.gpus).map(([model, count]) => `${count} × ${say.model(model)}`).join(", ");
  const amounts = (entry, name) =>
    Object.fromEntries([entry, ...entry.other_currencies.filter((each) => each[name])].map((each) => [each.currency, each[name]]));
  const posted = (entry) => entry.adjustments.map((each) => `by ${say.money(each.amount, each.currency)} for ${say.month(each.for_month)}`).join(", ");
  return html`<${Dialog} title="Ledger of ${say.poolName(pool)}" onClose=${closeDialog}
    lead="In ${cluster}. A rate estimate adds the time since the last booking, at the present rate.">
    <${PagedTable} from=${entries} name="dialog_page" empty="Nothing is booked yet. The ledger is written every five minutes." columns=${[
      ["When", (entry) => html`<${Time} at=${entry.at} />`],
      ["Entry", (entry) => `${entry.event} ${posted(entry)}`.trim()],
      ["GPUs", (entry) => gpus(entry) || "None"],
      ["Rate", (entry) => say.moneys(amounts(entry, "hourly_rate"), say.hourly), "number"],
      ["Running cost", (entry) => say.moneys(amounts(entry, "running_cost")), "number"],
      ["Source", (entry) => say.capital(entry.source)],
    ]} />
  <//>`;
}
