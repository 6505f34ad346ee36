// Shows the state. Nothing here changes it.

const MODES = {
  caption: ["A caption, in English", "For example: A man in a red hat rides a horse"],
  lines: ["Independent phrases, one a line", "For example:\nthe man on the left\nthe red hat"],
  names: ["Names of things, with commas between", "For example: person, bicycle, traffic light"],
};

const isPending = (entry) => !entry.value && !entry.error;

/** `needed` are this round's needs, the most pressing first. */
function paint(needed) {
  const figure = needed.find(({ name }) => name === "figure");
  const awaited = needed.filter((entry) => entry.doing || entry === figure);
  const outdated = awaited.some((entry) => ["preview", "answer"].includes(entry.name) && !entry.value);
  paintForm();
  paintProgress(awaited);
  for (const card of all("#waiting, #answer, #inspector")) {
    set(card, { hidden: (card.id === "waiting") === Boolean(state.shown) });
    card.classList.toggle("g-outdated", outdated);
  }
  if (state.shown) paintAnswer();
  paintTray();
  if (!state.shown) return paintWaiting(outdated);
  paintInspector(figure);
  paintMaps();
  paintSelection();
  redraw(one("#announcement"), [state.shown], announce);
}

function paintForm() {
  const [label, placeholder] = MODES[state.mode];
  set(one("[for=text]"), { textContent: label });
  set(one("#text"), { value: state.text, placeholder });
  for (const radio of all("#mode input")) set(radio, { checked: radio.value === state.mode });
  for (const radio of all("#model input")) {
    set(radio, { checked: JSON.stringify(JSON.parse(radio.value)) === JSON.stringify(state.models) });
  }
  set(one("#closer"), { checked: state.closer });
  set(one("#masks"), { checked: state.masks });
  paintPhoto(one("#choose img"));
}

function paintPhoto(image) {
  set(image, { hidden: !state.photo });
  if (state.photo) redraw(image, [state.photo], () => (image.src = state.photo.url));
}

function paintProgress(awaited) {
  const pending = awaited.filter(isPending);
  const troubled = awaited.find(({ trouble }) => trouble);
  const first = pending.find(({ name }) => name === "loading") ?? pending.find(({ doing }) => doing);
  const share = first?.share < 1 ? ` ${Math.floor(10 * first.share) * 10}%` : "";
  const progress = first ? `${first.doing.replace(/\.$/, "")}…${share}` : "";
  set(one("#status"), { textContent: pending.find(({ log }) => log)?.log ?? progress });
  set(one("#outputs"), { ariaBusy: String(pending.some(({ doing }) => doing)) });

  const retrying = troubled && !troubled.error && `${troubled.trouble} Your work is kept, and the page keeps trying.`;
  const sentence = state.refusal || awaited.find(({ error }) => error)?.error || retrying || "";
  set(one("#retry"), { hidden: !troubled });
  redraw(one("#notice"), [sentence], (notice) => {
    notice.hidden = !sentence;
    one("p", notice).textContent = sentence;
    if (sentence) notice.scrollIntoView({ block: "nearest" });
  });
}

function paintWaiting(outdated) {
  paintPhoto(one("#waiting img"));
  set(one("#waiting .g-caption"), { hidden: Boolean(state.photo) });
  const hint = state.photo
    ? "Now describe it, and press Find."
    : "Add a photograph and describe it in English, or pick an example. Each phrase gets its own box.";
  set(one("#hint"), { textContent: outdated ? "" : hint });
  for (const part of all("#runs, #tools, #figure, #announcement")) redraw(part, [null], () => part.replaceChildren());
}

function paintAnswer() {
  const { answer } = state.shown;
  redraw(one("#runs"), [state.shown], (runs) => (runs.innerHTML = answer.html));
  answer.runs.forEach((run, at) => paintRun(one(`.g-run[data-run="${at}"]`), run, at));
  const corrected = answer.runs.some((run) => run.phrases.some(correctionOf));
  for (const note of all(".g-models-own")) set(note, { hidden: !corrected });
  set(one("#correct"), { hidden: answer.marked === null });
  set(one("#draft"), { value: state.draft ?? answer.marked ?? "" });
}

