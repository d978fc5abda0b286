// What people have done from here, and the silences and lessons in force.
import { html } from "../lib.js";
import { useRoute } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Heading, Panel, Time } from "../parts/widgets.js";
import { Lessons } from "../parts/lessons.js";
import { Silences } from "../parts/silences.js";
import { PagedTable } from "../parts/table.js";

export function Audit() {
  const { page } = useRoute().query;
  return html`<${Heading} title="Audit" lead="All that was done to an incident is on its timeline." />
    <div class="stack">
      <${Silences} />
      <${Lessons} />
      <${Panel} title="Actions">
        <${PagedTable} from=${useFiltered("/audit", { cursor: page, limit: 50 })} empty="Nobody has acted on a cluster from here, or on an incident from Slack or PagerDuty." columns=${[
          ["When", (entry) => html`<${Time} at=${entry.at} />`],
          ["Who", (entry) => entry.by],
          ["Action", (entry) => say.title(entry.action)],
          ["On", (entry) => html`${entry.target} <span class="muted">${entry.cluster}</span>`],
          ["Outcome", (entry) => say.title(entry.outcome)],
          ["Detail", (entry) => entry.detail, "wide"],
        ]} />
      <//>
    </div>`;
}
