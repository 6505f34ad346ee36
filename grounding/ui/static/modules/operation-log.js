// One tab's undo history. An operation lists the records that it changed, so reverting it touches no other.

/** @import { Change, Correction, Records } from "./records.js" */
import { diffRecords, listReferences, updateRecords, writeRecord } from "./records.js";

const MAX_OPERATION_COUNT = 200;

/**
 * @typedef {object} Operation
 * @property {string} description
 * @property {Change[]} changes
 * @property {Records} snapshot The records before it, which have the images and words that a revert needs.
 * @property {Correction} [correction] Set for a box edit, which is only reverted while it is visible.
 */

/** @typedef {"undo" | "redo"} Direction */
/** @typedef {Record<Direction, Operation[]>} OperationLog */
/** @typedef {(correction: Correction) => boolean} VisibilityTest */

/**
 * @param {OperationLog} log
 * @param {Operation} operation
 * @param {boolean} extendsLast Whether one undo reverts both, as for the repeats of a held key.
 * @returns {OperationLog}
 */
export function appendOperation(log, operation, extendsLast) {
  const last = log.undo.at(-1);
  if (extendsLast && last && last.correction?.id === operation.correction?.id) {
    return { undo: log.undo.with(-1, { ...last, changes: [...last.changes, ...operation.changes] }), redo: [] };
  }
  return { undo: [...log.undo, operation].slice(-MAX_OPERATION_COUNT), redo: [] };
}

/**
 * Return the operation that an undo or a redo would revert.
 * @param {OperationLog} log
 * @param {Direction} direction
 * @param {VisibilityTest} isVisible
 */
export function findOperation(log, direction, isVisible) {
  return log[direction].findLast(({ correction }) => !correction || isVisible(correction));
}

/**
 * Revert `operation`, and log the inverse for the other direction. A value that has changed since is kept.
 * @param {Records} records
 * @param {OperationLog} log
 * @param {Direction} direction
 * @param {Operation} operation
 */
export function revertOperation(records, log, direction, operation) {
  const reverted = updateRecords(records, (draft) => {
    for (const change of operation.changes.toReversed()) revertChange(draft, change);
    for (const [collection, ids] of listReferences(draft)) {
      for (const id of ids.difference(draft[collection])) {
        writeRecord(draft, { collection, id, value: operation.snapshot[collection].get(id) });
      }
    }
  });
  const changes = diffRecords(records, reverted);
  const opposite = direction === "undo" ? "redo" : "undo";
  const nextLog = { ...log, [direction]: log[direction].filter((other) => other !== operation) };
  if (changes.length) nextLog[opposite] = [...log[opposite], { ...operation, changes, snapshot: records }];
  return { records: reverted, log: nextLog, isReverted: changes.length > 0 };
}

/**
 * @param {Records} draft
 * @param {Change} change
 */
function revertChange(draft, { collection, id, previous, value }) {
  const current = draft[collection].get(id);
  if (previous && value && current) {
    const revertedFields = Object.entries(previous).filter(([field, previousValue]) => {
      const writtenValue = Reflect.get(value, field);
      return !isEqual(previousValue, writtenValue) && isEqual(Reflect.get(current, field), writtenValue);
    });
    if (!revertedFields.length) return;
    writeRecord(draft, { collection, id, value: { ...current, ...Object.fromEntries(revertedFields) } });
  } else if ((collection === "corrections" || collection === "embeddings") && isEqual(current, value)) {
    // Images and words are inserted and deleted with the records that refer to them.
    writeRecord(draft, { collection, id, value: previous });
  }
}

/**
 * @param {unknown} first
 * @param {unknown} second
 */
function isEqual(first, second) {
  return JSON.stringify(first) === JSON.stringify(second);
}
