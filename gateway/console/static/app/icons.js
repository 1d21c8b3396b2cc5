// Line icons, each one path on a 16-unit grid.

const PATHS = {
  activity: "M1.5 8h3l2-5 3 10 2-5h3",
  back: "M13 8H3m4-4L3 8l4 4",
  browser:
    "M8 1.8a6.2 6.2 0 1 0 0 12.4A6.2 6.2 0 0 0 8 1.8ZM2 8h12M8 2c-3 3-3 9 0 12M8 2c3 3 3 9 0 12",
  close: "M4 4l8 8m0-8-8 8",
  desktop: "M2 2.5h12v8.5H2zM5.5 14h5M8 11v3",
  download: "M8 2v8M4.5 7 8 10.5 11.5 7M2.5 13.5h11",
  eye: "M1.5 8C4.5 2.3 11.5 2.3 14.5 8c-3 5.7-10 5.7-13 0ZM8 6.2a1.8 1.8 0 1 0 0 3.6 1.8 1.8 0 0 0 0-3.6Z",
  file: "M3.5 1.8h5.5l3.5 3.5v8.9h-9zM9 2v3.5h3.3",
  folder: "M1.8 3h4.2l1.5 2h6.7v8H1.8z",
  fork: "M4 5.4v5.2M12 5.4C12 9 4 7 4 10.6M4 2a1.7 1.7 0 1 0 0 3.4A1.7 1.7 0 0 0 4 2ZM12 2a1.7 1.7 0 1 0 0 3.4A1.7 1.7 0 0 0 12 2ZM4 10.6A1.7 1.7 0 1 0 4 14a1.7 1.7 0 0 0 0-3.4Z",
  forward: "M3 8h10M9 4l4 4-4 4",
  frames: "M2 5h11l-2.5-2.5M14 11H3l2.5 2.5",
  leave: "M6.5 2.5h-4v11h4M6.5 8H14m-3-3 3 3-3 3",
  play: "M4.5 2.8v10.4L13 8z",
  plus: "M8 3v10M3 8h10",
  pointer: "M3 2.5 13 7l-4.5 1.5L7 13z",
  refresh: "M13.2 9A5.3 5.3 0 1 1 12.3 4.9M13 2v3.4H9.6",
  stop: "M4 4h8v8H4z",
  terminal: "M2.5 4l4 4-4 4M8.5 12.5h5",
  tools: "M2 4.5h6m3.5 0H14M2 11.5h2.5m3.5 0h6M8 2.8h3.5v3.4H8zM4.5 9.8H8v3.4H4.5z",
  upload: "M8 10.5v-8M4.5 5.5 8 2l3.5 3.5M2.5 13.5h11",
};
const SVG = "http://www.w3.org/2000/svg";

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("icon");
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", PATHS[name]);
  return svg;
}
