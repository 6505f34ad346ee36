// Edits the words of an annotation set.

/** @import { Embedding, Records, Word } from "./records.js" */
import { updateRecords } from "./records.js";

/**
 * Return the word for a new correction whose `Target.word` is `alias`.
 * @param {Records} draft
 * @param {string} alias
 */
export function findOrInsertWord(draft, alias) {
  return (
    draft.words.values().find(({ aliases }) => aliases.includes(alias)) ??
    findWordByName(draft, alias) ??
    draft.words.values().find(({ id }) => draft.embeddings.get(id)?.name === alias) ??
    insertWord(draft, { name: alias, aliases: [alias], selected: null })
  );
}

/**
 * @param {Records} records
 * @param {string} name
 */
export function findWordByName(records, name) {
  return records.words.values().find((word) => word.name === name);
}

/**
 * @param {Records} draft
 * @param {Omit<Word, "id">} fields
 */
export function insertWord(draft, fields) {
  // `crypto.randomUUID` is undefined on a page that is served over plain HTTP.
  const word = { ...fields, id: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  draft.words.set(word.id, word);
  return word;
}

/**
 * Rename, select or deselect a word. Giving it another word's name merges the two.
 * @param {Records} records
 * @param {string} id
 * @param {Partial<Pick<Word, "name" | "selected">>} fields
 */
export function updateWord(records, id, fields) {
  return updateRecords(records, (draft) => {
    const word = draft.words.get(id);
    if (word) draft.words.set(id, { ...word, ...fields });
  });
}

/**
 * Delete a word's embedding, and deselect the word so that the next teach request leaves it out.
 * @param {Records} records
 * @param {string} id
 */
export function forgetWord(records, id) {
  return updateRecords(updateWord(records, id, { selected: false }), (draft) => draft.embeddings.delete(id));
}

/**
 * Store the reply to a teach request, except for words that were deleted or deselected meanwhile.
 * @param {Records} records
 * @param {Embedding[]} embeddings
 */
export function setEmbeddings(records, embeddings) {
  return updateRecords(records, (draft) => {
    for (const embedding of embeddings) {
      const word = draft.words.get(embedding.id);
      if (word && word.selected !== false) draft.embeddings.set(word.id, embedding);
    }
  });
}

/**
 * Return `Prompt.words` of schemas.py, sorted by name. A renamed word keeps its old name until it is taught
 * again, unless another word has been taught under that name.
 * @param {Records} records
 */
export function listTaughtWords(records) {
  const valuesByName = new Map();
  for (const { id, name, value } of records.embeddings.values()) {
    if (!valuesByName.has(name) || records.words.get(id)?.name === name) valuesByName.set(name, value);
  }
  return [...valuesByName.keys()].sort().map((name) => valuesByName.get(name));
}
