// The visitor's own boxes, the annotation set that they collect in, and undoing.
// A correction is a phrase's `CorrectionTarget` (corrections.py) with `boxes`, and with `asked`, which brings it up again.

const store = modules.openStore(update, () => change({ unstored: true }));

const sameWording = (a, b) => a.start === b.start && a.end === b.end && a.caption === b.caption;
const correctionOf = ({ wording }) => modules.findCorrection(store.records, state.photo.key, wording);
const wordsOf = ({ caption, start, end }) => [...caption].slice(start, end).join(""); // Python counts code points.
const counted = (count, thing, things = `${thing}s`) => `${count} ${count === 1 ? thing : things}`;

/** `ResultRequest.corrections` in schemas.py. */
function correctionsIn(run) {
  const pairs = run.phrases.map((phrase, number) => [number, correctionOf(phrase)?.boxes]);
  return Object.fromEntries(pairs.filter(([, boxes]) => boxes));
}

const trayPhotos = () => modules.listImages(store.records);

/** What stands for a photograph in a message: its file, or the path that an example has now. */
function contentOf({ content, name }) {
  return settings.examples.find((example) => !(content instanceof Blob) && example.name === name)?.path ?? content;
}

/** Why the annotation set cannot hold these records, if it cannot. */
function lackOfRoom(records) {
  const photos = [...records.images.values()];
  const bytes = photos.reduce((sum, { content }) => sum + (content.size ?? 0), 0);
  const labelBytes = new Blob([JSON.stringify(modules.serializeRecords(records, () => null).photos)]).size;
  const limit =
    (photos.length > settings.mostPhotos && `${settings.mostPhotos} images`) ||
    (bytes > settings.maxTrayBytes && `${megabytes(settings.maxTrayBytes)} MB of images`) ||
    (labelBytes > settings.maxLabelBytes && `${settings.maxLabelBytes / 2 ** 10} KB of boxes and captions`);
  return limit && `The annotation set is full: it holds ${limit} at most. Download it, and remove some to make room.`;
}

/** A change that can be undone. `said` tells a screen reader of it. `options` are those of `commitOperation`. */
function edit(said, records, changes = {}, options = {}) {
  store.commitOperation(said, records, options);
  change({ said: { text: said }, refusal: "", ...changes });
}

/** Whether the result on the page is for the correction's image and caption. */
function isCorrectionVisible({ imageId, caption }) {
  if (!state.shown || imageId !== state.photo.key) return false;
  return runInView().phrases.some(({ wording }) => wording.caption === caption);
}

/** `from` is "undo" or "redo". */
function travel(from) {
  const step = store.revertLast(from, isCorrectionVisible);
  if (!step) return;
  if (!step.isReverted) return change({ refusal: `Cannot ${from} this, as it has been changed since: ${step.description}` });
  change({ refusal: "", said: { text: `${from === "undo" ? "Undone" : "Redone"}: ${step.description}` } });
}

/** Gives the phrase these boxes; none says "not here", and `null` gives it back to the model. */
function correct(phrase, boxes, said, changes = {}, continues = false) {
  const { key: id, name, thumbnail, content } = state.photo;
  const { mode, text } = state.shown.question;
  if (!boxes) {
    const correction = correctionOf(phrase);
    return edit(said, modules.deleteCorrections(store.records, (other) => other === correction), changes, { correction });
  }
  const annotation = { ...phrase.wording, boxes: boxes.map(fitted), asked: { mode, text } };
  const records = modules.setCorrection(store.records, { id, name, thumbnail, content, added: Date.now() }, annotation);
  const refusal = lackOfRoom(records);
  if (refusal) return change({ ...changes, refusal });
  const news = store.records.images.has(id) ? "" : " The image is now in the annotation set.";
  const correction = modules.findCorrection(records, id, phrase.wording);
  edit(said + news, records, changes, { correction, extendsLast: continues });
}

/** The box with its corners in order, inside the photograph, and at least two pixels wide and high. */
function fitted(box) {
  const [[x1, x2], [y1, y2]] = state.shown.answer.size.map((side, axis) => {
    const low = clamp(Math.min(box[axis], box[axis + 2]), side - 2);
    return [low, Math.max(low + 2, clamp(Math.max(box[axis], box[axis + 2]), side))];
  });
  return [x1, y1, x2, y2].map((edge) => Math.round(10 * edge) / 10);
}

/** The box with those of its four `edges` shifted. One that moves as a whole stops at the photograph's border. */
function shifted(box, edges, shift) {
  const room = (axis) => [-box[axis], state.shown.answer.size[axis] - box[axis + 2]];
  const within = (by, [least, most]) => Math.max(least, Math.min(most, by));
  const by = edges.length === 4 ? shift.map((wanted, axis) => within(wanted, room(axis))) : shift;
  return fitted(box.map((edge, at) => edge + (edges.includes(at) ? by[at % 2] : 0)));
}

/** Brings an image of the annotation set up again, with the question that the correction was made under. */
function reopen(photo, correction) {
  const { asked, caption } = correction;
  const form = asked.mode === "marked" ? { mode: "caption", text: caption } : asked;
  const here = photo.id === state.photo?.key;
  const offered = here ? null : { source: { name: photo.name, content: contentOf(photo) }, asked };
  act({ ...form, isEdited: false, offered, asked: here ? asked : state.asked, sought: correction, editing: true });
}

function saveDataSet() {
  saveFrom("data_set", modules.serializeRecords(store.records, contentOf));
}

function settleDataSet() {
  const message = { archive: state.dataSet };
  const { value, error, trouble } = need("open_data_set", message, { doing: "Opening the data set", keep: false });
  if (error && !trouble) Object.assign(state, { dataSet: null, refusal: error });
  if (!value) return;
  const records = modules.importDataset(store.records, value);
  const isOverLimit = records.embeddings.size > settings.mostWords;
  const refusal = lackOfRoom(records) || (isOverLimit ? `The limit is ${settings.mostWords} taught words: forget some first.` : "");
  Object.assign(state, { dataSet: null, refusal });
  if (refusal) return;
  const text = `Added ${counted(records.images.size - store.records.images.size, "image")} from the data set.`;
  store.commitOperation(text, records);
  state.said = { text };
  queueMicrotask(() => one("#tray").scrollIntoView({ block: "nearest" }));
}
