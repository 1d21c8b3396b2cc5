// Where the console's token comes from, and how long it is kept: for this tab only.

const KEY = "towline.credential";

/** `{token, replica}` from the link, which is then wiped from the address bar. */
export function credentialInLink() {
  const link = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"));
  if (!link.has("token")) return null;
  history.replaceState(null, "", location.pathname);
  return { token: link.get("token"), replica: link.get("replica") };
}

export function keptCredential() {
  return JSON.parse(sessionStorage.getItem(KEY));
}

export function keepCredential(credential) {
  sessionStorage.setItem(KEY, JSON.stringify(credential));
}

export function forgetCredential() {
  sessionStorage.removeItem(KEY);
}

export function linkFor({ ticket, replica }) {
  const fragment = new URLSearchParams({ token: ticket, ...(replica && { replica }) });
  return new URL(`#${fragment}`, location.href).href;
}
