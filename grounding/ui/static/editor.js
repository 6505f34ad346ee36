// The box editor: its controls and its painting. It works on the chosen phrase, in the chosen model's picture.

const WHOLE = [0, 1, 2, 3]; // A box's edges are left, top, right and bottom.
const FAR_CORNER = [2, 3];
const HANDLES = [[0], [1], [2], [3], [0, 1], [1, 2], [0, 3], FAR_CORNER];
const LEAST_DRAG = 4; // In the screen's pixels. Less is a click.

const phraseInView = () => runInView().phrases[state.phrase];
const boxesInView = () => boxesOf(runInView(), phraseInView());
const cardInView = () => one(`.g-run[data-run="${state.run}"]`);

function described(box) {
  const [x1, y1, x2, y2] = box.map((edge, at) => Math.round((100 * edge) / state.shown.answer.size[at % 2]));
  return `${x1} to ${x2}% across, ${y1} to ${y2}% down`;
}

function focusBox() {
  const card = cardInView();
  (all(".g-grip", card)[state.box] ?? one("[data-edit=add]", card)).focus({ preventScroll: true });
}

/** `at` is one past the last for a new box. */
function putBox(phrase, boxes, at, done, continues) {
  const said = `${done} a box of “${phrase.text}”: ${described(boxes[at])}.`;
  correct(phrase, boxes, said, { box: at, armed: false, drag: null }, continues);
  focusBox();
}

/** Each has what it does, and when it can. */
const EDITS = {
  draw: { run: () => change({ armed: !state.armed, box: null }) },
  add: {
    run(phrase, boxes) {
      const middle = [0.4, 0.4, 0.6, 0.6].map((share, at) => share * state.shown.answer.size[at % 2]);
      putBox(phrase, [...boxes, middle], boxes.length, "Added");
    },
  },
  delete: {
    can: (_, boxes) => Boolean(boxes[state.box]),
    run(phrase, boxes) {
      const left = boxes.toSpliced(state.box, 1);
      const rest = left.length ? `${left.length} left.` : "It is now marked as not here.";
      correct(phrase, left, `Deleted a box of “${phrase.text}”. ${rest}`, { box: Math.max(0, state.box - 1) });
      focusBox();
    },
  },
  absent: {
    can: (phrase) => correctionOf(phrase)?.boxes.length !== 0,
    run: (phrase) => correct(phrase, [], `Marked “${phrase.text}” as not here.`, { armed: false }),
  },
  accept: {
    can: (phrase, boxes) => boxes.length > 0 && !correctionOf(phrase),
    run: (phrase, boxes) => correct(phrase, boxes, `Accepted the model's boxes of “${phrase.text}”.`),
  },
  reset: {
    can: (phrase) => Boolean(correctionOf(phrase)),
    run: (phrase) => correct(phrase, null, `Gave “${phrase.text}” back to the model.`),
  },
};
const canEdit = (name) => EDITS[name].can?.(phraseInView(), boxesInView()) ?? true;

function runEdit(name) {
  if (canEdit(name)) EDITS[name].run(phraseInView(), boxesInView());
}

/** Unless the visitor has chosen one: a phrase with a word that they are teaching, or else one that was missed. */
function likelyPhrase(run) {
  const missed = (phrase) => !phrase.denied && !boxesOf(run, phrase).length;
  const rare = (phrase) => !phrase.wording.common;
  const names = vocabulary().flatMap(({ isSelected, embedding, name, aliases }) => (isSelected || embedding ? [name, ...aliases] : []));
  const tests = [(phrase) => names.includes(phrase.wording.word), (phrase) => rare(phrase) && missed(phrase), missed, rare];
  return tests.map((test) => run.phrases.findIndex(test)).find((at) => at >= 0) ?? 0;
}

// Controls.

on("click", ".g-edit", (button) => {
  const run = runAt(button);
  const editing = !state.editing || run !== state.run;
  const phrase = state.picked || !editing ? state.phrase : likelyPhrase(state.shown.answer.runs[run]);
  change({ editing, run, phrase, armed: false });
});
on("input", ".g-editor select", ({ value }) => change({ phrase: Number(value), picked: true }));
on("click", "[data-edit]", ({ dataset }) => runEdit(dataset.edit));
on("click", "[data-travel]", ({ dataset }) => travel(dataset.travel));
on("focusin", ".g-grip", ({ dataset }) => queueMicrotask(() => change({ box: Number(dataset.box) })));

on("keydown", ".g-grip", (_, event) => {
  const [step, boxes] = [ARROWS[event.key], boxesInView()];
  if (event.key === "Delete" || event.key === "Backspace") runEdit("delete");
  if (!step || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const shift = state.shown.answer.size.map((side, axis) => step[axis] * (event.altKey ? 1 : side / 100));
  const box = shifted(boxes[state.box], event.shiftKey ? FAR_CORNER : WHOLE, shift);
  putBox(phraseInView(), boxes.with(state.box, box), state.box, event.shiftKey ? "Resized" : "Moved", event.repeat);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && (state.drag || state.armed)) change({ drag: null, armed: false });
  const from = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[event.key?.toLowerCase()];
  if (!from || !(event.ctrlKey || event.metaKey) || event.target.matches("textarea, [type=text]")) return;
  event.preventDefault();
  if (!state.drag) travel(from);
});

