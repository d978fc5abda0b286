// A node's state as a tag, and the count of those that aren't simply in service.
import { html } from "../lib.js";
import { link } from "../router.js";
import { useFiltered } from "../data.js";
import * as say from "../format.js";
import { Tag } from "./widgets.js";

export const STATE_TONES = { in_service: "good", suspect: "warning", failed: "critical", draining: "strong", in_repair: "strong", checking: "strong" };

export const NodeState = ({ state, step }) =>
  html`<${Tag} tone=${STATE_TONES[state]}>${state ? say.title(state) : "Left"}${step === "kept_out" && ", kept out"}<//>`;

export function NodeCounts() {
  const counts = Object.entries(useFiltered("/node-states", { limit: 1 }).data?.counts ?? {});
  const shown = counts.filter(([state, count]) => count && state !== "in_service");
  return shown.length > 0 &&
    html`<nav class="controls" aria-label="Nodes by state">
      ${shown.map(([state, count]) => html`<a class="tag ${STATE_TONES[state]}" href=${link("/nodes", { state })}>${say.counted(count, "node")} ${say.words(state)}</a>`)}
    </nav>`;
}
