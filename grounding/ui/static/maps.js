// A figure's maps: the open one large, and the others as buttons beside it. Only the raw cells need a request.

const VIEWS_WITH_MAPS = ["heatmap", "steps", "attention", "propagation"];

const hasMaps = () => VIEWS_WITH_MAPS.includes(viewOf(runInView()));

function paintMaps() {
  const slider = one("#opacity");
  set(one("#map-tools"), { hidden: !hasMaps() });
  set(one("#raw-cells"), { ariaPressed: String(state.cells) });
  if (slider.valueAsNumber !== state.opacity) slider.value = state.opacity;
  one("#figure").style.setProperty("--opacity", state.opacity);
  const panels = one("#figure .gv-panels:has(.gv-opens)");
  if (!panels) return;
  redraw(panels, [], arrangeMaps);
  const maps = all(".gv-opens", panels);
  const open = maps[state.openMaps[viewOf(runInView())]] ?? maps[0];
  for (const map of maps) set(map, { ariaPressed: String(map === open) });
  redraw(one("#open-map"), [open, one("#figure").clientWidth], (stage) => showLarge(stage, open));
}

function arrangeMaps(panels) {
  const maps = all(".gv-opens", panels);
  maps.forEach((map, at) => {
    Object.assign(map, { id: `map-${at}`, role: "button", tabIndex: 0, hidden: maps.length === 1 });
    map.ariaLabel = one("figcaption", map).textContent;
    map.dataset.map = at;
  });
  const both = make("div", { className: "g-maps" }, make("figure", { id: "open-map" }));
  panels.replaceWith(both);
  both.append(panels);
}

/** The picture grows, and its letters and lines do not. */
function showLarge(stage, map) {
  stage.replaceChildren(...map.cloneNode(true).children);
  const picture = one("svg", stage);
  const { width, height } = picture.viewBox.baseVal;
  stage.style.setProperty("--aspect", width / height);
  stage.style.setProperty("--shrink", Math.min(1, width / picture.getBoundingClientRect().width));
}

function openMap(map) {
  change({ openMaps: { ...state.openMaps, [viewOf(runInView())]: Number(map.dataset.map) } });
  one("#open-map").scrollIntoView({ block: "nearest" });
}

on("input", "#opacity", ({ valueAsNumber }) => change({ opacity: valueAsNumber }));
on("click", "#raw-cells", () => act({ cells: !state.cells }));
on("click", "[data-map]", openMap);
on("keydown", "[data-map]", (map, event) => {
  const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Enter: 0, " ": 0 }[event.key];
  const next = one(`[data-map="${Number(map.dataset.map) + step}"]`);
  if (!next) return;
  event.preventDefault();
  next.focus({ preventScroll: true });
  openMap(next);
});
