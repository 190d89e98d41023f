// A minimal virtual DOM. Views build a tree with h(), and patchChildren() applies only the
// differences, so that focus, selection and scroll position are preserved across renders.
// A string child always becomes a text node, and is never parsed as markup.

export const RENDER_EVENT = "renderrequest";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const renderedStateByNode = new WeakMap(); // The `key` and `props` of each node's last render.

/**
 * Return a virtual element, in hyperscript notation: `h("a.muted", { href }, "text", ...)`.
 *
 * The props object is optional. Each prop is an attribute, except for:
 * - `key`, which identifies the element among its siblings across renders;
 * - `style`, an object;
 * - `value`, the value of a form control;
 * - `on...` event handlers;
 * - `afterMount`, called with the element once it is in the document.
 */
export function h(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const props = children[0]?.constructor === Object ? children.shift() : {};
  if (classNames.length) props.class = [...classNames, props.class || ""].join(" ").trim();
  return new VirtualElement(tag || "div", props, children);
}

class VirtualElement {
  constructor(tag, props, children) {
    this.tag = tag;
    this.props = props;
    this.children = children;
  }
}

/** Schedule a render for the next animation frame. Call it after changing a view's local state. */
export function requestRender() {
  dispatchEvent(new Event(RENDER_EVENT));
}

/** Update the child nodes of `parent` to match `children`, which may contain nested arrays. */
export function patchChildren(parent, children) {
  const unmatchedNodes = new Map(
    [...parent.childNodes].map((node) => [renderedStateByNode.get(node)?.key ?? node, node]),
  );
  const nodes = children.flat(Infinity).map((child, index) => {
    const key = `${child?.tag}:${child?.props?.key ?? index}`;
    const node = unmatchedNodes.get(key) ?? createNode(parent, child);
    unmatchedNodes.delete(key);
    updateNode(node, child, key);
    return node;
  });
  // Remove before inserting. Otherwise a retained node would be moved, and would lose focus.
  for (const node of unmatchedNodes.values()) node.remove();
  let nextNode = parent.firstChild;
  for (const node of nodes) {
    if (node === nextNode) nextNode = nextNode.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}

function createNode(parent, child) {
  if (!(child instanceof VirtualElement)) return document.createTextNode("");
  const element =
    child.tag === "svg" || parent.namespaceURI === SVG_NAMESPACE
      ? document.createElementNS(SVG_NAMESPACE, child.tag)
      : document.createElement(child.tag);
  if (child.props.afterMount) queueMicrotask(() => child.props.afterMount(element));
  return element;
}

function updateNode(node, child, key) {
  const previousProps = renderedStateByNode.get(node)?.props ?? {};
  renderedStateByNode.set(node, { key, props: child?.props });
  if (!(child instanceof VirtualElement)) {
    const text = isOmitted(child) ? "" : String(child);
    if (node.data !== text) node.data = text;
    return;
  }
  patchChildren(node, child.children);
  for (const name in { ...previousProps, ...child.props }) {
    if (previousProps[name] !== child.props[name]) setProp(node, name, child.props[name]);
  }
}

function setProp(element, name, value) {
  if (name === "key" || name === "afterMount") return;
  if (name === "style") Object.assign(element.style, value);
  else if (name === "value") setControlValue(element, value ?? "");
  else if (name.startsWith("on")) element[name] = value ?? null;
  else if (isOmitted(value)) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}

// Assigning an unchanged value would reset the caret, and discard partial numeric input like "0.".
function setControlValue(control, value) {
  if (control.value !== value) control.value = value;
}

const isOmitted = (value) => value == null || value === false;
