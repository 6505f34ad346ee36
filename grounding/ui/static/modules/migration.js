// Converts what version 0.2 stored. No other module knows that format.

/** @import { Annotation, Records } from "./records.js" */
import { mergeSavedSet } from "./serialization.js";

/** @typedef {[collection: string, key: string, value: any]} LegacyRow Its IndexedDB key is `[collection, key]`. */

/**
 * Merge `rows` into `records`. A tab of the old version can write more rows after a first migration.
 * @param {Records} records
 * @param {LegacyRow[]} rows
 */
export function migrateLegacyRows(records, rows) {
  const readCollection = (/** @type {string} */ name) =>
    new Map(rows.filter(([collection]) => collection === name).map(([, key, value]) => [key, value]));
  const [namesByAlias, selections, taughtWords] = ["names", "ticks", "words"].map(readCollection);
  /** @type {Map<string, Annotation[]>} */
  const corrections = readCollection("corrections");

  const aliases = new Set([...corrections.values()].flat().map(({ word }) => word)).union(namesByAlias);
  const aliasesByName = Map.groupBy(aliases, (alias) => namesByAlias.get(alias) ?? alias);
  const words = [...new Set(aliasesByName.keys()).union(taughtWords)].map((name) => {
    const taught = taughtWords.get(name);
    return {
      name,
      aliases: aliasesByName.get(name) ?? [],
      selected: selections.get(name) ?? null,
      embedding: taught && { name, value: taught.value, fingerprint: taught.lesson, imageCount: taught.photos },
    };
  });
  const images = [...readCollection("tray").values()].map(({ key, ...image }) => ({ ...image, id: key }));
  return mergeSavedSet(records, { images, annotations: corrections, words });
}
