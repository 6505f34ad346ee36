// All the page's state, and what follows from it. Controls change it, `settle` works out what it needs of the
// server, and `paint` shows it. Only `store` holds more: the annotation set and its operation log.

const root = element.querySelector("#app"); // page.py gives `element` and `modules`.
const settings = JSON.parse(root.dataset.settings);
const REST_MS = 150;
const DRAWN_AHEAD = 6;
const BRACKETED_PHRASE = /(^|[^\\])\[[^[\]]+\]/;
const savedInput = new modules.SavedInput();

const state = {
  // The form, as typed.
  text: "",
  mode: "caption",
  models: settings.models,
  closer: false,
  masks: false,
  isEdited: false, // Whether `text` or `mode` has changed since it was submitted.
  isRestored: false, // Whether the input from before a reload has been read.
  draft: null, // The brackets, once they have been edited.

  offered: null, // {source, asked}: a photograph on its way, which replaces `photo` only if it can be read.
  photo: null, // {content, name, key, url, thumbnail}. `content` is its file, or an example's path.
  asked: null, // {mode, text}: what was last asked of `photo`.
  shown: null, // {question, answer, outlines}: the last answer for `photo`. It stays until the next one is in.

  // How `shown` is looked at.
  thresholds: {}, // By model, once its slider has moved.
  thresholdsAsked: null, // The value of `asked` when a slider last moved.
  run: 0,
  phrase: 0,
  picked: false, // Whether the visitor chose `phrase`.
  sought: null, // A correction from the annotation set, whose phrase is chosen once the answer is in.
  pointed: null,
  view: "heatmap",
  openMaps: {}, // By view, the number of the map that is shown large.
  cells: false,
  opacity: settings.opacity,
  place: [0.5, 0.5],
  cut: [],
  off: [],

  // The editor.
  editing: false,
  box: 0, // The chosen one of the phrase's.
  armed: false, // Whether the next drag draws, wherever it starts.
  drag: null, // Once it has moved, its `boxes` are shown for its `phrase`.
  said: { text: "" }, // The last change, for a screen reader.

  unstored: false, // Whether the browser has refused to store the annotation set.
  dataSet: null, // A downloaded ZIP file that is being opened.
  teaching: null,
  saving: [], // The files that were asked for, each as {endpoint, message}.
  refusal: "", // Of the last action. It stays until the next.
  loading: { polls: 0, sentence: "", done: false },
};

function update() {
  paint(gatherNeeds(settle));
  const { text, mode, isEdited, models, closer, asked, photo, offered } = state;
  if (state.isRestored && !offered) savedInput.save({ text, mode, isEdited, models, closer, asked }, photo);
}

function change(changes) {
  if ((changes.run ?? state.run) !== state.run) Object.assign(state, { cut: [], off: [] });
  if ((changes.phrase ?? state.phrase) !== state.phrase) state.box = 0;
  Object.assign(state, changes);
  update();
}

// What follows from the state.

const thresholdOf = (run) => state.thresholds[run.model] ?? run.threshold;
const runInView = () => state.shown.answer.runs[state.run];
const shownOf = (run) => ({ question: state.shown.question, model: run.model, threshold: thresholdOf(run) });
const isSameInput = (a, b) => a?.mode === b?.mode && a?.text === b?.text;
const megabytes = (bytes) => Math.ceil(bytes / 2 ** 20);

/** The visitor's boxes, or else the model's. All that shows a box asks here. */
function boxesOf(run, phrase) {
  const dragged = state.drag && sameWording(state.drag.phrase.wording, phrase.wording) ? state.drag.boxes : null;
  return dragged ?? correctionOf(phrase)?.boxes ?? modelBoxesOf(run, phrase);
}

/** Those that the slider leaves, as `Phrase.at` has it. */
function modelBoxesOf(run, phrase) {
  const threshold = thresholdOf(run);
  if (phrase.score < threshold) return [];
  return phrase.boxes.filter((_, at) => !phrase.listed || !at || phrase.boxScores[at] >= threshold);
}

/** The highest threshold that leaves the same boxes. Moving the slider up to it asks for nothing new. */
function lowestScoreShown(run) {
  const scores = run.phrases.flatMap((phrase) => [phrase.score, ...(phrase.listed ? phrase.boxScores : [])]);
  const threshold = thresholdOf(run);
  return scores.reduce((lowest, score) => (score >= threshold ? Math.min(lowest, score) : lowest), 1);
}

/** The open view: one model's own stands in for the other's. */
function viewOf(run) {
  const twin = { attention: "propagation", propagation: "attention" }[state.view];
  return [state.view, twin].find((view) => run.views.includes(view)) ?? run.views[0];
}

