// Each pool's demand ahead, and the workloads that could ask for less. The sentences are those of `warpvane capacity`.
import { html } from "../lib.js";
import { poolLink, useRoute, workloadLink } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Empty, Heading, Loaded, Panel, Prose, Tabs, Tag } from "../parts/widgets.js";
import { Chart } from "../parts/chart.js";
import { PagedTable, Pager } from "../parts/table.js";

const TONES = { full: "critical", runs_out: "warning", may_run_out: "warning", enough: "good" };
const SIGNS = { critical: "◆ ", warning: "▲ ", good: "✓ " };
const HORIZONS = [["14", "2 weeks"], [null, "4 weeks"], ["56", "8 weeks"], ["91", "13 weeks"]];
const CHART_KEY =
  "The charts show each day's busiest hour. Any day may be busier than is likely, so the dates come from the highest peak from now on: " +
  "“Highest so far” meets “Full” on the likely date, and “Highest, 1 in 10” on the earliest.";

const Notes = ({ notes }) =>
  html`<dl class="facts notes">
    ${notes.map(({ label, lines }) => html`<div><dt>${label}</dt><dd>${lines.map((line) => html`<p><${Prose} text=${line} /></p>`)}</dd></div>`)}
  </dl>`;

function Demand({ plan: { days, full_gpus: fullGpus, run_out: runOut, verdict }, zone }) {
  const line = (name, pick, more) => ({ name, values: days.map((day) => pick(day) ?? null), ...more });
  const edge = { colour: "series-1", width: 0.001, dash: [2, 3] };
  const hasDates = runOut?.earliest_at && verdict !== "full";
  const drawn = [
    line("Held", (day) => day.held_gpus, { colour: "ink", width: 1.25, dash: [] }),
    line("Likely", (day) => day.peak_gpus?.likely, { colour: "series-1", width: 1.5, dash: [] }),
    line("Low", (day) => day.peak_gpus?.low, edge),
    line("High", (day) => day.peak_gpus?.high, edge),
    hasDates && line("Highest so far", (day) => day.highest_gpus?.likely, { colour: "series-2", width: 2, dash: [] }),
    hasDates && line("Highest, 1 in 10", (day) => day.highest_gpus?.high, { colour: "series-2", dash: [2, 3] }),
    fullGpus > 0 && line(`Full at ${say.number(fullGpus, 2)}`, () => fullGpus, { colour: "critical", dash: [6, 4] }),
  ].filter((each) => each && each.values.some((value) => value != null));
  const place = (name) => drawn.findIndex((each) => each.name === name) + 1;
  return html`<${Chart} key=${zone} times=${days.map((day) => new Date(day.starts_at) / 1000)} zone=${zone} height=${170}
    empty="No hour has been measured yet." series=${place("Held") || place("Likely") ? drawn : []}
    band=${place("High") ? [place("High"), place("Low")] : []} format=${(value) => (value == null ? "" : say.number(value, 1))} />`;
}

function Forecast({ plan, zone }) {
  const tone = TONES[plan.verdict];
  const size = plan.measured_hours ? ` · ${say.counted(plan.gpus, "usable GPU")}` : "";
  return html`<section class="panel forecast" aria-label="Pool ${plan.pool}">
    <header>
      <h2><a href=${poolLink(plan.cluster, plan.pool)}>${say.poolName(plan.pool)}</a> <span class="muted">${plan.cluster} · ${say.model(plan.model)}${size}</span></h2>
      <${Tag} tone=${tone}>${SIGNS[tone]}${say.capital(plan.headline)}<//>
    </header>
    <${Demand} plan=${plan} zone=${zone} />
    <${Notes} notes=${plan.notes} />
  </section>`;
}

// A namespace has no slash, though a Slurm job's name has.
function unqualified(name) {
  const [, namespace = "", workload] = name.match(/^(?:([^/]*)\/)?(.*)$/s);
  return { namespace, workload };
}

export function Capacity() {
  const { days, page, suggestion_page: suggestionPage } = useRoute().query;
  const summary = useFiltered("/capacity/summary", { days }, { slow: true });
  const plans = useFiltered("/capacity", { days, cursor: page, limit: 12 }, { slow: true });
  const suggestions = useFiltered("/capacity/suggestions", { days, cursor: suggestionPage, limit: 20 }, { slow: true });
  const horizons = HORIZONS.some(([value]) => value === (days ?? null)) || days === "28" ? HORIZONS : [...HORIZONS, [days, `${days} days`]];
  return html`<${Heading} title="Capacity" lead=${summary.data?.key.join(" ")}>
      <${Tabs} name="days" label="How far ahead" options=${horizons} />
    <//>
    <${Loaded} from=${summary}>
      ${(said) => html`<div class="stack">
        ${said.warnings.map((text) => html`<p class="note caveat"><${Prose} text=${text} /></p>`)}
        <${Loaded} from=${plans}>
          ${(found) => html`
            ${found.items.some((plan) => plan.weeks.length) && html`<p class="muted chart-key">${CHART_KEY}</p>`}
            <div class="forecasts">${found.items.map((plan) => html`<${Forecast} key="${plan.cluster}/${plan.pool}/${plan.model}" plan=${plan} zone=${said.timezone} />`)}</div>
            ${!found.items.length && html`<div class="panel"><${Empty}>No GPU time is booked here, so there is nothing to forecast.<//></div>`}
            <${Pager} page=${found} />`}
        <//>
        <${Panel} title="Could ask for less">
          ${suggestions.data?.total > 0 && html`<p>${said.suggestions}. ${said.caution}</p>`}
          <${PagedTable} from=${suggestions} name="suggestion_page" empty=${said.suggestions} columns=${[
            ["Workload", (each) => html`<a class="name" href=${workloadLink({ cluster: each.cluster, ...unqualified(each.workload) })}>${each.workload}</a>
              <p class="summary">${say.model(each.model)} in ${each.cluster}</p>`, "wide"],
            ["Do", (each) => each.advice, "wide"],
            ["Why", (each) => each.grounds, "wide"],
            ["Saves", (each) => each.saving, "wide"],
          ]} />
          ${said.left_alone && html`<h3>${said.left_alone}</h3><${Notes} notes=${said.reasons} />`}
        <//>
      </div>`}
    <//>`;
}
