// The browser's own modal dialog, which keeps focus inside and closes on Escape.
import { html, useLayoutEffect, useRef, useState } from "../lib.js";
import { Alarms, Problem } from "./widgets.js";

export function Dialog({ title, lead, onClose, class: more = "", children }) {
  const element = useRef();
  useLayoutEffect(() => {
    const [dialog, opener] = [element.current, document.activeElement];
    dialog.showModal();
    (dialog.querySelector("input, select") ?? dialog.firstElementChild).focus();
    return () => {
      dialog.close();
      opener?.focus({ preventScroll: true });
      // What was just done may take its own button away.
      setTimeout(() => document.activeElement === document.body && document.querySelector("main")?.focus({ preventScroll: true }), 500);
    };
  }, []);
  function onCancel(event) {
    event.preventDefault();
    event.stopPropagation();
    onClose();
  }
  return html`<dialog ref=${element} class=${more} aria-label=${title} onCancel=${onCancel}
    onMouseDown=${(event) => event.target === element.current && onClose()}>
    <div class="sheet" tabindex="-1">
      <header>
        <div><h2>${title}</h2>${lead && html`<p class="lead">${lead}</p>`}</div>
        <button class="quiet" aria-label="Close" onClick=${onClose}>✕</button>
      </header>
      ${more !== "narrow" && html`<${Alarms} />`}
      ${children}
    </div>
  </dialog>`;
}

/** Asks before it does something. `onConfirm` gets the form's fields, and may throw. */
export function Confirm({ title, lead, verb, grave, onConfirm, onClose, children }) {
  const [state, setState] = useState({});
  async function onSubmit(event) {
    event.preventDefault();
    setState({ busy: true });
    try {
      await onConfirm(Object.fromEntries(new FormData(event.target)));
      onClose();
    } catch (error) {
      setState({ error });
    }
  }
  return html`<${Dialog} title=${title} lead=${lead} onClose=${onClose} class="narrow">
    <form onSubmit=${onSubmit}>
      ${children}
      <${Problem} error=${state.error} />
      <footer>
        <button type="button" onClick=${onClose}>Back</button>
        <button class=${grave ? "grave" : "primary"} disabled=${state.busy}>${verb}</button>
      </footer>
    </form>
  <//>`;
}
