// The page that asks for a token.

import { h, prose } from "./dom.js";

export function brand() {
  return h("div.brand", {}, h("img", { src: "logo.svg", alt: "" }), "Towline");
}

export function signInForm(enter, problem, wayOut) {
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const submit = h("button.button.primary", {}, "Open the console");
  const onsubmit = (event) => {
    event.preventDefault();
    submit.disabled = true;
    enter({ token: token.value.trim() });
  };
  requestAnimationFrame(() => token.focus());
  return h(
    "main.sign-in",
    {},
    h(
      "form",
      { onsubmit },
      brand(),
      h("p", {}, "Watch your agents work, and take over when they need you."),
      h("label", {}, "Token", token),
      problem && h("p.problem", { role: "alert" }, problem),
      submit,
      wayOut,
      h(
        "p.hint",
        {},
        prose(
          "It is `server.token` or `TOWLINE_TOKEN`. With neither set, `towline serve` prints a link that signs you in.",
        ),
      ),
    ),
  );
}
