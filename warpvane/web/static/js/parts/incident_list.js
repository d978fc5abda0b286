// Incidents as a table's columns.
import { html } from "../lib.js";
import { incidentLink } from "../router.js";
import * as say from "../format.js";
import { Prose, Severity, Tag, Time } from "./widgets.js";

function State({ of }) {
  if (of.resolved_at) return html`<${Tag}>${say.title(of.resolution === "manual" ? "resolved" : (of.resolution ?? "resolved"))}<//>`;
  if (of.handling) return html`<${Tag} tone="good" title="By ${of.handling.by}">Acknowledged<//>`;
  if (of.cleared_at) return html`<${Tag} title="It keeps coming back, but isn't there now">Open, away<//>`;
  return html`<${Tag} tone="strong" title=${of.muted}>${of.muted ? "Open, muted" : "Open"}<//>`;
}

export function Silenced({ of }) {
  if (of.silenced_until) return html`<${Tag} tone="warning" title="Until ${say.moment(of.silenced_until)}">Silenced<//>`;
  return of.partly_silenced && html`<${Tag} title="It is still sent, for the faults that no silence matches">Partly silenced<//>`;
}

export const Status = ({ of }) => html`<span class="status"><${State} of=${of} /><${Silenced} of=${of} /></span>`;

/** The others under an alert have the same fault in another place. */
export const isSymptom = ({ link }) => !link || link === "symptom";

const nodes = ({ nodes: [first, ...rest] }) => (rest.length ? `${first} and ${rest.length} more` : first);

export const incidentColumns = (brief) => [
  ["Severity", (each) => html`<${Severity} of=${each.severity} />`, "plain"],
  ["Status", (each) => html`<${Status} of=${each} />`, "plain"],
  [
    "Incident",
    (each) =>
      html`<a class="name" href=${incidentLink(each.id)}>${say.incidentTitle(each)}</a>
        ${each.caused_by && html` <a class="tag" href=${incidentLink(each.caused_by)}>${isSymptom(each) ? "Symptom" : "Same fault"}</a>`}
        <p class="summary sentence"><${Prose} text=${each.summary} /></p>`,
    "wide plain",
  ],
  !brief && ["Where", (each) => html`<div class="place">${nodes(each) || each.cluster}<p class="summary">${[nodes(each) && each.cluster, each.team, each.user].filter(Boolean).join(" · ")}</p></div>`],
  ["Opened", (each) => html`<${Time} at=${each.opened_at} /><p class="summary">${each.resolved_at ? "lasted" : "for"} ${say.age(each.opened_at, each.resolved_at)}</p>`],
  [
    "Lost",
    (each) =>
      html`${each.wasted_usd ? say.money(each.wasted_usd, each.currency) : say.UNKNOWN}
        ${each.usd_per_hour > 0 && html`<p class="summary">${say.hourly(each.usd_per_hour, each.currency)}</p>`}`,
    "number",
  ],
];
