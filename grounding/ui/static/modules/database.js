// Keeps the records in IndexedDB, and in sync between tabs.

/** @import { LegacyRow } from "./migration.js" */
/** @import { Write } from "./records.js" */
import { migrateLegacyRows } from "./migration.js";
import { applyWrites, createRecords, diffRecords } from "./records.js";
import { AnnotationStore } from "./store.js";

// The format is part of each key. Raising the database's version would block while an older tab is open.
const FORMAT_VERSION = 2;
const OBJECT_STORE = "records";

/**
 * Return a store that loads in the background.
 * @param {() => void} onChange Called when the database or another tab has changed the records.
 * @param {() => void} onError Called when the browser refuses a read or a write.
 */
export function openStore(onChange, onError) {
  const database = openDatabase("grounding", OBJECT_STORE);
  const channel = new BroadcastChannel(`grounding-${FORMAT_VERSION}`);
  const store = new AnnotationStore((writes) => {
    runTransaction(database, OBJECT_STORE, (objectStore) => putWrites(objectStore, writes)).catch(onError);
    channel.postMessage(writes);
  });
  const loaded = loadWrites(database, onError).then((writes) => {
    store.receiveWrites([...writes, ...diffRecords(createRecords(), store.records)]);
    onChange();
  }, onError);
  channel.onmessage = async ({ data }) => {
    await loaded;
    store.receiveWrites(data);
    onChange();
  };
  return store;
}

/**
 * @param {string} name
 * @param {string} objectStoreName
 * @returns {Promise<IDBDatabase>}
 */
export function openDatabase(name, objectStoreName) {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(name);
    request.onupgradeneeded = () => request.result.createObjectStore(objectStoreName);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/**
 * Resolve to the result of `run` once the transaction is committed.
 * @template Result
 * @param {Promise<IDBDatabase>} database
 * @param {string} objectStoreName
 * @param {(objectStore: IDBObjectStore) => Result} run
 * @returns {Promise<Result>}
 */
export async function runTransaction(database, objectStoreName, run) {
  const transaction = (await database).transaction(objectStoreName, "readwrite");
  return new Promise((resolve, reject) => {
    const result = run(transaction.objectStore(objectStoreName));
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/**
 * The migration is one transaction. If it fails, the old rows remain and are converted in memory.
 * @param {Promise<IDBDatabase>} database
 * @param {() => void} onError
 */
async function loadWrites(database, onError) {
  await runTransaction(database, OBJECT_STORE, (objectStore) => {
    const request = objectStore.getAll();
    request.onsuccess = () => {
      const { legacyRows, stored, migrated } = parseRows(request.result);
      putWrites(objectStore, diffRecords(stored, migrated));
      for (const [collection, key] of legacyRows) objectStore.delete([collection, key]);
    };
  }).catch(onError);
  const request = await runTransaction(database, OBJECT_STORE, (objectStore) => objectStore.getAll());
  return diffRecords(createRecords(), parseRows(request.result).migrated);
}

/** @param {(Write | LegacyRow)[]} rows */
function parseRows(rows) {
  const legacyRows = rows.filter((row) => Array.isArray(row));
  const stored = applyWrites(createRecords(), rows.filter((row) => "collection" in row));
  return { legacyRows, stored, migrated: legacyRows.length ? migrateLegacyRows(stored, legacyRows) : stored };
}

/**
 * @param {IDBObjectStore} objectStore
 * @param {Write[]} writes
 */
function putWrites(objectStore, writes) {
  for (const { collection, id, value } of writes) {
    const key = [FORMAT_VERSION, collection, id];
    if (value) objectStore.put({ collection, id, value }, key);
    else objectStore.delete(key);
  }
}
