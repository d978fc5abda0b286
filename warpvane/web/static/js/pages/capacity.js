// Each pool's demand ahead, and the workloads that could ask for less.
import { html } from "../lib.js";
import { poolLink, useRoute, workloadLink } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Empty, Facts, Heading, Loaded, Panel, Tabs, Tag } from "../parts/bits.js";
import { Chart } from "../parts/chart.js";
import { PagedTable, Pager } from "../parts/table.js";

const VERDICTS = {
  full: ["critical", "◆ Full"],
  runs_out: ["warning", "▲ Runs out"],
  may_run_out: ["warning", "▲ May run out"],
  enough: ["good", "✓ Enough"],
  autoscaled: ["", "Autoscaled"],
  unmeasured: ["", "Not measured lately"],
  too_little_history: ["", "Too little history"],
  no_gpus: ["", "No GPUs"],
};

function Forecast({ plan }) {
  const [tone, verdict] = VERDICTS[plan.verdict] ?? ["", plan.verdict];
  const { run_out: runOut, hours } = plan;
  const line = (name, pick, more) => ({ name, values: hours.map(pick), ...more });
  const edge = { colour: "series-1", width: 0.001, dash: [2, 3] };
  const idlest = (plan.idle ?? []).toSorted((one, other) => other.idle_gpu_hours - one.idle_gpu_hours).slice(0, 3);
  const lacking = plan.verdict === "too_little_history" ? `It needs ${say.duration(plan.lacking_hours * 3600)} more of measured history.` : "There is nothing to forecast from.";
  return html`<section class="panel forecast" aria-label="Pool ${plan.pool}">
    <header>
      <h2><a href=${poolLink(plan.cluster, plan.pool)}>${say.poolName(plan.pool)}</a> <span class="muted">${plan.cluster} · ${say.number(plan.gpus, 1)} × ${say.model(plan.model)}</span></h2>
      <${Tag} tone=${tone}>${verdict}<//>
    </header>
    <${Chart} times=${hours.map((hour) => new Date(hour.starts_at) / 1000)} empty=${lacking} band=${[3, 2]} height=${150}
      format=${(value) => (value == null ? "" : say.number(value, 1))} series=${[
        line("Likely GPUs", (hour) => hour.gpus.likely, { width: 1.25 }),
        line("Low", (hour) => hour.gpus.low, edge),
        line("High", (hour) => hour.gpus.high, edge),
        line("Limit", () => plan.limit_gpus, { colour: "critical", dash: [6, 4] }),
      ]} />
    <${Facts} class="across" rows=${[
      ["Last week", plan.last_week_mean_gpus != null && `${say.number(plan.last_week_mean_gpus, 1)} mean, ${say.number(plan.last_week_peak_gpus, 1)} peak`],
      ["Full last week", plan.last_week_full_hours > 0 && say.counted(plan.last_week_full_hours, "hour")],
      ["Chance of filling", runOut && plan.verdict !== "full" && say.percent(runOut.chance * 100)],
      ["Likely full on", runOut?.likely_at && plan.verdict !== "full" && say.day(runOut.likely_at)],
      ["Size that suffices", plan.needed_gpus != null && `${plan.last_week_full_hours ? "at least " : ""}${say.counted(plan.needed_gpus, "GPU")}`],
    ]} />
    ${idlest.length > 0 && html`<p class="muted">Usually idle: ${idlest.map((span) => `${span.day} ${span.from_hour}–${span.until_hour} h (${say.number(span.idle_gpus)} GPUs)`).join(", ")}</p>`}
  </section>`;
}

// A namespace has no slash, though a Slurm job's name has.
function unqualified(name) {
  const [, namespace = "", workload] = name.match(/^(?:([^/]*)\/)?(.*)$/s);
  return { namespace, workload };
}

const asked = (each) => (each.kind === "mig" ? `MIG ${each.profile}` : each.kind === "share" ? `${say.percent(each.gpus * 100)} of a GPU` : say.counted(each.gpus, "GPU"));

export function Capacity() {
  const { days, page, suggestion_page: suggestionPage } = useRoute().query;
  const plans = useFiltered("/capacity", { days, cursor: page, limit: 12 }, { slow: true });
  const suggestions = useFiltered("/capacity/suggestions", { days, cursor: suggestionPage, limit: 20 }, { slow: true });
  return html`<${Heading} title="Capacity" lead="GPUs that will be held, by the hour. Eight hours in ten lie in the band, so a pool can fill at a peak above it.">
      <${Tabs} name="days" label="How far ahead" options=${[["14", "2 weeks"], [null, "4 weeks"], ["56", "8 weeks"], ["91", "13 weeks"]]} />
    <//>
    <div class="stack">
      <${Loaded} from=${plans}>
        ${(found) => html`<div class="forecasts">${found.items.map((plan) => html`<${Forecast} key="${plan.cluster}/${plan.pool}/${plan.model}" plan=${plan} />`)}</div>
          ${!found.items.length && html`<div class="panel"><${Empty}>No GPU time is booked yet, so there is nothing to forecast.<//></div>`}
          <${Pager} page=${found} />`}
      <//>
      <${Panel} title="Could ask for less">
        <${PagedTable} from=${suggestions} name="suggestion_page" empty="No workload has a week of peaks that would fit a smaller request." columns=${[
          ["Workload", (each) => html`<a class="name" href=${workloadLink({ cluster: each.cluster, ...unqualified(each.workload) })}>${each.workload}</a>`, "wide"],
          ["Holds", (each) => `${each.peaks.gpus} × ${say.model(each.model)}`],
          ["Peak load", (each) => say.percent(each.peaks.load_pct), "number"],
          ["Peak memory", (each) => say.gib(each.peaks.memory_mib), "number"],
          ["Would fit", asked],
          ["Saves in 30 days", (each) => say.money(each.saved), "number"],
        ]} />
      <//>
    </div>`;
}
