// Draws refs over the page, for a screenshot.
/* exported drawMarks, eraseMarks */

const COLOUR = "#d00070";
const LABEL_STYLE = `font: bold 11px/12px sans-serif; color: #fff; background: ${COLOUR}`;

let layer = null;

/** `nodes` have a `ref` and a `box`. As a popover, the layer is above even a modal dialog. */
function drawMarks(nodes) {
  const make = style => {
    const element = document.createElementNS("http://www.w3.org/1999/xhtml", "div");
    element.style.cssText = `all: initial; position: fixed; pointer-events: none; ${style}`;
    return element;
  };
  layer = make("inset: 0");
  layer.popover = "manual";
  const shadow = layer.attachShadow({mode: "closed"});
  for (const {ref, box: {left, top, width, height}} of nodes) {
    const place = `left: ${Math.max(0, left)}px; top: ${Math.max(0, top - 12)}px`;
    const label = make(`${place}; ${LABEL_STYLE}`);
    label.textContent = ref;
    const size = `left: ${left}px; top: ${top}px; width: ${width}px; height: ${height}px`;
    shadow.append(make(`${size}; outline: 1px solid ${COLOUR}`), label);
  }
  document.documentElement.append(layer);
  layer.showPopover();
}

function eraseMarks() {
  layer?.remove();
  layer = null;
}
