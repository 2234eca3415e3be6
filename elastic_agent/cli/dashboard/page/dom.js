// Creates elements, and updates the page in place.

// Everything from the store goes in through h(), as text. Nothing here parses HTML.
export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) setAttribute(element, name, value);
  element.append(...children.flat(Infinity).filter(child => child || child === 0));
  return element;
}

// Make `shown` equal to `wanted`. Unchanged elements stay, and so keep their focus, selected text and
// any click in progress. Siblings of one type that can appear or disappear need a `data-key`.
export function update(shown, wanted) {
  const focused = document.activeElement;
  patch(shown, wanted);
  // Moving an element among its siblings takes its focus away.
  if (focused !== document.activeElement && focused.isConnected) focused.focus({preventScroll: true});
}

// As Map.groupBy, which browsers from before 2024 lack.
export function groupBy(items, keyOfItem) {
  const groups = new Map([...items].map(item => [keyOfItem(item), []]));
  for (const item of items) groups.get(keyOfItem(item)).push(item);
  return groups;
}

function setAttribute(element, name, value) {
  // The content security policy allows a style to be set only as a property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

const keyOf = node => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patch(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (shown.nodeType === Node.TEXT_NODE) {
    shown.data = wanted.data;
    return;
  }
  for (const {name, value} of wanted.attributes) {
    if (shown.getAttribute(name) !== value) setAttribute(shown, name, value);
  }
  for (const name of shown.getAttributeNames()) {
    // Whether a <details> is open is up to the reader.
    if (name !== "open" && !wanted.hasAttribute(name)) shown.removeAttribute(name);
  }

  const unused = groupBy(shown.childNodes, keyOf);
  const children = [...wanted.childNodes].map(child => {
    const match = unused.get(keyOf(child))?.shift();
    if (match) patch(match, child);
    return match ?? child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  let next = shown.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else shown.insertBefore(child, next);
  }
}
