// The list of incidents.
import { html, useState } from "../lib.js";
import { link, useRoute } from "../router.js";
import { session, useApi, useFiltered } from "../data.js";
import { counted, moment, title } from "../format.js";
import { Check, Heading, Search, Select, Tabs } from "../parts/widgets.js";
import { incidentColumns } from "../parts/incident_list.js";
import { Conditions, SilenceNodeButton } from "../parts/silences.js";
import { PagedTable } from "../parts/table.js";

const options = (any, values) => [["", any], ...values.map((each) => [each, title(each)])];

export function Incidents() {
  const { state = "open", severity, kind, blame, hours, q, user, symptoms, page } = useRoute().query;
  const filters = { severity, kind, blame, hours, q, user };
  const found = useFiltered("/incidents", { ...filters, state: state === "all" ? null : state, symptoms: symptoms == null ? "unlisted" : "true", cursor: page, limit: 50 });
  const isNarrowed = Object.values(filters).some(Boolean);
  const silences = useApi("/silences", { limit: 1 }).data?.total;
  const [made, setMade] = useState(null);
  // On a phone the filters would fill the first screen.
  const [showsFilters, setShowsFilters] = useState(false);
  const filtersSet = [severity, kind, blame, hours, symptoms].filter(Boolean).length;
  return html`<${Heading} title="Incidents" lead="${user ? `Those that hit the work of ${user}. ` : ""}The newest first. Money lost is an estimate.">
      ${silences > 0 && html`<a class="button" href=${link("/audit")}>${counted(silences, "silence")}</a>`}
      <${SilenceNodeButton} onMade=${setMade} />
    <//>
    ${made && html`<p class="done outcome" role="status">✓ Silence ${made.id} covers <${Conditions} of=${made.matcher} />, from ${moment(made.starts_at)} until ${moment(made.ends_at)}.</p>`}
    <section class="panel">
      <header class="controls filtering">
        <${Tabs} name="state" label="State" options=${[[null, "Open"], ["resolved", "Resolved"], ["all", "All"]]} />
        <button aria-expanded=${showsFilters} onClick=${() => setShowsFilters(!showsFilters)}>Filters${filtersSet > 0 && ` (${filtersSet})`}</button>
        <div class="filters">
          <${Select} name="severity" label="Severity" options=${[["", "Any severity"], ["warning", "Warning or worse"], ["critical", "Critical"]]} />
          <${Select} name="kind" label="Kind" options=${options("Any kind", session.get().me.incident_kinds)} />
          <${Select} name="blame" label="Blame" options=${options("Any blame", ["hardware", "driver", "application", "unknown"])} />
          <${Select} name="hours" label="Opened" options=${[["", "Any time"], ["24", "Last 24 hours"], ["168", "Last 7 days"], ["720", "Last 30 days"]]} />
          <${Check} name="symptoms">Grouped ones too<//>
        </div>
        <${Search} label="Find a node, GPU, workload, pod or team" />
      </header>
      <${PagedTable} from=${found} columns=${incidentColumns(false)}
        empty=${isNarrowed ? "No incident matches these filters." : state === "open" ? "No incident is open." : state === "resolved" ? "No incident has been resolved." : "There have been no incidents."} />
    </section>`;
}
