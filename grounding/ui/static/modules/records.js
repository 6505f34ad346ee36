// The records of an annotation set, and the invariants that hold between them.

/** @typedef {[number, number, number, number]} Box (x1, y1, x2, y2) in pixels. */

/**
 * @typedef {object} Target `CorrectionTarget` in corrections.py.
 * @property {string} caption
 * @property {number} start
 * @property {number} end
 * @property {boolean} listed
 * @property {string} word
 * @property {string} said
 * @property {boolean} common
 */

/** @typedef {Target & {boxes: Box[], asked: {mode: string, text: string}}} Annotation `asked` is its prompt. */
/** @typedef {Annotation & {id: string, imageId: string, wordId: string, order: number}} Correction */

/**
 * @typedef {object} ImageRecord
 * @property {string} id The hash of the file's content.
 * @property {string} name
 * @property {string} thumbnail A data URL.
 * @property {Blob | string} content The file, or an example's path on the server.
 * @property {number} added A timestamp in milliseconds.
 */

/**
 * @typedef {object} Word
 * @property {string} id It does not change with `name`.
 * @property {string} name
 * @property {string[]} aliases The values of `Target.word` whose new corrections belong to this word.
 * @property {boolean | null} selected Whether to teach it, or `null` if the user has not chosen.
 */

/**
 * @typedef {object} Embedding The result of teaching a word.
 * @property {string} id The word's id.
 * @property {string} name The word's name when it was taught.
 * @property {unknown} value `StoredWord` in schemas.py.
 * @property {string} fingerprint Identifies the examples that it was fitted to.
 * @property {number} imageCount
 */

/**
 * @typedef {object} Records Each collection is keyed by id. Only `updateRecords` mutates one, as a draft.
 * @property {Map<string, ImageRecord>} images
 * @property {Map<string, Correction>} corrections
 * @property {Map<string, Word>} words
 * @property {Map<string, Embedding>} embeddings
 */

/** @typedef {{collection: keyof Records, id: string, value?: object}} Write Without `value`, a deletion. */
/** @typedef {Write & {previous?: object}} Change Without `previous`, an insertion. */

/** @type {(keyof Records)[]} */
const COLLECTIONS = ["images", "corrections", "words", "embeddings"];

/**
 * @param {Partial<Records>} [source]
 * @returns {Records} A shallow copy of `source`, or empty records.
 */
export function createRecords(source = {}) {
  return {
    images: new Map(source.images),
    corrections: new Map(source.corrections),
    words: new Map(source.words),
    embeddings: new Map(source.embeddings),
  };
}

/**
 * Return a copy of `records` with the changes of `mutate`. Afterwards word names are unique, and every image
 * and word is referenced.
 * @param {Records} records
 * @param {(draft: Records) => void} mutate
 */
export function updateRecords(records, mutate) {
  const draft = createRecords(records);
  mutate(draft);
  deleteUnreferencedRecords(draft);
  mergeWordsByName(draft);
  return draft;
}

/**
 * @param {Records} draft
 * @param {Write} write
 */
export function writeRecord(draft, { collection, id, value }) {
  /** @type {Map<string, object>} */
  const valuesById = draft[collection];
  if (value) valuesById.set(id, value);
  else valuesById.delete(id);
}

/**
 * @param {Records} records
 * @param {Write[]} writes
 */
export function applyWrites(records, writes) {
  const draft = createRecords(records);
  for (const write of writes) writeRecord(draft, write);
  return draft;
}

/**
 * Records are immutable, so they are compared by identity.
 * @param {Records} before
 * @param {Records} after
 * @returns {Change[]}
 */
export function diffRecords(before, after) {
  return COLLECTIONS.flatMap((collection) => {
    const ids = new Set([...before[collection].keys(), ...after[collection].keys()]);
    return [...ids]
      .map((id) => ({ collection, id, previous: before[collection].get(id), value: after[collection].get(id) }))
      .filter(({ previous, value }) => previous !== value);
  });
}

/**
 * Return the ids that corrections and embeddings refer to.
 * @param {Records} records
 * @returns {["images" | "words", Set<string>][]}
 */
export function listReferences(records) {
  const corrections = [...records.corrections.values()];
  return [
    ["images", new Set(corrections.map(({ imageId }) => imageId))],
    ["words", new Set([...corrections.map(({ wordId }) => wordId), ...records.embeddings.keys()])],
  ];
}

/** @param {Records} draft */
function deleteUnreferencedRecords(draft) {
  for (const [collection, ids] of listReferences(draft)) {
    for (const id of draft[collection].keys()) {
      if (!ids.has(id)) draft[collection].delete(id);
    }
  }
}

/**
 * Of several words with one name, the one that was taught under that name remains, or else any taught one.
 * @param {Records} draft
 */
function mergeWordsByName(draft) {
  const getPriority = (/** @type {Word} */ { id, name }) =>
    Number(draft.embeddings.has(id)) + Number(draft.embeddings.get(id)?.name === name);
  for (const group of Map.groupBy(draft.words.values(), ({ name }) => name).values()) {
    const [target, ...duplicates] = group.toSorted((a, b) => getPriority(b) - getPriority(a));
    if (!duplicates.length) continue;
    draft.words.set(target.id, { ...target, aliases: [...new Set(group.flatMap(({ aliases }) => aliases))] });
    for (const { id } of duplicates) {
      draft.words.delete(id);
      draft.embeddings.delete(id);
    }
    for (const correction of draft.corrections.values()) {
      if (!duplicates.some(({ id }) => id === correction.wordId)) continue;
      draft.corrections.set(correction.id, { ...correction, wordId: target.id });
    }
  }
}
