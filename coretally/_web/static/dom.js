// Build elements, and update the page in place so that focus, scrolling and typing survive a live change.
// Text only ever becomes a text node or an attribute's value.

const SVG = new Set(["svg", "g", "rect", "line", "path", "text", "circle", "defs", "pattern"]);

/** `tag` may have classes, as in "td.number". Attributes that start with "on" are handlers. */
export function h(tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const element = SVG.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.setAttribute("class", classes.join(" "));
  element.handlers = [];
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) {
      element[key] = value;
      element.handlers.push(key);
    } else if (value !== null && value !== undefined && value !== false) {
      setAttribute(element, key, value === true ? "" : value);
    }
  }
  element.append(...present(rest));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false);
}

function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value; // the page's policy forbids the attribute
  else element.setAttribute(name, value);
}

export function render(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const existing = [...parent.childNodes];
  wanted.forEach((node, place) => {
    const old = existing[place];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName || old.id !== node.id) old.replaceWith(node);
    else update(old, node);
  });
  existing.slice(wanted.length).forEach((node) => node.remove());
}

function update(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  const value = node.value;
  const moved = old.getAttribute("value") !== node.getAttribute("value");
  for (const { name } of [...old.attributes]) {
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  for (const key of [...(old.handlers ?? []), ...node.handlers]) old[key] = node[key];
  old.handlers = node.handlers;
  if (old.nodeName !== "DATALIST") render(old, ...node.childNodes); // whose options are filled on demand
  if (old.matches("input, select") && moved && old.value !== value) old.value = value;
}
