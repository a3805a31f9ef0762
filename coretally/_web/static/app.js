// Show the page that the address names, and load it again whenever the server says that its subjects have changed.

import { Refusal, ask, given, go, pageName, route } from "./api.js";
import { hideTip } from "./chart.js";
import { h, render } from "./dom.js";
import { sentence, settings } from "./format.js";
import { health } from "./health.js";
import { empty } from "./parts.js";
import { record, records } from "./records.js";
import { usage } from "./usage.js";
import { workflow, workflows } from "./workflows.js";

const PAGES = { usage, records, record, workflows, workflow, health };
const [SHORTEST_GAP, RETRY, LONGEST_GAP] = [700, 2000, 15000]; // milliseconds between loads
const LONGEST_SILENCE = 12000; // the server speaks every five seconds
const main = document.getElementById("main");

let visit = null; // the address that is being shown
let stream = null;
let silence = null;

function navigate() {
  const before = visit;
  clearTimeout(before?.timer);
  visit = { page: PAGES[pageName()], href: location.href, isNew: before?.page !== PAGES[pageName()], isFirst: !before };
  document.title = `${visit.page.title} · coretally`;
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.getAttribute("href") === (visit.page.under ?? pageName()) ? "page" : null;
  }
  main.ariaBusy = "true";
  hideTip();
  if (visit.isNew) unsubscribe();
  load(visit);
}

async function load(mine) {
  const began = performance.now();
  Object.assign(mine, { isLoading: true, isStale: false, timer: null });
  let failure = null;
  try {
    Object.assign(settings, await ask("about"));
    if (mine !== visit) return;
    const unknown = Object.keys(given()).find((name) => !mine.page.takes.includes(name));
    if (unknown) throw new Refusal(422, `${unknown}: no such parameter`); // a misspelt filter must not show everything
    const data = await mine.page.load();
    mine.draw = () => mine.page.view(data);
  } catch (error) {
    if (error.status === undefined) console.error(error);
    failure = error;
    mine.draw = () => (error.status === 401 ? signIn() : trouble(error));
  }
  if (mine !== visit) return;
  show(mine);
  mine.isLoading = false;
  mine.notBefore = performance.now() + Math.max(SHORTEST_GAP, performance.now() - began);
  if (failure?.status === 401) return unsubscribe();
  subscribe();
  if (failure && ![403, 422].includes(failure.status)) loadAfter(RETRY);
  else if (mine.isStale) loadAfter(0);
  else if (mine.page.subjects.length) loadAfter(LONGEST_GAP);
}

function loadAfter(wait) {
  const mine = visit;
  if (mine.isLoading || document.hidden) return void (mine.isStale = true);
  clearTimeout(mine.timer);
  mine.timer = setTimeout(() => load(mine), Math.max(wait, mine.notBefore - performance.now()));
}

function show(mine) {
  if (mine.isNew) main.replaceChildren();
  render(main, mine.draw());
  main.ariaBusy = "false";
  if (mine.isNew && !mine.isFirst) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  mine.isNew = false;
  document.getElementById("version").textContent = settings.version ? `coretally ${settings.version}` : "";
  render(document.getElementById("viewer"),
    settings.site && h("span.chip", h("span.muted", "Site"), h("bdi", settings.site)),
    settings.uses_token && h("button.link", { onclick: signOut }, "Sign out"));
}

function subscribe() {
  if (stream?.readyState === EventSource.CLOSED) unsubscribe();
  if (stream || document.hidden || !visit.page.subjects.length) return;
  stream = new EventSource(route("changes", { of: visit.page.subjects }));
  stream.onopen = heard;
  stream.addEventListener("alive", heard);
  stream.onmessage = () => (heard(), loadAfter(0));
  stream.onerror = lost;
}

function heard() {
  sayLive("Live", "good");
  clearTimeout(silence);
  silence = setTimeout(() => (unsubscribe(), lost()), LONGEST_SILENCE);
}

function lost() {
  sayLive("Reconnecting", "bad");
  loadAfter(0);
}

function unsubscribe() {
  clearTimeout(silence);
  stream?.close();
  stream = null;
  sayLive("");
}

function sayLive(text, tone) {
  render(document.getElementById("live"), text ? h(`span.badge.${tone}`, text) : null);
}

function trouble({ status, message }) {
  const titles = { 0: "No connection", 403: "Not allowed", 404: "Not found", 422: "This address has a mistake", 503: "Not available yet" };
  const advice = status === 422 ? h("a", { href: visit.page.under ?? pageName() }, "Start again") : status !== 403 && "Trying again by itself.";
  return h("section.card.trouble", { id: "trouble", role: "alert" },
    h("h1", titles[status] ?? "Something went wrong"), empty(status === 422 ? message : sentence(message), advice));
}

function signIn() {
  async function submit(event) {
    event.preventDefault();
    const body = JSON.stringify({ token: event.target.elements.token.value });
    try {
      await ask("session", {}, { method: "POST", headers: { "Content-Type": "application/json" }, body });
      navigate();
    } catch (error) {
      document.getElementById("refused").textContent = sentence(error.message);
    }
  }
  return h("form.card.trouble", { id: "sign-in", onsubmit: submit },
    h("h1", "Sign in"), h("p.muted", "Paste the token that the centre's administrator gave you."),
    h("div.filter",
      h("input", { hidden: true, autocomplete: "username", value: "coretally" }), // for password managers
      h("input", { type: "password", name: "token", "aria-label": "Token", required: true, autofocus: true, autocomplete: "current-password" }),
      h("button.button", "Sign in")),
    h("p.refused", { id: "refused", role: "alert" }));
}

async function signOut() {
  await ask("session", {}, { method: "DELETE" });
  location.reload();
}

addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([download], [data-plain])");
  if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  if (link.hash) main.focus();
  else go(link.href);
});
addEventListener("popstate", navigate);
addEventListener("resize", () => visit.draw && !document.getElementById("sign-in") && render(main, visit.draw()));
document.addEventListener("visibilitychange", () => {
  if (document.hidden) unsubscribe(); // a browser has only six connections to a server
  else if (!document.getElementById("sign-in")) loadAfter(0);
});
navigate();
