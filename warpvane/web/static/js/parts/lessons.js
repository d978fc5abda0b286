// What was learned from "not a problem": listing it, undoing it, and making it permanent.
import { html, useState } from "../lib.js";
import { incidentLink, useRoute } from "../router.js";
import { send, useApi, useFiltered } from "../data.js";
import * as say from "../format.js";
import { Command, Panel, Time } from "./widgets.js";
import { Confirm } from "./dialog.js";
import { PagedTable } from "./table.js";

const gpus = (count) => `${say.number(count)} GPU${count === 1 ? "" : "s"}`;

function limits(lesson) {
  const sizes = Object.entries(lesson.limits).map(([key, value]) => `${say.metric(key).name.toLowerCase()} ${say.figure(value, say.metric(key).unit)}`);
  const all = [lesson.severity, lesson.gpus && gpus(lesson.gpus), lesson.blocked_gpus && `${gpus(lesson.blocked_gpus)} held up`, ...sizes];
  return `Up to ${all.filter(Boolean).join(", ")}${lesson.causes.length ? `; caused by ${lesson.causes.join(", ")}` : ""}.`;
}

const Learned = ({ lesson }) =>
  html`<b>${lesson.id}</b> <a class="name" href=${incidentLink(lesson.incident_id)}>${say.title(lesson.kind)} on ${say.job(lesson)}</a>${" "}
    <span class="muted">${[lesson.user && `user ${lesson.user}`, lesson.cluster, lesson.pool].filter(Boolean).join(" · ")}</span>
    <p class="summary">${limits(lesson)}</p>
    ${lesson.note && html`<p class="summary">${lesson.note}</p>`}
    <details><summary>Make it permanent</summary>
      <p class="muted">Add this to the worker's settings. That trouble is then only noted on this workload, however bad it gets.</p>
      <${Command} text=${lesson.override.trimEnd()} isBlock />
    </details>`;

const Undoing = ({ lesson, onClose }) =>
  html`<${Confirm} title="Undo this lesson?" lead="The same trouble alerts again, and so does any open incident that it keeps quiet."
    verb="Undo lesson" onClose=${onClose} onConfirm=${() => send("DELETE", `/lessons/${lesson.id}`)} />`;

function LessonTable({ title, found, empty }) {
  const [undoing, setUndoing] = useState(null);
  const kept = ({ quieted: [newest, ...rest] }) =>
    newest ? html`<a href=${incidentLink(newest)}>${rest.length ? `${say.number(rest.length + 1)} incidents` : "1 incident"}</a>` : "Nothing";
  return html`<${Panel} title=${title}>
    <${PagedTable} from=${found} name="lesson_page" empty=${empty} columns=${[
      ["Lesson", (each) => html`<${Learned} lesson=${each} />`, "wide plain"],
      ["Kept quiet", kept],
      ["Who", (each) => each.created_by],
      ["Until", (each) => html`<${Time} at=${each.ends_at} />`],
      found.data?.items.some((each) => each.may_undo) && ["", (each) => each.may_undo && html`<button onClick=${() => setUndoing(each)}>Undo</button>`],
    ]} />
    ${undoing && html`<${Undoing} lesson=${undoing} onClose=${() => setUndoing(null)} />`}
  <//>`;
}

export const Lessons = () =>
  html`<${LessonTable} title="Lessons" empty="Nothing stays quiet for having been called not a problem."
    found=${useFiltered("/lessons", { cursor: useRoute().query.lesson_page, limit: 50 })} />`;

/** The lesson that an incident taught, or that keeps it quiet. */
export function OwnLessons({ incident }) {
  const found = useApi("/lessons", { incident: incident.id });
  return found.data?.items.length > 0 && html`<${LessonTable} title="What was learned" found=${found} />`;
}