/** `FigureRequest` in schemas.py, with only what the figure depends on. */
function lookAt(phrase) {
  const run = runInView();
  const view = viewOf(run);
  const look = { ...shownOf(run), view, ...(hasMaps() && { cells: state.cells }) };
  if (view === "what_if") return { ...look, phrase, cut: state.cut, off: state.off };
  // The scores of a phrase that is not found name the threshold.
  if (view !== "scores" || modelBoxesOf(run, run.phrases[phrase]).length) look.threshold = lowestScoreShown(run);
  return view === "place" ? { ...look, place: state.place } : { ...look, phrase };
}

// What the state needs of the server.

function settle() {
  if (state.offered?.source.content) settlePhoto();
  if (state.dataSet) settleDataSet();
  if (state.teaching) settleTeaching();
  const current = !state.offered && (!state.asked || settleAnswer());
  settleFiles();
  settleLoading();
  if (!state.shown) return;
  if (current && state.sought) seek();
  if (state.masks && !state.drag) state.shown.answer.runs.forEach(settleMasks);
  const figure = need("figure", lookAt(state.phrase), { delay: REST_MS });
  if (figure.value && current && viewOf(runInView()) !== "what_if") drawAhead();
}

function settlePhoto() {
  const { source, asked } = state.offered;
  const uploads = source.content instanceof Blob;
  const doing = uploads ? "Uploading the photograph" : "Opening the photograph";
  const { value, error, trouble } = need("preview", { photo: source.content }, { doing, keep: !uploads });
  const photo = { ...source, ...value };
  if (value) Object.assign(state, { offered: null, photo, asked, shown: null, draft: null, drag: null });
  else if (error && !trouble) revertInput({ offered: null, refusal: error });
}

/** Takes a refused input back. The next round no longer needs it, so `shown` is current again. */
function revertInput(changes) {
  Object.assign(state, changes);
  queueMicrotask(update);
}

/** Whether `shown` is the answer to the latest question. */
function settleAnswer() {
  const question = { photo: state.photo.content, ...state.asked, closer: state.closer, words: taughtWords() };
  const doing = state.closer ? "Looking closer" : "Finding";
  const { value, error, trouble } = need("answer", { question, models: state.models }, { doing });
  if (error && !trouble && state.shown && !isSameInput(state.asked, state.shown.question)) {
    const { mode, text } = state.shown.question;
    revertInput({ asked: { mode, text }, refusal: error, sought: null });
  }
  if (value && value !== state.shown?.answer) show(question, value);
  return Boolean(value);
}

/** Takes a new answer in, and keeps those of the visitor's choices that still mean the same. */
function show(question, answer) {
  const before = state.shown;
  const corrected = question.mode === "marked";
  const words = ({ runs }) => JSON.stringify(runs[0].phrases.map(({ text }) => text));
  if (before?.question.text !== question.text || before.question.mode !== question.mode) {
    const isNewCaption = !corrected || state.text === question.text;
    if (isNewCaption && state.thresholdsAsked !== state.asked) state.thresholds = {};
    if (!corrected || state.draft === question.text) state.draft = null;
    if (corrected && state.text === before?.answer.caption) state.text = answer.caption;
  }
  const alike = before && words(before.answer) === words(answer);
  Object.assign(state, { shown: { question, answer, outlines: new Map() }, run: 0, pointed: null, cut: [], off: [] });
  if (alike) return;
  Object.assign(state, { phrase: state.editing ? likelyPhrase(answer.runs[0]) : 0, picked: false, box: 0, drag: null });
}

/** If the parser no longer gives the correction a phrase, brackets do. */
function seek() {
  const { sought } = state;
  const phrase = runInView().phrases.findIndex((other) => correctionOf(other)?.id === sought.id);
  Object.assign(state, { sought: null }, phrase >= 0 && { phrase, picked: true, box: 0 });
  const text = modules.formatBrackets(sought);
  if (phrase < 0 && !sought.listed && state.asked?.text !== text) {
    queueMicrotask(() => act({ asked: { mode: "marked", text }, sought }));
  }
}

/** `outlines` has a picture for each phrase's number and box. */
function settleMasks(run) {
  const { outlines } = state.shown;
  const keys = run.phrases.flatMap((phrase, number) => boxesOf(run, phrase).map((box) => String([number, box])));
  if (keys.every((key) => outlines.has(key))) return;
  const message = { ...shownOf(run), threshold: lowestScoreShown(run), corrections: correctionsIn(run) };
  const { value } = need("masks", message, { doing: "Making the masks", delay: REST_MS });
  value?.phrases.flat().forEach((picture, at) => outlines.set(keys[at], picture));
}

