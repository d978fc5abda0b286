// The list of incidents.
import { html } from "../lib.js";
import { useRoute } from "../router.js";
import { session, useFiltered } from "../data.js";
import { title } from "../format.js";
import { Check, Heading, Search, Select, Tabs } from "../parts/bits.js";
import { incidentColumns } from "../parts/incident_list.js";
import { PagedTable } from "../parts/table.js";

const options = (any, values) => [["", any], ...values.map((each) => [each, title(each)])];

export function Incidents() {
  const { state = "open", severity, kind, blame, hours, q, symptoms, page } = useRoute().query;
  const filters = { severity, kind, blame, hours, q };
  const found = useFiltered("/incidents", { ...filters, state: state === "all" ? null : state, symptoms: `${symptoms != null}`, cursor: page, limit: 50 });
  const isNarrowed = Object.values(filters).some(Boolean);
  return html`<${Heading} title="Incidents" lead="The newest first. Money lost is an estimate." />
    <section class="panel">
      <header class="controls">
        <${Tabs} name="state" label="State" options=${[[null, "Open"], ["resolved", "Resolved"], ["all", "All"]]} />
        <${Select} name="severity" label="Severity" options=${[["", "Any severity"], ["warning", "Warning or worse"], ["critical", "Critical"]]} />
        <${Select} name="kind" label="Kind" options=${options("Any kind", session.get().me.incident_kinds)} />
        <${Select} name="blame" label="Blame" options=${options("Any blame", ["hardware", "driver", "application", "unknown"])} />
        <${Select} name="hours" label="Opened" options=${[["", "Any time"], ["24", "Last 24 hours"], ["168", "Last 7 days"], ["720", "Last 30 days"]]} />
        <${Check} name="symptoms">Symptoms too<//>
        <span class="spacer" /><${Search} label="Find a node, workload or team" />
      </header>
      <${PagedTable} from=${found} columns=${incidentColumns(false)}
        empty=${isNarrowed ? "No incident matches these filters." : state === "open" ? "No incident is open." : "There have been no incidents."} />
    </section>`;
}