function paintRun(card, run, at) {
  const { answer, outlines } = state.shown;
  const other = answer.runs[1 - at];
  const counts = run.phrases.map((phrase) => boxesOf(run, phrase).length);
  const [slider, threshold] = [one(".g-threshold input", card), thresholdOf(run)];
  set(one(".g-threshold b", card), { textContent: threshold.toFixed(2) });
  redraw(slider, [threshold], () => Number(slider.value) === threshold || (slider.value = threshold));
  paintPhoto(one(".g-picture > img", card));

  for (const mark of all(".g-caption [data-phrase], .g-phrases [data-phrase]", card)) {
    const number = Number(mark.dataset.phrase);
    const [phrase, count] = [run.phrases[number], counts[number]];
    mark.classList.toggle("g-missing", !count && !phrase.denied);
    mark.classList.toggle("g-denied", !count && phrase.denied);
    if (!mark.matches("button")) continue;
    const corrected = Boolean(correctionOf(phrase));
    mark.classList.toggle("g-corrected", corrected);
    const several = phrase.listed ? `${count} found` : count > 1 ? `${count} boxes` : "";
    const own = count ? `your ${count > 1 ? `${count} boxes` : "box"}` : "not here";
    set(one(".g-count", mark), { textContent: corrected ? own : count && !phrase.denied ? several : phrase.whyNone });
    set(one(".g-disputed", mark), { hidden: !other || !disagree(run, other, number) });
  }

  const found = run.phrases.map((phrase) => modelBoxesOf(run, phrase).length).join();
  const [layer, masks] = [one(".g-marks", card), state.masks ? outlines : undefined];
  redraw(layer, [found, store.records, state.drag?.boxes ?? null, masks?.size, layer.clientWidth], () => {
    one(".g-left-out", card).textContent = drawMarks(layer, run, masks);
  });
  paintEditor(card, run, at);
}

/** Whether either model has a box that the other lacks. */
function disagree(run, other, number) {
  const [own, theirs] = [run, other].map((each) =>
    each.phrases[number].partners.slice(0, modelBoxesOf(each, each.phrases[number]).length),
  );
  return own.length !== theirs.length || [...own, ...theirs].some((at) => at < 0 || at >= own.length);
}

function paintInspector(figure) {
  const tools = one("#tools");
  const view = viewOf(runInView());
  redraw(tools, [state.shown], () => (tools.innerHTML = state.shown.answer.inspector));
  for (const part of all("[data-run], [data-for]", tools)) {
    const { run = state.run, for: wanted = view } = part.dataset;
    set(part, { hidden: Number(run) !== state.run || wanted !== view });
  }
  for (const tab of all("[data-view]", tools)) set(tab, { ariaSelected: String(tab.dataset.view === view) });
  for (const choice of all("[data-explain]", tools)) {
    set(choice, { ariaPressed: String(Number(choice.dataset.explain) === state.run) });
  }
  for (const tick of all(".g-controls input", tools)) set(tick, { checked: state[tick.name].includes(tick.value) });

  // No figure ever stands under choices that it was not drawn for. Its room is kept meanwhile.
  redraw(one("#figure"), [figure.value, figure.error], (panel) => {
    panel.style.minHeight = figure.value ? "" : `${panel.offsetHeight}px`;
    panel.ariaBusy = String(isPending(figure));
    if (figure.value) panel.innerHTML = figure.value.html;
    else panel.replaceChildren(make("p", { className: "g-placeholder" }, figure.error || "Drawing…"));
  });
}

function paintSelection() {
  root.classList.toggle("g-pointing", state.pointed !== null);
  for (const mark of all("[data-phrase]")) {
    const number = Number(mark.dataset.phrase);
    mark.classList.toggle("g-selected", number === state.phrase);
    mark.classList.toggle("g-lit", number === state.pointed);
    if (mark.matches("button, [role=button]")) set(mark, { ariaPressed: String(number === state.phrase) });
  }
}

function announce(region) {
  const sentences = state.shown.answer.runs.map((run, at) => {
    const sought = run.phrases.filter(({ denied }) => !denied);
    const found = sought.filter((phrase) => modelBoxesOf(run, phrase).length);
    const names = found.slice(0, 8).map(({ text }) => text).join(", ");
    const reasons = all(`.g-run[data-run="${at}"] [data-verdict=contradicted]`).map((claim) => claim.textContent);
    return [`${run.title} found ${found.length} of ${sought.length}${names && ": "}${names}.`, ...reasons].join(" ");
  });
  region.replaceChildren(make("span", {}, sentences.join(" ")));
  const card = one("#answer");
  const { top, bottom } = card.getBoundingClientRect();
  if (top > 0.6 * innerHeight || bottom < 0.4 * innerHeight) card.scrollIntoView(); // A phone shows one card at a time.
}
