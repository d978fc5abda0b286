// Trades a token for a session.
import { html, useState } from "../lib.js";
import { send } from "../data.js";
import { Problem } from "../parts/bits.js";

export function SignIn({ why }) {
  const [error, setError] = useState();
  function onSubmit(event) {
    event.preventDefault();
    send("POST", "/session", { token: event.target.token.value }).then(() => location.reload(), setError);
  }
  return html`<main class="sign-in">
    <form class="panel" onSubmit=${onSubmit}>
      <h1 class="brand"><img src="/static/icon.svg" alt="" width="28" height="28" />Warpvane</h1>
      ${`${why}`.includes("proxy")
        ? html`<p>Open this dashboard through its sign-in proxy.</p>`
        : html`<input name="username" autocomplete="username" value="warpvane" hidden />
            <label>Access token<input name="token" type="password" autocomplete="current-password" required autofocus /></label>
            <${Problem} error=${error} />
            <button class="primary">Sign in</button>`}
    </form>
  </main>`;
}
