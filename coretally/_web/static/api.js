// Requests to the API, and the page's own address.

const PATIENCE = 20000; // milliseconds

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** A value that is a list is repeated, and null is left out. */
export function address(path, values = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(values)) {
    for (const each of [value].flat()) if (each !== null && each !== undefined) query.append(name, each);
  }
  return query.size ? `${path}?${query}` : path;
}

export const route = (path, values) => address(`api/v1/${path}`, values);

export async function ask(path, values, options) {
  let answer;
  try {
    answer = await fetch(route(path, values), { signal: AbortSignal.timeout(PATIENCE), ...options });
  } catch {
    throw new Refusal(0, "The dashboard's server gives no answer. Is coretally running?");
  }
  const body = await answer.json().catch(() => null);
  if (!answer.ok) throw new Refusal(answer.status, body?.detail ?? `The server answered ${answer.status}.`);
  return body;
}

/** For a part of a page that may be missing: gives the refusal in place of throwing it. */
export const attempt = (path, values) => ask(path, values).catch((error) => ({ error }));

/** The values in the page's address, each as a list. */
export function given() {
  const query = new URLSearchParams(location.search);
  return Object.fromEntries([...query.keys()].map((name) => [name, query.getAll(name)]));
}

export const one = (name) => new URLSearchParams(location.search).get(name);

/** The first of those that are allowed is the default. */
export function oneOf(name, allowed) {
  if (one(name) && !allowed.includes(one(name))) throw new Refusal(422, `${name}: choose from ${allowed.join(", ")}`);
  return one(name) || allowed[0];
}

export const pageName = () => location.pathname.split("/").pop() || "usage";

/** This page's address with some values changed. Any change goes back to the first page of rows. */
export const changed = (values) => address(pageName(), { ...given(), offset: null, after: null, ...values });

export function go(href, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", href);
  dispatchEvent(new PopStateEvent("popstate"));
}
