// Nodes as cards, and their GPUs as cells, slices and slots.
import { html, store, useEffect, useLayoutEffect, useRef } from "../lib.js";
import { gpuLink, nodeLink, poolLink } from "../router.js";
import { staleness } from "../data.js";
import * as say from "../format.js";
import { Facts, IncidentTag, Stale, Tag, glyph } from "./widgets.js";

// Each state has a sign or a pattern of its own, so that none is told by colour alone.
const SIGNS = { free: "", idle: "z", hung: "‖", running: "", warm: "↑", contended: "⇈", unknown: "?", unavailable: "✕" };
const NODE_STATES = { not_ready: "Not ready", cordoned: "Cordoned", silent: "Silent", no_collector: "No collector" };
const hovered = store({ at: null });

// A hung GPU reads as fully active, and must not look it.
const look = (unit) => (unit.hung && unit.state !== "unknown" ? "hung" : unit.state);
const shade = (unit) => (look(unit) === "running" ? `level-${Math.min(Math.floor(unit.activity_pct / 20), 4)}` : "");
const stateOf = (gpu, unit) =>
  unit.idle_since ? `idle for ${say.ageIn(gpu.cluster, unit.idle_since)}` : unit.state === "free" && unit.kind !== "full" ? "empty" : look(unit);

function Cell({ gpu, unit, isFirst, style, children }) {
  const show = ({ currentTarget }) => hovered.set({ at: currentTarget, gpu, unit });
  const hide = () => hovered.set({ at: null });
  const element = useRef();
  // An open tooltip follows each refresh, and closes if its cell goes.
  useLayoutEffect(() => void (hovered.get().at === element.current && hovered.set({ gpu, unit })));
  useLayoutEffect(() => {
    const own = element.current;
    return () => hovered.get().at === own && hide();
  }, []);
  const workloads = unit.occupants.map(say.job).join(", ");
  const activity = workloads && `${say.percent(unit.activity_pct)}, ${workloads}`;
  const label = [`GPU ${gpu.index ?? "?"}`, unit.kind !== "full" && (unit.profile || "slice"), stateOf(gpu, unit), activity];
  return html`<a ref=${element} class="unit ${unit.kind} ${look(unit)} ${shade(unit)}" href=${gpuLink(gpu.cluster, gpu.node, gpu.id)}
    style=${style} tabindex=${isFirst ? 0 : -1} aria-label=${label.filter(Boolean).join(", ")}
    onMouseEnter=${show} onFocus=${show} onMouseLeave=${hide} onBlur=${hide} onClick=${hide}>${children}</a>`;
}

export function GpuCells({ gpu, isFirst }) {
  const [worst] = gpu.incidents;
  const text = (unit) => SIGNS[look(unit)] || (unit.state === "running" ? say.number(unit.activity_pct) : "");
  const cell = (unit, n) => {
    const style = gpu.kind === "mig" ? { flexBasis: `${unit.share * 100}%` } : null;
    const inside = gpu.kind !== "time_sliced" ? text(unit) : SIGNS[look(unit)] || (unit.occupants.length ? "•" : "");
    return html`<${Cell} gpu=${gpu} unit=${unit} isFirst=${isFirst && !n} style=${style}>${inside}<//>`;
  };
  const columns = gpu.kind === "time_sliced" ? Math.min(Math.ceil(gpu.units.length / 2), 5) : null;
  return html`<div class="gpu ${gpu.kind} ${worst ? `marked-${worst.severity}` : ""}">
    <div class="units" style=${columns && { gridTemplateColumns: `repeat(${columns}, 1fr)` }}>${gpu.units.map(cell)}</div>
    <span class="index" aria-hidden="true">
      ${gpu.index ?? "?"}${gpu.kind === "time_sliced" && gpu.activity_pct != null && ` · ${say.percent(gpu.activity_pct)}`}
      ${worst && html` <b class=${worst.severity}>${glyph(worst.severity)}</b>`}
    </span>
  </div>`;
}

/** A node is one stop for Tab, and the arrows move within it. */
function moveFocus(event) {
  const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
  const units = [...event.currentTarget.querySelectorAll(".unit")];
  if (step) {
    event.preventDefault();
    units[units.indexOf(document.activeElement) + step]?.focus();
  }
}

