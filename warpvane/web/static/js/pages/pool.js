// A pool's nodes, and a board of its work.
import { html, useRef, useState } from "../lib.js";
import { go, here, refilter, useRoute } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Bar, Empty, Heading, Hung, Loaded, Search, Stale, Tabs, Tag } from "../parts/widgets.js";
import { ProjectFilter } from "../parts/header.js";
import { PoolLedger, PoolWarning, alsoFits, noPool } from "../parts/pools.js";
import { Pager } from "../parts/table.js";
import { NodeCard } from "../parts/topology.js";
import { WorkDialog } from "./work.js";

const STATES = { waiting: "Nothing waits.", running: "Nothing runs.", done: "No finished work is left in the cluster." };
const NARROWEST_PCT = 15;
const KIND_NAMES = { volcano: "Volcano", kueue: "Kueue", refused: "Refused by quota" };

function WorkCard({ work, showsPool }) {
  const subject = JSON.stringify([work.cluster, work.kind, work.namespace, work.name]);
  const failed = work.state === "done" && work.exit_code;
  const about = [work.namespace, say.requests(work.requests), work.node, showsPool && work.pool];
  return html`<li>
    <a class="work" href=${here({ show: "work", of: subject })}>
      <span class="line">
        ${work.position && work.pool != null && html`<span class="position" title="Its place in line">${work.position}</span>`}
        <b title=${work.name}>${work.kind === "run" ? `${work.workload || "(unnamed)"} · ${work.name}` : work.name}</b>
        <span class="muted number" title="Age">${work.waited_s != null ? say.duration(work.waited_s) : say.ageIn(work.cluster, work.since)}</span>
      </span>
      <span class="muted">${about.filter(Boolean).join(" · ")}</span>
      <span class="line tags">
        <${Stale} cluster=${work.cluster} />
        ${work.cause && html`<${Tag} tone="warning">${say.capital(say.cause(work.cause))}<//>`}
        ${work.pool == null && html`<${Tag}>${work.state === "held" ? "On hold" : noPool(work)}<//>`}
        ${work.idle_since && html`<${Tag} tone="warning">Idle for ${say.ageIn(work.cluster, work.idle_since)}<//>`}
        ${work.state === "done" && html`<${Tag} tone=${failed ? "critical" : "good"}>${failed ? `✕ ${work.reason || "Failed"}, exit ${work.exit_code}` : work.reason || "Finished"}<//>`}
        ${work.jobs > 1 && html`<${Tag}>${say.counted(work.jobs, "job")}<//>`}
        ${work.restarts > 0 && html`<${Tag}>${say.counted(work.restarts, "restart")}<//>`}
        ${KIND_NAMES[work.kind] && html`<${Tag}>${KIND_NAMES[work.kind]} ${work.queue}<//>`}
        ${work.other_pools.length > 0 && html`<${Tag}>${alsoFits(work)}<//>`}
        ${work.workload_class !== "unknown" && html`<${Tag}>${say.capital(work.workload_class)}<//>`}
        ${work.priority != null && (work.state === "waiting" || work.priority !== 0) && html`<${Tag}>Priority ${say.number(work.priority)}<//>`}
        ${work.hung ? html`<${Hung} />` : work.activity_pct != null && html`<span class="activity"><${Bar} share=${work.activity_pct / 100} />${say.percent(work.activity_pct)}</span>`}
      </span>
      ${work.state !== "done" && (work.detail || work.reason) && html`<span class="reason">${say.capital(work.detail || work.reason)}</span>`}
    </a>
  </li>`;
}

const Cards = ({ items, showsPool }) =>
  html`<ul>${items.map((each) => html`<${WorkCard} key="${each.cluster}/${each.kind}/${each.namespace}/${each.name}" work=${each} showsPool=${showsPool} />`)}</ul>`;

function useWork(narrowing, cursorName, limit) {
  const { q, namespace, workload, class: workloadClass, [cursorName]: cursor } = useRoute().query;
  return useFiltered("/work", { ...narrowing, q, namespace, workload, workload_class: workloadClass, cursor, limit });
}

/** Work that is in no pool's line, and so in no pool's count. */
function Apart({ title, name, narrowing }) {
  const page = useWork({ ...narrowing, unplaced: true }, name, 10).data;
  return page?.total > 0 &&
    html`<h3>${title} <span class="count">${say.number(page.jobs)}</span></h3><${Cards} items=${page.items} /><${Pager} page=${page} name=${name} />`;
}

function Column({ state, narrowing }) {
  const { q, workload, class: workloadClass } = useRoute().query;
  const work = useWork({ ...narrowing, state }, `${state}_page`, 40);
  const isOne = narrowing.pool != null;
  return html`<section class="column" aria-label=${say.capital(state)}>
    <h2>${say.capital(state)} <span class="count">${work.data && say.number(work.data.jobs)}</span></h2>
    <${Loaded} from=${work}>
      ${(page) => html`
        <${Cards} items=${page.items} showsPool=${!isOne} />
        ${!page.items.length && html`<${Empty}>${q || workload || workloadClass ? "Nothing matches." : STATES[state]}<//>`}
        <${Pager} page=${page} name="${state}_page" />`}
    <//>
    ${state === "waiting" && isOne && html`<${Apart} title="In this cluster, in no pool's line" name="unplaced_page" narrowing=${{ ...narrowing, state }} />`}
    ${state === "waiting" && html`<${Apart} title="On hold" name="held_page" narrowing=${{ ...narrowing, state: "held" }} />`}
  </section>`;
}

/** The two edges between the columns, in percent of the board's width. */
function edgesOf(text = "") {
  const [first, second] = text.split("-").map(Number);
  const fits = first >= NARROWEST_PCT && second - first >= NARROWEST_PCT && second <= 100 - NARROWEST_PCT;
  return fits ? [first, second] : [34, 72];
}

function Board({ narrowing }) {
  const stored = edgesOf(useRoute().query.edges);
  const [dragged, setDragged] = useState(null);
  const board = useRef();
  const edges = dragged ?? stored;
  const moved = (n, pct) => edges.with(n, Math.round(Math.min(Math.max(pct, (edges[n - 1] ?? 0) + NARROWEST_PCT), (edges[n + 1] ?? 100) - NARROWEST_PCT)));
  function keep(own) {
    go(here({ edges: own.join("-") }), { replace: true });
    setDragged(null);
  }
  function handle(n) {
    const onPointerMove = ({ clientX, pointerId, currentTarget }) => {
      const { left, width } = board.current.getBoundingClientRect();
      if (currentTarget.hasPointerCapture(pointerId)) setDragged(moved(n, (100 * (clientX - left)) / width));
    };
    const onKeyDown = ({ key }) => {
      const step = { ArrowLeft: -3, ArrowRight: 3 }[key];
      if (step) keep(moved(n, edges[n] + step));
    };
    return html`<div class="handle" role="separator" tabindex="0" aria-orientation="vertical" aria-valuenow=${edges[n]}
      aria-label="Width of ${n ? "Running" : "Waiting"}" onKeyDown=${onKeyDown} onPointerMove=${onPointerMove}
      onPointerDown=${(event) => event.currentTarget.setPointerCapture(event.pointerId)} onPointerUp=${() => keep(edges)} />`;
  }
  const widths = [edges[0], edges[1] - edges[0], 100 - edges[1]].map((pct) => `minmax(0, ${pct}fr)`);
  return html`<div class="board" ref=${board} style=${{ gridTemplateColumns: widths.join(" 12px ") }}>
    ${Object.keys(STATES).map((state, n) => html`${n > 0 && handle(n - 1)}<${Column} state=${state} narrowing=${narrowing} />`)}
  </div>`;
}

function Strip({ narrowing }) {
  const nodes = useFiltered("/nodes", { ...narrowing, limit: 30, cursor: useRoute().query.page });
  return html`<${Loaded} from=${nodes}>
    ${(page) => html`<section class="strip" aria-label="Nodes">${page.items.map((node) => html`<${NodeCard} key="${node.cluster}/${node.name}" node=${node} />`)}</section>
      <${Pager} page=${page} />`}
  <//>`;
}

export function Pool({ clusters }) {
  const { in: cluster, name, show, workload } = useRoute().query;
  const found = useFiltered("/pools", { limit: 1000 });
  const pools = found.data?.items ?? [];
  const pool = pools.find((each) => each.cluster === cluster && each.name === name);
  const isOne = cluster != null && name != null;
  const narrowing = isOne ? { cluster, pool: name } : {};
  const choose = ({ target: { value } }) => refilter({ in: pools[value]?.cluster, name: pools[value]?.name });
  const lead = pool
    ? html`${[pool.cluster, pool.project, say.counted(pool.nodes, "node"), `${pool.allocated_units} of ${say.counted(pool.units, "unit")} allocated`, say.hourly(pool.usd_per_hour)].filter(Boolean).join(" · ")}
        ${" · "}<a href=${here({ show: "ledger", of: JSON.stringify([cluster, name]) })}>${say.booked(pool.cost)} so far (${pool.cost.source})</a>
        ${pool.warnings.map((text) => html` <${PoolWarning} text=${text} />`)}`
    : found.data && (isOne ? "There is no such pool under these filters." : say.counted(pools.length, "pool"));
  return html`<${Heading} title=${isOne ? say.poolName(name) : "All pools"} lead=${lead}>
      ${workload != null && html`<a class="button" href=${here({ namespace: null, workload: null })} title="Show all">Only ${workload || "(unnamed)"} ✕</a>`}
      <${Search} label="Find work" />
      <select aria-label="Pool" value=${pools.indexOf(pool)} onChange=${choose}>
        <option value="-1">All pools</option>
        ${pools.map((each, n) => html`<option value=${n}>${say.poolName(each.name)} (${each.cluster})</option>`)}
      </select>
      <${ProjectFilter} clusters=${clusters} />
      <${Tabs} name="class" label="Class" options=${[[null, "All"], ["training", "Training"], ["inference", "Inference"]]}
        reset=${{ waiting_page: null, running_page: null, done_page: null }} />
    <//>
    <${Strip} narrowing=${narrowing} />
    <${Board} narrowing=${narrowing} />
    ${show === "ledger" && html`<${PoolLedger} />`}
    ${show === "work" && html`<${WorkDialog} />`}`;
}
