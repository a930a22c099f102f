// Trades the key for a cookie that scripts cannot read. The key goes into one header, and is kept nowhere.
import { call } from "./api.js";
import { $, say } from "./dom.js";

const form = $("#sign-in");
const WRONG = "This server does not accept that key.";

// The cookie is invisible to the page, so the only way to learn of it is to ask without it.
export const needsKey = () =>
  call("GET", "/v1/models", { credentials: "omit" }).then(() => false, (error) => error.status === 401);

export function askForKey() {
  const [input, problem] = [$("#key"), $(".error", form)];
  form.hidden = false;
  input.focus();
  return new Promise((resolve) => {
    form.onsubmit = async (event) => {
      event.preventDefault();
      const key = input.value.trim();
      input.value = "";
      input.focus();
      if (!/^[!-~]+$/.test(key)) return say(problem, WRONG); // a header cannot carry it
      try {
        await call("POST", "/session", { headers: { Authorization: `Bearer ${key}` } });
      } catch (error) {
        return say(problem, error.status === 401 ? WRONG : error.message);
      }
      const refused = await call("GET", "/v1/models").then(() => false, (error) => error.status === 401);
      say(problem, refused ? "The key is right, but this browser refused the cookie. Allow cookies for this site." : null);
      form.hidden = !refused;
      if (!refused) resolve();
    };
  });
}

export async function signOut() {
  await call("DELETE", "/session");
  location.reload(); // leaves no prompt or picture behind
}
