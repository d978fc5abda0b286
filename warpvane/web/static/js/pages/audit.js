// What people have done from here, and the silences in force.
import { html } from "../lib.js";
import { useRoute } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Heading, Panel, Time } from "../parts/widgets.js";
import { Silences } from "../parts/silences.js";
import { PagedTable } from "../parts/table.js";

export function Audit() {
  const { page } = useRoute().query;
  return html`<${Heading} title="Audit" lead="Acknowledgements are on each incident's timeline." />
    <div class="stack">
      <${Silences} />
      <${Panel} title="Actions on clusters">
        <${PagedTable} from=${useFiltered("/audit", { cursor: page, limit: 50 })} empty="Nobody has acted on a cluster from here." columns=${[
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