// A finger scrolls the page, unless it starts on the chosen box or "Draw" is pressed: page.css says the same.
on("pointerdown", ".g-editing .g-picture", (picture, event) => {
  if (event.button || !event.isPrimary) return;
  const grip = state.armed ? null : event.target.closest(".g-grip");
  const [boxes, from] = [boxesInView(), pixelAt(picture, event)];
  const at = grip ? Number(grip.dataset.box) : boxes.length;
  const movesBox = grip && modules.isInsideSmallBox(grip.getBoundingClientRect(), event);
  const edges = movesBox ? WHOLE : grip ? JSON.parse(event.target.dataset.edges) : FAR_CORNER;
  const scrolls = event.pointerType === "touch" && !state.armed && !(grip && at === state.box);
  const before = grip ? boxes : [...boxes, [...from, ...from]];
  const done = !grip ? "Drew" : edges.length === WHOLE.length ? "Moved" : "Resized";
  const drag = { phrase: phraseInView(), pointer: event.pointerId, from, before, at, edges, done, boxes: null };
  change({ box: grip ? at : null, drag: scrolls ? null : drag });
});
addEventListener("pointermove", (event) => {
  const { drag } = state;
  if (drag?.pointer !== event.pointerId) return;
  const picture = one(".g-picture", cardInView());
  const shift = pixelAt(picture, event).map((value, axis) => value - drag.from[axis]);
  if (!drag.boxes && Math.hypot(...shift) * picture.clientWidth < LEAST_DRAG * state.shown.answer.size[0]) return;
  const boxes = drag.before.with(drag.at, shifted(drag.before[drag.at], drag.edges, shift));
  change({ drag: { ...drag, boxes }, box: drag.at });
});
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, ({ pointerId }) => {
    const { drag } = state;
    if (drag?.pointer !== pointerId) return;
    if (drag.boxes && type === "pointerup") putBox(drag.phrase, drag.boxes, drag.at, drag.done);
    else change({ drag: null });
  });
}

function pixelAt(picture, event) {
  return placeIn(picture, event).map((share, axis) => share * state.shown.answer.size[axis]);
}

// Painting.

function paintEditor(card, run, at) {
  const editing = state.editing && at === state.run;
  card.classList.toggle("g-editing", editing);
  card.classList.toggle("g-armed", editing && state.armed);
  set(one(".g-edit", card), { ariaExpanded: String(editing), textContent: editing ? "Done" : "Correct the boxes" });
  set(one(".g-editor", card), { hidden: !editing });
  paintGrips(one(".g-grips", card), editing ? boxesInView() : []);
  if (!editing) return;
  const choice = one("select", card);
  redraw(choice, [run], () => choice.replaceChildren(...run.phrases.map(({ text }, at) => new Option(text, at))));
  set(choice, { value: String(state.phrase) });
  choice.style = paintOf(state.phrase);
  for (const button of all("[data-edit]", card)) set(button, { ariaDisabled: String(!canEdit(button.dataset.edit)) });
  set(one("[data-edit=draw]", card), { ariaPressed: String(state.armed) });
}

/** A box keeps its element, and with it the focus and a finger's hold. */
function paintGrips(layer, boxes) {
  const surplus = [...layer.children].slice(boxes.length);
  if (state.editing && surplus.includes(document.activeElement)) queueMicrotask(focusBox);
  for (const grip of surplus) grip.remove();
  const [width, height] = state.shown.answer.size;
  boxes.forEach((box, at) => {
    const grip = layer.children[at] ?? layer.appendChild(makeGrip(at));
    place(grip, box.map((edge, side) => (100 * edge) / (side % 2 ? height : width)), "%");
    grip.style.zIndex = Math.round(1000 * (1 - area(box) / (width * height))); // A small box lies on a large one.
    grip.classList.toggle("g-chosen", at === state.box);
    set(grip, { ariaLabel: `${phraseInView().text}, box ${at + 1} of ${boxes.length}: ${described(box)}` });
  });
}

function makeGrip(at) {
  const [grip, ...handles] = [WHOLE, ...HANDLES].map((edges) => {
    const part = make("div");
    part.dataset.edges = JSON.stringify(edges);
    return part;
  });
  // As an application, it gets the arrow keys from a screen reader too.
  Object.assign(grip, { className: "g-grip", id: `box-${at}`, tabIndex: 0, role: "application" });
  grip.setAttribute("aria-describedby", `keys-${state.run}`);
  grip.dataset.box = at;
  grip.append(...handles);
  return grip;
}
