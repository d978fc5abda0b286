// What people have done from here, and the silences in force.
import { html, useState } from "../lib.js";
import { incidentLink, useRoute } from "../router.js";
import { send, session, useApi, useFiltered } from "../data.js";
import * as say from "../format.js";
import { Heading, Panel, Time } from "../parts/bits.js";
import { Confirm } from "../parts/dialog.js";
import { PagedTable } from "../parts/table.js";

export const EndSilence = ({ silence, onClose }) =>
  html`<${Confirm} title="End this silence?" lead="Whatever it covers is sent again." verb="End silence" onClose=${onClose}
    onConfirm=${() => send("DELETE", `/silences/${silence.id}`)} />`;

function covers({ matcher: { id = [], ...more } }) {
  const links = [id].flat().map((each) => html`<a href=${incidentLink(each)}>Incident ${each}</a> `);
  return [...links, Object.entries(more).map(([field, names]) => `${field} ${[names].flat().join(", ")}`).join("; ")];
}

export function Audit() {
  const [ending, setEnding] = useState(null);
  const { page, silence_page: silencePage } = useRoute().query;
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
          session.get().me.role === "operator" && ["", (silence) => html`<button onClick=${() => setEnding(silence)}>End</button>`],
        ]} />
      <//>
    </div>
    ${ending && html`<${EndSilence} silence=${ending} onClose=${() => setEnding(null)} />`}`;
}
