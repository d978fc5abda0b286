// The user's identity, and signing in and out.
import { html, store, useEffect, useState } from "../lib.js";
import { get, send, session } from "../data.js";
import { capital, zone } from "../format.js";
import { Command, Facts, Problem } from "./widgets.js";
import { Dialog } from "./dialog.js";

const LINK = "#sign-in=";
const PROOFS = { token: "An access token", link: "The sign-in link", proxy: "Your organisation's sign-in proxy, which is also where you sign out" };
const dialog = store({ isOpen: false, error: null });

/** `secret` is a token, or a whole sign-in link. */
const signIn = (secret) => send("POST", "/session", { token: secret.split(LINK).at(-1) });

/** Signs in with the link in the address bar, and takes it out of there. True until that is settled. */
export function useSignInLink() {
  const [isBusy, setBusy] = useState(location.hash.startsWith(LINK));
  useEffect(() => {
    async function follow() {
      const { hash, pathname, search } = location;
      if (!hash.startsWith(LINK)) return;
      history.replaceState(null, "", pathname + search);
      try {
        session.set({ me: await signIn(hash), signedOut: false });
        dialog.set({ isOpen: false, error: null });
      } catch (error) {
        // Opening one's own link a second time is no failure.
        const me = await get("/session").catch(() => null);
        if (me?.role === "viewer") dialog.set({ isOpen: true, error });
      }
      setBusy(false);
    }
    follow();
    // A link that is pasted into a tab which shows the overview loads nothing.
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return isBusy;
}

export function SignInForm({ label }) {
  const [error, setError] = useState();
  function onSubmit(event) {
    event.preventDefault();
    dialog.set({ error: null });
    signIn(event.target.token.value).then(() => location.reload(), setError);
  }
  return html`<form onSubmit=${onSubmit}>
    <input name="username" autocomplete="username" value="warpvane" hidden />
    <label>${label}<input name="token" type="password" autocomplete="current-password" required autofocus /></label>
    <${Problem} error=${error} />
    <button class="primary">Sign in</button>
  </form>`;
}

function signOut() {
  const failed = (cause) => new Error(`signing out failed, so you are still signed in: ${cause.message}`);
  send("DELETE", "/session").then(() => location.reload(), (cause) => dialog.set({ isOpen: true, error: failed(cause) }));
}

const mayUseLink = (me) => me.role === "viewer" && (me.signed_in_by ?? "link") === "link";

function Details({ me, error }) {
  const title = me.signed_in_by ? `Signed in as ${me.name}` : "Not signed in";
  const may = me.role === "operator" ? "acknowledge, silence and resolve incidents" : "see everything here, but change nothing";
  const zones = new Set([Intl.DateTimeFormat().resolvedOptions().timeZone, zone(Date.now())]);
  return html`<${Dialog} title=${title} class="narrow" onClose=${() => dialog.set({ isOpen: false, error: null })}>
    <${Problem} error=${error} />
    <${Facts} rows=${[
      ["Role", `${capital(me.role)}, who may ${may}`],
      ["Projects", me.projects?.join(", ") ?? "All"],
      ["Signed in by", PROOFS[me.signed_in_by]],
      ["Times", `In this browser's zone: ${[...zones].join(", which is now ")}`],
      ["Bills", `By the days and months of ${me.billing_timezone}`],
      ["Help", html`<a href="/docs/detectors" target="_blank">Runbooks</a> and <a href="/docs" target="_blank">the manual</a>`],
    ]} />
    ${mayUseLink(me) &&
    html`<p>Whoever started this dashboard can sign in as operator with a link that works once.${me.sign_in_link_file && " To get that link, run this on the server:"}</p>
      ${me.sign_in_link_file && html`<${Command} text="cat ${me.sign_in_link_file}" />`}
      <${SignInForm} label="Sign-in link" />`}
  <//>`;
}

export function Account() {
  const { me } = session.use();
  const { isOpen, error } = dialog.use();
  const open = () => dialog.set({ isOpen: true });
  const name = me.signed_in_by && me.name !== me.role && me.name;
  return html`<div class="controls account">
    <button class="quiet who" title="Your role, projects and time zone" onClick=${open}>
      ${name && html`<b>${name}</b>`} ${name ? me.role : capital(me.role)}
    </button>
    ${me.can_sign_out ? html`<button class="quiet" onClick=${signOut}>Sign out</button>` : mayUseLink(me) && html`<button onClick=${open}>Sign in</button>`}
    ${isOpen && html`<${Details} me=${me} error=${error} />`}
  </div>`;
}
