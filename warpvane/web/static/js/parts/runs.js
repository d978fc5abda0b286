// A workload's runs, and the story of the latest, of the latest that failed, or of the one that is chosen.
import { html } from "../lib.js";
import { here, incidentLink, useRoute } from "../router.js";
import { useApi } from "../data.js";
import * as say from "../format.js";
import { Loaded, Panel, Prose, Tag, Time } from "./widgets.js";
import { PagedTable } from "./table.js";

const OUTCOME_TONES = { succeeded: "good", failed: "critical", running: "strong" };
const Outcome = ({ of: { outcome } }) => html`<${Tag} tone=${OUTCOME_TONES[outcome]}>${outcome === "unknown" ? "Ended" : say.title(outcome)}<//>`;
const cause = (run) => run.cause && (run.cause === "unknown" ? "Not settled" : `${say.title(run.cause)}${run.is_settled ? "" : ", not settled"}`);

const Step = ({ step }) => html`<li>
  <${Time} at=${step.at} /><${Prose} text=${step.text} />${step.incident_id && html` <a href=${incidentLink(step.incident_id)}>Open the incident</a>`}
</li>`;

function Story({ cluster, run, title }) {
  return html`<${Loaded} from=${useApi("/run", { cluster, run })}>
    ${(story) => html`<${Panel} title=${title} class="story" tools=${html`<${Outcome} of=${story} />`}>
      <p class="muted"><${Prose} text=${story.name + (story.retry_of ? `, a retry of ${story.retry_of}` : "")} /></p>
      ${story.explanation && html`<p class="remark"><${Prose} text=${story.explanation} /></p>`}
      <ol class="timeline">${story.steps.map((step) => html`<${Step} step=${step} />`)}</ol>
      <p><strong>Cost.</strong> ${story.cost.summary}</p>
    <//>`}
  <//>`;
}

/** `target` is the workload's cluster, namespace and name. */
export function Runs({ target }) {
  const { run: chosen, runspage } = useRoute().query;
  const runs = useApi("/runs", { ...target, limit: 10, cursor: runspage });
  const latest = useApi("/runs", { ...target, limit: 1 }).data;
  const failed = useApi("/runs", { ...target, limit: 1, failed: true }).data?.items[0]?.run;
  const last = latest?.items[0]?.run;
  const told = chosen ? [[chosen, "Chosen run"]] : [[last, "Latest run"], [failed !== last && failed, "Latest failure"]];
  return html`
    ${told.map(([run, title]) => run && html`<${Story} key=${run} cluster=${target.cluster} run=${run} title=${title} />`)}
    ${latest?.total > 1 && html`<${Panel} title="Runs">
      <${PagedTable} from=${runs} name="runspage" empty="There are no more." columns=${[
        ["Run", (each) => html`<a href=${here({ run: each.run })}>${each.name}</a>`, "wide"],
        ["Started", (each) => html`<${Time} at=${each.started_at} />`],
        ["Lasted", (each) => (each.ended_at ? say.duration((new Date(each.ended_at) - new Date(each.started_at)) / 1000) : say.UNKNOWN), "number"],
        ["Restarts", (each) => say.number(each.restarts), "number"],
        ["Outcome", (each) => html`<${Outcome} of=${each} />`],
        ["Cause", (each) => cause(each) ?? say.UNKNOWN],
      ]} />
    <//>`}`;
}
