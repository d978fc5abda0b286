// The buttons and dialogs with which a person acts on one incident.
import { html, useState } from "../lib.js";
import { send } from "../data.js";
import * as say from "../format.js";
import { Confirm } from "./dialog.js";
import { PeriodFields, period } from "./silences.js";

const DECISIONS = {
  acknowledged: ["Acknowledge", "Says that you are on it. Reminders stop unless it gets more severe or has a new fault."],
  resolved: ["Resolve", "Closes it, as you have put it right. It reopens if the trouble goes on."],
  false_positive: ["Not a problem", "Closes it as a false positive, and takes its loss out of the totals. If it is a workload's own trouble, the same stays quiet on that workload for 30 days, unless it is worse. You can undo this."],
  false_positive_undone: ["Undo false positive", "Puts its loss back in the totals, and undoes what was learned from it. If the trouble goes on, the incident reopens and its alert is sent again."],
};

function Deciding({ action, incident, onDone, onClose }) {
  const [verb, lead] = DECISIONS[action];
  // The page goes on refreshing behind the dialog.
  const [revision] = useState(incident.revision);
  async function onConfirm({ note }) {
    const { changed, message } = await send("POST", `/incidents/${incident.id}/handling`, { action, note, revision });
    // The dialog stays open, with the note in it.
    if (!changed) throw new Error(message);
    onDone(message);
  }
  return html`<${Confirm} title=${verb} lead=${lead} verb=${verb} onClose=${onClose} onConfirm=${onConfirm}>
    <label>Note<input name="note" maxlength="500" placeholder="Optional" /></label>
  <//>`;
}

const Silencing = ({ detail: { incident, may_silence_widely: mayWiden }, onClose }) =>
  html`<${Confirm} title="Silence" lead="Nobody hears of it for a while. It is still recorded, and is sent if it outlasts the silence."
    verb="Silence" onClose=${onClose}
    onConfirm=${(form) => send("POST", `/incidents/${incident.id}/silences`, { covers: form.covers, ...period(form) })}>
    <label>What<select name="covers">
      <option value="incident">This incident, with the faults that it has now</option>
      ${mayWiden && incident.nodes.length > 0 && html`<option value="node">Everything on ${incident.nodes.length > 1 ? `its ${incident.nodes.length} nodes` : incident.nodes[0]}</option>`}
      ${mayWiden && incident.workload && html`<option value="workload">The troubles of ${say.job(incident)}, but no hardware fault</option>`}
      ${mayWiden && incident.user && html`<option value="user">The troubles of ${incident.user}'s work, but no hardware fault</option>`}
      ${mayWiden && incident.team && html`<option value="team">The troubles of team ${incident.team}'s work, but no hardware fault</option>`}
      ${mayWiden && incident.pool && html`<option value="pool">Everything in pool ${incident.pool}</option>`}
    </select></label>
    <${PeriodFields} />
  <//>`;

/** `onDone` gets the server's sentence on what came of a decision. */
export function HandlingButtons({ detail, onDone }) {
  const { incident } = detail;
  const [asking, setAsking] = useState(null);
  const isOpen = !incident.resolved_at;
  if (!detail.may_operate) return isOpen && html`<span class="muted">Acknowledging and silencing need the operator role.</span>`;
  const button = (what, text = DECISIONS[what][0], classes = "") => html`<button key=${what} class=${classes} onClick=${() => setAsking(what)}>${text}</button>`;
  const onClose = () => setAsking(null);
  return html`${isOpen && [
      incident.handling ? button("acknowledged", "Add a note") : button("acknowledged", "Acknowledge", "primary"),
      button("silence", "Silence"),
      button("resolved"),
    ]}
    ${button(incident.resolution === "false_positive" ? "false_positive_undone" : "false_positive")}
    ${asking === "silence" && html`<${Silencing} detail=${detail} onClose=${onClose} />`}
    ${DECISIONS[asking] && html`<${Deciding} action=${asking} incident=${incident} onDone=${onDone} onClose=${onClose} />`}`;
}
