// The words that the annotation set can teach, and those that have been learnt.

const vocabulary = () => modules.buildVocabulary(store.records);

/** `Prompt.words` in schemas.py. */
const taughtWords = () => modules.listTaughtWords(store.records);

function teach() {
  const words = vocabulary();
  const due = words.filter(({ needsTeaching }) => needsTeaching);
  if (new Set([...store.records.embeddings.keys(), ...due.map(({ id }) => id)]).size > settings.mostWords) {
    return change({ refusal: `A model takes ${settings.mostWords} taught words here: untick or forget some.` });
  }
  if (!due.length) {
    const learnt = words.some(({ isSelected }) => isSelected);
    const refusal = learnt ? "The ticked words are learnt already: correct more images." : "Tick a word to teach.";
    return change({ refusal });
  }
  const lessons = due.map(({ name, examples }) => ({
    name,
    examples: [...examples].map(([key, boxes]) => ({ photo: contentOf(store.records.images.get(key)), boxes })),
  }));
  act({ teaching: { due, message: { model: state.models[0], lessons } } });
  const last = trayPhotos().at(-1);
  if (!state.photo && !state.offered) reopen(last, last.corrections.at(-1)); // So that there is an answer to see.
}

function settleTeaching() {
  const { due, message } = state.teaching;
  const { value, error, trouble } = need("teach", message, { doing: "Teaching", keep: false });
  if (error && !trouble) Object.assign(state, { teaching: null, refusal: error });
  if (!value) return;
  const embeddings = due.map(({ id, name, fingerprint, examples }, at) => {
    return { id, name, fingerprint, value: value.words[at], imageCount: examples.size };
  });
  store.saveRecords(modules.setEmbeddings(store.records, embeddings));
  const text = `Learnt ${due.map(({ name }) => `“${name}”`).join(", ")}.`;
  Object.assign(state, { teaching: null, said: { text } });
}

function rename({ id, name }, typed) {
  const renamed = typed.toLowerCase().split(/\s+/).filter(Boolean).join(" ");
  if (!renamed || renamed === name) return;
  edit(`“${name}” is to be taught as “${renamed}”.`, modules.updateWord(store.records, id, { name: renamed }));
}
