// The boxes, masks and labels on the photograph. Labels keep their size at any width of the page.

const SMALL = 3; // No label touches a box of less than so many times its own area.

const area = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1);
const meet = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
const clamp = (value, most = 1) => Math.max(0, Math.min(most, value));
const paintOf = (number) => settings.paints[number % settings.paints.length];

/** Fills `layer`, and gives a sentence on what had no room. `outlines` are the masks, if any. */
function drawMarks(layer, run, outlines) {
  const canvas = [layer.clientWidth, layer.clientHeight];
  const { size } = state.shown.answer;
  const scaled = (box) => box.map((edge, side) => (edge * canvas[side % 2]) / size[side % 2]);
  const every = run.phrases.flatMap((phrase, number) =>
    boxesOf(run, phrase).map((box, at) => ({
      number,
      rank: correctionOf(phrase) ? 1 : phrase.listed ? (phrase.boxScores[at] ?? 1) : phrase.score,
      outline: outlines?.get(String([number, box])),
      box: scaled(box),
    })),
  );
  const marks = every.sort((a, b) => b.rank - a.rank).slice(0, settings.mostBoxes);
  const numbers = [...new Set(marks.map(({ number }) => number))];
  const labels = numbers.slice(0, settings.mostLabels).map((number) => {
    const { label, text } = run.phrases[number];
    const boxes = marks.filter((mark) => mark.number === number).map(({ box }) => box);
    return { boxes, chip: phraseElement("g-label", number, { textContent: label, title: text }) };
  });
  const frames = marks.toSorted((a, b) => area(b.box) - area(a.box)).map(({ number, outline, box }) => {
    const frame = place(phraseElement("g-box", number), box, "px");
    if (outline) frame.append(make("img", { src: outline, alt: "" }));
    return frame;
  });
  // Else the corrections would hide what the model has learnt from them.
  const taught = state.shown.question.words.length > 0;
  const guesses = run.phrases.flatMap((phrase, number) =>
    (taught && correctionOf(phrase) ? modelBoxesOf(run, phrase) : []).map((box) =>
      place(phraseElement("g-guess", number), scaled(box), "px"),
    ),
  );
  layer.replaceChildren(...frames, ...guesses, ...labels.map(({ chip }) => chip));
  const placed = placeLabels(labels, marks.map(({ box }) => box), canvas);
  const note = (count, total, things) => (count < total ? `Shows ${count} of ${total} ${things}. ` : "");
  const dashed = guesses.length ? "Dashed boxes are the taught model's own. " : "";
  return dashed + note(marks.length, every.length, "boxes") + note(placed, numbers.length, "labels");
}

function place(frame, [x1, y1, x2, y2], unit) {
  const [left, top, width, height] = [x1, y1, x2 - x1, y2 - y1].map((length) => length + unit);
  Object.assign(frame.style, { left, top, width, height });
  return frame;
}

function phraseElement(className, number, properties = {}) {
  const made = make("div", { className, style: paintOf(number), ...properties });
  made.dataset.phrase = number;
  return made;
}

/** Removes those that find no free place, and gives the number of the others. */
function placeLabels(labels, boxes, canvas) {
  const sized = labels.map((label) => ({ ...label, size: [label.chip.offsetWidth, label.chip.offsetHeight] }));
  const taken = [];
  // Small boxes choose first, since a large one has more places along its edges.
  for (const { chip, size, boxes: own } of sized.sort((a, b) => area(a.boxes[0]) - area(b.boxes[0]))) {
    const avoided = [...taken, ...boxes.filter((box) => area(box) < SMALL * size[0] * size[1])];
    const free = placesRound(own, size, canvas).find((spot) => !avoided.some((other) => meet(spot, other)));
    if (free) {
      taken.push(free);
      Object.assign(chip.style, { left: `${free[0]}px`, top: `${free[1]}px` });
    } else chip.remove();
  }
  return taken.length;
}

/** At the corners of the best boxes, then beside them, then a row further out. */
function placesRound(boxes, [width, height], canvas) {
  const corners = boxes.slice(0, 8).flatMap(([x1, y1, x2, y2]) => [
    ...[x1, x2 - width].flatMap((x) => [y1 - height, y1, y2, y2 - height].map((y) => [x, y])),
    ...[x2, x1 - width].flatMap((x) => [y1, y2 - height].map((y) => [x, y])),
  ]);
  const [x1, y1, , y2] = boxes[0];
  const further = [y1 - 2 * height, y2 + height, y1 + height].map((y) => [x1, y]);
  return [...corners, ...further].map(([x, y]) => {
    const [left, top] = [clamp(x, canvas[0] - width), clamp(y, canvas[1] - height)];
    return [left, top, left + width, top + height];
  });
}
