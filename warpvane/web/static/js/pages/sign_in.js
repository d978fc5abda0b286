// What a caller sees who must sign in first.
import { html } from "../lib.js";
import { SignInForm } from "../parts/account.js";

export const SignIn = ({ why }) =>
  html`<main class="sign-in">
    <section class="panel">
      <h1 class="brand"><img src="/static/icon.svg" alt="" width="28" height="28" />Warpvane</h1>
      ${`${why}`.includes("proxy") ? html`<p>Open this dashboard through its sign-in proxy.</p>` : html`<${SignInForm} label="Access token" />`}
    </section>
  </main>`;
