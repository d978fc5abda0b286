// What people have done from here, and the silences in force.
import { html } from "../lib.js";
import { useRoute } from "../router.js";
import { useApi, useFiltered } from "../data.js";
import * as say from "../format.js";
import { Heading, Panel, Time } from "../parts/bits.js";
import { PagedTable } from "../parts/table.js";

export function Audit() {
  const { page, silence_page: silencePage } = useRoute().query;
  const covers = ({ matcher }) => Object.entries(matcher).map(([field, names]) => `${field} ${[names].flat().join(", ")}`).join("; ");
  return html`<${Heading} title="Audit" lead="Acknowledgements are on each incident's timeline." />
    <div class="stack">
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
      <${Panel} title="Silences">
        <${PagedTable} from=${useApi("/silences", { cursor: silencePage, limit: 50 })} name="silence_page" empty="Nothing is silenced." columns=${[
          ["Covers", covers, "wide"],
          ["From", (silence) => html`<${Time} at=${silence.starts_at} />`],
          ["Until", (silence) => html`<${Time} at=${silence.ends_at} />`],
          ["Who", (silence) => silence.created_by],
          ["Reason", (silence) => silence.reason, "wide"],
        ]} />
      <//>
    </div>`;
}
