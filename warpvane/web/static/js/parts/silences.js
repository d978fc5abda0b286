// Making, listing and ending silences.
import { html, useState } from "../lib.js";
import { incidentLink, useRoute } from "../router.js";
import { send, session, useApi } from "../data.js";
import * as say from "../format.js";
import { Panel, Tag, Time, glyph } from "./widgets.js";
import { Confirm } from "./dialog.js";
import { PagedTable } from "./table.js";

const MINUTES = { minutes: 1, hours: 60, days: 1440, weeks: 10_080 };
const INCIDENTS_LISTED = 5;
const NAMES_LISTED = 8;
const NODES_OFFERED = 20;

export const isPlanned = (silence) => new Date(silence.starts_at) > Date.now();

/** The fields that every new silence has. `period` reads them. */
export function PeriodFields() {
  const [isLater, setLater] = useState(false);
  const [unit, setUnit] = useState("hours");
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  return html`<label>Starts<select onChange=${(event) => setLater(event.target.value === "later")}>
      <option value="now">Now</option><option value="later">Later</option>
    </select></label>
    ${isLater && html`<label>Start time, in ${zone}<input name="start" type="datetime-local" required /></label>`}
    <div class="fields">
      ${unit === "until"
        ? html`<label key="end">End time, in ${zone}<input name="end" type="datetime-local" required /></label>`
        : html`<label key="length">For<input name="length" type="number" min="0" step="any" defaultValue="2" required /></label>`}
      <label>Unit<select name="unit" onChange=${(event) => setUnit(event.target.value)}>
        ${Object.keys(MINUTES).map((name) => html`<option value=${name} selected=${name === unit}>${name}</option>`)}
        <option value="until">until a time</option>
      </select></label>
    </div>
    <label>Note<input name="note" maxlength="500" placeholder="Why, for whoever finds it" /></label>`;
}

export function period({ start, end, length, unit, note }) {
  const instant = (local) => local && new Date(local).toISOString();
  const minutes = end ? undefined : Math.round(length * MINUTES[unit]);
  if (minutes < 1 || minutes > 366 * MINUTES.days) throw new Error("a silence lasts from 1 minute to 366 days");
  return { starts_at: instant(start), ends_at: instant(end), minutes, reason: note };
}

function SilenceNodes({ onMade, onClose }) {
  const { cluster = "" } = useRoute().query;
  const [typed, setTyped] = useState("");
  const clusters = useApi("/clusters", { limit: 1000 }).data?.items ?? [];
  const offered = useApi("/nodes", { q: typed, limit: NODES_OFFERED }, { slow: true }).data?.items ?? [];
  async function onConfirm(form) {
    const lists = ["nodes", "pools", "teams", "users"].map((name) => [name, form[name].split(/[\s,]+/).filter(Boolean)]);
    const given = Object.fromEntries(lists.filter(([, names]) => names.length));
    onMade(await send("POST", "/silences", { ...given, cluster: form.cluster || null, ...period(form) }));
  }
  return html`<${Confirm} title="Silence a node" verb="Silence" onConfirm=${onConfirm} onClose=${onClose}
    lead="Trouble on these nodes is recorded, and is sent only if it outlasts the silence or involves other nodes too.">
    <label>Nodes<input name="nodes" list="nodes" autocomplete="off" autocapitalize="none" placeholder="gpu-7, rack4-*"
      onInput=${(event) => setTyped(event.target.value.slice(0, 200))} /></label>
    <datalist id="nodes">${offered.map((node) => html`<option value=${node.name} />`)}</datalist>
    <details><summary>By pool, team or user</summary>
      <p class="muted">All that you fill in must match. With no node, a team or a user covers no hardware fault.</p>
      ${["pools", "teams", "users"].map((name) => html`<label>${say.capital(name)}<input name=${name} autocomplete="off" autocapitalize="none" /></label>`)}
    </details>
    ${clusters.length > 1 &&
    html`<label>In<select name="cluster">
      <option value="">The cluster that has them</option>
      ${clusters.map(({ name }) => html`<option value=${name} defaultSelected=${name === cluster}>${name}</option>`)}
    </select></label>`}
    <${PeriodFields} />
  <//>`;
}

export function SilenceNodeButton({ onMade = () => {} }) {
  const [isAsking, setAsking] = useState(false);
  const { role, projects } = session.get().me;
  if (role !== "operator" || projects) return null;
  return html`<button onClick=${() => setAsking(true)}>Silence a node</button>
    ${isAsking && html`<${SilenceNodes} onMade=${onMade} onClose=${() => setAsking(false)} />`}`;
}

export const EndSilence = ({ silence, onClose }) =>
  html`<${Confirm} title="End this silence?" lead=${isPlanned(silence) ? "It will not begin." : "Whatever it covers is sent again."}
    verb="End silence" onClose=${onClose} onConfirm=${() => send("DELETE", `/silences/${silence.id}`)} />`;

export function Conditions({ of: { id = [], ...more } }) {
  const some = (names) => names.slice(0, NAMES_LISTED).join(", ") + (names.length > NAMES_LISTED ? ` and ${names.length - NAMES_LISTED} more` : "");
  const links = [id].flat().map((each) => html`<a href=${incidentLink(each)}>incident ${each}</a> `);
  return [...links, Object.entries(more).reverse().map(([field, names]) => `${field} ${some([names].flat())}`).join("; ")];
}

function Covered({ silence: { incidents } }) {
  const list = (some) => html`<ul class="covered">
    ${some.map(
      (each) => html`<li>
        <a class="tag ${each.severity}" href=${incidentLink(each.id)}>${glyph(each.severity)} ${say.title(each.kind)}</a>${" "}
        ${each.place}${each.partly && html` <span class="muted">(only some of its faults)</span>`}
      </li>`,
    )}
  </ul>`;
  if (!incidents.length) return html`<span class="muted">None now</span>`;
  const rest = incidents.slice(INCIDENTS_LISTED);
  return html`${list(incidents.slice(0, INCIDENTS_LISTED))}
    ${rest.length > 0 && html`<details><summary>${say.number(rest.length)} more</summary>${list(rest)}</details>`}`;
}

export function Silences() {
  const [ending, setEnding] = useState(null);
  const found = useApi("/silences", { cursor: useRoute().query.silence_page, limit: 50 });
  const mayEndAny = found.data?.items.some((each) => each.may_end);
  return html`<${Panel} title="Silences" tools=${html`<${SilenceNodeButton} />`}>
    <${PagedTable} from=${found} name="silence_page" empty="Nothing is silenced." columns=${[
      [
        "Silence",
        (each) => html`<b>${each.id}</b> <${Tag} tone=${isPlanned(each) ? "" : "warning"}>${isPlanned(each) ? "Planned" : "In force"}<//>${" "}
          <${Conditions} of=${each.matcher} />${each.reason && html`<p class="summary">${each.reason}</p>`}`,
        "wide plain",
      ],
      ["Open incidents that it covers", (each) => html`<${Covered} silence=${each} />`, "wide"],
      ["From", (each) => html`<${Time} at=${each.starts_at} />`],
      ["Until", (each) => html`<${Time} at=${each.ends_at} />`],
      ["Who", (each) => each.created_by || "An operator"],
      mayEndAny && ["", (each) => each.may_end && html`<button onClick=${() => setEnding(each)}>End</button>`],
    ]} />
    ${ending && html`<${EndSilence} silence=${ending} onClose=${() => setEnding(null)} />`}
  <//>`;
}