function settleFiles() {
  state.saving = state.saving.filter(({ endpoint, message }) => {
    const { value, error } = need(endpoint, message, { doing: "Making the file", keep: false });
    if (value) download(value);
    if (error) state.refusal = error;
    return !value && !error;
  });
}

function settleLoading() {
  const { polls, sentence, done } = state.loading;
  if (done) return;
  const { value, error, trouble } = need("loading", { polls }, { doing: sentence, keep: false });
  if (error && !trouble) state.refusal = error;
  if (!value && !error) return;
  state.loading = { polls: polls + 1, sentence: value?.sentence, done: !value?.sentence };
  settleLoading();
}

/** The open view of the other phrases, one at a time, so that choosing one of them needs no request. */
function drawAhead() {
  const count = Math.min(DRAWN_AHEAD, runInView().phrases.length);
  for (let phrase = 0; phrase < count; phrase++) {
    if (!need("figure", lookAt(phrase), { delay: REST_MS }).value) return;
  }
}

// The actions that do more than set a value.

/** What has failed is tried again. */
function act(changes) {
  forget((entry) => entry.error || entry.trouble);
  change({ refusal: "", ...changes });
}

/** While the editor is open, the question goes on to the next photograph. */
async function offerFile(file) {
  if (file.size > settings.maxUploadBytes) {
    const limit = megabytes(settings.maxUploadBytes);
    return change({ refusal: `That file has ${megabytes(file.size)} MB, and the limit is ${limit} MB.` });
  }
  if (/\.zip$/i.test(file.name)) return act({ dataSet: file });
  const source = { name: file.name, content: null };
  act({ offered: { source, asked: state.offered?.asked ?? (state.editing ? state.asked : null) }, sought: null });
  // A copy, since the annotation set must outlast the file on the disk.
  source.content = await file.arrayBuffer().then((bytes) => new Blob([bytes]), () => null);
  if (state.offered?.source !== source) return;
  change(source.content ? {} : { offered: null, refusal: `“${file.name}” cannot be opened: choose a photograph.` });
}

function offerExample({ mode, text, name, path }) {
  act({ mode, text, isEdited: false, offered: { source: { name, content: path }, asked: { mode, text } }, sought: null });
}

/** The form's input. A correction stands for as long as the caption is the one that it corrected. */
function readFormInput() {
  const { mode, text, offered, shown } = state;
  if (mode !== "caption") return { mode, text };
  if (!offered && shown?.question.mode === "marked" && text === shown.answer.caption) {
    return { mode: "marked", text: shown.question.text };
  }
  return { mode: BRACKETED_PHRASE.test(text) ? "marked" : mode, text };
}

/** An image on its way gets the input once it has arrived. */
function submitInput(asked, changes = {}) {
  const { offered } = state;
  act({ ...changes, isEdited: false, ...(offered ? { offered: { ...offered, asked } } : { asked }) });
}

function submit() {
  if (!state.photo && !state.offered) return change({ refusal: "Add a photograph first, or pick an example." });
  submitInput(readFormInput());
}

function useDraft() {
  submitInput({ mode: "marked", text: state.draft ?? state.shown.answer.marked });
}

/** A new model or option also submits an edited text. */
function changeOption(changes) {
  const isAsked = state.offered ? state.offered.asked : state.asked;
  if (isAsked && state.isEdited && state.text.trim()) submitInput(readFormInput(), changes);
  else act(changes);
}

/** The visitor's input since the page loaded takes precedence. */
async function restoreInput() {
  const { form, image } = await savedInput.load();
  if (!form || state.photo || state.offered || state.text) return change({ isRestored: true });
  const { asked, models, ...fields } = form;
  const isOffered = all("#model input").some(({ value }) => String(JSON.parse(value)) === String(models));
  const offered = image ? { source: { name: image.name, content: contentOf(image) }, asked } : null;
  change({ ...fields, ...(isOffered && { models }), offered, isRestored: true });
}

function save(file, run) {
  const subject = run ? shownOf(run) : { ...lookAt(state.phrase), opacity: state.opacity };
  const message = { ...subject, file, photo_name: state.photo.name, corrections: correctionsIn(run ?? runInView()) };
  saveFrom(file === "cut-outs" ? "cut_outs" : "file", message);
}

function saveFrom(endpoint, message) {
  const pending = state.saving.some((other) => keyOf(other) === keyOf({ endpoint, message }));
  if (!pending) change({ refusal: "", saving: [...state.saving, { endpoint, message }] });
}
