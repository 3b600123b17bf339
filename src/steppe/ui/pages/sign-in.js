// Giving the browser an ACL token, and taking it away.
import { request, token } from "../lib/api.js";
import { draw, h } from "../lib/dom.js";
import { go } from "../lib/page.js";
import { button, card, facts, field, form, heading, moment, notice, prose, row } from "../parts/basics.js";

const describe = async (secret) => (await request("GET", "acl/token/self", { secret })).json();

export async function showSignIn(page) {
  const problem = h("div");
  const signIn = async (values) => {
    const secret = values.get("secret").trim();
    try {
      if (!/^[!-~]+$/.test(secret)) throw new Error("That is not a token's secret ID.");
      await describe(secret);
      token.set(secret);
      go(page.param("then").startsWith("/ui/") ? page.param("then") : "/ui/jobs");
    } catch (error) {
      draw(problem, notice("bad", prose(error.message)));
    }
  };
  const input = h("input.mono", { name: "secret", type: "password", required: true, autocomplete: "off" });
  const fields = h(
    "div.body.stack",
    field("Secret ID", input, "This browser keeps it until you sign out, and sends it only to this agent."),
    problem,
    row(h("button.primary", "Sign in")),
  );
  const current =
    token.get() && (await describe(token.get()).then(tokenFacts, (error) => notice("bad", prose(error.message))));
  const signOut = () => {
    token.set("");
    location.reload(); // Also forgets drafts, and all else that the token let this tab read.
  };
  draw(page.top, [
    heading(current ? "Your token" : "Sign in"),
    h(
      "div.stack.narrow",
      current && card("Signed in", h("div.body", current), button("Sign out", signOut)),
      card(current ? "Use another token" : "ACL token", form(signIn, fields)),
    ),
  ]);
}

function tokenFacts(found) {
  return facts({
    Name: found.Name,
    Type: found.Type,
    Policies: found.Policies?.join(", "),
    Roles: found.Roles?.map((role) => role.Name).join(", "),
    "Accessor ID": h("span.mono", found.AccessorID),
    Expires: moment(found.ExpirationTime),
  });
}
