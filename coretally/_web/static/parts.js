// The pieces that pages share.

import { changed, one } from "./api.js";
import { h } from "./dom.js";
import { count, sentence } from "./format.js";

const TONES = {
  good: ["ok", "done", "reporting", "active"],
  busy: ["running"],
  warn: ["warning", "behind", "failing", "late", "aborted"],
  bad: ["critical", "stalled", "error", "not reporting", "exhausted"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";
export const badge = (state, text) => h(`span.badge.${toneOf(state)}`, text ?? (state === "ok" ? "OK" : sentence(state)));

/** Users' text, which must not reorder what stands around it. */
export const label = (text, absent = "Not set") => (text ? h("bdi", text) : h("span.muted", absent));

export const heading = (title, below, ...actions) =>
  h("div.heading", h("div", h("h1", title), below && h("p.muted", below)), h("div.actions", actions));

export const card = (id, title, aside, ...content) =>
  h("section.card", { id, "aria-labelledby": `${id}-title` },
    h("div.card-head", h("h2", { id: `${id}-title` }, title), aside), content);

export const empty = (title, ...advice) => h("div.empty", h("p.lead", title), h("p.muted", advice));
export const note = (tone, ...text) => h(`p.note.${tone}`, text);
export const download = (href, text) => h("a.button", { href, download: true }, text);

export const tile = (name, value, below, href, chosen) =>
  h(href ? "a.tile" : "div.tile", { href, "aria-current": chosen ? "true" : null },
    h("span.name", name), h("span.value", value), below && h("span.below", below));

/** `parts` are a class and a share each. */
export const bar = (parts, meaning) =>
  h("span.bar", { role: "img", "aria-label": meaning, title: meaning },
    parts.map(([kind, share]) => h(`span.${kind}`, { style: `width: ${100 * Math.min(1, share || 0)}%` })));

export const choices = (name, options) =>
  h("nav.choices", { "aria-label": name },
    options.map(([text, href, chosen]) => h("a", { href, "aria-current": chosen ? "true" : null }, text)));

/** A column is a title, a function from a row to its cell, and classes: number, wide, or minor for not on a phone. */
export function table(name, columns, rows) {
  const classed = (tag, classes) => [tag, ...(classes?.split(" ") ?? [])].join(".");
  const shown = columns.filter(Boolean);
  const titled = (title) => ({ "data-title": typeof title === "string" ? title : null }); // for a phone, which stacks the cells
  return h("div.scroll", { tabindex: 0, role: "group", "aria-label": name },
    h("table",
      h("thead", h("tr", shown.map(([title, , kind]) => h(classed("th", kind), { scope: "col" }, title)))),
      h("tbody", rows.map((row, place) =>
        h("tr", shown.map(([title, cell, kind]) => h(classed("td", kind), titled(title), cell(row, place))))))));
}

export const offsetIn = (name = "offset") => Math.max(0, parseInt(one(name)) || 0);

/** For an answer of the API that was asked for with `offsetIn(name)` and a limit of `size`. */
export function pager({ rows, next, total }, size, name = "offset") {
  const first = offsetIn(name);
  const to = (offset) => changed({ offset: one("offset"), [name]: offset || null });
  if (!first && next === null) return null;
  return h("nav.pager", { "aria-label": "More rows" },
    h("span.muted", rows.length > 0 && `${count(first + 1)}–${count(first + rows.length)}`, total ? ` of ${count(total)}` : ""),
    first > 0 && h("a.button", { href: to(Math.max(0, first - size)) }, "Previous"),
    next !== null && h("a.button", { href: to(next) }, "Next"));
}

export const facts = (pairs) => h("dl.facts", pairs.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