export function NodeCard({ node, showsDomain = true }) {
  const models = [...new Set(node.gpus.map((gpu) => say.model(gpu.model)))].join(", ");
  const hardware = [models && `${node.gpus.length} × ${models}`, node.instance_type, ["spot", "reserved"].includes(node.capacity) && node.capacity];
  const about = [...hardware, showsDomain && node.nvlink_domain && `NVLink ${say.domain(node.nvlink_domain)}`].filter(Boolean).join(" · ");
  const causes = node.incidents.filter((mark) => !mark.is_symptom || node.incidents.every((other) => other.is_symptom));
  const kinds = causes.filter((mark, n) => causes.findIndex((other) => other.kind === mark.kind) === n);
  const isWide = node.gpus.filter((gpu) => gpu.kind === "mig").length > 2;
  const isStale = staleness.use().asOf.has(node.cluster);
  const hasNotes = isStale || kinds.length > 0 || node.state !== "ready" || node.problems.length > 0;
  return html`<article class="node ${isWide ? "wide" : ""}" aria-label=${node.name}>
    <header>
      <h4 title=${node.name}><a href=${nodeLink(node.cluster, node.name)} tabindex="-1">${node.name}</a></h4>
      ${node.pool && html`<a href=${poolLink(node.cluster, node.pool)} title="Pool ${node.pool}">${node.pool}</a>`}
    </header>
    <p class="hardware" title=${about}>${about}</p>
    <div class="gpus" onKeyDown=${moveFocus}>
      ${node.gpus.map((gpu, n) => html`<${GpuCells} key=${gpu.id} gpu=${gpu} isFirst=${!n} />`)}
    </div>
    ${hasNotes &&
    html`<footer>
      <${Stale} cluster=${node.cluster} />
      ${NODE_STATES[node.state] && html`<${Tag} tone=${node.state === "cordoned" ? "" : "warning"} title=${node.slurm_state}>
        ${node.slurm_state && node.state === "cordoned" ? "Drained" : NODE_STATES[node.state]}<//>`}
      ${node.problems.length > 0 && html`<${Tag} title=${node.problems.join("\n")}>Partly blind<//>`}
      ${kinds.slice(0, 3).map((mark) => html`<${IncidentTag} of=${mark} />`)}
    </footer>`}
  </article>`;
}

export function Legend() {
  const entry = (classes, sign, text) => html`<li><span class="unit ${classes}" aria-hidden="true">${sign}</span>${text}</li>`;
  return html`<ul class="legend" aria-label="Legend">
    ${entry("free", "", "Free")}
    ${entry("idle", SIGNS.idle, "Idle")}
    <li>${[0, 2, 4].map((n) => html`<span class="unit running level-${n}" aria-hidden="true">${n * 20 + 10}</span>`)}Activity, %</li>
    ${entry("hung", SIGNS.hung, "Hung")}
    ${entry("warm", SIGNS.warm, "Warm, 85–95%")}
    ${entry("contended", SIGNS.contended, "Contended")}
    ${entry("unknown", SIGNS.unknown, "No reading")}
    ${entry("unavailable", SIGNS.unavailable, "Unavailable")}
    <li>${["critical", "warning", "info"].map((each) => html`<b class=${each} title=${each}>${glyph(each)}</b>`)}Incident</li>
  </ul>`;
}

export function Tooltip() {
  const { at, gpu, unit } = hovered.use();
  const element = useRef();
  useEffect(() => {
    const follow = () => hovered.get().at && hovered.set({});
    const dismiss = (event) => event.key === "Escape" && hovered.set({ at: null });
    const listening = new AbortController();
    addEventListener("keydown", dismiss, { signal: listening.signal });
    addEventListener("scroll", follow, { signal: listening.signal, capture: true });
    return () => listening.abort();
  }, []);
  useLayoutEffect(() => {
    if (!element.current) return;
    const [cell, own] = [at.getBoundingClientRect(), element.current.getBoundingClientRect()];
    const left = Math.max(Math.min(cell.left, innerWidth - own.width - 20), 8);
    const top = cell.bottom + own.height + 12 > innerHeight ? cell.top - own.height - 6 : cell.bottom + 6;
    Object.assign(element.current.style, { left: `${left}px`, top: `${Math.max(top, 4)}px` });
  });
  if (!at) return null;
  const asOf = staleness.get().asOf.get(gpu.cluster);
  const names = (field) => [...new Set(unit.occupants.map((each) => each[field]))].join(", ");
  const whole = unit.kind === "time_sliced" ? " (whole GPU)" : "";
  const total = unit.kind !== "mig" && gpu.memory_total_mib ? ` of ${say.gib(gpu.memory_total_mib)}` : "";
  return html`<div class="tooltip" role="tooltip" ref=${element}>
    <strong>${gpu.node} · GPU ${gpu.index ?? "?"}</strong>
    <p>${say.unitKind(unit)}${unit.profile && ` ${unit.profile}`}, ${stateOf(gpu, unit)}</p>
    <${Facts} rows=${[
      ["Stale since", asOf && say.moment(asOf)],
      ["Pool", say.poolName(gpu.pool)],
      ["Workload", unit.occupants.length > 0 && (names("workload") || "(unnamed)")],
      ["Namespace", names("namespace")],
      ["Share", say.percent(unit.share * 100)],
      [unit.kind === "mig" ? "Activity" : say.BASES[gpu.basis], say.percent(unit.activity_pct) + whole],
      ["Utilisation", unit.kind !== "mig" && gpu.basis === "sm_activity" && say.percent(gpu.utilization_pct) + whole],
      ["Memory", say.gib(unit.memory_used_mib) + total],
      ["Temperature", say.measure(gpu.temperature_c, "°C")],
      ["Power", say.measure(gpu.power_w, "W")],
      ["Incidents", gpu.incidents.map((mark) => `${say.title(mark.kind)} (${mark.severity})`).join(", ")],
    ]} />
  </div>`;
}
